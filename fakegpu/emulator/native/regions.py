"""The memory that native code can reach, and the means to undo what it writes."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from accy.host.memory import lazy_zeros
from accy.ir import WARP, Array, u8
from accy.runtime.host_memory import aligned_empty
from accy.sanitizer import UNINITIALIZED, Storage, Window
from fakegpu.emulator.execution.frames import Context
from fakegpu.emulator.execution.spaces import WINDOWS, Region
from fakegpu.emulator.execution.views import ViewedMemory
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.native.state import BLANK, CHUNK, CHUNK_BITS, PAGE, PAGE_BITS, SAVED, SPACES

Row = dict[str, int]

_KEPT = range(2**16, 2**29)


def address_of(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


def _row(region: Region, space: str, base: int) -> Row:
    allocation = region.memory.allocation
    return {
        "base": WINDOWS[space] + base,
        "nbytes": allocation.storage.nbytes,
        "space": SPACES[space],
        "alignment": min(allocation.alignment, base & -base),
    }


def _storage(region: Region) -> Storage:
    storage = region.memory.allocation.storage
    return storage.whole if isinstance(storage, Window) else storage


def _room(nbytes: int) -> Array:
    """Bytes of any value, on pages that are already mapped if they are few enough to be kept."""
    return aligned_empty(u8, nbytes) if nbytes in _KEPT else lazy_zeros(nbytes, np.uint8)


class Buffer:
    """A storage of global memory. Only one that has a `granule` may be written."""

    def __init__(self, storage: Storage, granule: int | None) -> None:
        self.storage, (self._taint, clean) = storage, storage.raw_taint()
        self._data, self._blank = storage.data[: storage.nbytes], clean ^ UNINITIALIZED
        self.fields = {
            "data": address_of(storage.data),
            "taint": address_of(self._taint),
            "clean": clean * 0x0101_0101_0101_0101,
        }
        self._arrays: dict[str, Array] = {}
        if granule:
            size, cells = storage.nbytes, 8 * (storage.nbytes // granule + 1)
            parts = np.split(_room(cells + 2 * size), [cells, cells + size])
            self._arrays = dict(zip(("shadow", "saved_data", "saved_taint"), parts, strict=True))
            self._arrays["pages"] = lazy_zeros((size >> PAGE_BITS) + 1, PAGE)
            self.fields.update({name: address_of(each) for name, each in self._arrays.items()})
            self.fields["shift"] = granule.bit_length() - 1

    def conflicts_with(self, other: Buffer) -> bool:
        return bool(self._arrays or other._arrays) and np.may_share_memory(self._data, other._data)

    def written(self) -> Iterator[tuple[int, slice]]:
        """The runs of pages that have been written, each with its state."""
        for state in (SAVED, BLANK) if self._arrays else ():
            is_written = np.diff(
                self._arrays["pages"]["state"] == state, prepend=False, append=False
            )
            edges = np.minimum(np.flatnonzero(is_written) << PAGE_BITS, self.storage.nbytes)
            yield from ((state, slice(*ends)) for ends in edges.reshape(-1, 2).tolist())

    def undo(self) -> None:
        for state, run in self.written():
            self._data[run] = self._arrays["saved_data"][run] if state == SAVED else 0
            if self._taint is not None:
                self._taint[run] = (
                    self._arrays["saved_taint"][run] if state == SAVED else self._blank
                )


class GlobalMemory:
    """What all workers share. A buffer is mapped when one of them first reaches it.

    A buffer has a shadow if its name is among `written`, or a store is first to reach it. A store
    to any other starts the run again.
    """

    def __init__(self, context: Context, written: Collection[str], granule: int) -> None:
        self.space = context.spaces.global_
        self._granule, self._lock = granule, threading.Lock()
        self._written = {_storage(x) for x in self.space.regions if x.memory.name in written}
        self.buffers: dict[Storage, Buffer] = {}

    def region_at(self, address: int) -> tuple[Region, int] | None:
        """With its base."""
        slot = bisect.bisect(self.space.bases, address) - 1
        if slot < 0:
            return None
        region, base = self.space.regions[slot], self.space.bases[slot]
        return (region, base) if address - base < region.memory.allocation.storage.nbytes else None

    def row(self, region: Region, base: int, *, is_write: bool) -> Row | None:
        """None if its bytes are also another buffer's, since each has its own shadow and undo."""
        storage, memory = _storage(region), region.memory
        with self._lock:
            if storage not in self.buffers:
                granule = self._granule if is_write or storage in self._written else None
                new = Buffer(storage, granule)
                if any(map(new.conflicts_with, self.buffers.values())):
                    return None
                self.buffers[storage] = new
        covered = address_of(memory.covered) if isinstance(memory, ViewedMemory) else 0
        return {**_row(region, "global", base), **self.buffers[storage].fields, "covered": covered}

    def undo(self) -> None:
        for buffer in self.buffers.values():
            buffer.undo()


class OwnMemory:
    """One worker's shared and local memory, and the kernel's parameters. Shared comes first."""

    def __init__(self, program: Program, context: Context, granule: int) -> None:
        spaces, threads = context.spaces, context.batch.size + -context.batch.size % WARP
        found: list[tuple[str, Region, Any]] = []
        for space in "shared", "local", "param":
            bases = (spaces.addresses[x] for x in program.variables if x.space == space)
            found += [(space, *each) for each in zip(spaces.regions_in(space), bases, strict=True)]
        starts: dict[Storage, int] = {}
        ends = dict.fromkeys(("shared", "local"), 0)
        for space, region, _ in found:
            if space in ends and (storage := region.memory.allocation.storage) not in starts:
                starts[storage] = sum(ends.values())
                ends[space] += storage.stride * (threads if space == "local" else 1)
        self.shared_bytes = ends["shared"]
        self._data, self.taint = np.zeros((2, sum(ends.values())), np.uint8)
        self.shadow = np.zeros(self.shared_bytes // granule, np.int64)
        self._chunks = np.zeros(self.shared_bytes * program.is_asynchronous >> CHUNK_BITS, CHUNK)
        self.rows: list[Row] = []
        for space, region, base in found:
            storage, row = region.memory.allocation.storage, _row(region, space, int(base))
            self.rows.append(row)
            if space == "param":
                row["data"] = address_of(storage.data)
                continue
            start = starts[storage]
            row.update(data=address_of(self._data) + start, taint=address_of(self.taint) + start)
            if space == "local":
                row["stride"] = storage.stride
                continue
            row["shadow"] = address_of(self.shadow) + 8 * start // granule
            row["shift"] = granule.bit_length() - 1
            if self._chunks.size:
                row["chunks"] = address_of(self._chunks) + CHUNK.itemsize * (start >> CHUNK_BITS)
