"""The one way to memory, for the interpreter and the emulator. Every access is checked here.

An index, a value or a mark is a NumPy scalar or an array whose last axis is the lanes of the
`Access`, or has length 1. A vector has its elements on the axis before that.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from accy.backends.interp.atomics import Update, serialize
from accy.backends.interp.marks import UNINITIALIZED
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.shadow import Race, Shadow, Touch
from accy.backends.interp.storage import Storage
from accy.backends.interp.threads import EVENT_MASK, THREAD_SHIFT, Access, Batch
from accy.ir import AccyError, Array
from accy.ir.kernel_ops import AtomicKind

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
    weighs_atomics: bool = False
    alignment: int = 256
    # Whether an uninitialised value may be stored. It keeps its mark, but not where it came from.
    takes_uninitialized: bool = False
    # Whether lanes that store the same bits to one place, in one access, count as one.
    takes_repeats: bool = False


class Memory:
    """A named, typed view of an allocation, for the length of one launch."""

    def __init__(self, name: str, allocation: Allocation, dtype: DTypeLike, start: int = 0) -> None:
        self.name = name
        self.allocation = allocation
        self.dtype = np.dtype(dtype)
        self.start = start
        storage, self._size = allocation.storage, self.dtype.itemsize
        self.count = max(storage.nbytes - start, 0) // self._size
        self._data = storage.data.view(self.dtype)
        self._bases: Array | None = None
        if allocation.owners is not None:
            self._bases = allocation.owners * (storage.stride // self._size) + start // self._size
        self._views: dict[np.dtype[Any], Memory] = {self.dtype: self}

    @staticmethod
    def of(
        name: str, storage: Storage, dtype: DTypeLike = np.uint8, *, read_only: bool = False
    ) -> Memory:
        """Global memory. What the launch never writes can have no race, and needs no shadow."""
        shadow = None if read_only else Shadow(storage.data.size, None)
        return Memory(name, Allocation(storage, shadow), dtype)

    @staticmethod
    def shared(name: str, nbytes: int, batch: Batch, dtype: DTypeLike = np.uint8) -> Memory:
        storage = Storage(nbytes, batch.block_count)
        shadow = Shadow(storage.data.size, batch) if batch.grid.block_threads > 1 else None
        return Memory(name, Allocation(storage, shadow, batch.block_of), dtype)

    @staticmethod
    def private(name: str, nbytes: int, batch: Batch, dtype: DTypeLike = np.uint8) -> Memory:
        return Memory(name, Allocation(Storage(nbytes, batch.size), None, batch.lanes), dtype)

    def renamed(self, name: str) -> Memory:
        other = copy.copy(self)
        other.name, other._views = name, {self.dtype: other}
        return other

    def view(self, dtype: DTypeLike) -> Memory:
        dtype = np.dtype(dtype)
        if dtype not in self._views:
            self._views[dtype] = Memory(self.name, self.allocation, dtype, self.start)
        return self._views[dtype]

    def index_of(self, who: Access, offset: Lanes, count: int = 1) -> Lanes:
        """The index at a byte offset, where `count` elements must be aligned as a whole."""
        self._require_multiple(who, offset, count * self._size)
        return offset >> (self._size.bit_length() - 1)

    def require_aligned(
        self, who: Access, index: Lanes, nbytes: int, is_on: Lanes | None = None
    ) -> None:
        self._require_multiple(who, index.astype(np.int64) * self._size, nbytes, is_on)

    def load(
        self, who: Access, index: Lanes, count: int = 0, *, has_copies: bool = False
    ) -> tuple[Lanes, Lanes | None]:
        """The values and their marks. With a `count`, a vector of that many adjacent elements.

        With `has_copies`, the first lane of a block that reads a place stands for all that do.
        """
        elements = self._locate(who, index, count, "reads")
        if shadow := self.allocation.shadow:
            kept = _first_readers(who, index) if has_copies else None
            self._record(shadow.read, who, elements, "reads", kept)
        return self._data.take(elements), self._marks(who, elements)

    def store(
        self,
        who: Access,
        index: Lanes,
        values: Lanes,
        marks: Lanes | None = None,
        count: int = 0,
        *,
        may_be_padding: bool = False,
    ) -> None:
        elements = self._locate(who, index, count, "writes")
        if marks is not None and (may_be_padding or self.allocation.takes_uninitialized):
            marks = np.minimum(marks, UNINITIALIZED)
        else:
            self._require_initialized(who, elements, marks)
        if shadow := self.allocation.shadow:
            writers, places = who, elements
            if self.allocation.takes_repeats:
                writers, places = _without_repeats(who, elements, values)
            self._record(shadow.write, writers, places, "writes")
        if elements.shape != values.shape:
            elements, values = np.broadcast_arrays(elements, values)
        if marks is not None:
            elements, values, marks = np.broadcast_arrays(elements, values, marks)
        self._put(elements, values, marks)

    def atomic_load(self, who: Access, index: Lanes) -> tuple[Lanes, Lanes | None]:
        verb = "atomically reads"
        elements = np.broadcast_to(self._locate(who, index, 0, verb), who.lanes.shape)
        if shadow := self.allocation.shadow:
            self._record(shadow.atomic_read, who, elements, verb, self.allocation.weighs_atomics)
        return self._data.take(elements), self._marks(who, elements)

    def atomic(
        self,
        who: Access,
        kind: AtomicKind | Update,
        index: Lanes,
        values: Lanes,
        expected: Lanes | None = None,
        marks: Lanes | None = None,
        is_ticket: bool = False,
    ) -> tuple[Array, Array | None]:
        """Update elements in order of lane, and give what each update found, with its marks.

        `kind` may be a function from what is held and the value to what is stored.
        """
        verb = "atomically updates"
        elements = np.broadcast_to(self._locate(who, index, 0, verb), who.lanes.shape)
        found_marks = self._marks(who, elements)
        self._require_initialized(who, elements, marks)
        if kind != "exchange":
            who.require_initialized(found_marks, verb)
        order = np.argsort(elements, kind="stable")

        def in_order(x: Lanes | None) -> Any:
            return None if x is None else np.broadcast_to(x, order.shape)[order]

        elements = elements[order]
        is_first = np.append(True, elements[1:] != elements[:-1])
        starts = np.maximum.accumulate(np.where(is_first, np.arange(len(order)), 0))
        if shadow := self.allocation.shadow:
            ordered, weigh = who._replace(lanes=who.lanes[order]), self.allocation.weighs_atomics
            self._record(shadow.update, ordered, elements, verb, starts, weigh, is_ticket)
        held = self._data[elements]
        left = serialize(kind, held, in_order(values), in_order(expected), starts)
        found = np.empty_like(held)
        found[order] = np.where(is_first, held, np.roll(left, 1))
        is_last = np.roll(is_first, -1)
        left_marks = np.zeros(len(order), np.int64)
        if found_marks is not None:
            found_marks[order[~is_first & (in_order(found_marks) >= UNINITIALIZED)]] = 0
            left_marks = left_marks if kind == "exchange" else in_order(found_marks)
        if marks is not None:
            np.maximum.at(left_marks, starts, in_order(marks))
        left_marks = left_marks[is_first]
        self._put(elements[is_last], left[is_last], left_marks if left_marks.any() else None)
        return found, found_marks

    def confine(self, who: Access, index: Lanes, is_update: bool) -> None:
        """The atomic access just made has a block's scope, so it races with other blocks'."""
        if shadow := self.allocation.shadow:
            verb = "atomically updates" if is_update else "atomically reads"
            self._record(shadow.confine, who, self._locate(who, index, 0, verb), verb, is_update)

    def peek(self, who: Access, index: Lanes) -> Lanes:
        """The values, with no record of the access."""
        return self._data.take(self._locate(who, index, 0, "reads"))

    def mark(self, who: Access, index: Lanes, marks: Lanes | None) -> None:
        """Raise the marks of elements, with no record of the access."""
        if marks is not None and np.count_nonzero(marks):
            elements, marks = np.broadcast_arrays(self._locate(who, index, 0, "writes"), marks)
            self.allocation.storage.raise_marks(elements, self._size, marks)

    def start_copy(
        self, who: Access, index: Lanes, values: Lanes, marks: Lanes | None, count: int
    ) -> Array:
        """Like `store`, but any access is a race until `finish_copy` gets what this returns."""
        verb = "copies asynchronously to"
        elements = self._locate(who, index, count, verb)
        elements, values = np.broadcast_arrays(elements, values, who.lanes)[:2]
        if self.allocation.shadow is None:
            self.allocation.shadow = Shadow(self.allocation.storage.data.size, who.batch)
        self._record(self.allocation.shadow.start_copy, who, elements, verb)
        self._put(elements, values, None if marks is None else np.minimum(marks, UNINITIALIZED))
        return elements

    def finish_copy(self, who: Access, elements: Array) -> None:
        assert self.allocation.shadow
        self._record(self.allocation.shadow.finish_copy, who, elements, "copies asynchronously to")

    def finish_reading(self, who: Access, index: Lanes, count: int, since: int) -> None:
        """The end of a copy's reading, which began before the time `since`."""
        if shadow := self.allocation.shadow:
            verb = "copies asynchronously from"
            elements = self._locate(who, index, count, verb)
            try:
                shadow.require_unwritten(Touch(who, elements, self._size, since - 1))
            except Race as race:
                raise self._race(who, verb, race) from None
            self._record(shadow.read, who, elements, verb)

    def _locate(self, who: Access, index: Lanes, count: int, verb: str) -> Lanes:
        """Where the elements lie in the storage, once they are known to be in bounds."""
        elements = index.astype(np.int64)
        # Seen as unsigned, a negative index is a huge one.
        highest = elements.view(np.uint64).max() if elements.ndim else int(elements) % 2**64
        if highest > self.count - (count or 1):
            raise self._out_of_bounds(who, index, count or 1, verb)
        if self._bases is not None:
            elements = elements + who.pick(self._bases)
        return elements + _STEPS[:count] if count else elements

    def _put(self, elements: Lanes, values: Lanes, marks: Lanes | None) -> None:
        allocation = self.allocation
        if allocation.is_watched:
            allocation.version += self._data[elements].tobytes() != values.tobytes()
        self._data[elements] = values
        allocation.storage.write_marks(elements, self._size, marks)

    def _marks(self, who: Access, elements: Lanes) -> Lanes | None:
        storage = self.allocation.storage
        marks = None if storage.marks is None else storage.read_marks(elements, self._size)
        if marks is None:
            return None
        origin = who.batch.grid.event(who.site, "reads", self.name) << THREAD_SHIFT
        index = self._index(elements * self._size) & EVENT_MASK
        return np.where(marks == UNINITIALIZED, origin | index, marks)

    def _index(self, byte: Lanes) -> Lanes:
        return (byte % self.allocation.storage.stride - self.start) // self._size

    def _record(self, note: Any, who: Access, elements: Lanes, verb: str, *more: Any) -> None:
        event = who.batch.grid.event(who.site, verb, self.name)
        try:
            note(Touch(who, elements, self._size, event), *more)
        except Race as race:
            raise self._race(who, verb, race) from None

    def _race(self, who: Access, verb: str, race: Race) -> AccyError:
        grid = who.batch.grid
        name = grid.events[race.earlier & EVENT_MASK].buffer
        other = grid.describe(race.earlier, "it" if name == self.name else f"it, as {name},")
        deed = f"{verb} {self.name}[{self._index(race.byte)}]"
        return who.fault("race", race.lane, deed, f", in a race: {other}. {race.cure}")

    def _require_initialized(self, who: Access, elements: Lanes, marks: Lanes | None) -> None:
        if marks is not None and np.any(marks >= UNINITIALIZED):
            _, element = who.first(marks >= UNINITIALIZED, elements)
            target = f"{self.name}[{self._index(element * self._size)}]"
            who.require_initialized(marks, f"stores to {target}")

    def _require_multiple(
        self, who: Access, offset: Lanes, nbytes: int, is_on: Lanes | None = None
    ) -> None:
        excess = (offset + self.start) & (nbytes - 1)
        if self.allocation.alignment < nbytes:
            excess = excess | self.allocation.alignment
        excess = excess if is_on is None else excess * is_on
        if np.count_nonzero(excess):
            lane, byte = who.first(excess != 0, offset)
            deed = f"accesses {nbytes} bytes from {self.name}[{byte // self._size}]"
            detail = f", but byte {byte + self.start} is not aligned to {nbytes}."
            if self.allocation.alignment < nbytes:
                detail = f", but it is declared with align={self.allocation.alignment}."
            raise who.fault("misaligned", lane, deed, detail)

    def _out_of_bounds(self, who: Access, index: Lanes, count: int, verb: str) -> AccyError:
        lane, first = who.first((index < 0) | (index > self.count - count), index)
        deed = f"{verb} {self.name}[{first if first < 0 else max(first, self.count)}]"
        detail = f", out of bounds: it has {self.count} elements of {self._size} bytes."
        return who.fault("out_of_bounds", lane, deed, detail)


def _first_readers(who: Access, index: Lanes) -> Array:
    places = index * who.batch.block_count + who.pick(who.batch.block_of)
    return np.sort(np.unique(places, return_index=True)[1])


def _without_repeats(who: Access, elements: Array, values: Lanes) -> tuple[Access, Array]:
    """A store, less each lane that does just what the first lane at its place does.

    Sums that were made in different orders may be different NaNs, so all of those are alike.
    """
    places, values = map(np.atleast_2d, np.broadcast_arrays(elements, values))
    _, firsts, which = np.unique(places[0], return_index=True, return_inverse=True)
    if values.itemsize > 1:
        values = np.where(
            np.isnan(values.view(f"f{values.itemsize}")), ~values.dtype.type(0), values
        )
    is_kept = (values != values[:, firsts[which]]).any(axis=0)
    is_kept[firsts] = True
    return who._replace(lanes=who.lanes[is_kept]), elements[..., is_kept]
