"""Lets a process fork while its other threads use accy.

Only the forking thread lives on in the child, so a lock that another thread held would stay held
for ever. A fork therefore waits until no other thread is inside a native compiler or in the middle
of an import that accy needs.
"""

from __future__ import annotations

import _imp
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_COMPILER_LOCK = threading.RLock()

_PACKAGES = frozenset({"accy", "fakegpu", "oracle", "properties", "reports"})
# The import that a fork waits for might itself be waiting for the forking thread.
_MOST_SECONDS = 60.0
_forking = threading.local()


@contextmanager
def compiling() -> Iterator[None]:
    """Use this around a call to a native compiler, which has locks of its own. It is exclusive."""
    with _COMPILER_LOCK:
        yield


def _before_fork() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while True:
        with ExitStack() as locks:
            locks.enter_context(_COMPILER_LOCK)
            # Any thread takes llvmlite's lock when the garbage collector unloads a kernel.
            if llvm := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
                locks.enter_context(llvm._lock)
            # No import can begin while this is held.
            _imp.acquire_lock()
            locks.callback(_imp.release_lock)
            stacks = sys._current_frames()
            del stacks[threading.get_ident()]
            if not any(map(_is_importing, stacks.values())) or time.monotonic() > deadline:
                _forking.locks = locks.pop_all()
                return
        time.sleep(0.005)


def _is_importing(frame: FrameType | None) -> bool:
    """Whether the thread whose innermost frame this is imports accy, or a module on its behalf."""
    is_inside_import = False
    while frame is not None:
        code = frame.f_code
        is_inside_import |= code.co_filename == "<frozen importlib._bootstrap>"
        is_ours = _is_ours(frame.f_globals.get("__name__"))
        if is_ours and (is_inside_import or code.co_name == "<module>"):
            return True
        frame = frame.f_back
    return False


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] in _PACKAGES


def _after_fork() -> None:
    if locks := vars(_forking).pop("locks", None):
        locks.close()


def _renew_property_locks() -> None:
    """In Python 3.11, all instances of a class share a lock for each `cached_property`."""
    modules = [module for name, module in list(sys.modules.items()) if module and _is_ours(name)]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_renew_property_locks)
