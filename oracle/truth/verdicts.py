"""Whether an observed value is right, wrong, or inconclusive because its enclosure is too wide."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from accy.ir import AccyError, Array
from oracle.truth.enclosure import Enclosure, bits_of, extremes, is_nan, ordinal

_CONCLUSIVE_ULPS = 4
_CONCLUSIVE_FRACTION = 2.0**-8


@dataclass(frozen=True, eq=False)
class Judgement:
    """One verdict for each element, and how many ULP it lies outside its enclosure."""

    failed: Array
    passed: Array
    inconclusive: Array
    distance: Array


def _excess(a: Array, b: Array) -> Array:
    """How many steps of the format `a` lies above `b`; 0 if it does not."""
    # NumPy reads any nonzero byte as true, but an i1 that is not 0 or 1 is wrong.
    high, low = (bits_of(x) if x.dtype == bool else ordinal(x) for x in (a, b))
    steps = np.subtract(bits_of(high), bits_of(low))
    return np.where(high > low, steps, 0).astype(np.float64)


def ulp_distance(a: Array, b: Array) -> Array:
    """Steps of the format between two values. A NaN is infinitely far from any number."""
    nan_a, nan_b = is_nan(a), is_nan(b)
    steps = _excess(a, b) + _excess(b, a)
    return np.where(nan_a | nan_b, np.where(nan_a == nan_b, 0.0, np.inf), steps)


def width(enclosure: Enclosure) -> Array:
    """The width of each element's enclosure, in ULP."""
    return np.where(enclosure.is_nan, 0.0, _excess(enclosure.hi, enclosure.lo))


def is_conclusive(enclosure: Enclosure) -> Array:
    """Where the enclosure is narrow enough that a value inside it passes."""
    if enclosure.lo is enclosure.hi:
        return np.ones(enclosure.shape, bool)
    with np.errstate(all="ignore"):
        lo, hi = enclosure.lo.astype(np.float64), enclosure.hi.astype(np.float64)
        # Only magnitudes that are certain count, or one wide element would excuse all the others.
        certain = np.maximum(lo, -hi)
        scale = np.max(certain, where=np.isfinite(lo) & np.isfinite(hi), initial=0.0)
        narrow = (width(enclosure) <= _CONCLUSIVE_ULPS) | (hi - lo <= _CONCLUSIVE_FRACTION * scale)
        lowest, highest = extremes(enclosure.format)
        return np.asarray(narrow & ~((enclosure.lo == lowest) & (enclosure.hi == highest)))


def judge(enclosure: Enclosure, observed: Array) -> Judgement:
    observed = np.asarray(observed)
    if (observed.dtype, observed.shape) != (enclosure.lo.dtype, enclosure.shape):
        raise AccyError(
            "shape_mismatch" if observed.dtype == enclosure.lo.dtype else "format_mismatch",
            f"the result is {observed.dtype}{list(observed.shape)}, "
            f"but must be {enclosure.lo.dtype}{list(enclosure.shape)}",
        )
    if enclosure.lo is enclosure.hi and observed.tobytes() == enclosure.lo.tobytes():
        # Most outputs are the one value that is allowed.
        passed = np.ones(observed.shape, bool)
        failed = np.zeros_like(passed)
        return Judgement(failed, passed, failed, np.zeros(observed.shape))
    distance = _excess(enclosure.lo, observed) + _excess(observed, enclosure.hi)
    nan = is_nan(observed)
    same_bits = bits_of(observed) == bits_of(enclosure.lo)
    right_nan = nan & enclosure.may_be_nan & (same_bits | ~enclosure.exact_nan)
    distance = np.where(nan | enclosure.is_nan, np.where(right_nan, 0.0, np.inf), distance)
    inside, conclusive = distance == 0, is_conclusive(enclosure)
    verdicts = ~inside, inside & conclusive, inside & ~conclusive
    failed, passed, inconclusive = map(np.asarray, verdicts)
    return Judgement(failed, passed, inconclusive, distance)
