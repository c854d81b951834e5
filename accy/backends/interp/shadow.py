"""Shadow state: the accesses that each cell of a memory has had, and the races among them."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from accy.backends.interp.handoffs import NOTHING
from accy.backends.interp.threads import EVENT_MASK, THREAD_SHIFT, Access, Batch
from accy.ir import Array

# Flipping a stamp's thread makes the lowest thread the largest, and so 0 can mean "none".
_FLIPS = (0, (2**31 - 1) << THREAD_SHIFT)
_LOG_LIMIT = 1 << 22
_HISTORY_LIMIT = 1 << 20
_ENTRY_COST = 64
_UNORDERED = "Nothing orders the two: put a barrier, or fences and an atomic, between them."
_UNFINISHED = "The copy is unfinished: commit it and wait for it first."
_OUT_OF_SCOPE = "One of the two is atomic only within its block: give it the device's scope."


class Race(Exception):
    """An access by `lane` to the cell at `byte` is not ordered after the access `earlier`."""

    def __init__(self, byte: int, lane: int, earlier: int, cure: str = _UNORDERED) -> None:
        self.byte, self.lane, self.earlier = int(byte), int(lane), int(earlier)
        self.cure = cure


class Touch(NamedTuple):
    """One op's accesses, to elements of `size` bytes. The last axis of `elements` is the lanes."""

    who: Access
    elements: Array
    size: int
    event: int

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

    def only(self, positions: Array) -> Touch:
        """The accesses of some of its lanes."""
        elements, lanes = np.broadcast_arrays(self.elements, self.who.lanes)[0], self.who.lanes
        who = self.who._replace(lanes=lanes[positions])
        return self._replace(who=who, elements=elements[..., positions])

    @property
    def cost(self) -> int:
        return max(self.elements.size, self.who.lanes.size) + _ENTRY_COST


