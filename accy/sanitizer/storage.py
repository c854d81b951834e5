"""Bytes that outlast a launch, each with its taint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.arithmetic import Lanes
from accy.host.memory import lazy_zeros
from accy.ir import Array
from accy.sanitizer.taint import DECIDED, UNINITIALIZED

_ALIGNMENT = 16
# A call into NumPy takes about as long as a scan of this many bytes.
_CALL_COST = 1 << 14


class Storage:
    """`copies` runs of `nbytes` uninitialised bytes, `stride` apart."""

    def __init__(self, nbytes: int, copies: int = 1) -> None:
        self.nbytes = nbytes
        self.stride = nbytes + -nbytes % _ALIGNMENT
        self.data = np.zeros(copies * self.stride, np.uint8)
        taint = np.zeros((copies, self.stride), np.uint8)
        taint[:, :nbytes] = UNINITIALIZED
        # None once no byte is tainted, so that accesses can skip it.
        self.taint: Array | None = taint.reshape(-1)
        self._cost_since_scan = 0

    def upload(self, array: Array) -> None:
        """Fill it from a flat, contiguous array."""
        self.data[: self.nbytes] = array.view(np.uint8)
        self.set_taint(slice(0, self.nbytes), None)

    def clear(self) -> None:
        """Fill it with zeros."""
        self.data[: self.nbytes] = 0
        self.set_taint(slice(0, self.nbytes), None)

    def download(self, dtype: np.dtype[Any]) -> Array:
        return self.data[: self.nbytes].view(dtype).copy()

    def copy(self) -> Storage:
        """Its bytes and their taint, in plain storage of the same layout."""
        other, taint = Storage.__new__(Storage), self.taint_of(slice(None))
        other.nbytes, other.stride, other._cost_since_scan = self.nbytes, self.stride, 0
        other.data, other.taint = self.data.copy(), None if taint is None else taint.copy()
        return other

    def copy_from(self, source: Storage, at: int, start: int, nbytes: int) -> None:
        """Copy bytes with their taint."""
        to, taken = slice(at, at + nbytes), slice(start, start + nbytes)
        self.data[to] = source.data[taken]
        self.set_taint(to, source.taint_of(taken))

    def taint_of(self, span: slice) -> Array | None:
        return None if self.taint is None else self.taint[span]

    def set_taint(self, span: slice, taint: Array | None) -> None:
        if taint is not None:
            self.all_taint()[span] = taint
        elif span.stop - span.start >= self.data.size - self.stride + self.nbytes:
            self.taint = None
        elif self.taint is not None:
            self.taint[span] = DECIDED

    def mark_written(self, start: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        """Clear the taint of the bytes of a strided view."""
        if self.taint is not None:
            np.ndarray(shape, np.uint8, self.taint, start, strides)[...] = DECIDED

    def raw_taint(self) -> tuple[Array | None, int]:
        """The array in which the taint is kept, if any, and the byte there that stands for none."""
        return self.taint, DECIDED

    def mark_uninitialized(self) -> None:
        self.all_taint()[: self.nbytes] = UNINITIALIZED

    def all_taint(self) -> Array:
        if self.taint is None:
            self.taint = lazy_zeros(self.data.size, np.uint8)
        return self.taint

    def read_taint(self, elements: Lanes, size: int) -> Lanes | None:
        """The highest taint in each element of `size` bytes, or None if there is none."""
        assert self.taint is not None
        words = self.taint.view(f"u{size}")[elements]
        if np.count_nonzero(words):
            taint = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, size)
            return np.maximum.reduce([taint[..., byte] for byte in range(size)]).astype(np.int64)
        self._cost_since_scan += 16 * words.size + _CALL_COST
        if self._cost_since_scan > self.taint.size:
            self._cost_since_scan = 0
            self.taint = self.taint if self.taint.any() else None
        return None

    def raise_taint(self, elements: Lanes, size: int, taint: Lanes) -> None:
        np.maximum.at(self.all_taint().view(f"u{size}"), elements, _in_every_byte(taint, size))

    def write_taint(self, elements: Lanes, size: int, taint: Lanes | None) -> None:
        if taint is not None:
            self.all_taint().view(f"u{size}")[elements] = _in_every_byte(taint, size)
        elif self.taint is not None:
            self.taint.view(f"u{size}")[elements] = DECIDED


def _in_every_byte(taint: Lanes, size: int) -> Lanes:
    return taint.astype(f"u{size}") * int.from_bytes(b"\1" * size)
