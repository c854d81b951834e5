"""The accesses that asynchronous operations have made to one allocation.

They are kept apart from the threads' own, because no barrier makes them safe to forget.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from accy.host.memory import lazy_zeros
from accy.ir import Array
from accy.sanitizer.shadow import Footprint, Races
from accy.sanitizer.threads import THREAD_SHIFT

Effect: TypeAlias = Literal["read", "write", "atomic_read", "update"]

_LOGGED: tuple[Effect, ...] = "read", "update"
# Whether an access races with a logged read, and with a logged update.
_CONFLICTS: dict[Effect, tuple[bool, bool]] = {
    "read": (False, True),
    "write": (True, True),
    "atomic_read": (False, False),
    "update": (True, False),
}


class _Logged(NamedTuple):
    """The sorted first bytes of some elements, each of `size` bytes."""

    starts: Array
    size: int


class AsyncShadow:
    """Each cell has the stamp of its last write. Reads and updates are logged whole.

    An agent finishes its operations in order, so one replaces an earlier one of the same elements.
    That keeps a pipeline's log as short as its stages.
    """

    def __init__(self, nbytes: int) -> None:
        self._nbytes, self._granule = nbytes, 16
        self._writes: Array | None = None
        self._log: list[_Logged] = []
        self._numbers: dict[Hashable, int] = {}
        # For each in the log: its first byte, its end, its stamp and its place in `_LOGGED`.
        self._table = np.zeros((16, 4), np.int64)

    def add(self, access: Footprint, effect: Effect, agent: int) -> None:
        stamp, elements = agent << THREAD_SHIFT | access.event, access.elements.ravel()
        if effect == "write":
            self._write(elements, access.size, stamp)
            return
        key = agent, effect, access.size, hash(elements.tobytes())
        number = self._numbers.setdefault(key, len(self._log))
        if number == len(self._log):
            starts = np.sort(elements) * access.size
            self._log.append(_Logged(starts, access.size))
            if number == len(self._table):
                self._table = np.pad(self._table, ((0, number), (0, 0)))
            self._table[number] = starts[0], starts[-1] + access.size, 0, _LOGGED.index(effect)
        self._table[number, 2] = stamp

    def forget_write(self, access: Footprint, before: int) -> None:
        """The writes to these elements from before that time are known to have finished."""
        if self._writes is not None:
            cells = access.flat(self._granule)[0]
            self._writes[cells[self._writes[cells] % (1 << THREAD_SHIFT) < before]] = 0

    def races(self, access: Footprint, effect: Effect) -> Iterator[Races]:
        """Those of an access, by a thread or an agent, with the operations here."""
        if self._writes is not None:
            yield from self._with_writes(access, self._writes)
        if self._log and any(_CONFLICTS[effect]):
            yield from self._with_log(access, effect)

    def _write(self, elements: Array, size: int, stamp: int) -> None:
        if self._writes is None or size < self._granule:
            granule = min(size, self._granule)
            finer = lazy_zeros(self._nbytes // granule, np.int64)
            if self._writes is not None:
                used = np.flatnonzero(self._writes)
                finer.reshape(len(self._writes), -1)[used] = self._writes[used, None]
            self._writes, self._granule = finer, granule
        self._writes.reshape(-1, size // self._granule)[elements] = stamp

    def _with_writes(self, access: Footprint, writes: Array) -> Iterator[Races]:
        step = min(access.size, self._granule)
        places, lanes = access.flat(step)
        stamps = writes[places // (self._granule // step)]
        if (at := np.flatnonzero(stamps)).size:
            at = at[access.who.batch.unordered(stamps[at], lanes[at])]
            if at.size:
                yield Races(places[at] * step, lanes[at], stamps[at])

    def _with_log(self, access: Footprint, effect: Effect) -> Iterator[Races]:
        elements, lanes = access.flat(access.size)
        order = np.argsort(elements, kind="stable")
        starts, lanes = elements[order] * access.size, lanes[order]
        first, end, stamps, effects = self._table[: len(self._log)].T
        # Each operation is paired with the elements that lie between its ends.
        low = np.searchsorted(starts, first - access.size, "right")
        counts = (np.searchsorted(starts, end) - low) * np.take(_CONFLICTS[effect], effects)
        if not counts.any():
            return
        numbers = np.arange(len(counts)).repeat(counts)
        at = np.arange(len(numbers)) + (low - counts.cumsum() + counts)[numbers]
        suspects = access.who.batch.unordered(stamps[numbers], lanes[at])
        numbers, at = numbers[suspects], at[suspects]
        for number in np.unique(numbers).tolist():
            own, (others, size) = at[numbers == number], self._log[number]
            nearest = others[np.searchsorted(others, starts[own] + access.size) - 1]
            if (hit := own[nearest + size > starts[own]]).size:
                yield Races(starts[hit], lanes[hit], np.full(len(hit), stamps[number]))
