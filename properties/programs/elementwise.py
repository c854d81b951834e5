"""Steps that apply scalar ops."""

from __future__ import annotations

import accy
from accy.ir import FORMATS, ROUNDINGS, SCALAR_OPS, Type, i1
from accy.ir.scalar_ops import ScalarOp
from accy.tensor.positional import Node
from accy.tracing import Operand, apply
from properties.ops.operands import special_constants
from properties.programs.generator import ProgramGenerator, Step

_COMMON = ("add", "sub", "mul", "div", "maximum")
FOR_POSITIVES = ("sqrt", "rsqrt", "log", "log2", "log1p", "pow")


def _weight(row: ScalarOp) -> float:
    return 5 if row.name in _COMMON else 0.4 if row.predicate else 1


def _other_operand(gen: ProgramGenerator, x: Node) -> Operand:
    return gen.pick(special_constants(x.format)) if gen.chance(0.12) else gen.partner(x)


def _scalar_op(gen: ProgramGenerator, x: Node) -> Node:
    rows = [row for row in SCALAR_OPS.values() if x.format in row.formats and not row.kernel_only]
    row = gen.weighted(rows, list(map(_weight, rows)))
    if row.name in FOR_POSITIVES and gen.chance(0.9):
        return apply(row.name, abs(x) + 0.5, *[x] * (row.arity - 1))
    operands = [x, *(_other_operand(gen, x) for _ in range(row.arity - 1))]
    is_directed = row.rounds and x.format.is_float and gen.chance(0.05)
    options = {"rounding": gen.pick(ROUNDINGS)} if is_directed else {}
    return apply(row.name, *gen.shuffled(operands), **options)


def _convert(gen: ProgramGenerator, x: Node) -> Node:
    to = gen.format()
    if to.is_float and gen.chance(0.15):
        return x.astype(to, rounding=gen.pick(ROUNDINGS), saturate=gen.chance(0.5))
    converted = x.astype(to)
    return converted.astype(x.format) if gen.chance(0.2) else converted


def bitcast(gen: ProgramGenerator, x: Node) -> Node:
    return x.bitcast(gen.pick([each for each in FORMATS.values() if each.bits == x.format.bits]))


def select(gen: ProgramGenerator, x: Node) -> Node:
    if x.format is i1:
        type = Type(gen.format(), x.shape)
        return accy.select(x, gen.tensor(type), gen.tensor(type))
    flag = x < gen.partner(x) if gen.chance(0.6) else gen.tensor(Type(i1, x.shape))
    return accy.select(flag, x, gen.partner(x))


def stop_gradient(gen: ProgramGenerator, x: Node) -> Node:
    return gen.builder.stop_gradient(x)


STEPS = (
    Step(_scalar_op, 10),
    Step(_convert, 2),
    Step(bitcast, 0.15),
    Step(select, 1),
    Step(stop_gradient, 0.1),
)
