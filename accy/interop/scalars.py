"""StableHLO's elementwise ops whose meaning is not that of one op of ours."""

from __future__ import annotations

import math

from accy.ir import Format, Type, f32, f64, i1, u8
from accy.tensor.positional import Node, broadcast, iota, reshape
from accy.tensor.reductions import reduce
from accy.tracing.elementwise import copysign, exp, isnan, pow, select, umulhi, ushr
from accy.tracing.value import apply


def add(a: Node, b: Node) -> Node:
    return a | b if a.format is i1 else a + b


def multiply(a: Node, b: Node) -> Node:
    return a & b if a.format is i1 else a * b


def convert(x: Node, to: Format) -> Node:
    return x != 0 if to is i1 and x.format is not i1 else x.astype(to)


def shift_right_arithmetic(x: Node, amount: Node) -> Node:
    """It repeats the top bit of an unsigned format too."""
    signed = x.format.signed
    return (x.bitcast(signed) >> amount.bitcast(signed)).bitcast(x.format)


def sign(x: Node) -> Node:
    if x.format.is_float:
        return select(isnan(x) | (x == 0), x, copysign(1, x))
    return (x > 0).astype(x.format) - (x < 0).astype(x.format)


def is_finite(x: Node) -> Node:
    return abs(x) <= x.format.max


def power(base: Node, exponent: Node) -> Node:
    if base.format.is_float:
        return pow(base, exponent)
    result, square = base.full(1), base
    for bit in range(base.format.bits - base.format.is_signed):
        result = select(exponent & (1 << bit) != 0, result * square, result)
        square *= square
    if not base.format.is_signed:
        return result
    # The reciprocal truncates to 0, unless it is of 1 or -1.
    return select((exponent < 0) & (abs(base) != 1), 0, result)


def logistic(x: Node) -> Node:
    wide = x.astype(f32 if x.format.is_narrow else x.format)
    return (1 / (1 + exp(-wide))).astype(x.format)


def cbrt(x: Node) -> Node:
    size = abs(x).astype(f32 if x.format.is_narrow else f64)
    # A third is not a float, so the power is off by many ULP. One step of Newton's method mends it.
    near = pow(size, 1 / 3)
    root = near - (near - size / (near * near)) / 3
    return select((x != 0) & is_finite(x), copysign(root.astype(x.format), x), x)


def high_product(a: Node, b: Node) -> Node:
    high = umulhi(a, b)
    return high - select(a < 0, b, 0) - select(b < 0, a, 0) if a.format.is_signed else high


def in_total_order(x: Node) -> Node:
    """Integers in IEEE's total order of `x`: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    if not x.format.is_float:
        return x
    bits = x.bitcast(x.format.signed)
    return select(bits < 0, bits ^ bits.format.max, bits)


def compare(a: Node, b: Node, direction: str, kind: str | None) -> Node:
    if kind == "TOTALORDER":
        a, b = in_total_order(a), in_total_order(b)
    elif kind == "UNSIGNED" and a.format.is_signed:
        a, b = a.bitcast(a.format.unsigned), b.bitcast(b.format.unsigned)
    return apply(direction.lower(), a, b)


def reduce_precision(x: Node, exponent_bits: int, fraction_bits: int) -> Node:
    """Rounds the stored fraction to even. Outside the normal range lie only zero and infinity."""
    format = x.format
    bits = abs(x).bitcast(format.unsigned)
    dropped = format.fraction_bits - fraction_bits
    if dropped > 0:
        bits += ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)
        bits = (bits >> dropped) << dropped
    overflow = format.encode(math.inf if format.has_infinity else math.nan)
    if exponent_bits < format.exponent_bits:
        exponent, bias = bits >> format.fraction_bits, (1 << (exponent_bits - 1)) - 1
        bits = select(exponent > format.bias + bias, overflow, bits)
        bits = select(exponent <= format.bias - bias, 0, bits)
    elif not format.has_infinity:
        bits = select(bits > overflow, overflow, bits)
    return select(isnan(x), x, copysign(bits.bitcast(format), x))


def bitcast(x: Node, to: Type) -> Node:
    """The narrower format has a last axis more, which starts from the least significant bits."""
    if x.format.bits == to.format.bits:
        return x.bitcast(to.format)
    bits = x.astype(u8) if x.format is i1 else x.bitcast(x.format.unsigned)
    if x.format.bits < to.format.bits:
        wide = to.format.unsigned
        placed = bits.astype(wide) << iota(wide, x.shape, x.rank - 1) * x.format.bits
        return reduce(placed, "or", 0, [x.rank - 1]).bitcast(to.format)
    repeated = broadcast(reshape(bits, (*x.shape, 1)), to.shape)
    parts = ushr(repeated, iota(bits.format, to.shape, x.rank) * to.format.bits)
    return (
        parts & 1 != 0 if to.format is i1 else parts.astype(to.format.unsigned).bitcast(to.format)
    )
