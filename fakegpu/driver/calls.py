"""The table of entry points, their error codes, and the reading and writing of their pointers."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cuda.bindings.driver import CUresult
from cuda.bindings.runtime import cudaError_t

from accy.ir import Array

VERSION = 13_000

_Function = TypeVar("_Function", bound=Callable[..., Any])

_C_TYPES: dict[str, Any] = {
    "i": ctypes.c_int,
    "u": ctypes.c_uint,
    "p": ctypes.c_uint64,
    "f": ctypes.c_float,
}


class Refused(Exception):
    """The error that a call returns, and why for the user to read.

    The driver's errors are named without `CUDA_ERROR_`, and the runtime gives the same numbers.
    With `what`, the cause is something that the stand-in lacks, so the run cannot be a pass.
    """

    def __init__(self, error: str, reason: str = "", what: str = "") -> None:
        super().__init__(error, reason)
        self.code = int(
            getattr(cudaError_t, error, None) or getattr(CUresult, f"CUDA_ERROR_{error}")
        )
        self.reason, self.what = reason, what


def missing(name: str) -> Refused:
    if name == "cuGetExportTable":
        reason = (
            "the CUDA runtime is linked statically into the program or a library, such as CuPy or "
            "cuda.bindings.runtime. Build with `nvcc -cudart shared`, or use the driver API."
        )
        return Refused("NOT_SUPPORTED", reason, "a static runtime")
    library = "runtime" if is_runtime(name) else "driver"
    return Refused("NOT_SUPPORTED", f"the stand-in {library} does not have {name}", name)


def is_runtime(name: str) -> bool:
    return name.startswith(("cuda", "__cuda"))


def demand(condition: object, error: str = "INVALID_VALUE", reason: str = "") -> None:
    if not condition:
        raise Refused(error, reason)


def explain(reason: str) -> None:
    """An error code has no room for the emulator's words."""
    print(f"accy emulate: {reason}", file=sys.stderr, flush=True)


class Entry(NamedTuple):
    """`function` takes the driver and the inputs, and returns the `outputs`, which C has first.

    If it `returns`, its result is the C function's own, in place of an error code.
    """

    function: Callable[..., Any]
    outputs: tuple[Any, ...]
    inputs: tuple[Any, ...]
    needs_init: bool
    returns: bool


# By name, and then by the CUDA version that brought each signature.
ENTRIES: dict[str, dict[int, Entry]] = {}


def entry(
    name: str,
    outputs: str = "",
    inputs: str = "",
    *,
    since: int = 0,
    needs_init: bool = True,
    returns: bool = False,
) -> Callable[[_Function], _Function]:
    """Make a function an entry point.

    A type is a letter: `i` int, `u` unsigned, `f` float, `p` a pointer, a handle or a size.
    """

    def register(function: _Function) -> _Function:
        given, taken = (tuple(_C_TYPES[letter] for letter in each) for each in (outputs, inputs))
        ENTRIES.setdefault(name, {})[since] = Entry(function, given, taken, needs_init, returns)
        return function

    return register


def find_entry(name: str, version: int) -> Entry | None:
    """The function that CUDA `version` knows by `name`."""
    signatures = ENTRIES.get(name, {})
    return signatures.get(max((each for each in signatures if each <= version), default=-1))


def read(address: int, letter: str = "p", index: int = 0) -> Any:
    demand(address)
    type = _C_TYPES[letter]
    return type.from_address(address + index * ctypes.sizeof(type)).value


def write(address: int, value: float, letter: str = "p") -> None:
    """A null pointer is a result that the caller does not want."""
    if address:
        _C_TYPES[letter].from_address(address).value = value


def host_bytes(address: int, count: int) -> Array:
    demand(address)
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), np.uint8)


def read_text(address: int) -> str:
    demand(address)
    return ctypes.string_at(address).decode(errors="replace")


def write_text(address: int, room: int, text: str) -> int:
    """As much as fits before a final NUL. It gives the bytes that it wrote."""
    data = text.encode()[: room - 1] + b"\0"
    host_bytes(address, len(data))[:] = list(data)
    return len(data)


def lasting(text: str) -> int:
    """The address of a C string that is never freed."""
    return ctypes.cast(_buffer(text), c_void_p).value or 0


@functools.cache
def _buffer(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())
