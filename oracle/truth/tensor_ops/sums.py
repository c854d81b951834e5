"""Bounds on float sums and products whose terms may combine in any order.

In any one order, rounding is monotonic, so the lowest sum is a sum of the terms' lower ends. The
last addition is left out of the error bound and done as a real rounding of it, so that a sum of
two terms is one point.
"""

from __future__ import annotations

import numpy as np

from accy.ir import Array, Format
from oracle.truth.intervals import Span
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops.rounding import (
    least_normal,
    least_subnormal,
    round_to,
    unit_roundoff,
    wide_dtype,
)
from oracle.truth.tensor_ops.groups import Fold

# Covers a partial result that is rounded to a wider format first, and the bound's own rounding.
_SLACK = 1 + 2.0**-10


def _compounded(steps: Array, format: Format) -> Array:
    """The relative error of so many roundings in a row."""
    return np.asarray(np.expm1(np.minimum(steps * unit_roundoff(format) * _SLACK, 700)))


def rounding_error(
    steps: Array, total: Array, peak: Array, format: Format, policy: TolerancePolicy
) -> Array:
    """The error of so many additions, whose terms' magnitudes add up to `total`.

    No exact partial sum is beyond `peak`, the greater of what the two signs' terms add up to.
    """
    error = _compounded(steps, format) * peak
    if format.is_narrow and not policy.keeps_wide(format):
        # Jeannerod and Rump (2013): in one format, the errors of a sum do not compound.
        error = np.minimum(error, steps * unit_roundoff(format) * _SLACK * total)
    return np.asarray(error)


def underflow_step(format: Format, policy: TolerancePolicy) -> float:
    """The most that one result can lose by being tiny."""
    return least_normal(format) if "flush" in policy else least_subnormal(format)


def quantum(x: Array) -> Array:
    """The greatest power of two that divides each finite f64. For zero it is infinite."""
    mantissa, exponent = np.frexp(x)
    digits = (mantissa * 2.0**53).astype(np.int64)
    return np.where(x == 0, np.inf, np.ldexp((digits & -digits) * 2.0**-53, exponent))


def fits(total: Array, unit: Array, digits: int) -> Array:
    """Where every multiple of `unit` up to `total` has at most so many binary digits."""
    return np.asarray(total <= np.ldexp(unit, digits))


def wide_error(total: Array, unit: Array, count: Array) -> Array:
    """The error that the reference itself makes in a sum, and in adding a bound to it."""
    wide = np.finfo(total.dtype)
    return np.where(fits(total, unit, wide.nmant), 0, (count + 1) * wide.eps * total)


def overflows(x: Array, format: Format) -> Array:
    return np.asarray(np.isinf(round_to(x, format)))


def _highest(
    terms: Array, fold: Fold, format: Format, policy: TolerancePolicy, rounded: bool
) -> tuple[Array, Array]:
    """The greatest sum before its last rounding, and where some order may reach +inf."""
    finite = np.where(np.isfinite(terms), terms, 0)
    wide = finite.astype(wide_dtype(format), copy=False)
    gains, losses = fold(np.add, np.maximum(wide, 0)), fold(np.add, np.maximum(-wide, 0))
    count = fold(np.add, (finite != 0).astype(np.int64))
    unit = fold(np.minimum, quantum(finite)).astype(wide.dtype)
    total = gains + losses

    exact = fits(total, unit, format.fraction_bits + 1) & (unit >= least_subnormal(format))
    steps = np.where(exact, 0, np.maximum(count - (2 if rounded else 0), 0))
    tiny = underflow_step(format, policy)
    lost = np.where((unit < tiny) & (count > 1), count * wide.dtype.type(tiny), 0)

    def error(total: Array, peak: Array) -> Array:
        rounding = rounding_error(steps, total + lost, peak + lost, format, policy)
        return np.asarray(rounding + lost + wide_error(total, unit, count))

    highest = gains - losses + error(total, np.maximum(gains, losses))
    highest = np.where(gains == 0, np.minimum(highest, 0), highest)
    peak = gains + error(gains, gains)
    infinite = overflows(peak, format) | np.isinf(total) | fold(np.maximum, terms == np.inf)
    highest = np.where(infinite, np.inf, highest)
    return np.where(fold(np.maximum, terms == -np.inf), -np.inf, highest), infinite


