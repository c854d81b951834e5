"""Memory as a kernel sees it. Each access moves the data and calls the `checks`.

An index, a value or a taint is a NumPy scalar or an array whose last axis is the lanes of the
`Access`, or has length 1. A vector has its elements on the axis before that.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from accy.arithmetic import Function, Lanes, Update, serialize
from accy.ir import Array
from accy.ir.kernel_ops import AtomicKind
from accy.sanitizer.access_log import AccessLog, Use
from accy.sanitizer.async_shadow import AsyncShadow
from accy.sanitizer.checks import asynchrony, bounds, initialization, races
from accy.sanitizer.checks.asynchrony import Operation
from accy.sanitizer.clocks import Agent
from accy.sanitizer.shadow import Footprint, Shadow
from accy.sanitizer.sparse import SparseStorage, Window
from accy.sanitizer.storage import Storage
from accy.sanitizer.taint import UNINITIALIZED, merge
from accy.sanitizer.threads import Access, Batch
from accy.sanitizer.waits import Bytes

# Where the elements of a vector lie, from its first.
_STEPS = np.arange(256)[:, None]


@dataclass
class Allocation:
    """What all views of a memory share. `owners` has the copy that each lane of a batch sees."""

    storage: Storage
    shadow: Shadow | None
    owners: Array | None = None
    # While it is watched, `version` goes up with each access that changes the contents.
    is_watched: bool = False
    version: int = 0
    # Whether to find out if the order of atomics is left to chance.
    tracks_contention: bool = False
    alignment: int = 256
    # Whether an uninitialised value may be stored. It stays tainted, but loses its origin.
    takes_uninitialized: bool = False
    # Whether lanes that store to one place in one access hold replicas, and so count as one.
    takes_replicas: bool = False
    # Whether the async proxy may use what a thread's copy wrote, with no proxy fence between.
    takes_unfenced_copies: bool = False
    # In shared and local memory, the hash that each byte was stored with, or 0.
    hashes: Array | None = None
    # The same bytes, with a shadow that sees only volatile accesses.
    volatile: Allocation | None = None
    asynchronous: AsyncShadow | None = None
    # For the first word of each tensor map: the stamp of each thread that acquired it, and when.
    acquired_maps: dict[int, dict[int, int]] = field(default_factory=dict)
    # Where accesses are noted, if the launch is to be compared with others.
    log: AccessLog | None = None


class Memory:
    """A named, typed view of an allocation, for the length of one launch."""

    def __init__(self, name: str, allocation: Allocation, dtype: DTypeLike, start: int = 0) -> None:
        self.name = name
        self.allocation = allocation
        self.dtype = np.dtype(dtype)
        # The byte of the allocation that indices count from, and the one that reports count from.
        self.start = self.origin = start
        self.itemsize = size = self.dtype.itemsize
        storage = allocation.storage
        self.count = max(storage.nbytes - start, 0) // size
        self._data = storage.data.view(self.dtype)
        self._window = storage if isinstance(storage, Window) else None
        self._bases: Array | None = None
        self._set_owners(allocation.owners)
        self._views: dict[np.dtype[Any], Memory] = {self.dtype: self}

    @staticmethod
    def of(
        name: str, storage: Storage, dtype: DTypeLike = np.uint8, *, read_only: bool = False
    ) -> Memory:
        """Global memory. What the launch never writes can have no race, and needs no shadow."""
        if isinstance(storage, SparseStorage):
            storage = Window(storage)
        shadow = None if read_only else Shadow(storage.data.size, None)
        return Memory(name, Allocation(storage, shadow), dtype)

    @staticmethod
    def shared(name: str, nbytes: int, batch: Batch, dtype: DTypeLike = np.uint8) -> Memory:
        storage = Storage(nbytes, batch.block_count)
        can_race = batch.grid.block_threads > 1 or batch.grid.has_clocks
        shadow = Shadow(storage.data.size, batch) if can_race else None
        return Memory(name, Allocation(storage, shadow, batch.block_of), dtype)

    @staticmethod
    def private(name: str, nbytes: int, batch: Batch, dtype: DTypeLike = np.uint8) -> Memory:
        return Memory(name, Allocation(Storage(nbytes, batch.size), None, batch.lanes), dtype)

    def renamed(self, name: str) -> Memory:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other.name, other._views = name, {self.dtype: other}
        return other

    def of_blocks(self, owners: Array) -> Memory:
        """Shared memory as lanes see it who each reach that of the block in `owners`."""
        other = self.renamed(self.name)
        other._set_owners(owners)
        return other

    def view(self, dtype: DTypeLike) -> Memory:
        dtype = np.dtype(dtype)
        if dtype not in self._views:
            self._views[dtype] = Memory(self.name, self.allocation, dtype, self.start)
            self._views[dtype].origin = self.origin
            if self.owners is not self.allocation.owners:
                self._views[dtype]._set_owners(self.owners)
        return self._views[dtype]

    def index_of(self, who: Access, offset: Lanes, count: int = 1) -> Lanes:
        """The index at a byte offset, where `count` elements must be aligned as a whole."""
        bounds.require_aligned(self, who, offset, count * self.itemsize, None)
        return offset >> (self.itemsize.bit_length() - 1)

    def require_aligned(
        self, who: Access, index: Lanes, nbytes: int, is_on: Lanes | None = None
    ) -> None:
        bounds.require_aligned(self, who, index.astype(np.int64) * self.itemsize, nbytes, is_on)

    def load(self, who: Access, index: Lanes, count: int = 0) -> tuple[Lanes, Lanes | None]:
        """Return values and their taint. With a `count`, load that many adjacent elements."""
        elements = self._locate(who, index, count, "reads")
        taint = initialization.on_load(self, who, elements)
        if self.allocation.shadow and (racy := races.on_load(self, who, elements)) is not None:
            taint = merge(taint, racy)
        if who.batch.clocks and who.batch.clocks.has_narrow_releases:
            asynchrony.require_cluster_scope(self, who, elements)
        return self._data.take(elements), taint

    def store(
        self,
        who: Access,
        index: Lanes,
        values: Lanes,
        taint: Lanes | None = None,
        count: int = 0,
        *,
        may_be_padding: bool = False,
        hashes: Array | None = None,
    ) -> None:
        """Equal `hashes` mean that values were computed in the same way from the same data."""
        elements = self._locate(who, index, count, "writes")
        if may_be_padding or self.allocation.takes_uninitialized:
            taint = initialization.on_copy(who, taint)
        else:
            taint = initialization.on_store(self, who, elements, taint)
        races.on_store(self, who, elements, hashes)
        who.batch.finish_loads(who.lanes)
        if elements.shape != values.shape:
            elements, values = np.broadcast_arrays(elements, values)
        if taint is not None:
            elements, values, taint = np.broadcast_arrays(elements, values, taint)
        self._put(who, elements, values, taint, hashes)

    def hashes(self, who: Access, index: Lanes, count: int) -> Array:
        """A row for each of `count` elements: the hash that it was stored with, or of its place."""
        elements = self._locate(who, index, count, "reads")
        is_global = self.allocation.owners is None
        home = (
            id(self.allocation.storage) if is_global else hash((self.name, who.batch.first_block))
        )
        places: Array = (elements * self.itemsize ^ home << 32 & (1 << 63) - 1).astype(np.uint64)
        if self.allocation.hashes is None:
            return places
        stored = self.allocation.hashes.reshape(-1, self.itemsize)[elements]
        return np.where(stored.all(axis=-1), stored.sum(axis=-1), places)

    def atomic_load(self, who: Access, index: Lanes) -> tuple[Lanes, Lanes | None]:
        verb = "atomically reads"
        elements = np.broadcast_to(self._locate(who, index, 0, verb), who.lanes.shape)
        races.record(self, who, elements, verb, "atomic_read", self.allocation.tracks_contention)
        return self._data.take(elements), initialization.on_load(self, who, elements)

    def atomic(
        self,
        who: Access,
        kind: AtomicKind | Update,
        index: Lanes,
        values: Lanes,
        expected: Lanes | None = None,
        taint: Lanes | None = None,
        is_ticket: bool = False,
    ) -> tuple[Array, Array | None]:
        """Update elements in lane order, and return the old values and their taint.

        `kind` may be a function from the old value and the operand to the new value.
        """
        verb = "atomically updates"
        elements = np.broadcast_to(self._locate(who, index, 0, verb), who.lanes.shape)
        found_taint = initialization.on_load(self, who, elements)
        taint = initialization.on_store(self, who, elements, taint)
        if kind != "exchange":
            found_taint = initialization.require_initialized(who, found_taint, verb)
        who.batch.finish_loads(who.lanes)
        order = np.argsort(elements, kind="stable")

        def in_order(x: Lanes | None) -> Any:
            return None if x is None else np.broadcast_to(x, order.shape)[order]

        elements = elements[order]
        is_first = np.append(True, elements[1:] != elements[:-1])
        starts = np.maximum.accumulate(np.where(is_first, np.arange(len(order)), 0))
        ordered, tracks = who._replace(lanes=who.lanes[order]), self.allocation.tracks_contention
        races.record(self, ordered, elements, verb, "update", starts, tracks, is_ticket)
        held = self._data[elements]
        left = serialize(kind, held, in_order(values), in_order(expected), starts)
        found = np.empty_like(held)
        found[order] = np.where(is_first, held, np.roll(left, 1))
        is_last = np.roll(is_first, -1)
        left_taint = np.zeros(len(order), np.int64)
        if found_taint is not None:
            found_taint[order[~is_first & (in_order(found_taint) >= UNINITIALIZED)]] = 0
            left_taint = left_taint if kind == "exchange" else in_order(found_taint)
        if taint is not None:
            np.maximum.at(left_taint, starts, in_order(taint))
        left_taint = left_taint[is_first]
        self._put(who, elements[is_last], left[is_last], left_taint if left_taint.any() else None)
        return found, found_taint

    def confine(self, who: Access, index: Lanes, is_update: bool) -> None:
        """Limit the atomic access just made to its block, so that it races with other blocks."""
        verb = "atomically updates" if is_update else "atomically reads"
        races.record(self, who, self._locate(who, index, 0, verb), verb, "confine", is_update)

    def volatile(self) -> Memory:
        """A view that checks volatile accesses against each other, as if they were plain.

        Such code assumes that a warp runs in lockstep, and the view grants that. It still races
        with other warps, and when lanes update one element at once.
        """
        own, view = self.allocation, self.renamed(self.name)
        if own.volatile is None:
            shadow = own.shadow and Shadow(own.shadow.nbytes, own.shadow.home, warps_in_step=True)
            own.volatile = Allocation(own.storage, shadow, own.owners)
        view.allocation = own.volatile
        return view

    def note_volatile_store(self, who: Access, index: Lanes, is_update: bool) -> None:
        """Volatile stores race with each other only if they are part of a read-modify-write."""
        elements = np.broadcast_to(self._locate(who, index, 0, "writes"), who.lanes.shape)
        if is_update:
            races.record(self, who, elements, "updates, not atomically,", "write")
        else:
            alone = np.arange(len(elements))
            races.record(self, who, elements, "writes", "update", alone, False, False)

    def require_constant(self, who: Access, index: Lanes, count: int) -> None:
        """The load just made went through the read-only cache, which does not see stores."""
        if self.allocation.shadow:
            elements = self._locate(who, index, count, "reads")
            races.record(self, who, elements, "reads", "require_constant")

    def peek(self, who: Access, index: Lanes) -> Lanes:
        """Read values without recording an access."""
        return self._data.take(self._locate(who, index, 0, "reads"))

    def bytes_at(self, who: Access, offsets: Lanes, nbytes: int) -> Bytes:
        """What an access of `nbytes` at byte offsets would touch. It is not made, or checked."""
        offsets, storage = offsets + self.start, self.allocation.storage
        is_inside = (offsets >= self.start) & (offsets <= storage.nbytes - nbytes)
        if self.owners is not None:
            offsets = offsets + who.pick(self.owners) * storage.stride
        offsets, is_inside = np.broadcast_arrays(offsets, is_inside)
        # A misaligned access would be a fault, so these runs do not overlap.
        at = np.add.outer(np.unique(offsets[is_inside] & -nbytes), np.arange(nbytes)).ravel()
        at = np.sort(self._window.place(at, 1)) if self._window else at
        return Bytes(self.allocation, at)

    def add_taint(self, who: Access, index: Lanes, taint: Lanes | None) -> None:
        """Raise the taint of elements without recording an access."""
        if taint is not None and np.count_nonzero(taint):
            elements, taint = np.broadcast_arrays(self._locate(who, index, 0, "writes"), taint)
            self.allocation.storage.raise_taint(elements, self.itemsize, taint)

    def start_copy(
        self, who: Access, index: Lanes, values: Lanes, taint: Lanes | None, count: int
    ) -> Array:
        """Like `store`, but any access is a race until the result is passed to `finish_copy`."""
        verb = "copies asynchronously to"
        elements = self._locate(who, index, count, verb)
        elements, values = np.broadcast_arrays(elements, values, who.lanes)[:2]
        if self.allocation.shadow is None:
            self.allocation.shadow = Shadow(self.allocation.storage.data.size, who.batch)
        races.record(self, who, elements, verb, "start_copy")
        self._put(who, elements, values, initialization.on_copy(who, taint))
        return elements

    def finish_copy(self, who: Access, elements: Array) -> None:
        races.record(self, who, elements, "copies asynchronously to", "finish_copy")

    def finish_reading(self, who: Access, index: Lanes, count: int, since: int) -> None:
        """End a copy from these elements, which must not have changed from the time `since`."""
        verb = "copies asynchronously from"
        elements = self._locate(who, index, count, verb)
        races.record(self, who, elements, verb, "require_unwritten", since)
        races.record(self, who, elements, verb, "read")

    def hand_over_copy(self, who: Access, elements: Array, agent: Agent) -> None:
        """A finished copy of one block's lanes also counts as a write by `agent`."""
        event = who.batch.grid.event(who.site, "copies asynchronously to", self.name)
        asynchrony.add(self, Footprint(who, elements, self.itemsize, event), "write", agent)

    def take_back_copy(self, who: Access, elements: Array, before: int) -> None:
        """The lanes have waited for a copy that they handed over `before` that time."""
        assert self.allocation.asynchronous
        self.allocation.asynchronous.forget_write(
            Footprint(who, elements, self.itemsize, 0), before
        )

    def read_async(
        self, operation: Operation, starts: Array, run: int
    ) -> tuple[Array, Array | None]:
        """An agent loads `run` aligned elements from each of `starts`: a row for each, with taint.

        `starts` has a row for each lane of the operation, or one for them all.
        """
        who = operation.who._replace(lanes=operation.who.lanes[:1])
        if not starts.size:
            return np.zeros((0, run), self.dtype), None
        elements = self._locate(who, starts.ravel(), run, operation.verb).T
        runs = elements[:, 0].reshape(starts.shape).T // run
        asynchrony.on_access(self, operation, runs, run * self.itemsize, "read")
        return self._data.take(elements), initialization.on_load(self, who, elements)

    def write_async(
        self,
        operation: Operation,
        starts: Array,
        values: Array,
        taint: Array | None,
        reduction: Function | None = None,
    ) -> None:
        """The reverse of `read_async`, for one lane. A `reduction` updates elements atomically."""
        who, run = operation.who, values.shape[1]
        if not starts.size:
            return
        elements = self._locate(who, starts.ravel(), run, operation.verb).T
        runs, size = elements[:, :1] // run, run * self.itemsize
        asynchrony.on_access(self, operation, runs, size, "update" if reduction else "write")
        if reduction:
            held = initialization.on_load(self, who, elements)
            taint = merge(taint, initialization.require_initialized(who, held, "updates"))
            values = reduction(self._data.take(elements), values)
        if self.owners is None or reduction:
            taint = initialization.on_store(self, who, elements, taint)
        self._put(who, elements, values, initialization.on_copy(who, taint))

    def use_mbarrier(self, who: Access, index: Lanes) -> Array:
        """Read each lane's element, as a use that must follow its `mbarrier.init`."""
        elements = np.broadcast_to(self._locate(who, index, 0, asynchrony.USES), who.lanes.shape)
        asynchrony.on_mbarrier_use(self, who, elements)
        return self._data.take(elements)

    def acquire_tensor_map(self, who: Access, index: Lanes, count: int) -> None:
        asynchrony.on_map_acquire(self, who, self._locate(who, index, count, "acquires"))

    def load_tensor_map(self, who: Access, index: Lanes, count: int) -> tuple[Lanes, Lanes | None]:
        loaded = self.load(who, index, count)
        asynchrony.on_map_use(self, who, self._locate(who, index, count, "reads"))
        return loaded

    def index_at(self, byte: Lanes) -> Lanes:
        """The index that reports give for a byte of the storage."""
        if self._window:
            return (self._window.byte_of_whole(byte) - self.origin) // self.itemsize
        return (byte % self.allocation.storage.stride - self.origin) // self.itemsize

    def _set_owners(self, owners: Array | None) -> None:
        self.owners, size = owners, self.itemsize
        if owners is not None:
            self._bases = owners * (self.allocation.storage.stride // size) + self.start // size

    def _locate(self, who: Access, index: Lanes, count: int, verb: str) -> Lanes:
        """Check the bounds, and return where the elements lie in the storage."""
        elements = bounds.require_inside(self, who, index, count or 1, verb)
        if log := self.allocation.log:
            use = Use(who.site, verb, self.name, self.itemsize, self.origin)
            log.add(who, use, elements, count or 1)
        if self._bases is not None:
            elements = elements + who.pick(self._bases)
        if count:
            elements = elements + _STEPS[:count]
        return self._window.place(elements, self.itemsize) if self._window else elements

    def _put(
        self,
        who: Access,
        elements: Lanes,
        values: Lanes,
        taint: Lanes | None,
        hashes: Array | None = None,
    ) -> None:
        allocation = self.allocation
        if allocation.owners is None:
            who.batch.grid.checker.before_write(allocation.storage)
        elif hashes is not None or allocation.hashes is not None:
            if allocation.hashes is None:
                allocation.hashes = np.zeros(allocation.storage.data.size, np.uint64)
            by_byte = 0 if hashes is None else hashes[..., None]
            allocation.hashes.reshape(-1, self.itemsize)[elements] = by_byte
        if allocation.is_watched:
            allocation.version += self._data[elements].tobytes() != values.tobytes()
        self._data[elements] = values
        allocation.storage.write_taint(elements, self.itemsize, taint)
