"""A shadow that keeps the accesses of each source line apart, and so finds every race."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from accy.sanitizer.shadow import AccessSet, Footprint, Races, Shadow
from accy.sanitizer.threads import THREAD_SHIFT, Batch, Event

_CONFLICTS = {
    "read": ("write", "update"),
    "write": ("write", "read", "update", "atomic read"),
    "atomic read": ("write",),
    "update": ("write", "read"),
}


class _Line(AccessSet):
    """The accesses of one kind that one source line has made."""

    def _forget(self) -> None:
        super()._forget()
        # For stores, the lowest and highest thread that stored an earlier value in each cell.
        self.stale: list[Array] = []
        # For loads, how many there have been, and which (counting from 1) first read each cell.
        self._load_count = 0
        self._first_loads: Array | None = None

    def refine(self, parts: int) -> None:
        super().refine(parts)
        self.stale = [self._shadow.refined(stamps, parts) for stamps in self.stale]
        if self._first_loads is not None:
            self._first_loads = self._shadow.refined(self._first_loads, parts)

    def outdate(self, cells: Array) -> None:
        """These cells are about to get a value other than the one this line stored."""
        self.stale = self.stale or [self._shadow.blank(np.int64) for _ in range(2)]
        for stale, stamps in zip(self.stale, self.outermost(cells), strict=True):
            stale[cells] = stamps

    def add_load(self, access: Footprint) -> None:
        self.add(access)
        if self._first_loads is None:
            self._first_loads = self._shadow.blank(np.int32)
        self._load_count += 1
        cells = access.flat(self._shadow.granule)[0]
        self._first_loads[cells[self._first_loads[cells] == 0]] = self._load_count

    def loads_at(self, cells: Array) -> list[Footprint] | None:
        """The loads since the first that read one of these cells, or None if some are forgotten."""
        assert self._first_loads is not None
        count = self._load_count + 1 - int(self._first_loads[cells].min())
        return [*islice(reversed(self.history), count)] if count <= len(self.history) else None


def _across_warps(found: Iterable[Races], batch: Batch) -> Iterator[Races]:
    for races in found:
        others = (races.earlier >> THREAD_SHIFT) - batch.first_thread
        is_near = batch.warp_of.take(others, mode="clip") == batch.warp_of[races.lanes]
        if (at := np.flatnonzero(~is_near | (others < 0) | (others >= batch.size))).size:
            yield races._replace(
                bytes=races.bytes[at], lanes=races.lanes[at], earlier=races.earlier[at]
            )


class FullShadow(Shadow):
    """A store never makes it forget earlier accesses, since a racing one does not follow them."""

    def __init__(self, nbytes: int, home: Batch | None, *, warps_in_step: bool = False) -> None:
        super().__init__(nbytes, home, warps_in_step=warps_in_step)
        self._lines: dict[tuple[str, Event], _Line] = {}

    def read(self, access: Footprint) -> None:
        super().read(access)
        self._check_lines("read", access)
        self._line("read", access).add_load(access)

    def write(self, access: Footprint) -> None:
        super().write(access)
        cells, lanes = access.flat(self.granule)
        stamps = access.who.batch.stamps[lanes] | access.event
        # Of the lanes that store to one cell, the one in "writes" stands for its new value.
        winners = self._arrays["writes"][cells]
        is_same = is_kept = np.zeros(len(cells), bool)
        if access.values is not None:
            held, values = self._array("values", np.uint64), access.values_by_cell(self.granule)
            is_kept = held[cells] == values
            held[cells] = values
            is_same = held[cells] == values
        elif "values" in self._arrays:
            self._arrays["values"][cells] = 0
        for verdict, flags in ("fault", ~is_same), ("same value", is_same):
            if (at := np.flatnonzero(flags & (winners != stamps))).size:
                self.races.append(Races(cells[at] * self.granule, lanes[at], winners[at], verdict))
        self._check_lines("write", access, is_kept)
        own = self._line("write", access)
        own.add(access)
        if access.values is not None and not is_same.all():
            own.outdate(cells[~is_same])

    def atomic_read(self, access: Footprint, tracks_contention: bool) -> None:
        self._check_access(access)
        self._check_lines("atomic read", access)
        super().atomic_read(access, tracks_contention)
        self._line("atomic read", access).add(access)

    def note_atomic_read(self, access: Footprint) -> None:
        super().note_atomic_read(access)
        self._line("atomic read", access).add(access)

    def update(
        self, access: Footprint, starts: Array, tracks_contention: bool, is_ticket: bool
    ) -> None:
        self._check_access(access)
        self._check_lines("update", access)
        super().update(access, starts, tracks_contention, is_ticket)
        self._line("update", access).add(access)

    def finish_copy(self, access: Footprint) -> None:
        super().finish_copy(access)
        self._line("write", access).add(access)

    def precede(self, access: Footprint, effect: str) -> None:
        self._check_access(access)
        self._check_lines(effect, access, np.zeros(len(access.flat(self.granule)[0]), bool))

    def forget(self, access: Footprint) -> None:
        super().forget(access)
        cells = access.flat(self.granule)[0]
        for line in self._lines.values():
            if line.is_live():
                line.drop(cells)
            for stale in line.stale:
                stale[cells] = 0

    def _line(self, kind: str, access: Footprint) -> _Line:
        key = kind, access.who.batch.grid.events[access.event]
        if key not in self._lines:
            self._lines[key] = _Line(self)
        return self._lines[key]

    def _check_lines(self, kind: str, access: Footprint, is_kept: Lanes = None) -> None:
        """Check an access against each line that conflicts with its `kind`."""
        batch, (cells, lanes) = access.who.batch, access.flat(self.granule)
        for (other, event), line in self._lines.items():
            if other not in _CONFLICTS[kind] or not line.is_live():
                continue
            if kind == other == "write":
                self._check_stores(batch, line, cells, lanes, is_kept)
                continue
            start = len(self.races)
            line.check(cells, lanes, batch)
            if access.load:
                self._classify(start, "racy load", access)
            elif other == "read" and batch.grid.checker.allows_benign and self.races[start:]:
                self._find_loads(access, event, line, start)

    def _check_stores(
        self, batch: Batch, line: _Line, cells: Array, lanes: Array, is_kept: Array
    ) -> None:
        """A store that keeps a cell's value may race with the stores that wrote that value."""
        line.check(cells[~is_kept], lanes[~is_kept], batch)
        if batch.grid.checker.allows_benign:
            line.outdate(cells[~is_kept])
        cells, lanes = cells[is_kept], lanes[is_kept]
        for stale in line.stale:
            self.require_order(stale[cells], cells, lanes, batch)
        start = len(self.races)
        line.check(cells, lanes, batch)
        self._classify(start, "same value", None)

    def _classify(self, start: int, verdict: str, load: Footprint | None) -> None:
        self.races[start:] = [x._replace(verdict=verdict, load=load) for x in self.races[start:]]

    def _find_loads(self, access: Footprint, event: Event, line: _Line, start: int) -> None:
        """Trace the races from `start` on to the loads that are in them, which may be unused."""
        batch, (cells, lanes) = access.who.batch, access.flat(self.granule)
        racy = np.concatenate([each.bytes for each in self.races[start:]]) // self.granule
        is_known = batch.grid.checker.is_known(batch.grid.race_key(access.event, event))
        if is_known or (loads := line.loads_at(racy)) is None:
            return
        del self.races[start:]
        is_racy = np.isin(cells, racy)
        cells, lanes = cells[is_racy], lanes[is_racy]
        batch.grid.checker.spend(len(loads))
        for load in loads:
            start = len(self.races)
            line.check_one(load, cells, lanes, batch)
            if load.who.precedes_warp:
                self.races[start:] = _across_warps(self.races[start:], batch)
            self._classify(start, "racy load" if load.load else "fault", load)

    def _check_same_store(self, cells: Array, lanes: Array, stamps: Array) -> None:
        """`write` checks these itself, by their values."""

    def _check_order(self, access: Footprint, *conflicting: AccessSet) -> None:
        """The lines are checked instead."""

    def _forget_updates(self, cells: Array) -> None:
        super()._forget_updates(cells)
        for (kind, _), line in self._lines.items():
            if kind == "update":
                line.drop(cells)

    def _refine(self, granule: int) -> None:
        for line in self._lines.values():
            line.refine(self.granule // granule)
        super()._refine(granule)
