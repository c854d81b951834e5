"""The `cpu` device with its machine code in another process, which may crash or hang.

Only code and arrays are sent there, so pipelines need not pickle.
"""

from __future__ import annotations

import atexit
import functools
import math
import os
import pickle
import threading
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

from accy.backends import Code
from accy.ir import AccyError, Array
from accy.runtime.cpu import CpuDevice
from accy.runtime.device import Device
from accy.runtime.handles import Buffer, Dispatch, Module
from oracle.child_process import Child, ending
from oracle.executors.native.guard_zones import GuardedCpu

_LOCK = threading.Lock()
# The thread that held it at a fork does not exist in the child.
os.register_at_fork(after_in_child=lambda: globals().update(_LOCK=threading.Lock()))

# Pickled code, the number of threads, the arguments and the launch's shape.
_Request: TypeAlias = tuple[bytes, int, list[Any], dict[str, Any]]


class IsolatedCpu(CpuDevice):
    """A launch raises `crash` if it kills its process, and `hang` after `timeout` seconds."""

    timeout: float

    @staticmethod
    def of(device: Device, timeout: float) -> Device:
        """`device` in another process, if it is the guarded `cpu` device."""
        if type(device) is not GuardedCpu:
            return device
        made = IsolatedCpu(device.target)
        vars(made).update(vars(device), timeout=timeout)
        with _LOCK:
            _child(os.getpid())  # it starts up while the caller does other work
        return made

    def wrap(self, array: Array) -> Buffer:
        """A copy, since every buffer is written back after a launch, and a constant cannot be."""
        return Device.wrap(self, array)

    def _load(self, code: Code) -> tuple[Any, Mapping[str, Buffer]]:
        # A dispatch has the lengths among its arguments already.
        return pickle.dumps(replace(code, measured=())), {}

    def _launch(self, dispatch: Dispatch) -> None:
        args = [arg.storage if isinstance(arg, Buffer) else arg for arg in dispatch.args]
        shape = {key: getattr(dispatch, key) for key in ("grid", "block", "shared_bytes")}
        with _LOCK:
            results = _ask((dispatch.module.loaded, self.threads, args, shape), self.timeout)
        if isinstance(results, Exception):
            raise results
        for arg, result in zip(dispatch.args, results, strict=True):
            if isinstance(arg, Buffer):
                arg.storage[...] = result


@functools.cache
def _child(owner: int) -> Child:
    """One for each `owner`, so that a forked process does not share its parent's."""
    child = Child(_run)
    atexit.register(lambda: child.stop() if owner == os.getpid() else None)
    return child


def _ask(request: _Request, timeout: float) -> list[Array] | Exception:
    child = _child(os.getpid())
    answer: list[Array] | Exception | None = None
    try:
        child.connection.send(request)
        child.connection.recv()  # the clock starts once the process is up
        if child.connection.poll(timeout if math.isfinite(timeout) else None):
            answer = child.connection.recv()
    except (EOFError, ConnectionError):
        return AccyError("crash", ending(child.reap()))
    finally:
        if answer is None:
            child.stop()
            _child.cache_clear()
    return AccyError("hang", f"It was stopped after {timeout:g} s.") if answer is None else answer


def _run(request: _Request, connection: Connection) -> list[Any] | Exception:
    code, threads, args, shape = request
    connection.send(None)
    try:
        device, module = _loaded(code)
        device.threads = threads
        device.run(pickle.loads(code) if module.globals else module, args=args, **shape)
    except Exception as error:
        return error
    return args


@functools.lru_cache(maxsize=256)
def _loaded(pickled: bytes) -> tuple[GuardedCpu, Module]:
    code: Code = pickle.loads(pickled)
    device = GuardedCpu(code.target)
    return device, device.load(code)
