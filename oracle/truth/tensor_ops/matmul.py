"""Bounds on a matmul that sums in any order, by midpoint-radius interval arithmetic."""

from __future__ import annotations

import numpy as np

from accy.ir import Array, Format, f32, f64
from oracle.truth.enclosure import Enclosure
from oracle.truth.exact.scalar import TF32
from oracle.truth.intervals import Span
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops.floats import tf32_round
from oracle.truth.scalar_ops.rounding import least_normal, wide_dtype
from oracle.truth.tensor_ops import sums
from oracle.truth.tensor_ops.rescaling import rounded_at_any_scale
from oracle.truth.values import Value

# The fewest products that a tensor core adds to its accumulator at once.
_BLOCK = 4


def _count(a: Array, b: Array) -> Array:
    """How many products have both factors marked."""
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64))


def _touched(a: Array, b: Array) -> Array:
    """Where some product has either factor marked."""
    return np.asarray(a.any(axis=-1, keepdims=True) | b.any(axis=-2, keepdims=True))


def of_integers(a: Enclosure, b: Enclosure, to: Format) -> Enclosure:
    product = (a.lo.astype(np.uint64) @ b.lo.astype(np.uint64)).astype(to.dtype)
    return Enclosure.of(product).or_unknown(_touched(a.lo != a.hi, b.lo != b.hi))


def _finite_part(x: Span, to: Format) -> tuple[Array, Array]:
    """Midpoint and radius, which are zero where an end is not finite."""
    finite = np.isfinite(x.lo) & np.isfinite(x.hi)
    lo, hi = (np.where(finite, end, 0).astype(wide_dtype(to)) for end in (x.lo, x.hi))
    middle = np.where(lo == hi, lo, lo / 2 + hi / 2)
    return middle, np.maximum(hi - middle, middle - lo)


def _unit(middle: Array, radius: Array, axis: int) -> Array:
    """A power of two that divides every value along `axis`, or 0 if they vary."""
    units = np.where(radius == 0, sums.quantum(middle.astype(np.float64)), 0)
    return np.asarray(units.min(axis, keepdims=True, initial=np.inf), middle.dtype)


def _infinite_products(a: Span, b: Span) -> tuple[Array, ...]:
    """Where a product may be +inf, may be −inf, may be NaN; is +inf or NaN; is −inf or NaN."""

    def either_way(first: str, second: str) -> Array:
        return np.asarray(
            _count(left[first], right[second]) + _count(left[second], right[first]) > 0
        )

    left, right = (
        {
            "+inf": x.lo == np.inf,
            "-inf": x.hi == -np.inf,
            "inf": np.isinf(x.least_magnitude),
            "positive": x.hi > 0,
            "negative": x.lo < 0,
            "zero": x.least_magnitude == 0,
            "not negative": x.lo >= 0,
            "not positive": x.hi <= 0,
        }
        for x in (a, b)
    )
    return (
        either_way("+inf", "positive") | either_way("-inf", "negative"),
        either_way("+inf", "negative") | either_way("-inf", "positive"),
        either_way("inf", "zero"),
        either_way("+inf", "not negative") | either_way("-inf", "not positive"),
        either_way("+inf", "not positive") | either_way("-inf", "not negative"),
    )


