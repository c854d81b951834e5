"""Elementwise functions, extended to the formats that the IR's own ops leave out."""

from accy.ir import Format, Type, i1, u8
from accy.tensor.positional import Node, broadcast, iota, reshape
from accy.tensor.reductions import reduce
from accy.tracing.elementwise import pow, select, ushr


def add(a: Node, b: Node) -> Node:
    return a | b if a.format is i1 else a + b


def multiply(a: Node, b: Node) -> Node:
    return a & b if a.format is i1 else a * b


def convert(x: Node, to: Format) -> Node:
    return x != 0 if to is i1 and x.format is not i1 else x.astype(to)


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


def in_total_order(x: Node) -> Node:
    """Integers in IEEE's total order of `x`: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    if not x.format.is_float:
        return x
    bits = x.bitcast(x.format.signed)
    return select(bits < 0, bits ^ bits.format.max, bits)


def bitcast(x: Node, to: Type) -> Node:
    """If the widths differ, the narrower side has an extra last axis, low bits first."""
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
