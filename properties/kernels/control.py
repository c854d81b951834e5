"""Statements that branch and loop. No loop makes more than a few trips."""

from __future__ import annotations

from collections.abc import Sequence

import accy
from accy import kernel as k
from accy.ir import INTEGERS, Format, Type, u32
from accy.kernel import assert_
from properties.kernels.writer import Statement, Team, Writer

_MOST_TRIPS = 3


def _types(writer: Writer, fewest: int) -> list[Type]:
    """The types of results or carries. Often they are alike, so that they can swap."""
    count = writer.between(fewest, 3)
    return [writer.type()] * count if writer.chance(0.6) else [writer.type() for _ in range(count)]


def _next_carries(writer: Writer, carried: Sequence[k.Value]) -> list[k.Value]:
    """For each carry: a new value, or another carry as it was when the trip began."""
    writer.keep(*carried)
    writer.statements(writer.between(0, 4))
    rotated = [*carried[1:], *carried[:1]]
    return [
        other if other.type == own.type and writer.chance(0.6) else writer.value(own.type)
        for own, other in zip(carried, rotated, strict=True)
    ]


def _when(writer: Writer) -> None:
    team = writer.team()
    with k.when(writer.flag(team=team)), writer.region(team):
        writer.statements(writer.between(1, 4))


def _cond(writer: Writer) -> None:
    team, types = writer.team(), _types(writer, 0)

    def branch() -> list[k.Value]:
        with writer.region(team):
            writer.statements(writer.between(0, 3))
            return [writer.value(type) for type in types]

    writer.keep(*k.cond(writer.flag(team=team), branch, branch))


def _bounds(writer: Writer, format: Format, team: Team) -> list[k.Value]:
    """A lower bound, an upper bound and a step, near where the counter could wrap."""
    step = writer.between(1, 3)
    reach = _MOST_TRIPS * step
    least, most = int(format.min), int(format.max)
    crossings = [0, 2**15, 2**31, 2**32, 2**63]
    starts = [least, most - reach, most - reach, *(each - 2 for each in crossings)]
    start = writer.pick([each for each in starts if least <= each <= most - reach])

    def inside(offset: int) -> k.Value:
        if writer.chance(0.4):
            return k.constant(format, start + offset)
        return writer.below(reach + 1, team=team).astype(format) + start

    lower = inside(0) if writer.chance(0.3) else k.constant(format, start)
    if writer.chance(0.8):
        return [lower, inside(reach), k.constant(format, step)]
    # A step at run time may be too large to add without wrapping, or not positive.
    odd = k.constant(format, writer.pick((0, least, most, most)))
    return [lower, inside(reach), accy.select(writer.flag(team=team), step, odd)]


def _for_loop(writer: Writer) -> None:
    team = writer.team()
    lower, upper, step = _bounds(writer, writer.pick(INTEGERS), team)

    def trip(counter: k.Value, carried: list[k.Value]) -> list[k.Value]:
        with writer.region(team, is_loop=True):
            writer.keep(counter)
            writer.scope.agreed.append((team, counter.astype(u32)))
            return _next_carries(writer, carried)

    init = [writer.value(type) for type in _types(writer, 0)]
    writer.keep(*k.for_loop(lower, upper, step, init, trip))


def _while_loop(writer: Writer) -> None:
    team = writer.team()

    def test(carried: list[k.Value]) -> k.Value:
        fuel, *others = carried
        with writer.region(team, is_loop=True):
            writer.scope.agreed.append((team, fuel))
            if writer.chance(0.5):
                return fuel != 0
            writer.keep(*others)
            writer.statements(writer.between(0, 1))
            return (fuel != 0) & writer.flag(team=team)

    def trip(carried: list[k.Value]) -> list[k.Value]:
        fuel, *others = carried
        with writer.region(team, is_loop=True):
            writer.scope.agreed.append((team, fuel))
            return [fuel - 1, *_next_carries(writer, others)]

    fuel = accy.minimum(writer.below(_MOST_TRIPS + 2, team=team), _MOST_TRIPS)
    writer.keep(*k.while_loop(test, trip, [fuel, *map(writer.value, _types(writer, 1))]))


def _assertion(writer: Writer) -> None:
    assert_(writer.below(3) < 3, "a remainder is less than its divisor")


STATEMENTS = (
    Statement(_when, 1.5, nests=True),
    Statement(_cond, 2, nests=True),
    Statement(_for_loop, 2.5, nests=True),
    Statement(_while_loop, 1.2, nests=True),
    Statement(_assertion, 0.2),
)
