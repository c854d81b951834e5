"""Chooses an op's expansion. Each removes an attribute or a narrow format, or gives core ops."""

from __future__ import annotations

from collections.abc import Callable

from accy.expand import approx, atomics, conversions, directed, elementary, exact, matrices, narrow
from accy.ir import SCALAR_OPS, Op, Target
from accy.kernel import Buffer, Value
from accy.tracing import Trace

PLAIN: dict[str, Callable[..., Value]] = {**exact.RULES, **elementary.RULES}


def expansion(trace: Trace, op: Op, target: Target) -> Value:
    """Add ops to `trace` that give the result of `op`, which is not core."""
    if op.name == "atomic":
        buffer, *rest = op.operands
        index, value = (Value(trace, var) for var in rest)
        return atomics.swap_loop(Buffer(trace, buffer), index, value, **op.attrs)
    if op.name == "load_matrix":
        buffer, start = op.operands
        return matrices.load_matrix(Buffer(trace, buffer), Value(trace, start), **op.attrs)
    operands = [Value(trace, var) for var in op.operands]
    if op.name == "convert":
        return conversions.convert(*operands, **op.attrs)
    if op.name == "fma_pairs":
        return narrow.fma_pairs(*operands)
    rounding = op.attrs.get("rounding", "nearest_even")
    if op.attrs.get("approx"):
        return approx.approximate(op.name, operands, target, flush=op.attrs["flush"])
    # Flushing is only allowed, not required. It is copied where a GPU has an instruction that
    # does it, so that the other executors give that instruction's bits.
    if op.attrs.get("flush") and SCALAR_OPS[op.name].rounds:
        return exact.flushing(op.name, operands, rounding)
    if operands[0].format.is_narrow and op.name not in exact.ON_BITS:
        return narrow.compute(op.name, operands, rounding)
    if rounding != "nearest_even":
        return directed.compute(op.name, operands, rounding)
    return PLAIN[op.name](*operands)
