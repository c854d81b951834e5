"""Shadow state: the accesses that each cell of a memory has had, and the races among them."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from accy.host.memory import LAZY_BYTES, lazy_zeros
from accy.ir import Array
from accy.sanitizer.happens_before import NOTHING
from accy.sanitizer.threads import EVENT_MASK, THREAD_SHIFT, Access, Batch

# Flipping a stamp's thread makes the lowest thread the largest, and so 0 can mean "none".
_FLIPS = (0, (2**31 - 1) << THREAD_SHIFT)
_LOG_LIMIT = 1 << 22
_HISTORY_LIMIT = 1 << 20
_ENTRY_COST = 64
UNORDERED = "Nothing orders the two: put a barrier, or fences and an atomic, between them."
_UNFINISHED = "The copy is unfinished: commit it and wait for it first."
_NOT_COHERENT = "The read-only cache does not see that: drop the __ldg or the __restrict__."
_OUT_OF_SCOPE = "One of the two is atomic only within its block: give it the device's scope."


class Races(NamedTuple):
    """Accesses by `lanes` to the cells at `bytes` that are not ordered after those `earlier`.

    `verdict` is "fault", "same value" for stores that agree, or "racy load" if one side is `load`.
    """

    bytes: Array
    lanes: Array
    earlier: Array
    verdict: str = "fault"
    advice: str = UNORDERED
    load: Footprint | None = None


class Footprint(NamedTuple):
    """One op's accesses, to elements of `size` bytes. The last axis of `elements` is the lanes.

    Where races may be benign, `load` is a load's number in the run, and `values` has a hash of
    each value that a store writes and of how it was computed.
    """

    who: Access
    elements: Array
    size: int
    event: int
    load: int = 0
    values: Array | None = None

    def flat(self, granule: int) -> tuple[Array, Array]:
        """Each cell that it covers, and the lane that does."""
        cells, lanes = self.elements, self.who.lanes
        if self.size == granule and cells.shape == lanes.shape:
            return cells, lanes
        if self.size > granule:
            parts = self.size // granule
            cells = np.add.outer(np.arange(parts), np.atleast_1d(cells) * parts)
        cells, lanes = np.broadcast_arrays(cells, lanes)
        return cells.ravel(), lanes.ravel()

    def values_by_cell(self, granule: int) -> Array:
        """`values`, in the order of `flat`."""
        assert self.values is not None
        shape = np.broadcast_shapes(self.elements.shape, self.who.lanes.shape)
        return np.broadcast_to(self.values, (self.size // granule, *shape)).ravel()

    @property
    def cost(self) -> int:
        return max(self.elements.size, self.who.lanes.size) + _ENTRY_COST


class AccessSet:
    """Accesses of a kind that do not race with each other, such as reads.

    They are only logged until something could race with them. Then each cell keeps its lowest and
    highest thread: warps and blocks are ranges of threads, so a barrier that orders those two
    orders all between them. Fences and atomics need not, so a history is kept for those.
    """

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._forget()

    def _forget(self) -> None:
        self.extremes: list[Array] = []
        self._latest = 0
        self._log: list[Footprint] = []
        self._logged = 0
        self.history: deque[Footprint] = deque()
        self._remembered = 0

    def is_live(self) -> bool:
        if 0 < self._latest < self._shadow.settled:
            self._forget()
        return self._latest > 0

    def add(self, access: Footprint) -> None:
        self.is_live()
        self._latest = max(self._latest, access.event)
        self._log.append(access)
        self._logged += access.cost
        if self._logged > _LOG_LIMIT:
            self._fold()

    def supersede(self, write: Footprint) -> None:
        """Forget the latest access if each of its lanes now writes the same element, alone."""
        if not self._log or write.elements.shape != write.who.lanes.shape:
            return
        last, elements = self._log[-1], write.elements
        if (
            last.who.lanes is write.who.lanes
            and (last.size, last.elements.shape) == (write.size, elements.shape)
            and not np.count_nonzero(last.elements != elements)
            and not np.count_nonzero(elements[1:] <= elements[:-1])
        ):
            self._logged -= self._log.pop().cost

    def check(self, cells: Array, lanes: Array, batch: Batch) -> None:
        if not (self._log or self.extremes):
            return
        self._fold()
        if not np.count_nonzero(self.extremes[0][cells]):
            return
        highest, lowest = self.outermost(cells)
        is_fenced = self._shadow.require_order(highest, cells, lanes, batch)
        is_shared = lowest != highest
        if is_shared.any():
            is_fenced |= self._shadow.require_order(lowest, cells, lanes, batch)
            if is_fenced:
                for access in self.history:
                    self.check_one(access, cells[is_shared], lanes[is_shared], batch)

    def check_one(self, access: Footprint, cells: Array, lanes: Array, batch: Batch) -> None:
        """Check an access in the history against the first and last of `lanes` at each cell."""
        order = np.argsort(cells, kind="stable")
        cells, lanes = cells[order], lanes[order]
        touched, others = access.flat(self._shadow.granule)
        first = np.minimum(np.searchsorted(cells, touched), len(cells) - 1)
        if not (hit := cells[first] == touched).any():
            return
        touched, first = touched[hit], first[hit]
        last = np.searchsorted(cells, touched, "right") - 1
        stamps = access.who.batch.stamps[others[hit]] | access.event
        for at in (first, last) if (first != last).any() else (first,):
            self._shadow.require_order(stamps, touched, lanes[at], batch)

    def outermost(self, cells: Array) -> tuple[Array, Array]:
        """The stamps of the highest and the lowest thread at each cell."""
        self._fold()
        return self.extremes[0][cells], _flipped(self.extremes[1][cells], _FLIPS[1])

    def check_other_blocks(self, access: Footprint) -> None:
        if not self.is_live():
            return
        self._fold()
        batch, (cells, lanes) = access.who.batch, access.flat(self._shadow.granule)
        for extreme, flip in zip(self.extremes, _FLIPS, strict=True):
            stamps = _flipped(extreme[cells], flip)
            blocks = (stamps >> THREAD_SHIFT) // batch.grid.block_threads
            stamps[blocks == batch.first_block + batch.block_of[lanes]] = 0
            self._shadow.require_order(stamps, cells, lanes, batch, _OUT_OF_SCOPE)

    def clear(self, cells: Array) -> None:
        for extreme in self.extremes:
            extreme[cells] = 0

    def drop(self, cells: Array) -> None:
        """Like `clear`, for accesses that may still be in the log."""
        self._fold()
        self.clear(cells)

    def refine(self, parts: int) -> None:
        self.extremes = [self._shadow.refined(extreme, parts) for extreme in self.extremes]

    def _fold(self) -> None:
        self.extremes = self.extremes or [self._shadow.blank(np.int64) for _ in _FLIPS]
        for access in self._log:
            batch = access.who.batch
            cells, lanes = access.flat(self._shadow.granule)
            stamps = batch.stamps[lanes] | access.event
            self._drop_ordered(cells, lanes, batch)
            for extreme, flip in zip(self.extremes, _FLIPS, strict=True):
                np.maximum.at(extreme, cells, stamps ^ flip)
        self.history.extend(self._log)
        self._remembered += self._logged
        self._log, self._logged = [], 0
        while self._remembered > _HISTORY_LIMIT:
            self._remembered -= self.history.popleft().cost

    def _drop_ordered(self, cells: Array, lanes: Array, batch: Batch) -> None:
        """Forget the accesses that a barrier has put before these ones."""
        highest = self.extremes[0][cells]
        if not batch.has_barriers or not np.count_nonzero(highest):
            return
        kept = [highest, _flipped(self.extremes[1][cells], _FLIPS[1])]
        is_dead = np.ones((2, len(cells)), bool)
        for stamps, flags in zip(kept, is_dead, strict=True):
            flags[batch.past_barriers(stamps, lanes)] = False
        for extreme, flip, own, other in zip(self.extremes, _FLIPS, (0, 1), (1, 0), strict=True):
            at = np.flatnonzero(is_dead[own])
            extreme[cells[at]] = _flipped(np.where(is_dead[other, at], 0, kept[other][at]), flip)


def _flipped(stamps: Array, flip: int) -> Array:
    return np.where(stamps == 0, 0, stamps ^ flip)


class Shadow:
    """The accesses to one allocation in one launch. A cell is as wide as the narrowest of them."""

    def __init__(self, nbytes: int, home: Batch | None, *, warps_in_step: bool = False) -> None:
        # Whether the accesses of different instructions in one warp count as ordered.
        self.warps_in_step = warps_in_step
        self.granule = 16
        self.unfinished_copies = 0
        self.nbytes = nbytes
        self.home = home
        # No access has gone past this byte. It is tracked only for a large allocation.
        self._reach = nbytes if nbytes < LAZY_BYTES else 0
        # The races of the latest access, for the caller to take.
        self.races: list[Races] = []
        self._is_noting_contention = False
        self._arrays: dict[str, Array] = {}
        self._latest_write = 0
        self._sets = [AccessSet(self) for _ in range(4)]
        self._reads, self._atomic_reads, self._atomic_writes, self._confined = self._sets
        # Whether the order of some atomics was left to chance, where that is tracked.
        self.is_contended = False
        # Whether some plain access was ordered only by fences and atomics.
        self.needs_fences = False

    @property
    def settled(self) -> int:
        """No event below this can race any more, as in shared memory after a barrier."""
        return self.home.settled if self.home else 0

    def blank(self, dtype: type) -> Array:
        return lazy_zeros(self.nbytes // self.granule, dtype)

    def refined(self, array: Array, parts: int) -> Array:
        """`array` with each cell split into `parts`. Pages that no access reached stay unused."""
        if self._reach == self.nbytes:
            return array.repeat(parts)
        used = array[: -(-self._reach * array.size // self.nbytes)].repeat(parts)
        finer = lazy_zeros(array.size * parts, array.dtype)
        finer[: used.size] = used
        return finer

    def read(self, access: Footprint) -> None:
        self._check_access(access, self._atomic_writes)
        self._reads.add(access)

    def write(self, access: Footprint) -> None:
        if "tickets" in self._arrays:
            self._apply_tickets(access)
        self._reads.supersede(access)
        self._check_access(access, *self._sets)
        cells, lanes = access.flat(self.granule)
        batch = access.who.batch
        stamps = (batch.stamps if lanes is batch.lanes else batch.stamps[lanes]) | access.event
        writes = self._array("writes", np.int64)
        writes[cells] = stamps
        self._check_same_store(cells, lanes, stamps)
        self._latest_write = max(self._latest_write, access.event)
        for accesses in self._sets:
            accesses.clear(cells)
        if "releases" in self._arrays:
            self._arrays["releases"][cells] = 0

    def atomic_read(self, access: Footprint, tracks_contention: bool) -> None:
        self._check_access(access)
        self._confined.check_other_blocks(access)
        if tracks_contention:
            self._note_contention(access, self._atomic_writes)
        self._atomic_reads.add(access)
        if "releases" in self._arrays:
            releases = self._arrays["releases"][access.elements * (access.size // self.granule)]
            access.who.batch.observe(access.who.lanes, releases)

    def note_atomic_read(self, access: Footprint) -> None:
        """Record one that is known to follow the last write, and acquires nothing."""
        self._atomic_reads.add(access)

    def update(
        self, access: Footprint, starts: Array, tracks_contention: bool, is_ticket: bool
    ) -> None:
        """Atomic updates, sorted by element; `starts` has the position of each one's first.

        A ticket is a step of a counter. After a release, it happens after all earlier updates.
        """
        self._check_access(access, self._reads)
        self._confined.check_other_blocks(access)
        batch, lanes = access.who.batch, access.who.lanes
        is_first = starts == np.arange(len(starts))
        if tracks_contention:
            self.is_contended |= not is_first.all()
            self._note_contention(access, self._atomic_writes, self._atomic_reads)
        self._atomic_writes.add(access)
        offered = batch.released[lanes]
        if "releases" not in self._arrays and not offered.any():
            return
        if is_ticket or "tickets" in self._arrays:
            covered, takers = access.flat(self.granule)
            counts = is_ticket & (batch.released[takers] != NOTHING)
            stamps = batch.stamps[takers] | access.event
            self._array("tickets", np.int64)[covered] = np.where(counts, stamps, 0)
        # An update passes on the releases that it found, along with its own.
        cells = access.elements * (access.size // self.granule)
        releases, graph = self._array("releases", np.int64), batch.grid.happens_before
        found = releases[cells]
        offered[is_first] = graph.join(found[is_first], offered[is_first])
        left = graph.join_runs(offered, starts)
        batch.observe(lanes, np.where(is_first, found, np.roll(left, 1)))
        is_last = np.roll(is_first, -1)
        releases[cells[is_last]] = left[is_last]

    def confine(self, access: Footprint, is_update: bool) -> None:
        """An atomic access that has just been made was atomic only within its block."""
        self._atomic_writes.check_other_blocks(access)
        if is_update:
            self._atomic_reads.check_other_blocks(access)
            self._confined.add(access)

    def start_copy(self, access: Footprint) -> None:
        self.write(access)
        self._array("unfinished", bool)[access.flat(self.granule)[0]] = True
        self.unfinished_copies += access.elements.size

    def finish_copy(self, access: Footprint) -> None:
        """The write counts as made now, so others need a barrier after the wait."""
        cells, lanes = access.flat(self.granule)
        self._arrays["unfinished"][cells] = False
        self._arrays["writes"][cells] = access.who.batch.stamps[lanes] | access.event
        self._latest_write = max(self._latest_write, access.event)
        self.unfinished_copies -= access.elements.size

    def precede(self, access: Footprint, effect: str) -> None:
        """Check an agent's access against those here, without recording it."""
        conflicting = {"read": [self._atomic_writes], "update": [self._reads], "write": self._sets}
        self._check_access(access, *conflicting[effect])

    def forget(self, access: Footprint) -> None:
        """An agent has overwritten these cells."""
        cells = access.flat(self.granule)[0]
        for accesses in self._sets:
            accesses.clear(cells)
        if "writes" in self._arrays:
            self._arrays["writes"][cells] = 0

    def writes_before(self, access: Footprint) -> list[Races]:
        """The last writes to an access's cells, and the outermost atomic updates of them."""
        cells, lanes = access.flat(self.granule)
        found = [self._arrays["writes"][cells]] if "writes" in self._arrays else []
        found += self._atomic_writes.outermost(cells) if self._atomic_writes.is_live() else ()
        return self._pairs(cells, lanes, found)

    def reads_before(self, access: Footprint) -> list[Races]:
        """The outermost reads of an access's cells that no barrier has settled."""
        if not self._reads.is_live():
            return []
        cells, lanes = access.flat(self.granule)
        return self._pairs(cells, lanes, [*self._reads.outermost(cells)])

    def _pairs(self, cells: Array, lanes: Array, found: list[Array]) -> list[Races]:
        return [
            Races(cells[at] * self.granule, lanes[at], stamps[at])
            for stamps in found
            if (at := np.flatnonzero(stamps)).size
        ]

    def require_unwritten(self, access: Footprint, since: int) -> None:
        """Nothing may have been written to these cells from the time `since` on."""
        if self._latest_write >= since:
            cells, lanes = access.flat(self.granule)
            stamps = self._arrays["writes"][cells]
            self._report_unfinished((stamps & EVENT_MASK) >= since, cells, lanes)

    def require_constant(self, access: Footprint) -> None:
        """No write may come before this read. One that is not ordered is a race already."""
        if self._latest_write:
            cells, lanes = access.flat(self.granule)
            batch, stamps = access.who.batch, self._arrays["writes"][cells]
            suspects = batch.past_barriers(stamps, lanes)
            stamps[suspects[batch.unordered(stamps[suspects], lanes[suspects])]] = 0
            if (at := np.flatnonzero(stamps)).size:
                self._race(cells[at], lanes[at], stamps[at], _NOT_COHERENT)

    def require_order(
        self, stamps: Array, cells: Array, lanes: Array, batch: Batch, advice: str = UNORDERED
    ) -> bool:
        """Each stamp must happen before its lane. Returns whether any needed fences for that."""
        suspects = batch.past_barriers(stamps, lanes)
        if self.warps_in_step:
            others = (stamps[suspects] >> THREAD_SHIFT) - batch.first_thread
            is_near = batch.warp_of.take(others, mode="clip") == batch.warp_of[lanes[suspects]]
            suspects = suspects[~(is_near & (others >= 0) & (others < batch.size))]
        if not suspects.size:
            return False
        at = suspects[batch.unordered(stamps[suspects], lanes[suspects])]
        if at.size and self._is_noting_contention:
            self.is_contended = True
        elif at.size:
            self._race(cells[at], lanes[at], stamps[at], advice)
        needs_fences = bool(at.size < suspects.size)
        self.needs_fences |= needs_fences
        return needs_fences

    def _race(self, cells: Array, lanes: Array, stamps: Array, advice: str) -> None:
        self.races.append(Races(cells * self.granule, lanes, stamps, advice=advice))

    def _check_same_store(self, cells: Array, lanes: Array, stamps: Array) -> None:
        """Lanes of one store race if they share a cell, which keeps only one lane's stamp."""
        kept = self._arrays["writes"][cells]
        if np.count_nonzero(is_lost := kept != stamps):
            self._race(cells[is_lost], lanes[is_lost], kept[is_lost], UNORDERED)

    def _check_access(self, access: Footprint, *conflicting: AccessSet) -> None:
        """Check an access against the last write, unfinished copies, and `conflicting` accesses."""
        if self._reach < self.nbytes:
            self._reach = max(self._reach, (int(access.elements.max()) + 1) * access.size)
        if access.size < self.granule:
            self._refine(access.size)
        if self.unfinished_copies:
            cells, lanes = access.flat(self.granule)
            self._report_unfinished(self._arrays["unfinished"][cells], cells, lanes)
        self._check_order(access, *conflicting)

    def _check_order(self, access: Footprint, *conflicting: AccessSet) -> None:
        horizon = max(self.settled, 1)
        has_writes = self._latest_write >= horizon
        live = [accesses for accesses in conflicting if accesses.is_live()]
        if not (has_writes or live):
            return
        batch = access.who.batch
        cells, lanes = access.flat(self.granule)
        if has_writes:
            stamps = self._arrays["writes"][cells]
            if (stamps & EVENT_MASK).max() >= horizon:
                self.require_order(stamps, cells, lanes, batch)
        for accesses in live:
            accesses.check(cells, lanes, batch)

    def _report_unfinished(self, is_unfinished: Array, cells: Array, lanes: Array) -> None:
        if np.count_nonzero(is_unfinished):
            cells, lanes = cells[is_unfinished], lanes[is_unfinished]
            self._race(cells, lanes, self._arrays["writes"][cells], _UNFINISHED)

    def _apply_tickets(self, access: Footprint) -> None:
        """Forget the updates of each cell whose last ticket happens before this write."""
        self._check_access(access)
        cells, lanes = access.flat(self.granule)
        tickets = self._arrays["tickets"][cells]
        tickets[access.who.batch.past_barriers(tickets, lanes)] = 0
        if tickets.any():
            self._forget_updates(cells[tickets != 0])

    def _forget_updates(self, cells: Array) -> None:
        self._atomic_writes.drop(cells)

    def _note_contention(self, access: Footprint, *conflicting: AccessSet) -> None:
        needed_fences, self.needs_fences = self.needs_fences, False
        self._is_noting_contention = True
        for accesses in conflicting:
            if not self.is_contended and accesses.is_live():
                accesses.check(*access.flat(self.granule), access.who.batch)
        self._is_noting_contention = False
        self.is_contended |= self.needs_fences
        self.needs_fences = needed_fences

    def _array(self, name: str, dtype: type) -> Array:
        if name not in self._arrays:
            self._arrays[name] = self.blank(dtype)
        return self._arrays[name]

    def _refine(self, granule: int) -> None:
        parts, self.granule = self.granule // granule, granule
        self._arrays = {name: self.refined(each, parts) for name, each in self._arrays.items()}
        for accesses in self._sets:
            accesses.refine(parts)
