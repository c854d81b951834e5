"""Telling a loop that waits, or never ends, from one that is only long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np

from accy.backends.interp.rounding import Lanes
from accy.ir import Array, Op, Var, i1

WRITES = frozenset({"store", "atomic", "copy_async"})
_READS = {"load": 0, "atomic_load": 0, "atomic": 0, "copy_async": 2}
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge"})
_COUNTING = _COMPARISONS | {"add", "sub", "store"}

# A loop is judged after each stretch of trips that no lane leaves. From the second on, it must be
# closing on a bound at a rate that gets there within the horizon, which would take hours.
# One that only counts is judged sooner, since it cannot end by luck, as a search may.
_STRETCH = 1 << 18
_COUNTING_STRETCH = 1 << 14
_HORIZON = 1 << 30
_LOOK_EVERY = 64
_YIELD_EVERY = 256


@dataclass(frozen=True)
class Loop:
    """All that decides whether a loop goes on: some carries, and the contents of some buffers."""

    state: tuple[Var, ...]
    buffers: tuple[Var, ...] = ()
    polls: bool = False
    # The two sides of each comparison on the way to the test.
    gauges: tuple[tuple[Var, ...], ...] = ()
    # Whether all that changes from trip to trip reaches the test through sums alone.
    only_counts: bool = False


def within(op: Op) -> list[Op]:
    """`op` and all ops inside it."""
    return [op, *(inner for region in op.regions for inner in region.walk())]


def study(op: Op, carries: Sequence[Var], trips_left: Var) -> Loop:
    if op.name == "for":
        return Loop((trips_left,), gauges=((trips_left,),), only_counts=True)
    test, body = op.regions
    ops = (*test.ops, *body.ops)
    sources: dict[Var, Sequence[Var]] = {var: _inputs(each) for each in ops for var in each.results}
    for carry, *params, later in zip(carries, test.params, body.params, body.yields, strict=True):
        sources |= {carry: [later], **{param: [carry] for param in params}}

    def slice_for(roots: Sequence[Var], kept: Sequence[Op] = ()) -> tuple[set[Var], list[Op]]:
        needed, queue = set(), [*roots, *(var for each in kept for var in _inputs(each))]
        while queue:
            if (var := queue.pop()) not in needed:
                needed.add(var)
                queue += sources.get(var, ())
        return needed, [*kept, *(each for each in ops if not needed.isdisjoint(each.results))]

    needed, deciding = slice_for(test.yields)
    reads = [inner for each in deciding for inner in within(each) if inner.name in _READS]
    if reads:
        # What the loop writes may be what ends it, if only by way of another thread.
        writers = [each for each in ops if any(inner.name in WRITES for inner in within(each))]
        needed, deciding = slice_for(test.yields, writers)
        reads = [inner for each in deciding for inner in within(each) if inner.name in _READS]
    polls = any(read.name.startswith("atomic") for read in reads)
    mixed, _ = slice_for([var for each in deciding if not _counts(each) for var in _inputs(each)])
    changing = (*carries, *(var for read in reads for var in read.results))
    return Loop(
        tuple(carry for carry in carries if carry in needed),
        tuple(dict.fromkeys(read.operands[_READS[read.name]] for read in reads)),
        polls,
        tuple(each.operands for each in deciding if each.name in _COMPARISONS),
        mixed.isdisjoint(changing) and not (polls or any(each.regions for each in deciding)),
    )


def _counts(op: Op) -> bool:
    """A narrow counter may be about to wrap round to its bound."""
    widths = {var.format.bits for var in op.operands} - {i1.bits}
    return not widths or (op.name in _COUNTING and min(widths) >= 32)


def _inputs(op: Op) -> list[Var]:
    return [*op.operands, *(var for region in op.regions for var in region.captures())]


class Verdict(Enum):
    GO_ON = auto()
    # Let other threads run, in case this loop waits for them.
    YIELD = auto()
    # The state has come round again: only a change to the loop's buffers can end it.
    STUCK = auto()
    ENDLESS = auto()


class View(Protocol):
    """The lanes that are in a loop, and their values."""

    mask: Array

    def active(self, var: Var) -> Lanes: ...

    def version(self, loop: Loop) -> int: ...


class Watch:
    """Follows one batch through one loop. Cycles are found by Brent's method."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.trips = 0
        self._stretch = _COUNTING_STRETCH if loop.only_counts else _STRETCH
        self._mask = b""
        self._since = 0
        self._seen: tuple[int, list[bytes]] | None = None
        self._age = self._patience = 1
        self._gaps: list[float] | None = None

    def trip(self, view: View) -> Verdict:
        self.trips += 1
        if self.trips % _LOOK_EVERY and not self.loop.polls:
            return Verdict.GO_ON
        if (mask := view.mask.tobytes()) != self._mask:
            self._mask, self._since, self._seen, self._gaps = mask, self.trips, None, None
        if self._repeats(view):
            return Verdict.STUCK
        if self.trips - self._since >= self._stretch:
            self._since = self.trips
            if not self._closes_in(view):
                return Verdict.ENDLESS
        is_polite = self.loop.polls and self.trips % _YIELD_EVERY == 0
        return Verdict.YIELD if is_polite else Verdict.GO_ON

    def _repeats(self, view: View) -> bool:
        now = view.version(self.loop), [view.active(var).tobytes() for var in self.loop.state]
        if now == self._seen:
            return True
        if self._seen is None or self._seen[0] != now[0]:
            self._seen, self._age, self._patience = now, 0, 1
        elif (age := self._age + 1) >= self._patience:
            self._seen, self._age, self._patience = now, 0, 2 * self._patience
        else:
            self._age = age
        return False

    def _closes_in(self, view: View) -> bool:
        gaps = [_gap(*map(view.active, sides)) for sides in self.loop.gauges]
        before, self._gaps = self._gaps, gaps
        return before is None or any(
            new < old and new / (old - new) < _HORIZON / self._stretch
            for old, new in zip(before, gaps, strict=True)
        )


def _gap(a: Lanes, b: Lanes = np.False_) -> float:
    if a.dtype.kind in "iu":
        distance = (np.maximum(a, b) - np.minimum(a, b)).astype(f"u{a.dtype.itemsize}")
        return float(np.max(distance))
    return float(np.max(abs(a.astype(np.float64) - b.astype(np.float64))))
