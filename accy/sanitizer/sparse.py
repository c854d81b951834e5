"""Buffers that may be larger than memory, and the pages of them that one run touches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from accy.arithmetic import Lanes
from accy.host.memory import LAZY_BYTES, lazy_zeros
from accy.ir import Array
from accy.sanitizer.storage import Storage
from accy.sanitizer.taint import DECIDED, UNINITIALIZED

PAGE = 4096
# The most that one run may touch of a buffer. Its shadow reserves addresses in proportion.
_WINDOW_BYTES = 2**34


def new_storage(nbytes: int) -> Storage:
    """Uninitialised bytes. If they are many, each page takes memory only once it is written."""
    if nbytes < LAZY_BYTES:
        return Storage(nbytes)
    storage = SparseStorage(lazy_zeros(nbytes + -nbytes % PAGE, np.uint8), nbytes, is_own=True)
    storage.mark_uninitialized()
    return storage


def storage_over(data: Array, nbytes: int) -> Storage:
    """Initialised storage in bytes that are someone else's. `data` is padded to 16 bytes."""
    storage = Storage(0) if nbytes < LAZY_BYTES else SparseStorage(data, nbytes)
    storage.nbytes, storage.stride, storage.data, storage.taint = nbytes, data.size, data, None
    return storage


class SparseStorage(Storage):
    """A kernel reaches it only through a `Window`."""

    def __init__(self, data: Array, nbytes: int, *, is_own: bool = False) -> None:
        self._is_own = is_own
        self.nbytes, self.stride, self.data, self.taint = nbytes, data.size, data, None
        # The taint XOR `UNINITIALIZED`, so that a page of zeros is one that was never written.
        self._flipped: Array | None = None

    def clear(self) -> None:
        if self._is_own:
            self.data, self._flipped = lazy_zeros(self.stride, np.uint8), None
        else:
            super().clear()

    def mark_uninitialized(self) -> None:
        self._flipped = lazy_zeros(self.nbytes, np.uint8)

    def raw_taint(self) -> tuple[Array | None, int]:
        return self._flipped, DECIDED ^ UNINITIALIZED

    def mark_written(self, start: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        if self._flipped is not None:
            view = np.ndarray(shape, np.uint8, self._flipped, start, strides)
            view[...] = DECIDED ^ UNINITIALIZED

    def taint_of(self, span: slice) -> Array | None:
        return None if self._flipped is None else self._flipped[span] ^ UNINITIALIZED

    def set_taint(self, span: slice, taint: Array | None) -> None:
        if taint is None and span.stop - span.start >= self.nbytes:
            self._flipped = None
        elif self._flipped is not None:
            self._flipped[span] = (DECIDED if taint is None else taint) ^ UNINITIALIZED
        elif taint is not None and taint.any():
            self._flipped = np.full(self.nbytes, DECIDED ^ UNINITIALIZED, np.uint8)
            self.set_taint(span, taint)


class Window(Storage):
    """Copies of the `pages` of `whole` that a run has touched, packed in the order of first touch.

    So the run's taint and shadow grow with what it touches, and dropping the window undoes it.
    """

    def __init__(self, whole: SparseStorage) -> None:
        self.whole, self.nbytes = whole, whole.nbytes
        self.stride = min(whole.nbytes + -whole.nbytes % PAGE, _WINDOW_BYTES)
        self.data, self.taint = lazy_zeros(self.stride, np.uint8), None
        self._cost_since_scan = 0
        self.pages: list[int] = []
        # For each page of the whole, its place here counting from 1, or 0.
        self._places = lazy_zeros(-(-whole.nbytes // PAGE), np.int64)

    def place(self, elements: Lanes, size: int) -> Lanes:
        """Where the whole's elements of `size` bytes lie here."""
        pages, within = np.divmod(elements, PAGE // size)
        places = self._places[pages]
        if not places.all():
            for page in np.unique(np.extract(places == 0, pages)).tolist():
                if len(self.pages) * PAGE == self.stride:
                    raise MemoryError(f"it touches over {_WINDOW_BYTES >> 30} GiB of one buffer")
                self.copy_from(self.whole, len(self.pages) * PAGE, page * PAGE, self._length(page))
                self.pages.append(page)
                self._places[page] = len(self.pages)
            places = self._places[pages]
        return (places - 1) * (PAGE // size) + within

    def byte_of_whole(self, byte: Lanes) -> Lanes:
        return np.take(self.pages, byte // PAGE) * PAGE + byte % PAGE

    def commit(self) -> None:
        """Exchange contents with the whole, which leaves here what it held before the run."""
        spare = Storage(PAGE)
        for place, page in enumerate(self.pages):
            length = self._length(page)
            spare.copy_from(self.whole, 0, page * PAGE, length)
            self.whole.copy_from(self, page * PAGE, place * PAGE, length)
            self.copy_from(spare, place * PAGE, 0, length)

    def _length(self, page: int) -> int:
        return min(PAGE, self.nbytes - page * PAGE)
