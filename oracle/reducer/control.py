"""Reducing branches and loops: inline them, cut their trips, or drop their carried values."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from accy.ir import Op, Region, Shape, Type, Var
from oracle.reducer.candidates import Candidate
from oracle.reducer.edits import Replacement, constant, make, map_ops, with_attrs
from oracle.reducer.search import Search


def inline(search: Search) -> None:
    """A branch becomes one of its sides, and a loop one trip."""
    search.each_op(lambda best, op: (best.edited({op: each}) for each in _inlinings(op)))


def _inlinings(op: Op) -> Iterator[Replacement]:
    match op.name:
        case "if":
            yield from (_applied(side, op.operands[1:], op.results) for side in op.regions)
        case "while":
            yield _applied(op.regions[1], op.operands, op.results)
        case "for":
            yield _applied(op.regions[0], (op.operands[0], *op.operands[3:]), op.results)
        case "iterate":
            yield _applied(_lifted(op.regions[0], op.results[0].shape), op.operands, op.results)
        case "scan" if op.attrs["length"]:
            yield from (_one_step(op, position) for position in (0, op.attrs["length"] - 1))


def _applied(region: Region, arguments: Sequence[Var], results: Sequence[Var]) -> Replacement:
    aliases = (
        *zip(region.params, arguments, strict=True),
        *zip(results, region.yields, strict=False),
    )
    return Replacement(region.ops, aliases)


def _lifted(body: Region, shape: Shape) -> Region:
    """An elementwise body, on whole tensors."""
    whole = functools.cache(lambda var: Var(Type(var.format, shape)))

    def lift(op: Op) -> Op:
        if op.name == "constant":
            op = with_attrs(op, value=replace(op.attrs["value"], type=whole(op.result).type))
        return replace(op, operands=tuple(map(whole, op.operands)), results=(whole(op.result),))

    params, yields = tuple(map(whole, body.params)), tuple(map(whole, body.yields))
    return Region(params, tuple(map(lift, body.ops)), yields)


def _one_step(op: Op, position: int) -> Replacement:
    """A scan's body on the slices at `position`. What it would stack is repeated instead."""
    (body,), carries = op.regions, op.attrs["carries"]
    before: list[Op] = []
    aliases = list(zip(op.results[:carries], body.yields, strict=False))
    for i, (param, x) in enumerate(zip(body.params, op.operands, strict=True)):
        if carries <= i < carries + op.attrs["sliced"]:
            row = Var(Type(x.format, (1, *param.shape)))
            starts, steps = (position, *[0] * len(param.shape)), (1,) * len(x.shape)
            before.append(make("slice", [row], x, starts=starts, steps=steps, shape=row.shape))
            before.append(make("reshape", [param], row, shape=param.shape))
        else:
            aliases.append((param, x))
    after = [
        make("broadcast", [ys], y, shape=ys.shape, axes=tuple(range(1, len(ys.shape))))
        for ys, y in zip(op.results[carries:], body.yields[carries:], strict=True)
    ]
    return Replacement((*before, *body.ops, *after), aliases)


def shorten(search: Search) -> None:
    """Lower the trip count of each remaining loop. A scan's length shrinks with the shapes."""
    search.each_op(lambda best, op: (best.edited({op: each}) for each in _shorter(best, op)))


def _shorter(best: Candidate, op: Op) -> Iterator[Replacement]:
    if op.name == "iterate":
        steps = op.attrs["max_steps"]
        for fewer in (1, 2, 3, steps // 2):
            if 0 < fewer < steps:
                yield Replacement([with_attrs(op, max_steps=fewer)])
    elif op.name == "for":
        known = {
            each.result: each.attrs["value"].bits
            for each in best.body.walk()
            if each.name == "constant"
        }
        for trips in (1, 2, 3):
            bounds = 0, trips, 1
            if tuple(map(known.get, op.operands[:3])) == bounds:
                return
            ops = [constant(Var(op.operands[0].type), bound) for bound in bounds]
            operands = *(each.result for each in ops), *op.operands[3:]
            yield Replacement([*ops, replace(op, operands=operands)])


def drop_slots(search: Search) -> None:
    """A carry, operand or result of a branch or loop becomes a constant."""
    base = search.best
    slots = [var for op in base.body.walk() if op.regions for var in _slots(op)]

    def without(gone: list[Var]) -> Candidate:
        return base.with_body(map_ops(base.body, functools.partial(_without, gone=set(gone))))

    search.remove(slots, without)


def _carries(op: Op) -> int:
    return 0 if op.name == "if" else int(op.attrs.get("carries", len(op.results)))


def _slots(op: Op) -> tuple[Var, ...]:
    """Each result, which may be a carry's, and each parameter that is only handed in."""
    return *op.results, *op.regions[0].params[(op.name == "for") + _carries(op) :]


def _without(op: Op, gone: Set[Var]) -> list[Op]:
    if not op.regions or gone.isdisjoint(_slots(op)):
        return [op]
    first, carries, counters = op.regions[0], _carries(op), int(op.name == "for")
    results = {i for i, var in enumerate(op.results) if var in gone}
    params = {i for i, var in enumerate(first.params) if var in gone}
    params |= {counters + i for i in results if i < carries}

    def trimmed(region: Region) -> Region:
        is_test = op.name == "while" and region is first
        ops = (*(constant(region.params[i], 1) for i in sorted(params)), *region.ops)
        yields = region.yields if is_test else _except(region.yields, results)
        return Region(_except(region.params, params), ops, yields)

    counts = {}
    if "carries" in op.attrs:
        counts["carries"] = carries - sum(i < carries for i in results)
    if sliced := op.attrs.get("sliced"):
        counts["sliced"] = sliced - sum(carries <= i < carries + sliced for i in params)
    leading = len(op.operands) - len(first.params)
    smaller = replace(
        with_attrs(op, **counts),
        operands=_except(op.operands, {leading + i for i in params}),
        results=_except(op.results, results),
        regions=tuple(map(trimmed, op.regions)),
    )
    return [smaller, *(constant(op.results[i], 1) for i in sorted(results))]


def _except(vars: Sequence[Var], positions: Set[int]) -> tuple[Var, ...]:
    return tuple(var for i, var in enumerate(vars) if i not in positions)
