"""The functions of C and of NumPy that native code calls.

It finds them in a table, so that cached code holds no address and needs no linking.
"""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from accy.ir import Array

# Libraries differ in the last bits of these, so both engines use NumPy's own inner loops.
ELEMENTARY = np.exp2, np.log2, np.sin, np.cos, np.tanh
_OF_C = "memset", "memcpy", "memchr", "memcmp", "sched_yield"
# An inner loop is followed by the data that it is to be called with.
NAMES = (*_OF_C, *(f"{x.__name__}{suffix}" for x in ELEMENTARY for suffix in ("", " data")))


class _UFunc(ctypes.Structure):
    """The start of `PyUFuncObject`, in NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
    )


@functools.cache
def table() -> Array:
    """The address of each of `NAMES`."""
    libc = ctypes.CDLL(None)
    addresses = [ctypes.cast(libc[name], ctypes.c_void_p).value for name in _OF_C]
    for ufunc in ELEMENTARY:
        loops, i = _UFunc.from_address(id(ufunc)), ufunc.types.index("d->d")
        addresses += loops.functions[i], loops.data[i] if loops.data else 0
    return np.array(addresses, np.uint64)
