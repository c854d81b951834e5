"""The bytes of global memory that a launch uses, kept to compare it with other launches."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from accy.sanitizer.threads import Access, Grid

# How the verbs of accesses that change memory end, and how those of atomic ones start.
_WRITES, _ATOMICS = ("writes", "updates", " to", "frees"), ("atomically", "reduces")
# How many elements are noted before they are sorted into ranges.
_UNSORTED = 1 << 18


class Ranges(NamedTuple):
    """Runs of bytes, in order and with gaps between them. A run stops before its end."""

    starts: Array
    ends: Array

    @staticmethod
    def covering(starts: Array, ends: Array) -> Ranges:
        """The union of runs, of which there is at least one."""
        starts, ends = np.sort(starts), np.sort(ends)
        has_gap = starts[1:] > ends[:-1]
        return Ranges(starts[np.append(True, has_gap)], ends[np.append(has_gap, True)])

    def first_common(self, other: Ranges) -> int | None:
        following = other.ends.searchsorted(self.starts, "right")
        starts = other.starts.take(following, mode="clip")
        found = np.flatnonzero((following < other.ends.size) & (starts < self.ends))
        return int(max(starts[found[0]], self.starts[found[0]])) if found.size else None


class Use(NamedTuple):
    """Accesses of one kind at one place, to elements of `size` bytes of the buffer `name`.

    Reports count elements from the byte `origin`. `phase` is as in `Batch.phases`.
    """

    site: Hashable
    verb: str
    name: str
    size: int = 1
    origin: int = 0
    phase: int = 0

    @property
    def is_write(self) -> bool:
        return self.verb.endswith(_WRITES)

    @property
    def is_atomic(self) -> bool:
        return self.verb.startswith(_ATOMICS)


class AccessLog:
    """The uses of one allocation. `grid` is the launch that made them, if it made any."""

    def __init__(self) -> None:
        self.grid: Grid | None = None
        self._ranges: dict[Use, Ranges] = {}
        self._unsorted: dict[tuple[Use, int], list[Array]] = {}
        self._room = _UNSORTED

    def add(self, who: Access, use: Use, elements: Lanes, count: int) -> None:
        """Note accesses to `count` adjacent elements from each of `elements`."""
        batch, self.grid = who.batch, who.batch.grid
        if batch.phases is None:
            self._note(use, elements, count)
            return
        elements, phases = np.broadcast_arrays(elements, batch.phases[who.pick(batch.block_of)])
        for phase in np.unique(phases).tolist():
            self._note(use._replace(phase=phase), elements[phases == phase], count)

    def add_ranges(self, grid: Grid, use: Use, runs: Ranges) -> None:
        """`runs` may be in any order, and may overlap."""
        self.grid = grid
        self._keep(use, 0, np.stack(runs))

    def ranges(self) -> dict[Use, Ranges]:
        for (use, count), parts in self._unsorted.items():
            starts = np.concatenate(parts, axis=-1)
            runs = [Ranges(starts, starts + count * use.size) if count else Ranges(*starts)]
            runs += [self._ranges[use]] if use in self._ranges else []
            self._ranges[use] = Ranges.covering(*map(np.concatenate, zip(*runs, strict=True)))
        self._unsorted.clear()
        self._room = _UNSORTED + sum(each.starts.size for each in self._ranges.values())
        return self._ranges

    def _note(self, use: Use, elements: Lanes, count: int) -> None:
        if elements.size:
            self._keep(use, count, np.ravel(elements * use.size))

    def _keep(self, use: Use, count: int, starts: Array) -> None:
        """With a `count` of 0, a second row has the ends."""
        self._unsorted.setdefault((use, count), []).append(starts)
        self._room -= starts.size + 16
        if self._room < 0:
            self.ranges()
