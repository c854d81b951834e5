"""Asynchronous copies to shared memory: the groups that each thread commits and waits for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from accy.sanitizer.clocks import Agent
from accy.sanitizer.memory import Memory
from accy.sanitizer.threads import Access, Batch


class _Copy(NamedTuple):
    """One op's unfinished copies. Each array has the lanes of `who` on its last axis."""

    who: Access
    to: Memory
    elements: Array
    source: Memory
    origin: Array
    taken: Array
    group: Array
    since: int

    def part(self, chosen: Array) -> _Copy:
        arrays = {
            name: getattr(self, name)[..., chosen]
            for name in ("elements", "origin", "taken", "group")
        }
        return self._replace(who=self.who._replace(lanes=self.who.lanes[chosen]), **arrays)


class Copies:
    """The copies of one batch."""

    def __init__(self, batch: Batch) -> None:
        self._committed = np.zeros(batch.size, np.int64)
        self._unfinished: list[_Copy] = []
        # Those that an mbarrier tracks. Their own threads may still wait for them as a group.
        self._handed_over: list[_Copy] = []

    def start(
        self,
        who: Access,
        to: Memory,
        to_index: Lanes,
        source: Memory,
        index: Lanes,
        count: int,
        taken: Lanes,
    ) -> None:
        """Copy `count` elements: the first `taken` in each lane from `source`, and then zeros."""
        index, taken, _ = np.broadcast_arrays(index, taken, who.lanes)
        nbytes = count * to.dtype.itemsize
        to.require_aligned(who, to_index, nbytes)
        values = np.zeros((count, len(index)), to.dtype)
        taint = None
        for length, chosen, reader in _by_length(who, taken):
            source.require_aligned(reader, index[chosen], nbytes)
            values[:length, chosen], found = source.load(reader, index[chosen], length)
            if found is not None:
                taint = np.zeros(values.shape, np.int64) if taint is None else taint
                taint[:length, chosen] = found
        elements = to.start_copy(who, to_index, values, taint, count)
        group, now = self._committed[who.lanes], who.batch.grid.tick()
        self._unfinished.append(_Copy(who, to, elements, source, index, taken, group, now))

    def commit(self, lanes: Array) -> None:
        self._committed[lanes] += 1

    def wait(self, lanes: Array, pending: int) -> None:
        """Finish all but the last `pending` groups that each of `lanes` has committed."""
        due = np.zeros_like(self._committed)
        due[lanes] = self._committed[lanes] - pending
        for copy in _take_due(self._unfinished, due):
            _finish(copy)
        for copy in _take_due(self._handed_over, due):
            copy.to.take_back_copy(copy.who, copy.elements, copy.since)

    def hand_over(self, lanes: Array, agent: Agent) -> None:
        """All the copies of these lanes finish as `agent`'s, for whoever waits for that."""
        due = np.zeros_like(self._committed)
        due[lanes] = self._committed[lanes] + 1
        for copy in _take_due(self._unfinished, due):
            _finish(copy)
            copy.to.hand_over_copy(copy.who, copy.elements, agent)
            self._handed_over.append(copy._replace(since=copy.who.batch.grid.tick()))


def _take_due(copies: list[_Copy], due: Array) -> list[_Copy]:
    """Remove from `copies` those whose group is below their lane's entry in `due`."""
    taken, kept = [], []
    for copy in copies:
        is_due = copy.group < due[copy.who.lanes]
        if is_due.all():
            taken.append(copy)
        elif is_due.any():
            taken.append(copy.part(is_due))
            kept.append(copy.part(~is_due))
        else:
            kept.append(copy)
    copies[:] = kept
    return taken


def _by_length(who: Access, taken: Array) -> list[tuple[int, Array, Access]]:
    """For each number of elements that some lanes read: it, their positions, and their access."""
    lengths = np.flatnonzero(np.bincount(taken.astype(np.int64))).tolist()
    groups = [(length, np.flatnonzero(taken == length)) for length in lengths if length]
    return [(length, at, who._replace(lanes=who.lanes[at])) for length, at in groups]


def _finish(copy: _Copy) -> None:
    copy.to.finish_copy(copy.who, copy.elements)
    if copy.source.allocation.shadow:
        for length, chosen, reader in _by_length(copy.who, copy.taken):
            copy.source.finish_reading(reader, copy.origin[chosen], length, copy.since)
