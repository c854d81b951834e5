"""StableHLO's elementwise ops that do not correspond to a single op of the IR."""

import math

from accy.interop.lowerings.elementwise import in_total_order, is_finite
from accy.ir import f32, f64
from accy.tensor.positional import Node
from accy.tracing.elementwise import copysign, exp, isnan, pow, select, umulhi
from accy.tracing.value import apply


def shift_right_arithmetic(x: Node, amount: Node) -> Node:
    """It repeats the top bit of an unsigned format too."""
    signed = x.format.signed
    return (x.bitcast(signed) >> amount.bitcast(signed)).bitcast(x.format)


def sign(x: Node) -> Node:
    if x.format.is_float:
        return select(isnan(x) | (x == 0), x, copysign(1, x))
    return (x > 0).astype(x.format) - (x < 0).astype(x.format)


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
