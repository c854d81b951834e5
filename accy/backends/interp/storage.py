"""Bytes that outlast a launch, each with its mark."""

from __future__ import annotations

from typing import Any

import numpy as np

from accy.backends.interp.marks import DECIDED, UNINITIALIZED
from accy.backends.interp.rounding import Lanes
from accy.ir import Array

_ALIGNMENT = 16
# A call into NumPy takes about as long as a scan of this many marks.
_CALL_COST = 1 << 14


class Storage:
    """`copies` runs of `nbytes` uninitialised bytes, `stride` apart."""

    def __init__(self, nbytes: int, copies: int = 1) -> None:
        self.nbytes = nbytes
        self.stride = nbytes + -nbytes % _ALIGNMENT
        self.data = np.zeros(copies * self.stride, np.uint8)
        marks = np.zeros((copies, self.stride), np.uint8)
        marks[:, :nbytes] = UNINITIALIZED
        # None once no byte has a mark, which saves every access a second look.
        self.marks: Array | None = marks.reshape(-1)
        self._effort = 0

    def upload(self, array: Array) -> None:
        """Fill it from a flat, contiguous array."""
        self.data[: self.nbytes] = array.view(np.uint8)
        self.marks = None

    def download(self, dtype: np.dtype[Any]) -> Array:
        return self.data[: self.nbytes].view(dtype).copy()

    def copy_from(self, source: Storage, at: int, start: int, nbytes: int) -> None:
        """Copy bytes with their marks."""
        to, taken = slice(at, at + nbytes), slice(start, start + nbytes)
        self.data[to] = source.data[taken]
        if source.marks is not None:
            self.all_marks()[to] = source.marks[taken]
        elif self.marks is not None:
            self.marks[to] = DECIDED

    def all_marks(self) -> Array:
        if self.marks is None:
            self.marks = np.zeros_like(self.data)
        return self.marks

    def read_marks(self, elements: Lanes, size: int) -> Lanes | None:
        """The largest mark in each element of `size` bytes, or None if there is none."""
        assert self.marks is not None
        words = self.marks.view(f"u{size}")[elements]
        if np.count_nonzero(words):
            marks = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, size)
            return np.maximum.reduce([marks[..., byte] for byte in range(size)]).astype(np.int64)
        self._effort += 16 * words.size + _CALL_COST
        if self._effort > self.marks.size:
            self._effort = 0
            self.marks = self.marks if self.marks.any() else None
        return None

    def raise_marks(self, elements: Lanes, size: int, marks: Lanes) -> None:
        np.maximum.at(self.all_marks().view(f"u{size}"), elements, _in_every_byte(marks, size))

    def write_marks(self, elements: Lanes, size: int, marks: Lanes | None) -> None:
        if marks is not None:
            self.all_marks().view(f"u{size}")[elements] = _in_every_byte(marks, size)
        elif self.marks is not None:
            self.marks.view(f"u{size}")[elements] = DECIDED


def _in_every_byte(marks: Lanes, size: int) -> Lanes:
    return marks.astype(f"u{size}") * int.from_bytes(b"\1" * size)
