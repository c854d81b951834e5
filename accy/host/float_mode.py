"""Keeps the host's floating-point mode out of accy's results.

Each thread has its own mode, which says how to round and whether subnormals are flushed.
`torch.set_flush_denormal` changes it, and so does loading a library built with `-ffast-math`.
NumPy, LLVM and Python itself all obey it, so accy's entry points switch to IEEE 754's default mode
and put the caller's back when they return.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# These are variables so that Python cannot fold the arithmetic in `is_default_mode`.
_LEAST_NORMAL = sys.float_info.min
_ABOVE_LEAST_NORMAL = 1.5 * _LEAST_NORMAL
_QUARTER_ULP = sys.float_info.epsilon / 4
# C's `fenv_t` has 32 bytes on x86-64 Linux, and fewer on the other systems.
_Environment = ctypes.c_uint64 * 8


class _Thread(threading.local):
    # The mode that the innermost `default_mode` replaced.
    callers: object = None


_thread = _Thread()


def is_default_mode() -> bool:
    """Whether this thread keeps subnormals and rounds to nearest. Asking C would take longer."""
    return (
        _ABOVE_LEAST_NORMAL - _LEAST_NORMAL > 0.0 and 1.0 + _QUARTER_ULP == 1.0 - _QUARTER_ULP * 0.5
    )


@contextmanager
def default_mode() -> Iterator[None]:
    if is_default_mode():
        yield
        return
    outer = _thread.callers
    with _switched(_default_environment()) as _thread.callers:
        try:
            yield
        finally:
            _thread.callers = outer


def in_default_mode(function: Callable[P, R]) -> Callable[P, R]:
    """Mark an entry point. If the mode is already the default, this costs little."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_default_mode():
            return function(*args, **kwargs)
        with default_mode():
            return function(*args, **kwargs)

    return guarded


@contextmanager
def callers_mode() -> Iterator[None]:
    """Run the code under test in the mode that its user chose. A change that it makes is undone."""
    with _switched(_thread.callers):
        yield


@contextmanager
def _switched(environment: object) -> Iterator[object]:
    """Install `environment`, unless it is None, and give the one to which the thread returns."""
    saved = _Environment()
    _c_library().fegetenv(saved)
    try:
        if environment is not None:
            _c_library().fesetenv(environment)
        yield saved
    finally:
        _c_library().fesetenv(saved)


@functools.cache
def _c_library() -> ctypes.PyDLL:
    """Python is linked to the C maths library, so the process has it loaded."""
    return ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)


def _default_environment() -> object:
    """C's `FE_DFL_ENV`, which is a macro."""
    if sys.platform == "darwin":
        return _Environment.in_dll(_c_library(), "_FE_DFL_ENV")
    if sys.platform == "win32":
        return _Environment(0x3F00003F)
    return ctypes.c_void_p(-1)