def _on_tensor_cores(
    a_size: Array, b_size: Array, total: Array, count: Array, format: Format
) -> tuple[Array, Array]:
    """The roundings that a sum of `count` products is worth, and what to add to their `total`.

    Each product may lose 2^-24 of the largest in its block, and each block three more such units,
    from its accumulator and its sum. A subnormal factor counts as the least normal.
    """
    sizes = [np.where(x > 0, np.maximum(x, least_normal(format)), 0) for x in (a_size, b_size)]
    raised = np.maximum(sizes[0] @ sizes[1] - total, 0)
    blocks = np.minimum(count, -(-a_size.shape[-1] // _BLOCK))
    return np.where((count == 1) & (raised == 0), 0, count + 3 * blocks), raised


def _finite_bounds(
    a: Span, b: Span, format: Format, to: Format, policy: TolerancePolicy, truncates: bool
) -> tuple[Array, Array, Array, Array]:
    """Both bounds on the finite products' sum, and where it may overflow downward and upward."""
    (a_middle, a_radius), (b_middle, b_radius) = _finite_part(a, to), _finite_part(b, to)
    a_size, b_size = np.abs(a_middle) + a_radius, np.abs(b_middle) + b_radius
    middle, total, count = a_middle @ b_middle, a_size @ b_size, _count(a_size > 0, b_size > 0)
    radius = np.zeros_like(total)
    if a_radius.any() or b_radius.any():
        radius = a_radius @ b_size + np.abs(a_middle) @ b_radius
    unit = _unit(a_middle, a_radius, -1) * _unit(b_middle, b_radius, -2)
    tiny = sums.underflow_step(to, policy)
    underflows = (unit < tiny) & (count > 0)
    # The products of one sign add up to no more than these.
    losses, gains = (total - middle + radius) / 2, (total + middle + radius) / 2

    if truncates:
        steps, raised = _on_tensor_cores(a_size, b_size, total, count, format)
    else:
        # Rounding all the products costs no more than two additions do.
        steps, raised = np.where(count > 1, count, 0), np.zeros_like(total)
    exact = sums.fits(total + raised, unit, to.fraction_bits + 1) & ~underflows
    may_lose = underflows & ((count > 1) | (truncates & (total < least_normal(to))))
    lost = np.where(may_lose, count * total.dtype.type(tiny), 0)
    peak = np.maximum(losses, gains) + raised + lost
    error = lost + sums.rounding_error(np.where(exact, 0, steps), total + lost, peak, to, policy)
    one_exact_product = (count == 1) & (radius == 0) & (format is not f64)
    error += np.where(one_exact_product, 0, sums.wide_error(total, unit, 2 * count))

    reach = radius + error
    lo, hi = middle - reach, middle + reach
    lo = np.where(_touched(a.lo < 0, b.lo < 0), lo, np.maximum(lo, 0))
    # The sum starts from +0. Only an underflow, or a tensor core, can make it −0.
    signed = truncates | (underflows & (np.abs(middle) - reach < tiny))
    scale = 1 if "flush" in policy else 2
    lo = np.where(signed & (lo >= 0) & (lo * scale <= tiny), -0.0, lo + 0.0)
    hi = np.where(signed & (hi <= 0) & (hi * scale >= -tiny), 0.0, hi + 0.0)
    return lo, hi, sums.overflows(losses + error, to), sums.overflows(gains + error, to)


def _may_be_tf32(format: Format, policy: TolerancePolicy) -> bool:
    return format is f32 and "tf32" in policy


def factor(x: Value, policy: TolerancePolicy) -> Span:
    """The values that a product may take its float operand to have."""
    span = Span.of(x.weight) if x.weight else policy.read(x.enclosure)
    if not _may_be_tf32(x.enclosure.format, policy):
        return span
    if x.weight:
        return rounded_at_any_scale(span, TF32, policy)
    return span.hull(Span(tf32_round(span.lo), tf32_round(span.hi), span.may_be_nan))


def of_floats(a: Span, b: Span, format: Format, to: Format, policy: TolerancePolicy) -> Span:
    truncates = to is f32 and (_may_be_tf32(format, policy) or format.is_narrow)
    lo, hi, can_fall, can_rise = _finite_bounds(a, b, format, to, policy, truncates)

    unbounded = _touched(*(x.varies & np.isinf(x.magnitude) for x in (a, b)))
    unbounded = unbounded | np.isnan(lo) | np.isnan(hi)
    can_fall, can_rise = can_fall | unbounded, can_rise | unbounded
    lo, hi = np.where(can_fall, -np.inf, lo), np.where(can_rise, np.inf, hi)
    nan = _touched(a.may_be_nan, b.may_be_nan)
    if any(np.isinf(x.least_magnitude).any() for x in (a, b)):
        rises, falls, invalid, never_low, never_high = _infinite_products(a, b)
        can_fall, can_rise, nan = can_fall | falls, can_rise | rises, nan | invalid
        lo = np.where(never_low, np.inf, np.where(falls, -np.inf, lo))
        hi = np.where(never_high, -np.inf, np.where(rises, np.inf, hi))
    lo = np.where(_touched(np.isnan(a.lo), np.isnan(b.lo)), np.nan, lo)
    nan = nan | (can_fall & can_rise if to.has_infinity else can_fall | can_rise)
    return sums.finish("dot", lo, hi, nan, to, policy)
