"""Single ops as programs, to ask another compiler whether it implements them."""

from __future__ import annotations

from accy.ir import ELEMENTWISE, Op, Program, Region, Type, Var
from oracle.truth.stepwise import alone


def sample(op: Op) -> Program:
    """`op` alone. An elementwise one gets a fixed shape, so that its answer can be cached."""
    if op.name not in ELEMENTWISE:
        return alone(op)
    *operands, result = (Var(Type(var.format, (8,))) for var in (*op.operands, op.result))
    resized = Op(op.name, tuple(operands), (result,), op.attrs)
    return Program.of(op.name, Region(resized.operands, (resized,), resized.results))
