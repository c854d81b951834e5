"""Small tools that expansions share: a float's fields, clamps, polynomials and rare branches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from accy import kernel as k
from accy.ir import Format, Number
from accy.kernel import Value
from accy.tracing.elementwise import fma, select


def bits(x: Value) -> Value:
    return x.bitcast(x.format.unsigned)


def sign_mask(format: Format) -> int:
    return 1 << (format.bits - 1)


def fraction_mask(format: Format) -> int:
    return (1 << format.fraction_bits) - 1


def exponent_mask(format: Format) -> int:
    return ((1 << format.exponent_bits) - 1) << format.fraction_bits


def least_normal(format: Format) -> float:
    return math.ldexp(1, format.min_exponent)


def sign_bit(x: Value) -> Value:
    """The bits of `x` with all but the sign cleared."""
    return bits(x) & sign_mask(x.format)


def has_sign(x: Value) -> Value:
    """Whether the sign bit is set, as it is for −0."""
    return x.bitcast(x.format.signed) < 0


def flip(x: Value, sign: Value) -> Value:
    """`x`, negated where `sign` is the sign bit and not 0."""
    return (bits(x) ^ sign).bitcast(x.format)


def at_most(x: Value, limit: Value | Number) -> Value:
    """Keeps a NaN in `x`. Written this way round, it is one instruction on x86."""
    return select(x > limit, limit, x)


def at_least(x: Value, limit: Value | Number) -> Value:
    return select(x < limit, limit, x)


def clamp(x: Value, low: Number, high: Number) -> Value:
    return at_most(at_least(x, low), high)


def power_of_two(exponent: Value, format: Format) -> Value:
    """Two to an integer that lies in the normal range of `format`."""
    return ((exponent + format.bias) << format.fraction_bits).bitcast(format)


def decompose(x: Value) -> tuple[Value, Value]:
    """`m` and the integer `e` with x = m·2^e and 1 ≤ |m| < 2. Zero, infinity and NaN are `m`."""
    format = x.format
    is_tiny = abs(x) < least_normal(format)
    normal = bits(select(is_tiny, x * 2.0**format.fraction_bits, x))
    field = ((normal & exponent_mask(format)) >> format.fraction_bits).bitcast(format.signed)
    exponent = select(is_tiny, field - format.fraction_bits, field) - format.bias
    mantissa = normal & (sign_mask(format) | fraction_mask(format)) | format.encode(1.0)
    return select((x != 0) & (abs(x) < math.inf), mantissa.bitcast(format), x), exponent


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term first in `coefficients`."""
    total = x.full(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def any_lane(flags: Value) -> Value:
    """A scalar that says whether any of `flags` holds."""
    while (count := flags.type.size) > 1:
        half = (count + 1) // 2
        flags = k.permute(flags, range(half)) | k.permute(flags, range(count - half, count))
    return flags[0] if flags.shape else flags