class _Crowd:
    """Accesses of a kind that do not race with each other, such as reads.

    They are only logged until something could race with them. Then each cell keeps its lowest and
    highest thread: warps and blocks are ranges of threads, so a barrier that orders those two
    orders all between them. A hand-off need not, which is what the history is for.
    """

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._forget()

    def _forget(self) -> None:
        self.extremes: list[Array] = []
        self._latest = 0
        self._log: list[Touch] = []
        self._logged = 0
        self._history: deque[Touch] = deque()
        self._remembered = 0

    def is_live(self) -> bool:
        if 0 < self._latest < self._shadow.settled:
            self._forget()
        return self._latest > 0

    def add(self, touch: Touch) -> None:
        self.is_live()
        self._latest = max(self._latest, touch.event)
        self._log.append(touch)
        self._logged += touch.cost
        if self._logged > _LOG_LIMIT:
            self._fold()

    def check(self, cells: Array, lanes: Array, batch: Batch) -> None:
        self._fold()
        highest, lowest = (extreme[cells] for extreme in self.extremes)
        if not np.count_nonzero(highest):
            return
        lowest = _flipped(lowest, _FLIPS[1])
        handed = self._shadow.require_order(highest, cells, lanes, batch)
        is_crowded = lowest != highest
        if is_crowded.any():
            handed |= self._shadow.require_order(lowest, cells, lanes, batch)
            if handed:
                self._check_history(cells[is_crowded], lanes[is_crowded], batch)

    def check_other_blocks(self, touch: Touch) -> None:
        if not self.is_live():
            return
        self._fold()
        batch, (cells, lanes) = touch.who.batch, touch.flat(self._shadow.granule)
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

    def _check_history(self, cells: Array, lanes: Array, batch: Batch) -> None:
        order = np.argsort(cells)
        cells, lanes = cells[order], lanes[order]
        for touch in self._history:
            touched, others = touch.flat(self._shadow.granule)
            at = np.minimum(np.searchsorted(cells, touched), len(cells) - 1)
            hit = cells[at] == touched
            stamps = touch.who.batch.stamps[others[hit]] | touch.event
            self._shadow.require_order(stamps, touched[hit], lanes[at[hit]], batch)

    def _fold(self) -> None:
        self.extremes = self.extremes or [self._shadow.blank(np.int64) for _ in _FLIPS]
        for touch in self._log:
            batch = touch.who.batch
            cells, lanes = touch.flat(self._shadow.granule)
            stamps = batch.stamps[lanes] | touch.event
            self._drop_ordered(cells, lanes, batch)
            for extreme, flip in zip(self.extremes, _FLIPS, strict=True):
                np.maximum.at(extreme, cells, stamps ^ flip)
        self._history.extend(self._log)
        self._remembered += self._logged
        self._log, self._logged = [], 0
        while self._remembered > _HISTORY_LIMIT:
            self._remembered -= self._history.popleft().cost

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

    def __init__(self, nbytes: int, home: Batch | None) -> None:
        self.granule = 16
        self.unfinished_copies = 0
        self._nbytes = nbytes
        self._home = home
        self._arrays: dict[str, Array] = {}
        self._latest_write = 0
        self._crowds = [_Crowd(self) for _ in range(4)]
        self._reads, self._atomic_reads, self._atomic_writes, self._confined = self._crowds
        # Whether the order of some atomics was left to chance. Kept only where they are weighed.
        self.is_contended = False
        # Whether some plain access was ordered only by a hand-off.
        self.is_handed_over = False

    @property
    def settled(self) -> int:
        """No event below this can race any more, as in shared memory after a barrier."""
        return self._home.settled if self._home else 0

    def blank(self, dtype: type) -> Array:
        return np.zeros(self._nbytes // self.granule, dtype)

    def read(self, touch: Touch, kept: Array | None = None) -> None:
        """All lanes are checked, but with `kept` only those at its positions are remembered."""
        self._admit(touch, self._atomic_writes)
        self._reads.add(touch if kept is None else touch.only(kept))

    def write(self, touch: Touch) -> None:
        if "tickets" in self._arrays:
            self._redeem(touch)
        self._admit(touch, *self._crowds)
        cells, lanes = touch.flat(self.granule)
        batch = touch.who.batch
        stamps = (batch.stamps if lanes is batch.lanes else batch.stamps[lanes]) | touch.event
        writes = self._array("writes", np.int64)
        writes[cells] = stamps
        is_lost = writes[cells] != stamps
        if np.count_nonzero(is_lost):
            at = np.argmax(is_lost)
            raise Race(cells[at] * self.granule, lanes[at], writes[cells[at]])
        self._latest_write = max(self._latest_write, touch.event)
        for crowd in self._crowds:
            crowd.clear(cells)
        if "releases" in self._arrays:
            self._arrays["releases"][cells] = 0

    def atomic_read(self, touch: Touch, weigh: bool) -> None:
        self._admit(touch)
        self._confined.check_other_blocks(touch)
        if weigh:
            self._weigh(touch, self._atomic_writes)
        self._atomic_reads.add(touch)
        if "releases" in self._arrays:
            releases = self._arrays["releases"][touch.elements * (touch.size // self.granule)]
            touch.who.batch.observe(touch.who.lanes, releases)

    def update(self, touch: Touch, starts: Array, weigh: bool, is_ticket: bool) -> None:
        """Atomic updates, sorted by element; `starts` has the position of each one's first.

        A thread that takes a ticket, after a release, comes after all the updates that it finds.
        """
        self._admit(touch, self._reads)
        self._confined.check_other_blocks(touch)
        batch, lanes = touch.who.batch, touch.who.lanes
        is_first = starts == np.arange(len(starts))
        if weigh:
            self.is_contended |= not is_first.all()
            self._weigh(touch, self._atomic_writes, self._atomic_reads)
        self._atomic_writes.add(touch)
        offered = batch.released[lanes]
        if "releases" not in self._arrays and not offered.any():
            return
        if is_ticket or "tickets" in self._arrays:
            covered, takers = touch.flat(self.granule)
            counts = is_ticket & (batch.released[takers] != NOTHING)
            stamps = batch.stamps[takers] | touch.event
            self._array("tickets", np.int64)[covered] = np.where(counts, stamps, 0)
        # An update passes on the releases that it found, along with its own.
        cells = touch.elements * (touch.size // self.granule)
        releases, graph = self._array("releases", np.int64), batch.grid.handoffs
        found = releases[cells]
        offered[is_first] = graph.join(found[is_first], offered[is_first])
        left = graph.join_runs(offered, starts)
        batch.observe(lanes, np.where(is_first, found, np.roll(left, 1)))
        is_last = np.roll(is_first, -1)
        releases[cells[is_last]] = left[is_last]

    def confine(self, touch: Touch, is_update: bool) -> None:
        """An atomic access that has just been made was atomic only within its block."""
        self._atomic_writes.check_other_blocks(touch)
        if is_update:
            self._atomic_reads.check_other_blocks(touch)
            self._confined.add(touch)

    def start_copy(self, touch: Touch) -> None:
        self.write(touch)
        self._array("unfinished", bool)[touch.flat(self.granule)[0]] = True
        self.unfinished_copies += touch.elements.size

    def finish_copy(self, touch: Touch) -> None:
        """The write counts as made now, so others need a barrier after the wait."""
        cells, lanes = touch.flat(self.granule)
        self._arrays["unfinished"][cells] = False
        self._arrays["writes"][cells] = touch.who.batch.stamps[lanes] | touch.event
        self._latest_write = max(self._latest_write, touch.event)
        self.unfinished_copies -= touch.elements.size

    def require_unwritten(self, touch: Touch) -> None:
        """Nothing may have been written to these cells since the event of `touch`."""
        if self._latest_write > touch.event:
            cells, lanes = touch.flat(self.granule)
            stamps = self._arrays["writes"][cells]
            self._refuse((stamps & EVENT_MASK) > touch.event, cells, lanes)

    def require_order(
        self, stamps: Array, cells: Array, lanes: Array, batch: Batch, cure: str = _UNORDERED
    ) -> bool:
        """Raise unless each stamp comes before its lane. Says whether that took a hand-off."""
        suspects = batch.past_barriers(stamps, lanes)
        if not suspects.size:
            return False
        position = batch.first_unordered(stamps[suspects], lanes[suspects])
        if position is not None:
            at = suspects[position]
            raise Race(cells[at] * self.granule, lanes[at], stamps[at], cure)
        self.is_handed_over = True
        return True

    def _admit(self, touch: Touch, *rivals: _Crowd) -> None:
        """Check an access against the last write, unfinished copies, and `rivals`."""
        if touch.size < self.granule:
            self._refine(touch.size)
        horizon = max(self.settled, 1)
        has_writes = self._latest_write >= horizon
        live = [crowd for crowd in rivals if crowd.is_live()]
        if not (has_writes or live or self.unfinished_copies):
            return
        batch = touch.who.batch
        cells, lanes = touch.flat(self.granule)
        if self.unfinished_copies:
            self._refuse(self._arrays["unfinished"][cells], cells, lanes)
        if has_writes:
            stamps = self._arrays["writes"][cells]
            if (stamps & EVENT_MASK).max() >= horizon:
                self.require_order(stamps, cells, lanes, batch)
        for crowd in live:
            crowd.check(cells, lanes, batch)

    def _refuse(self, is_unfinished: Array, cells: Array, lanes: Array) -> None:
        if np.count_nonzero(is_unfinished):
            at = np.argmax(is_unfinished)
            earlier = self._arrays["writes"][cells[at]]
            raise Race(cells[at] * self.granule, lanes[at], earlier, _UNFINISHED)

    def _redeem(self, touch: Touch) -> None:
        """Forget the updates of each cell whose last ticket comes before the lane that writes."""
        self._admit(touch)
        cells, lanes = touch.flat(self.granule)
        tickets = self._arrays["tickets"][cells]
        tickets[touch.who.batch.past_barriers(tickets, lanes)] = 0
        if tickets.any():
            self._atomic_writes.drop(cells[tickets != 0])

    def _weigh(self, touch: Touch, *rivals: _Crowd) -> None:
        was_handed_over, self.is_handed_over = self.is_handed_over, False
        try:
            if not self.is_contended:
                self._admit(touch, *rivals)
        except Race:
            self.is_contended = True
        self.is_contended |= self.is_handed_over
        self.is_handed_over = was_handed_over

    def _array(self, name: str, dtype: type) -> Array:
        if name not in self._arrays:
            self._arrays[name] = self.blank(dtype)
        return self._arrays[name]

    def _refine(self, granule: int) -> None:
        parts, self.granule = self.granule // granule, granule
        self._arrays = {name: array.repeat(parts) for name, array in self._arrays.items()}
        for crowd in self._crowds:
            crowd.extremes = [extreme.repeat(parts) for extreme in crowd.extremes]
