"""Steps with bodies. Each loop makes only a few trips."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import accy
from accy.ir import Type, i1, i32
from accy.tensor.positional import Node
from properties.programs.generator import ProgramGenerator, Step

_MOST_TRIPS = 5


def _result(gen: ProgramGenerator, type: Type) -> Node:
    """A tensor of `type` that depends on the body's last step."""
    last = gen.tensors[-1].astype(type.format)
    if last.shape == type.shape:
        return last
    summary = gen.builder.reduce(last, "maximum", 0, tuple(range(last.rank)))
    return accy.minimum(gen.tensor(type), summary)


def _next_carries(gen: ProgramGenerator, carried: Sequence[Node]) -> list[Node]:
    """The first carry is computed. Each other takes the place of the one before it."""
    gen.steps(gen.between(1, 3))
    return [_result(gen, carried[0].type), *carried[:-1]]


def _carries(gen: ProgramGenerator, x: Node) -> list[Node]:
    return [x, *(gen.tensor(x.type) for _ in range(gen.between(0, 1)))]


def _last(gen: ProgramGenerator, results: Sequence[Node]) -> Node:
    *others, last = gen.shuffled(results)
    gen.tensors += others
    return last


def scan(gen: ProgramGenerator, x: Node) -> Node:
    is_sliced = x.rank > 0 and x.shape[0] <= 2 * _MOST_TRIPS and gen.chance(0.8)
    return _over_rows(gen, x) if is_sliced else _repeated(gen, x)


def _repeated(gen: ProgramGenerator, x: Node) -> Node:
    def trip(carried: list[Node]) -> list[Node]:
        with gen.body(carried):
            return _next_carries(gen, carried)

    length = gen.between(0, _MOST_TRIPS)
    return _last(gen, gen.builder.scan(trip, _carries(gen, x), length=length))


def _over_rows(gen: ProgramGenerator, x: Node) -> Node:
    def step(carried: list[Node], row: Node) -> tuple[list[Node], Node]:
        with gen.body([*carried, row, accy.maximum(carried[0], row)]):
            return _next_carries(gen, carried), _result(gen, row.type)

    init = _carries(gen, gen.tensor(Type(x.format, x.shape[1:])))
    carries, stacked = gen.builder.scan(step, init, x, reverse=gen.chance(0.5))
    return _last(gen, [*carries, stacked])


def rotate(gen: ProgramGenerator, x: Node) -> Node:
    """Carries that only change places, as in `a, b = b, a`."""
    init = [x, *(gen.source(x.type) for _ in range(gen.between(1, 2)))]
    trips, form = gen.between(1, _MOST_TRIPS), gen.pick(("scan", "while", "iterate"))

    def rotated(carried: list[Node]) -> list[Node]:
        return [*carried[1:], carried[0]]

    def rotated_until_two(carried: list[Node]) -> tuple[list[Node], Node]:
        return rotated(carried), carried[0] if x.format is i1 else carried[0] != 2

    if form == "scan":
        results = gen.builder.scan(rotated, init, length=trips)
    elif form == "while":
        results = gen.builder.while_loop(
            lambda carried: carried[0] > 0,
            lambda carried: [carried[0] - 1, *rotated(carried[1:])],
            [gen.builder.full(i32, trips), *init],
        )[1:]
    else:
        results = gen.builder.iterate(rotated_until_two, init, max_steps=trips)
    return _last(gen, results)


def while_loop(gen: ProgramGenerator, x: Node) -> Node:
    def trip(carried: list[Node]) -> list[Node]:
        fuel, *others = carried
        with gen.body(carried):
            return [fuel - 1, *_next_carries(gen, others)]

    init = [gen.tensor(Type(i32)) & 3, *_carries(gen, x)]
    return _last(gen, gen.builder.while_loop(lambda carried: carried[0] > 0, trip, init)[1:])


def cond(gen: ProgramGenerator, x: Node) -> Node:
    def branch(least_steps: int) -> Node:
        with gen.body([x]):
            gen.steps(gen.between(least_steps, 2))
            return _result(gen, x.type)

    branches = gen.shuffled([partial(branch, 0), partial(branch, 1)])
    chosen: Node = gen.builder.cond(gen.tensor(Type(i1)), *branches)
    return chosen


def iterate(gen: ProgramGenerator, x: Node) -> Node | None:
    if x.format is i1:
        return None
    increment, limit = gen.tensor(x.type), gen.between(1, 9)

    def trip(carried: list[Node]) -> tuple[list[Node], Node]:
        grown = carried[-1] + (increment if gen.chance(0.6) else 1)
        return [grown, *carried[:-1]], grown < limit

    init, max_steps = _carries(gen, x), gen.between(1, _MOST_TRIPS)
    return _last(gen, gen.builder.iterate(trip, init, max_steps=max_steps))


STEPS = (
    Step(scan, 0.6, nests=True),
    Step(rotate, 0.4),
    Step(while_loop, 0.25, nests=True),
    Step(cond, 0.3, nests=True),
    Step(iterate, 0.4),
)
