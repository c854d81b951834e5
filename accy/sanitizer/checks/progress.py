"""Hangs: tells a loop that spins on memory, or never ends, from one that is only long."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array

# A loop is judged after each stretch of trips that no lane leaves. From the second on, it must near
# a bound fast enough to reach it within `_HORIZON` trips, which would take hours. A loop that only
# counts is judged sooner, since it cannot end by luck, as a search may.
_STRETCH = 1 << 18
_COUNTING_STRETCH = 1 << 14
_HORIZON = 1 << 30
_LOOK_EVERY = 64
_LOOKS = 4
_YIELD_EVERY = 256


@dataclass(frozen=True)
class Loop:
    """All that decides whether a loop goes on: some carries, and the contents of some buffers."""

    state: tuple[Any, ...]
    buffers: tuple[Any, ...] = ()
    polls: bool = False
    # The two sides of each comparison on the way to the test.
    gauges: tuple[tuple[Any, ...], ...] = ()
    # Whether all that changes from trip to trip reaches the test through sums alone.
    only_counts: bool = False


class Verdict(Enum):
    GO_ON = auto()
    # Let other threads run, in case this loop waits for them.
    YIELD = auto()
    # The state repeats: only a change to the loop's buffers can end it.
    STUCK = auto()
    ENDLESS = auto()


class View(Protocol):
    """The lanes that are in a loop, and their values."""

    mask: Array

    def active(self, var: Any) -> Lanes: ...

    def version(self, loop: Loop) -> int: ...


class Repeats:
    """Finds a cycle in a sequence of states, by Brent's method."""

    def __init__(self) -> None:
        self._seen: tuple[object, list[bytes]] | None = None
        self._age = self._patience = 1

    def sees(self, version: object, state: list[bytes]) -> bool:
        """Whether `state` has come round again since `version` last changed."""
        now = version, state
        if now == self._seen:
            return True
        if self._seen is None or self._seen[0] != version:
            self._seen, self._age, self._patience = now, 0, 1
        elif (age := self._age + 1) >= self._patience:
            self._seen, self._age, self._patience = now, 0, 2 * self._patience
        else:
            self._age = age
        return False


class LoopMonitor:
    """Follows one batch through one loop."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.trips = 0
        self._stretch = _COUNTING_STRETCH if loop.only_counts else _STRETCH
        self._mask = b""
        self._since = 0
        self._repeats = Repeats()
        self._gaps: list[float] | None = None

    def trip(self, view: View) -> Verdict:
        self.trips += 1
        if self.trips % _LOOK_EVERY and not self.loop.polls:
            return Verdict.GO_ON
        if (mask := view.mask.tobytes()) != self._mask:
            self._mask, self._since, self._repeats, self._gaps = mask, self.trips, Repeats(), None
        state = [view.active(var).tobytes() for var in self.loop.state]
        if self._repeats.sees(view.version(self.loop), state):
            return Verdict.STUCK
        if self.trips - self._since >= self._stretch:
            self._since = self.trips
            if not self._converges(view):
                return Verdict.ENDLESS
        should_yield = self.loop.polls and self.trips % _YIELD_EVERY == 0
        return Verdict.YIELD if should_yield else Verdict.GO_ON

    @property
    def is_worth_a_look(self) -> bool:
        """Whether to look closer at this trip. Such trips come a few in a row."""
        return self.loop.polls or (self.trips >= _LOOK_EVERY and self.trips % _LOOK_EVERY < _LOOKS)

    def gaps(self, view: View) -> list[float]:
        """How far apart the two sides of each comparison are."""
        return [_gap(*map(view.active, sides)) for sides in self.loop.gauges]

    def _converges(self, view: View) -> bool:
        gaps = self.gaps(view)
        before, self._gaps = self._gaps, gaps
        if before is None:
            return True
        # A counter may also reach its bound from the other side, by wrapping round.
        spans = (2.0 ** (8 * view.active(sides[0]).itemsize) for sides in self.loop.gauges)
        stretches_left = (2 * _STRETCH - self.trips) / self._stretch
        return any(
            (new < old and new / (old - new) < _HORIZON / self._stretch)
            or (new > old and (span - new) / (new - old) < stretches_left)
            for old, new, span in zip(before, gaps, spans, strict=True)
        )


def _gap(a: Lanes, b: Lanes = np.False_) -> float:
    if a.dtype.kind in "iu":
        distance = (np.maximum(a, b) - np.minimum(a, b)).astype(f"u{a.dtype.itemsize}")
        return float(np.max(distance))
    return float(np.max(abs(a.astype(np.float64) - b.astype(np.float64))))
