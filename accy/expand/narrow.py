"""Ops on 8- and 16-bit floats: widen, compute, and round once more."""

from __future__ import annotations

from collections.abc import Sequence

from accy.expand.directed import nearest_sum
from accy.ir import SCALAR_OPS, Rounding, bf16, f32, f64
from accy.kernel import Value
from accy.tracing import apply


def compute(name: str, operands: Sequence[Value], rounding: Rounding) -> Value:
    """Rounding twice is harmless in one direction, or to nearest from twice the precision."""
    format, row = operands[0].format, SCALAR_OPS[name]
    if name == "fma" and rounding == "nearest_even":
        return _fma(*operands)
    options = {"rounding": rounding} if row.rounds else {}
    wide: Value = apply(name, *(x.astype(f32) for x in operands), **options)
    return wide if row.predicate else wide.astype(format, rounding=rounding)


def _fma(a: Value, b: Value, c: Value) -> Value:
    # The product must be exact, and that of two bf16 values can leave the range of f32.
    wide = f64 if a.format is bf16 else f32
    return nearest_sum(a.astype(wide) * b.astype(wide), c.astype(wide)).to_odd().astype(a.format)


def fma_pairs(a: Value, b: Value, total: Value) -> Value:
    """The op of that name. In this form it is right for subnormals too."""
    for x, y in ((a & 0xFFFF0000, b & 0xFFFF0000), (a << 16, b << 16)):
        total = apply("fma", x.bitcast(f32), y.bitcast(f32), total)
    return total
