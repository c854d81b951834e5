"""Arrays for kernels to write: aligned, and if large, on pages that are already mapped."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque

import numpy as np

from accy.host.memory import require_free
from accy.ir import Array, Format
from accy.runtime.device import out_of_memory

ALIGNMENT = 64
# `malloc` maps a block this large afresh each time, and zeroing its pages can outlast the kernel.
_RECYCLED_BYTES = range(2**25, 2**29)
_spares: deque[Array] = deque(maxlen=2)


def aligned_empty(format: Format, count: int, alignment: int = ALIGNMENT) -> Array:
    """An uninitialised flat array whose address is a multiple of `alignment`."""
    nbytes = count * format.nbytes
    padded = nbytes + alignment
    try:
        raw = _recycled(padded) if padded in _RECYCLED_BYTES else _fresh(padded)
    except MemoryError:
        raise out_of_memory(format, count) from None
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % alignment
    return raw[start : start + nbytes].view(format.dtype)


def _fresh(nbytes: int) -> Array:
    require_free(nbytes)
    return np.empty(nbytes, np.uint8)


def _recycled(nbytes: int) -> Array:
    """A block that becomes a spare when its last view dies. Spares of other sizes are dropped."""
    try:
        while (block := _spares.pop()).nbytes != nbytes:
            pass
    except IndexError:
        block = _fresh(nbytes)
    # Views refer to this array, and not to `block`, since a memoryview lies between the two.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _spares.append, block).atexit = False
    return lease
