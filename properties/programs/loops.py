"""Steps with bodies. Each loop makes only a few trips."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import accy
from accy.ir import Type, i1, i32
from accy.tensor.positional import Node
from properties.programs.grower import Grower, Step

_MOST_TRIPS = 5


def _result(grower: Grower, type: Type) -> Node:
    """A tensor of `type` that depends on the body's last step."""
    last = grower.tensors[-1].astype(type.format)
    if last.shape == type.shape:
        return last
    summary = grower.builder.reduce(last, "maximum", 0, tuple(range(last.rank)))
    return accy.minimum(grower.tensor(type), summary)


def _next_carries(grower: Grower, carried: Sequence[Node]) -> list[Node]:
    """The first carry is computed. Each other takes the place of the one before it."""
    grower.steps(grower.between(1, 3))
    return [_result(grower, carried[0].type), *carried[:-1]]


def _carries(grower: Grower, x: Node) -> list[Node]:
    return [x, *(grower.tensor(x.type) for _ in range(grower.between(0, 1)))]


def _last(grower: Grower, results: Sequence[Node]) -> Node:
    *others, last = grower.shuffled(results)
    grower.tensors += others
    return last


def scan(grower: Grower, x: Node) -> Node:
    is_sliced = x.rank > 0 and x.shape[0] <= 2 * _MOST_TRIPS and grower.chance(0.8)
    return _over_rows(grower, x) if is_sliced else _repeated(grower, x)


def _repeated(grower: Grower, x: Node) -> Node:
    def trip(carried: list[Node]) -> list[Node]:
        with grower.body(carried):
            return _next_carries(grower, carried)

    length = grower.between(0, _MOST_TRIPS)
    return _last(grower, grower.builder.scan(trip, _carries(grower, x), length=length))


def _over_rows(grower: Grower, x: Node) -> Node:
    def step(carried: list[Node], row: Node) -> tuple[list[Node], Node]:
        with grower.body([*carried, row, accy.maximum(carried[0], row)]):
            return _next_carries(grower, carried), _result(grower, row.type)

    init = _carries(grower, grower.tensor(Type(x.format, x.shape[1:])))
    carries, stacked = grower.builder.scan(step, init, x, reverse=grower.chance(0.5))
    return _last(grower, [*carries, stacked])


def rotate(grower: Grower, x: Node) -> Node:
    """Carries that only change places, as in `a, b = b, a`."""
    init = [x, *(grower.source(x.type) for _ in range(grower.between(1, 2)))]
    trips, form = grower.between(1, _MOST_TRIPS), grower.pick(("scan", "while", "iterate"))

    def turned(carried: list[Node]) -> list[Node]:
        return [*carried[1:], carried[0]]

    def turned_until_two(carried: list[Node]) -> tuple[list[Node], Node]:
        return turned(carried), carried[0] if x.format is i1 else carried[0] != 2

    if form == "scan":
        results = grower.builder.scan(turned, init, length=trips)
    elif form == "while":
        results = grower.builder.while_loop(
            lambda carried: carried[0] > 0,
            lambda carried: [carried[0] - 1, *turned(carried[1:])],
            [grower.builder.full(i32, trips), *init],
        )[1:]
    else:
        results = grower.builder.iterate(turned_until_two, init, max_steps=trips)
    return _last(grower, results)


def while_loop(grower: Grower, x: Node) -> Node:
    def trip(carried: list[Node]) -> list[Node]:
        fuel, *others = carried
        with grower.body(carried):
            return [fuel - 1, *_next_carries(grower, others)]

    init = [grower.tensor(Type(i32)) & 3, *_carries(grower, x)]
    return _last(grower, grower.builder.while_loop(lambda carried: carried[0] > 0, trip, init)[1:])


def cond(grower: Grower, x: Node) -> Node:
    def branch(least_steps: int) -> Node:
        with grower.body([x]):
            grower.steps(grower.between(least_steps, 2))
            return _result(grower, x.type)

    branches = grower.shuffled([partial(branch, 0), partial(branch, 1)])
    chosen: Node = grower.builder.cond(grower.tensor(Type(i1)), *branches)
    return chosen


def iterate(grower: Grower, x: Node) -> Node | None:
    if x.format is i1:
        return None
    increment, limit = grower.tensor(x.type), grower.between(1, 9)

    def trip(carried: list[Node]) -> tuple[list[Node], Node]:
        grown = carried[-1] + (increment if grower.chance(0.6) else 1)
        return [grown, *carried[:-1]], grown < limit

    init, max_steps = _carries(grower, x), grower.between(1, _MOST_TRIPS)
    return _last(grower, grower.builder.iterate(trip, init, max_steps=max_steps))


STEPS = (
    Step(scan, 0.6, nests=True),
    Step(rotate, 0.4),
    Step(while_loop, 0.25, nests=True),
    Step(cond, 0.3, nests=True),
    Step(iterate, 0.4),
)
