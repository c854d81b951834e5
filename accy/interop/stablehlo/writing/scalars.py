"""Elementwise ops: StableHLO's own, guarded where its result is undefined, or compositions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from accy.expand import exact
from accy.expand.floats import decompose
from accy.interop.stablehlo.reading.rules import OUR_OPS
from accy.interop.stablehlo.writing import fma
from accy.interop.stablehlo.writing.writer import Rule, native
from accy.ir import FORMATS, Format, Op, f32, f64, i1
from accy.tensor.positional import Node, repeated_number
from accy.tracing.elementwise import ceil, floor, isnan, log, minimum, pow, select, ushr


def _plain(name: str, op: Op, *operands: Node) -> Node:
    return native(name, op, *operands)


def _composed(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda op, *operands: function(*operands)


def _compare(op: Op, a: Node, b: Node) -> Node:
    direction = f"#stablehlo<comparison_direction {op.name.upper()}>"
    return native("compare", op, a, b, comparison_direction=direction)


def _divide(name: str, op: Op, x: Node, y: Node) -> Node:
    """Among integers, a zero divisor and MIN / -1 are undefined. MIN / 1 has the right answers."""
    format = x.format
    if format.is_float or repeated_number(y) not in (None, 0, -1):
        return native(name, op, x, y)
    is_open = is_zero = y == 0
    if format.is_signed:
        is_open |= (x == format.min) & (y == -1)
    all_ones = -1 if format.is_signed else format.max
    by_zero = x if op.name == "rem" else all_ones
    return select(is_zero, by_zero, native(name, op, x, select(is_open, 1, y)))


def _shift(op: Op, x: Node, amount: Node) -> Node:
    format, fixed = x.format, repeated_number(amount)
    keeps_sign = op.name == "shr" and format.is_signed
    right = "shift_right_arithmetic" if keeps_sign else "shift_right_logical"
    name = "shift_left" if op.name == "shl" else right
    if fixed is not None and 0 <= fixed < format.bits:
        return native(name, op, x, amount)
    unsigned = amount.bitcast(format.unsigned)
    shifted = native(name, op, x, minimum(unsigned, format.bits - 1).bitcast(format))
    return shifted if keeps_sign else select(unsigned < format.bits, shifted, 0)


def _ignoring_nan(name: str, op: Op, a: Node, b: Node) -> Node:
    if a.format.is_float:
        return _composed(exact.RULES[op.name])(op, a, b)
    return native(name, op, a, b)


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


def _convert(op: Op, x: Node) -> Node:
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
        return native("convert", op, x)
    x = x.astype(f32) if x.format.is_narrow else x  # which holds the ends of every integer's range
    is_low, is_high = x <= to.min, x >= to.max + 1
    inside = native("convert", op, select(is_low | is_high | isnan(x), 0, x))
    return select(is_high, to.max, select(is_low, to.min, inside))


def _bitcast(op: Op, x: Node) -> Node:
    return x if op.result.format is x.format else native("bitcast_convert", op, x)


_NATIVE = {ours: theirs for theirs, ours in OUR_OPS.items()}
_NATIVE |= {"add": "add", "mul": "multiply", "erf": "chlo.erf"}

RULES: dict[str, Rule] = {
    **{ours: partial(_plain, theirs) for ours, theirs in _NATIVE.items()},
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _compare),
    **dict.fromkeys(("shl", "shr", "ushr"), _shift),
    **{name: _composed(exact.RULES[name]) for name in ("copysign", "tf32_round")},
    "abs": lambda op, x: x if x.format.kind == "unsigned" else native("abs", op, x),
    "bitcast": _bitcast,
    "convert": _convert,
    "div": partial(_divide, "divide"),
    "exp2": lambda op, x: pow(2, x),
    "fma": _composed(fma.fma),
    "fmax": partial(_ignoring_nan, "maximum"),
    "fmin": partial(_ignoring_nan, "minimum"),
    "isnan": lambda op, x: x != x,
    "log2": _composed(_log2),
    "pow": partial(_plain, "power"),
    "rem": partial(_divide, "remainder"),
    "trunc": lambda op, x: select(x < 0, ceil(x), floor(x)),
    "umulhi": _composed(_high_product),
}
