"""Branches and loops. A loop with a known trip count becomes a `scan`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from accy.interop.stablehlo.syntax import Body, Site, Write
from accy.ir import Region, Var
from accy.tensor import control, regions
from accy.tensor.indexing import clamp, dynamic_update, scatter
from accy.tensor.positional import Node, nodes, repeated_number, reshape
from accy.tracing.elementwise import select


def if_(site: Site, predicate: Node) -> Sequence[Any]:
    return list(control.cond(predicate, *(partial(body, []) for body in site.bodies)))


def case(site: Site, index: Node) -> Sequence[Any]:
    """A balanced tree of branches. An index out of range means the last."""
    chosen = select(index < 0, len(site.bodies) - 1, index)

    def among(first: int, bodies: Sequence[Body]) -> Sequence[Any]:
        half = len(bodies) // 2
        if not half:
            return bodies[0]([])
        sides = partial(among, first, bodies[:half]), partial(among, first + half, bodies[half:])
        return list(control.cond(chosen < first + half, *sides))

    return among(0, site.bodies)


def dynamic_update_slice(site: Site, x: Node, update: Node, *starts: Node) -> Node:
    result = dynamic_update(x, update, starts)
    if x.rank and x.shape[0] > 1 and x.type.size and update.shape == (1, *x.shape[1:]):
        site.writes[result.var] = Write(x.var, starts[0].var, update.var)
    return result


def while_(site: Site, *carries: Any) -> Sequence[Any]:
    if not all(isinstance(x, Node) for x in carries):
        test, body = site.bodies
        return list(control.while_loop(lambda state: test(state)[0], body, list(carries)))
    check, trip = (regions.build([x.type for x in carries], body) for body in site.bodies)
    if trips := _trips(check, trip, carries):
        return _scan(site, trip, carries, trips)
    steps = (lambda state: regions.run(check, state)[0]), partial(regions.run, trip)
    return list(control.while_loop(*steps, list(carries)))


def _trips(check: Region, trip: Region, carries: Sequence[Node]) -> int | None:
    """The trip count, if a carry counts up by one from a constant to a constant."""
    makers = carries[0].trace.producers
    test = makers.get(check.yields[0])
    if not test or test.name != "lt" or test.operands[0] not in check.params:
        return None
    at = check.params.index(test.operands[0])
    step = makers.get(trip.yields[at])
    if not step or step.name != "add" or step.operands[0] is not trip.params[at]:
        return None
    first, last, stride = map(
        repeated_number, [carries[at], *nodes([test.operands[1], step.operands[1]])]
    )
    if not (isinstance(first, int) and isinstance(last, int) and stride == 1):
        return None
    return max(last - first, 0)


def _scan(site: Site, trip: Region, inits: Sequence[Node], length: int) -> list[Node]:
    """A carry that only has a row written on each trip is not carried, as that would copy it all.

    The rows are stacked instead, and put in their places after the loop.
    """
    uses = [*trip.yields, *(var for op in trip.walk() for var in op.operands)]
    writes = {
        at: write
        for at, (param, out) in enumerate(zip(trip.params, trip.yields, strict=True))
        if (write := site.writes.get(out)) and write.target is param and length <= param.shape[0]
        if uses.count(param) == uses.count(out) == 1
    }
    carried = [
        at for at, out in enumerate(trip.yields) if out is not trip.params[at] and at not in writes
    ]
    rows: list[Var] = [var for write in writes.values() for var in (write.start, write.row)]
    body = regions.yielding(trip, [*(trip.yields[at] for at in carried), *rows])

    def merged(changed: Sequence[Node]) -> list[Node]:
        by_position = dict(zip(carried, changed, strict=True))
        return [by_position.get(at, init) for at, init in enumerate(inits)]

    def once(state: list[Node], _: object) -> tuple[list[Node], list[Node]]:
        made = regions.run(body, merged(state))
        return made[: len(carried)], made[len(carried) :]

    last, stacks = control.scan(once, [inits[at] for at in carried], [], length=length)
    results = merged(last)
    for at, starts, stack in zip(writes, stacks[::2], stacks[1::2], strict=True):
        count, *rest = inits[at].shape
        results[at] = scatter(inits[at], clamp(starts, count - 1), reshape(stack, (length, *rest)))
    return results
