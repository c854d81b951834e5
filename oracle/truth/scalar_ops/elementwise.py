"""The enclosure of each elementwise op, on flat enclosures of equal length."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from accy.ir import APPROX_BOUNDS, SCALAR_OPS, Array, Format, Rounding, f32, f64, i1
from oracle.truth.enclosure import Enclosure
from oracle.truth.intervals import Span
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops import floats, integers, ordering
from oracle.truth.scalar_ops.arithmetic import ROUNDED, from_integer
from oracle.truth.scalar_ops.estimates import ESTIMATES, is_ordinary
from oracle.truth.scalar_ops.rounding import least_normal

# Long before this argument, `exp` is settled at zero or infinity, and its error grows no more.
_GROWTH_LIMIT = 2.0**10

_KEEP_BITS: dict[str, Callable[..., Enclosure]] = {
    "neg": ordering.negate,
    "abs": ordering.magnitude,
    "copysign": ordering.copysign,
    "isnan": ordering.isnan,
}


def _approximated(name: str, exact: Span, *operands: Span) -> Span:
    bound, size = APPROX_BOUNDS[name], operands[0].magnitude
    inexact = reduce(np.logical_and, (x.varies | is_ordinary(x.lo) for x in operands))
    relative = bound.relative + bound.relative_growth * np.minimum(size, _GROWTH_LIMIT)
    absolute = bound.absolute + (bound.absolute_growth * size if bound.absolute_growth else 0)
    padded = exact.padded(relative, absolute).faithful(f32)
    return exact.including(inexact, padded.lo, padded.hi)


def _with_underflow(name: str, rounded: Span, *operands: Span) -> Span:
    """An f64 result is rounded already, but x86 also flushes what rounds up to the least normal."""
    tiny = least_normal(f64)
    if not ((rounded.lo == tiny) | (rounded.hi == -tiny)).any():
        return rounded
    inward = floats.span(name, f64, "toward_zero", *operands)
    positive = (rounded.lo == tiny) & (inward.lo < tiny)
    negative = (rounded.hi == -tiny) & (inward.hi > -tiny)
    return rounded.including(positive, 0.0, 0.0).including(negative, -0.0, -0.0)


def _result(
    name: str,
    format: Format,
    rounding: Rounding,
    policy: TolerancePolicy,
    *operands: Span,
    like: str = "",
) -> Span:
    """The rounded result of one op, which may be as approximate as the op that it is `like`."""
    if policy.is_real and name in ROUNDED:
        # A span's ends are in f64, so those of an f64 result are rounded already.
        return Span.hull(*(floats.span(name, format, way, *operands) for way in ("down", "up")))
    ulps = np.inf if policy.is_real else policy.ulps_for(name, format) or 0
    exact = floats.span(name, format, rounding, *operands, ulps=ulps)
    if "flush" in policy and format is f64 and name in ROUNDED:
        exact = _with_underflow(name, exact, *operands)
    like = like or name
    approximate = "approx" in policy and format is f32 and rounding == "nearest_even"
    if approximate and like in APPROX_BOUNDS:
        exact = _approximated(like, exact, *operands)
    if name in ESTIMATES:
        return policy.round(name, exact, format, None)
    if name in floats.EXACT and not (policy.freedoms or policy.ulps):
        return exact
    return policy.round(name, exact, format, rounding)


def reciprocal(x: Enclosure, policy: TolerancePolicy) -> Enclosure:
    one = np.ones(x.shape)
    numerator = Span(one, one, np.zeros(x.shape, bool))
    quotient = _result("div", x.format, "nearest_even", policy, numerator, policy.read(x))
    return quotient.enclosure(x.format)


def _compute(
    name: str, rounding: Rounding, policy: TolerancePolicy, *operands: Enclosure
) -> Enclosure:
    format, spans = operands[0].format, [policy.read(x) for x in operands]
    result = _result(name, format, rounding, policy, *spans)
    if name == "div" and rounding == "nearest_even" and "reciprocal" in policy:
        inverse = policy.read(reciprocal(operands[1], policy))
        product = _result("mul", format, rounding, policy, spans[0], inverse, like="div")
        result = result.hull(product)
    return result.enclosure(format)


def as_compared(x: Enclosure, policy: TolerancePolicy) -> Enclosure:
    """`TolerancePolicy.read`, for ops that stay in the operand's format."""
    if x.format.is_float and ("flush" in policy or policy.keeps_wide(x.format)):
        return policy.read(x).enclosure(x.format)
    return x


def _truncate(x: Array, to: Format) -> Array:
    too_large = x >= to.max + 1
    inside = np.where(too_large | np.isnan(x), 0, np.maximum(np.trunc(x), to.min))
    return np.where(too_large, np.array(to.max, to.dtype), inside.astype(to.dtype))


def _float_to_integer(x: Span, to: Format) -> Enclosure:
    lo, hi = _truncate(x.lo, to), _truncate(x.hi, to)
    lo, hi = np.where(x.may_be_nan & (lo > 0), 0, lo), np.where(x.may_be_nan & (hi < 0), 0, hi)
    return Enclosure.between(lo, hi).compact()


def _saturated(x: Span, to: Format) -> Span:
    ends = [np.clip(end, to.min, to.max) for end in x.ends]
    return Span(ends[0], ends[-1], x.may_be_nan)


def convert(
    x: Enclosure,
    policy: TolerancePolicy,
    *,
    to: Format,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
) -> Enclosure:
    if to is i1:
        return ordering.compare("ne", as_compared(x, policy), Enclosure.of(np.zeros_like(x.lo)))
    if not to.is_float:
        if x.format.is_float:
            return _float_to_integer(policy.read(x), to)
        return integers.convert(x, to)
    if x.format.is_float:
        exact = policy.read(x)
    else:
        lo = from_integer(x.lo, to, rounding)
        exact = Span(lo, lo if x.lo is x.hi else from_integer(x.hi, to, rounding), x.may_be_nan)
    result = policy.round("convert", exact, to, rounding)
    return (_saturated(result, to) if saturate else result).enclosure(to)


def apply(
    name: str, attrs: Mapping[str, Any], policy: TolerancePolicy, *operands: Enclosure
) -> Enclosure:
    if name == "select":
        return ordering.select(*operands)
    if name == "bitcast":
        return ordering.bitcast(operands[0], attrs["to"])
    if name == "convert":
        return convert(operands[0], policy, **attrs)
    if name in _KEEP_BITS and operands[0].format.is_float:
        return _KEEP_BITS[name](*operands)
    if SCALAR_OPS[name].predicate:
        return ordering.compare(name, *(as_compared(x, policy) for x in operands))
    if name in ordering.EXTREMES:
        return ordering.extreme_of_two(name, *(as_compared(x, policy) for x in operands))
    if not operands[0].format.is_float:
        return integers.apply(name, *operands)
    spent = [freedom for freedom in ("approx", "flush") if attrs.get(freedom)]
    rounding = attrs.get("rounding", "nearest_even")
    return _compute(name, rounding, policy.granting(*spent), *operands)
