"""Elementwise ops that other formats lack, and guards for those that they leave undefined."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from accy.expand import exact
from accy.expand.floats import decompose
from accy.interop.exporting import fma
from accy.interop.exporting.writer import Rule
from accy.ir import FORMATS, Format, Op, f32, f64, i1
from accy.tensor.positional import Node, repeated_number
from accy.tracing.elementwise import ceil, floor, isnan, log, minimum, pow, select, ushr

# The other format's op, which takes our op and then operands for which it is defined.
Unguarded: TypeAlias = Callable[..., Node]


def composed(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda op, *operands: function(*operands)


def divide(unguarded: Unguarded, op: Op, x: Node, y: Node) -> Node:
    """Among integers, a zero divisor and MIN / -1 are undefined. MIN / 1 has the right answers."""
    format = x.format
    if format.is_float or repeated_number(y) not in (None, 0, -1):
        return unguarded(op, x, y)
    is_open = is_zero = y == 0
    if format.is_signed:
        is_open |= (x == format.min) & (y == -1)
    all_ones = -1 if format.is_signed else format.max
    by_zero = x if op.name == "rem" else all_ones
    return select(is_zero, by_zero, unguarded(op, x, select(is_open, 1, y)))


def shift(unguarded: Unguarded, op: Op, x: Node, amount: Node) -> Node:
    """An amount of the width or more is undefined."""
    format, fixed = x.format, repeated_number(amount)
    keeps_sign = op.name == "shr" and format.is_signed
    if fixed is not None and 0 <= fixed < format.bits:
        return unguarded(op, x, amount)
    unsigned = amount.bitcast(format.unsigned)
    shifted = unguarded(op, x, minimum(unsigned, format.bits - 1).bitcast(format))
    return shifted if keeps_sign else select(unsigned < format.bits, shifted, 0)


def _high_product(a: Node, b: Node) -> Node:
    format = a.format
    a, b = a.bitcast(format.unsigned), b.bitcast(format.unsigned)
    if wide := FORMATS.get(f"u{2 * format.bits}"):
        return ushr(a.astype(wide) * b.astype(wide), format.bits).astype(a.format).bitcast(format)
    half = format.bits // 2
    mask = (1 << half) - 1
    (a_low, a_high), (b_low, b_high) = ((x & mask, x >> half) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> half)
    carry = ((middle & mask) + a_low * b_high) >> half
    return (a_high * b_high + (middle >> half) + carry).bitcast(format)


def _log2(x: fma.Lanes) -> fma.Lanes:
    if x.format is not f64:
        return (log(x.astype(f64)) * (1 / math.log(2))).astype(x.format)
    # With no wider format, only a power of two is sure to be exact.
    mantissa, exponent = decompose(x)
    is_high = mantissa > math.sqrt(2)
    rest = log(select(is_high, mantissa * 0.5, mantissa)) * (1 / math.log(2))
    return rest + select(is_high, exponent + 1, exponent).astype(f64)


def convert(unguarded: Unguarded, op: Op, x: Node) -> Node:
    """A float outside an integer's range is undefined, and there is no saturation."""
    to: Format = op.attrs["to"]
    if op.attrs["saturate"]:
        y = x.astype(to)
        overflows = ~(abs(y) <= to.max)
        overflows = overflows & ~isnan(x) if x.format.is_float else overflows
        is_negative = x.full(False, i1) if x.format is i1 else x < 0
        return select(overflows, select(is_negative, y.full(to.min), to.max), y)
    if to is x.format:
        return x
    if not (x.format.is_float and to.is_integer):
        return unguarded(op, x)
    x = x.astype(f32) if x.format.is_narrow else x  # which holds the ends of every integer's range
    is_low, is_high = x <= to.min, x >= to.max + 1
    inside = unguarded(op, select(is_low | is_high | isnan(x), 0, x))
    return select(is_high, to.max, select(is_low, to.min, inside))


RULES: dict[str, Rule] = {
    **{name: composed(exact.RULES[name]) for name in ("copysign", "tf32_round")},
    "exp2": lambda op, x: pow(2, x),
    "fma": composed(fma.fma),
    "log2": composed(_log2),
    "trunc": lambda op, x: select(x > 0, floor(x), ceil(x)),
    "umulhi": composed(_high_product),
}
