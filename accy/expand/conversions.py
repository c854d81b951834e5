"""Conversions outside the core. A narrow format is entered and left only through f32."""

from __future__ import annotations

import math

from accy.expand.directed import Nearest
from accy.expand.floats import (
    bits,
    clamp,
    exponent_mask,
    has_sign,
    least_normal,
    sign_bit,
    sign_mask,
)
from accy.ir import Format, Rounding, bf16, f8e5m2, f16, f32, f64, i32, u16, u32
from accy.kernel import Value
from accy.tracing.elementwise import ceil, floor, isnan, minimum, select


def convert(x: Value, *, to: Format, rounding: Rounding, saturate: bool) -> Value:
    source = x.format
    if source.is_narrow:
        if to is f32 and rounding == "nearest_even" and not saturate:
            return _widen(x)
        return x.astype(f32).astype(to, rounding=rounding, saturate=saturate)
    if to.is_narrow and source is not f32:
        # An integer too large for f32 to hold overflows every narrow format but bf16.
        is_safe = _is_exact(source, f32) or (source is not f64 and to is not bf16)
        middle = x.astype(f32) if is_safe else nearest_in(x, f32).to_odd()
        return middle.astype(to, rounding=rounding, saturate=saturate)
    if to.is_narrow:
        if saturate:
            return clamp(x, to.min, to.max).astype(to, rounding=rounding)
        return _narrow(x, to, rounding)
    if saturate:
        return clamp(x.astype(to, rounding=rounding), to.min, to.max)
    return x.astype(to) if _is_exact(source, to) else nearest_in(x, to).rounded(rounding)


def _is_exact(source: Format, to: Format) -> bool:
    return to.holds(source) if source.is_float else source.bits <= to.fraction_bits


def nearest_in(x: Value, to: Format) -> Nearest:
    nearest = x.astype(to)
    back = nearest.astype(x.format)
    is_above = back > x
    if x.format.is_integer:
        # Just past the top of the integer's range, the way back saturates.
        is_above |= nearest >= x.format.max + 1
    return Nearest(nearest, select(is_above, -1, select(back < x, nearest.full(1), 0)))


def _rebias(format: Format) -> int:
    """What the bits of a normal f32 have over those of `format`, once they are aligned."""
    return (f32.bias - format.bias) << f32.fraction_bits


def _least_subnormal(format: Format) -> float:
    return math.ldexp(1, format.min_exponent - format.fraction_bits)


def _widen(x: Value) -> Value:
    format = x.format
    if (known := x.trace.constant(x.var)) and known.is_uniform:
        number = float(known.array.flat[0])
        return x.full(math.nan if math.isnan(number) else number, f32)  # a NaN may be signalling
    if format is bf16:
        return (bits(x).astype(u32) << 16).bitcast(f32)
    if format is f8e5m2:
        return (bits(x).astype(u16) << 8).bitcast(f16).astype(f32)
    word = bits(x).astype(i32)
    magnitude = word & (sign_mask(format) - 1)
    aligned = (magnitude << (f32.fraction_bits - format.fraction_bits)) + _rebias(format)
    aligned = select(magnitude > format.encode(format.max), aligned | exponent_mask(f32), aligned)
    subnormal = magnitude.astype(f32) * _least_subnormal(format)
    value = select(magnitude < 1 << format.fraction_bits, subnormal, aligned.bitcast(f32))
    sign = (word ^ magnitude) << (f32.bits - format.bits)
    return (value.bitcast(i32) | sign).bitcast(f32)


def _narrow(x: Value, to: Format, rounding: Rounding) -> Value:
    """Rounds by adding to the bits, so that a carry moves to the next binade or to infinity."""
    size = abs(x)
    magnitude, dropped = bits(size), f32.fraction_bits - to.fraction_bits
    # One past the largest finite code is infinity, or NaN in a format that has none.
    largest = to.encode(to.max)
    if rounding == "nearest_even":
        increment = ((magnitude >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
        limit = magnitude.full(largest + 1)
    else:
        is_outward = _is_outward(x, rounding)
        increment = select(is_outward, magnitude.full((1 << dropped) - 1), 0)
        limit = select(is_outward | (size == math.inf), magnitude.full(largest + 1), largest)
    if to is bf16:
        code = (magnitude + increment) >> dropped
    else:
        normal = minimum((magnitude + increment - _rebias(to)) >> dropped, limit)
        code = select(size < least_normal(to), _subnormal_code(x, to, rounding), normal)
    code = select(isnan(x), sign_mask(to) - 1, code) | (sign_bit(x) >> (f32.bits - to.bits))
    return code.astype(to.unsigned).bitcast(to)


def _is_outward(x: Value, rounding: Rounding) -> Value:
    """Whether a directed rounding moves `x` away from zero."""
    is_negative = has_sign(x)
    if rounding == "toward_zero":
        return is_negative.full(False)
    return is_negative if rounding == "down" else ~is_negative


def _subnormal_code(x: Value, to: Format, rounding: Rounding) -> Value:
    """The number of least subnormals in `x`, which is below the normal range of `to`."""
    unit = _least_subnormal(to)
    shifter = math.ldexp(unit, f32.fraction_bits)  # its last place is worth one unit
    size = abs(x)
    if rounding != "nearest_even":
        units = size * (1 / unit)
        size = select(_is_outward(x, rounding), ceil(units), floor(units)) * unit
    return bits(size + shifter) - f32.encode(shifter)
