"""Float ops that never round: signs, minima and maxima, whole numbers and remainders."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from accy import kernel as k
from accy.expand.floats import (
    any_lane,
    at_least,
    at_most,
    bits,
    decompose,
    exponent_mask,
    least_normal,
    sign_bit,
    sign_mask,
)
from accy.ir import Rounding
from accy.ir.scalar_ops import DOUBLED_OPERANDS
from accy.kernel import Value
from accy.tracing import apply
from accy.tracing import elementwise as ops
from accy.tracing.elementwise import select

_TF32_DROPPED_BITS = 13


def neg(x: Value) -> Value:
    return (bits(x) ^ sign_mask(x.format)).bitcast(x.format)


def absolute(x: Value) -> Value:
    return (bits(x) & (sign_mask(x.format) - 1)).bitcast(x.format)


def copysign(magnitude: Value, sign: Value) -> Value:
    return (bits(absolute(magnitude)) | sign_bit(sign)).bitcast(sign.format)


def isnan(x: Value) -> Value:
    format = x.format
    if not format.is_narrow:
        return x != x
    greatest = format.encode(math.inf if format.has_infinity else format.max)
    return bits(absolute(x)) > greatest


def minimum(a: Value, b: Value) -> Value:
    # The two orders differ only for zeros and NaNs, and then either one's set bits must stay.
    return (bits(at_most(a, b)) | bits(at_most(b, a))).bitcast(a.format)


def maximum(a: Value, b: Value) -> Value:
    # As for the minimum, but the sign stays only if both have it.
    first, second = bits(at_least(a, b)), bits(at_least(b, a))
    return ((first | second) ^ ((first ^ second) & sign_mask(a.format))).bitcast(a.format)


def _ignoring_nan(extreme: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: select(ops.isnan(a), b, select(ops.isnan(b), a, extreme(a, b)))


def round_half_away(x: Value) -> Value:
    # The largest float below one half carries a true half over, but nothing less than it.
    almost_half = 0.5 - 2.0 ** -(x.format.fraction_bits + 2)
    return ops.trunc(x + ops.copysign(almost_half, x))


def tf32_round(x: Value) -> Value:
    half = 1 << (_TF32_DROPPED_BITS - 1)
    rounded = (bits(x) + half) >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS
    return select(ops.isnan(x), math.nan, rounded.bitcast(x.format))


def rem(x: Value, y: Value) -> Value:
    """Long division, with nearly as many bits to a step as the format has."""
    format, divisor = x.format, abs(y)
    mantissa, _ = decompose(divisor)

    def shorten(rest: Value) -> Value:
        binade = (bits(rest) & exponent_mask(format)).bitcast(format)
        multiple = at_least(mantissa * (binade * 2.0 ** (1 - format.fraction_bits)), divisor)
        # The quotient may round up to one too many. Either remainder is a float, so it is exact.
        left = ops.fma(-ops.trunc(rest / multiple), multiple, rest)
        return select(rest >= divisor, select(left < 0, left + multiple, left), rest)

    start = select((abs(x) < math.inf) & (divisor > 0), abs(x), math.nan)
    remainder: Value = k.while_loop(lambda rest: any_lane(rest >= divisor), shorten, start)
    return ops.copysign(remainder, x)


def flushed(x: Value) -> Value:
    """`x`, or a zero of its sign if it is subnormal."""
    return select(abs(x) < least_normal(x.format), sign_bit(x).bitcast(x.format), x)


def flushing(name: str, operands: Sequence[Value], rounding: Rounding) -> Value:
    """A rounded op with the bits of a GPU's `.ftz`.

    A GPU flushes a result that is below the least normal when it is rounded with no bound on its
    exponent. Twice the result shows whether it is, since that is rounded as a normal number.
    """
    operands = [flushed(x) for x in operands]
    result: Value = apply(name, *operands, rounding=rounding)
    if name not in DOUBLED_OPERANDS:
        return flushed(result)
    doubled = (x + x if i in DOUBLED_OPERANDS[name] else x for i, x in enumerate(operands))
    least = least_normal(result.format)
    is_below = abs(apply(name, *doubled, rounding=rounding)) < 2 * least
    is_flushed = (abs(result) < least) | ((abs(result) == least) & is_below)
    return select(is_flushed, sign_bit(result).bitcast(result.format), result)


# These read only the bits, so they serve the narrow formats as they are.
ON_BITS: dict[str, Callable[..., Value]] = {
    "neg": neg,
    "abs": absolute,
    "copysign": copysign,
    "isnan": isnan,
}
RULES: dict[str, Callable[..., Value]] = {
    **ON_BITS,
    "minimum": minimum,
    "maximum": maximum,
    "fmin": _ignoring_nan(ops.minimum),
    "fmax": _ignoring_nan(ops.maximum),
    "round": round_half_away,
    "tf32_round": tf32_round,
    "rem": rem,
}
