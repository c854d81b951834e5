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

from fakegpu.driver import contexts, devices, functions, launches, memory, modules, streams  # noqa: F401
from fakegpu.driver.calls import ENTRIES, Entry, Refused, demand, explain
from fakegpu.driver.library import MACHINE_FILE
from fakegpu.driver.machine import Machine
from fakegpu.driver.state import Driver

# A process has one driver. A test may put another here.
driver: Driver | None = None


def address(library: bytes, name: str, version: int) -> int:
    """The stub's question: where the function is that CUDA `version` knows by `name`."""
    global driver
    if driver is None:
        path = Path(os.fsdecode(library)).with_name(MACHINE_FILE)
        driver = Driver(Machine.read(path.read_text(encoding="utf-8")))
    since = max((each for each in ENTRIES.get(name, ()) if each <= version), default=None)
    return ctypes.cast(_callback(name, since), ctypes.c_void_p).value or 0


@functools.cache
def _callback(name: str, since: int | None) -> Any:
    if since is None:
        missing = Refused("NOT_SUPPORTED", f"the stand-in driver does not have {name}")
        return ctypes.CFUNCTYPE(ctypes.c_int)(lambda: _report(missing))
    entry = ENTRIES[name][since]
    types = *map(ctypes.POINTER, entry.outputs), *entry.inputs
    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(_guarded(entry))


def _guarded(entry: Entry) -> Callable[..., int]:
    def call(*arguments: Any) -> int:
        try:
            _call(entry, arguments)
        except Refused as refusal:
            return _report(refusal)
        except Exception:
            return _report(Refused("UNKNOWN", f"an internal error\n{traceback.format_exc()}"))
        except BaseException:  # Ctrl-C, which C cannot pass on
            sys.stdout.flush()
            os._exit(128 + signal.SIGINT)
        return 0

    return call


def _call(entry: Entry, arguments: tuple[Any, ...]) -> None:
    assert driver
    pointers, inputs = arguments[: len(entry.outputs)], arguments[len(entry.outputs) :]
    with driver.lock:
        demand(driver.is_initialized or not entry.needs_init, "NOT_INITIALIZED")
        demand(not pointers or any(pointers))
        results = entry.function(driver, *inputs)
    for pointer, result in zip(
        pointers, [results] if len(pointers) == 1 else results or (), strict=True
    ):
        if pointer:
            pointer[0] = result


def _report(refusal: Refused) -> int:
    if refusal.reason:
        explain(refusal.reason)
    return refusal.code
