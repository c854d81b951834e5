"""Catching the host as it uses pinned or managed memory that pending work uses too.

The pages of such memory are protected until the host has waited. Touching one raises SIGSEGV,
whose handler in `stub.c` calls this module. That reports any race, and lets the access go on.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import itertools
import mmap
import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from accy.ir import Array
from accy.sanitizer import Ranges, SanitizerError, Use
from fakegpu.driver.heap import Heap, HeapBlock
from fakegpu.emulator.ordering import Timeline, Work, race
from fakegpu.session.callers import Caller, libc

_PAGE = mmap.PAGESIZE
# For each level of protection, what the host may do.
_OPEN, _READ_ONLY, _CLOSED = range(3)
_PROTECTIONS = mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ, 0
_REGISTERED_READ_ONLY = 8
_WATCHER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int
)


class HostWatch:
    """`report` is given each race. The caller holds `lock` for every method."""

    def __init__(
        self,
        heap: Heap,
        timeline: Timeline,
        report: Callable[[SanitizerError], None],
        lock: contextlib.AbstractContextManager[object],
    ) -> None:
        self._heap, self._timeline, self._report, self._lock = heap, timeline, report, lock
        # The level of each page of a block, from the one that has its first byte.
        self._levels: dict[HeapBlock, Array] = {}
        self._watcher = _WATCHER(self._on_fault)
        self._has_started = False
        # Each thread and address that has faulted on a page that was open by then.
        self._retried: set[tuple[int, int]] = set()

    def add(self, work: Work) -> None:
        for storage, uses in work.uses.items():
            if (block := self._heap.on_host(storage)) and not block.flags & _REGISTERED_READ_ONLY:
                levels = _levels(block, uses)
                self._levels[block] = np.maximum(levels, self._levels.get(block, levels))
                self._start()
                _protect(block, self._levels[block])

    def refresh(self) -> None:
        """Watch only the work that is still pending."""
        if self._has_started:
            self.stop()
            for work in self._timeline.pending():
                self.add(work)

    def stop(self) -> None:
        for block, levels in self._levels.items():
            _protect(block, np.zeros_like(levels))
        self._levels = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The emulator uses the same pages as the host does."""
        levels = self._levels
        self.stop()
        try:
            yield
        finally:
            for block, each in levels.items():
                self._levels[block] = each
                _protect(block, each)

    def _start(self) -> None:
        """The program may have installed a handler of its own since the last time."""
        ctypes.CDLL("libcuda.so.1").accy_watch(self._watcher)
        self._retried.clear()
        if not self._has_started:
            self._has_started = True
            atexit.register(self.stop)

    def _on_fault(self, address: int, frames: ctypes.Array[ctypes.c_size_t], count: int) -> bool:
        """Return whether to try the access again."""
        with self._lock:
            # A wide load may start past the end of a block, in its last page.
            block = self._heap.holding(address) or self._heap.holding(address - address % _PAGE)
            if block is None or not block.is_on_host:
                return False
            levels, page = self._levels.get(block), address // _PAGE - block.address // _PAGE
            if levels is None or levels[page] == _OPEN:
                # Another thread has just opened it, unless the program protects it itself.
                attempt = threading.get_native_id(), address
                is_new = attempt not in self._retried
                self._retried.add(attempt)
                return is_new
            # A closed page is first opened to reads, so a second fault shows a write.
            is_write = levels[page] == _READ_ONLY
            levels[page] -= 1
            libc().mprotect(_at(address - address % _PAGE), _at(_PAGE), _PROTECTIONS[levels[page]])
            self._check(block, address - block.address, is_write, Caller.now(frames[:count]))
            return True

    def _check(self, block: HeapBlock, byte: int, is_write: bool, caller: Caller) -> None:
        touched = Ranges(np.array([byte]), np.array([byte + 1]))
        for work in list(self._timeline.pending()):
            for use, ranges in work.uses.get(block.storage, {}).items():
                # A write to what the work also writes was reported at its first fault.
                if is_write == use.is_write or touched.first_common(ranges) is None:
                    continue
                if use.is_atomic and work.is_system_wide:
                    if work.releases and self._timeline.synchronize(work.clock):
                        self.refresh()
                    return
                advice = (
                    f"The host has not waited for it: synchronize {work.stream.name} first "
                    "(cudaStreamSynchronize or cudaDeviceSynchronize)."
                )
                own = Use(caller, "writes" if is_write else "uses", "")
                self._report(race(work, use, "the host", own, byte, advice))
                # One race is reported for the buffer, and not one for each of its pages.
                _protect(block, np.zeros_like(self._levels.pop(block)))
                return


def _levels(block: HeapBlock, uses: Mapping[Use, Ranges]) -> Array:
    """How far to protect each page for one piece of work.

    A system call fails on a protected page, and `read` may rightly fill one half of a buffer while
    the other is being copied. So where a use covers whole pages, only those are protected.
    """
    lead, nbytes = block.address % _PAGE, block.storage.nbytes
    levels = np.zeros(-(-(lead + nbytes) // _PAGE), np.int8)
    is_own = block.kind != "registered"
    for use, (starts, ends) in uses.items():
        starts, ends = starts + lead, ends + lead
        first = -(-starts // _PAGE)
        last = np.where(is_own & (ends == nbytes), levels.size, ends // _PAGE)
        if not (last > first).any():
            first, last = starts // _PAGE, -(-ends // _PAGE)
        edges = np.zeros(levels.size + 1, np.int64)
        np.add.at(edges, first[last > first], 1)
        np.add.at(edges, last[last > first], -1)
        level = _CLOSED if use.is_write else _READ_ONLY
        levels = np.maximum(levels, (edges.cumsum()[:-1] > 0) * np.int8(level))
    # The pages at the ends of registered memory may hold other data of the program's.
    if not is_own:
        levels[0] *= not lead
        levels[-1] *= not (lead + nbytes) % _PAGE
    return levels


def _protect(block: HeapBlock, levels: Array) -> None:
    start = block.address - block.address % _PAGE
    borders = [0, *(np.flatnonzero(np.diff(levels)) + 1).tolist(), levels.size]
    for first, end in itertools.pairwise(borders):
        span = _at(start + first * _PAGE), _at((end - first) * _PAGE)
        libc().mprotect(*span, _PROTECTIONS[levels[first]])


def _at(number: int) -> ctypes.c_size_t:
    return ctypes.c_size_t(number)