def finish(
    name: str, lo: Array, hi: Array, nan: Array, format: Format, policy: TolerancePolicy
) -> Span:
    """Does the last rounding of wide bounds. If they have crossed, there is no number."""
    empty = ~(lo <= hi)
    lo, hi = (np.where(empty, np.nan, end) for end in (lo, hi))
    if policy.is_real:
        lo, hi = round_to(lo, format, "down"), round_to(hi, format, "up")
    elif lo.dtype != np.float64:
        lo, hi = round_to(lo, format), round_to(hi, format)
    return policy.round(name, Span(lo, hi, nan | empty), format, "nearest_even")


def add(
    name: str,
    terms: Span,
    fold: Fold,
    format: Format,
    policy: TolerancePolicy,
    *,
    rounded: bool = True,
) -> Span:
    """Unless the terms are `rounded` to the format, even the first addition may round them."""
    hi, can_rise = _highest(terms.hi, fold, format, policy, rounded)
    negated, can_fall = _highest(-terms.lo, fold, format, policy, rounded)
    # Only negative zeros add up to −0.
    lo, hi = (
        np.where(end == 0, np.where(fold(np.minimum, np.signbit(parts)), -0.0, 0.0), end)
        for end, parts in ((-negated, terms.lo), (hi, terms.hi))
    )
    lo = np.where(fold(np.maximum, np.isnan(terms.lo)), np.nan, lo)
    nan = fold(np.maximum, terms.may_be_nan) | (can_rise & can_fall)
    if not format.has_infinity:
        nan = nan | can_rise | can_fall
    return finish(name, lo, hi, nan, format, policy)


def _magnitudes(
    terms: Span, fold: Fold, format: Format, policy: TolerancePolicy
) -> tuple[Array, Array, Array, Array]:
    """Both bounds on a product's magnitude, and where some order may reach zero, and infinity."""
    wide = wide_dtype(format)
    small, large = terms.least_magnitude.astype(wide), terms.magnitude.astype(wide)
    count = fold(np.add, ((small != 1) | (large != 1)).astype(np.int64))

    def product(factors: Array) -> Array:
        return fold(np.multiply, np.where(np.isfinite(factors) & (factors > 0), factors, 1))

    # A product is exact if that of its factors' odd parts is.
    odd = np.where(terms.varies, 2.0**60, large / quantum(terms.magnitude))
    digits = product(odd)
    relative = _compounded(np.maximum(count - 2, 0), format) + count * np.finfo(wide).eps
    exact_here = (count <= 2) & (digits < 2.0 ** np.finfo(wide).nmant)
    relative = np.where((digits < 2.0 ** (format.fraction_bits + 1)) | exact_here, 0, relative)

    # No partial product is greater than that of the factors above 1, nor less than of those below.
    peak = product(np.maximum(large, 1)) * (1 + relative)
    trough = product(np.minimum(small, 1)) * (1 - relative)
    overflow, underflow = peak > format.max, trough < least_normal(format)
    lost = underflow_step(format, policy)
    # With two factors, the last rounding is the only one.
    overflow, underflow = overflow & (count > 2), underflow & (count > 2)
    hi = peak * product(np.minimum(large, 1)) + np.where(underflow, count * lost * peak, 0)
    growth = np.minimum(product(np.maximum(small, 1)), np.finfo(wide).max)
    lo = np.where(underflow, 0, trough * growth)

    can_vanish = underflow | fold(np.maximum, small == 0)
    can_blow_up = overflow | fold(np.maximum, large == np.inf)
    lo, hi = np.where(can_vanish, 0, np.maximum(lo, 0)), np.where(can_blow_up, np.inf, hi)
    lo = np.where(fold(np.maximum, small == np.inf), np.inf, lo)
    hi = np.where(fold(np.maximum, large == 0), 0, hi)
    lo = np.where(fold(np.maximum, np.isnan(small)) | (lo > hi), np.nan, lo)
    return lo, hi, can_vanish, can_blow_up


def multiply(name: str, terms: Span, fold: Fold, format: Format, policy: TolerancePolicy) -> Span:
    lo, hi, can_vanish, can_blow_up = _magnitudes(terms, fold, format, policy)
    negative = fold(np.not_equal, np.signbit(terms.lo))
    either = fold(np.maximum, np.signbit(terms.lo) != np.signbit(terms.hi))
    lowest = np.where(np.isnan(lo), np.nan, np.where(negative | either, -hi, lo))
    highest = np.where(negative & ~either, -lo, hi)
    nan = fold(np.maximum, terms.may_be_nan) | (can_vanish & can_blow_up)
    if not format.has_infinity:
        nan = nan | can_blow_up
    return finish(name, lowest, highest, nan, format, policy)
