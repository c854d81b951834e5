"""Finding the op at which a program goes wrong, by running few parts of it.

Each part may cost a compile, so both searches halve their candidates at each step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from accy.ir import Op, Program, Region, Var
from oracle.judge.diagnosis.provenance import part
from oracle.truth.stepwise import alone


def side_by_side(ops: Sequence[Op]) -> Program:
    """A program with an input for each operand of `ops`, so that none of them feeds another."""
    bodies = [alone(op).body for op in ops]
    params = tuple(var for body in bodies for var in body.params)
    yields = tuple(var for body in bodies for var in body.yields)
    return Program.of("ops", Region(params, tuple(body.ops[0] for body in bodies), yields))


def suspects_alone(ops: Sequence[Op], may_fail: Callable[[Sequence[Op]], bool]) -> Iterator[Op]:
    """In order, the ops that are left when each group that passes `side_by_side` is cleared."""
    if len(ops) <= 1:
        yield from ops
    elif may_fail(ops):
        half = len(ops) // 2
        yield from suspects_alone(ops[:half], may_fail)
        yield from suspects_alone(ops[half:], may_fail)


def up_to(graph: Program, var: Var) -> Program:
    """The program of that value, with the inputs of `graph`."""
    return part(Program.of(graph.name, replace(graph.body, yields=(var,)), graph.math), 0)


def first_wrong_value(graph: Program, is_wrong: Callable[[Var], bool]) -> tuple[Op, Var] | None:
    """A wrong value whose operands are all right, and its op. The graph has one output."""
    makers = {var: op for op in graph.body.ops if op.name != "constant" for var in op.results}
    # Each value's cone, which is itself and all that it depends on, has a bit for each value.
    cones: dict[Var, int] = {}
    for at, (var, op) in enumerate(makers.items()):
        cones[var] = 1 << at
        for operand in op.operands:
            cones[var] |= cones.get(operand, 0)
    (wrong,) = graph.body.yields
    if wrong not in makers or not is_wrong(wrong):
        return None
    right: set[Var] = set()
    left = cones[wrong]
    while True:
        inner = [var for at, var in enumerate(makers) if left >> at & 1 and var is not wrong]
        if inner:
            count = left.bit_count()
            var = min(inner, key=lambda each: abs(2 * (cones[each] & left).bit_count() - count))
        elif untried := [x for x in makers[wrong].operands if x in makers and x not in right]:
            # A right value cleared its cone, but it may have hidden a wrong one, as `0 * x` does.
            var = untried[0]
        else:
            return makers[wrong], wrong
        if is_wrong(var):
            wrong, left = var, cones[var] & left or cones[var]
        else:
            right.add(var)
            left &= ~cones[var]
