"""Steps that apply scalar ops."""

from __future__ import annotations

import accy
from accy.ir import FORMATS, ROUNDINGS, SCALAR_OPS, Type, i1
from accy.ir.scalar_ops import ScalarOp
from accy.tensor.positional import Node
from accy.tracing import Operand, apply
from properties.ops.operands import inviting
from properties.programs.grower import Grower, Step

_COMMON = ("add", "sub", "mul", "div", "maximum")
FOR_POSITIVES = ("sqrt", "rsqrt", "log", "log2", "log1p", "pow")


def _weight(row: ScalarOp) -> float:
    return 5 if row.name in _COMMON else 0.4 if row.predicate else 1


def _other_operand(grower: Grower, x: Node) -> Operand:
    return grower.pick(inviting(x.format)) if grower.chance(0.12) else grower.partner(x)


def _scalar_op(grower: Grower, x: Node) -> Node:
    rows = [row for row in SCALAR_OPS.values() if x.format in row.formats and not row.kernel_only]
    row = grower.weighted(rows, list(map(_weight, rows)))
    if row.name in FOR_POSITIVES and grower.chance(0.9):
        return apply(row.name, abs(x) + 0.5, *[x] * (row.arity - 1))
    operands = [x, *(_other_operand(grower, x) for _ in range(row.arity - 1))]
    is_directed = row.rounds and x.format.is_float and grower.chance(0.05)
    options = {"rounding": grower.pick(ROUNDINGS)} if is_directed else {}
    return apply(row.name, *grower.shuffled(operands), **options)


def _convert(grower: Grower, x: Node) -> Node:
    to = grower.format()
    if to.is_float and grower.chance(0.15):
        return x.astype(to, rounding=grower.pick(ROUNDINGS), saturate=grower.chance(0.5))
    converted = x.astype(to)
    return converted.astype(x.format) if grower.chance(0.2) else converted


def bitcast(grower: Grower, x: Node) -> Node:
    return x.bitcast(grower.pick([each for each in FORMATS.values() if each.bits == x.format.bits]))


def select(grower: Grower, x: Node) -> Node:
    if x.format is i1:
        type = Type(grower.format(), x.shape)
        return accy.select(x, grower.tensor(type), grower.tensor(type))
    flag = x < grower.partner(x) if grower.chance(0.6) else grower.tensor(Type(i1, x.shape))
    return accy.select(flag, x, grower.partner(x))


def stop_gradient(grower: Grower, x: Node) -> Node:
    return grower.builder.stop_gradient(x)


STEPS = (
    Step(_scalar_op, 10),
    Step(_convert, 2),
    Step(bitcast, 0.15),
    Step(select, 1),
    Step(stop_gradient, 0.1),
)
