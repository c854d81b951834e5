"""Where C meets Python: each entry point as a callback, from which no exception escapes."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fakegpu.driver import contexts, copies, devices, hopper, launches, memory, modules, streams  # noqa: F401
from fakegpu.driver.calls import (
    Entry,
    Refused,
    demand,
    entry,
    explain,
    find_entry,
    is_runtime,
    missing,
    read_text,
    write,
)
from fakegpu.driver.exports import meaning
from fakegpu.driver.machine import MACHINE_FILE, Machine
from fakegpu.driver.runtime import devices as _devices  # noqa: F401
from fakegpu.driver.runtime import launches as _launches  # noqa: F401
from fakegpu.driver.runtime import memory as _memory  # noqa: F401
from fakegpu.driver.runtime import streams as _streams  # noqa: F401
from fakegpu.driver.state import Driver
from fakegpu.session import journal

_PER_THREAD_DEFAULT_STREAM = 2
_NOT_READY = Refused("NOT_READY").code

# A process has one driver. A test may put another here.
driver: Driver | None = None


def address(library: bytes, name: str, version: int, is_per_thread: int) -> int:
    """The stub's question: where the function is that CUDA `version` knows by `name`."""
    global driver
    if driver is None:
        path = Path(os.fsdecode(library)).with_name(MACHINE_FILE)
        driver = Driver(Machine.read(path.read_text(encoding="utf-8")))
    return _callback(name, find_entry(name, version), bool(is_per_thread))[0]


def exported(library: bytes, symbol: str, *unused: int) -> int:
    """The stub's other question: where the function is that a program was linked to."""
    return address(library, *meaning(symbol))


@entry("cuGetProcAddress", "", "ppip", needs_init=False)
@entry("cuGetProcAddress", "", "ppipp", needs_init=False, since=12_000)
def _look_up(driver: Driver, name: int, to: int, version: int, flags: int, status: int = 0) -> None:
    """Every name is found, and one that the stand-in lacks fails when it is called."""
    demand(to)
    write(to, address(b"", read_text(name), version, flags & _PER_THREAD_DEFAULT_STREAM))
    write(status, 0, "i")


@functools.cache
def _callback(name: str, entry: Entry | None, is_per_thread: bool) -> tuple[int, object]:
    """Its address, and the object that must stay alive."""
    types = (*map(ctypes.POINTER, entry.outputs), *entry.inputs) if entry else ()
    callback = ctypes.CFUNCTYPE(ctypes.c_uint64, *types)(_guarded(name, entry, is_per_thread))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0, callback


def _guarded(name: str, entry: Entry | None, is_per_thread: bool) -> Callable[..., int]:
    def call(*arguments: Any) -> int:
        assert driver
        try:
            if entry is None:
                raise missing(name)
            driver.thread.is_per_thread = is_per_thread
            return _call(driver, entry, arguments)
        except Refused as refusal:
            code = _report(refusal)
        except Exception:
            code = _report(Refused("UNKNOWN", f"an internal error\n{traceback.format_exc()}", name))
        except BaseException:  # Ctrl-C, which C cannot pass on
            sys.stdout.flush()
            os._exit(128 + signal.SIGINT)
        if is_runtime(name) and code != _NOT_READY:
            driver.thread.last_error = code
        return 0 if entry and entry.returns else code

    return call


def _call(driver: Driver, entry: Entry, arguments: tuple[Any, ...]) -> int:
    pointers, inputs = arguments[: len(entry.outputs)], arguments[len(entry.outputs) :]
    with driver.lock:
        demand(driver.is_initialized or not entry.needs_init, "NOT_INITIALIZED")
        demand(not pointers or any(pointers))
        results = entry.function(driver, *inputs)
    if entry.returns:
        return int(results)
    for pointer, result in zip(
        pointers, [results] if len(pointers) == 1 else results or (), strict=True
    ):
        if pointer:
            pointer[0] = result
    return 0


def _report(refusal: Refused) -> int:
    if refusal.what and journal.current():
        journal.refuse(refusal.what, refusal.reason)
    elif refusal.reason:
        explain(refusal.reason)
    return refusal.code
