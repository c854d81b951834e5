"""The correctly rounded ops on arrays of f64, by error-free transformations.

Each gives an f64 that `round_to` finishes. For a narrower format that is the true result, or a
value so near it that they round alike; for f64 it is already rounded.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from accy.ir import Array, Format, Rounding, f64
from oracle.truth import scalar
from oracle.truth.rounding import settle, step_toward, to_odd

# Between these magnitudes, no step of an error-free product overflows or underflows.
_SAFE = 2.0**-900, 2.0**900


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its error, which is NaN if the sum is not finite."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    (a1, a2), (b1, b2), product = _halves(a), _halves(b), a * b
    return product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2


def _sum(a: Array, b: Array, format: Format, rounding: Rounding) -> Array:
    if rounding == "down":
        # This also gives a cancelled sum its sign.
        return -_sum(-a, -b, format, "up")
    if format is not f64:
        return to_odd(*two_sum(a, b))
    if rounding == "nearest_even":
        return np.asarray(a + b)
    # With the larger first, no step overflows unless the sum does.
    swap = np.abs(a) < np.abs(b)
    large, small = np.where(swap, b, a), np.where(swap, a, b)
    return step_toward(a + b, small - ((a + b) - large), rounding)


def _product(a: Array, b: Array, format: Format, rounding: Rounding) -> Array:
    nearest: Array = a * b
    if format is not f64 or rounding == "nearest_even":
        return nearest
    (a, a_exponent), (b, b_exponent) = np.frexp(a), np.frexp(b)
    high, low = _two_product(a, b)
    error = (high - np.ldexp(nearest, -a_exponent - b_exponent)) + low
    return step_toward(nearest, error, rounding)


def _residual(x: Array, a: Array, b: Array) -> Array:
    """Has the sign of `x - a * b`."""
    high, low = _two_product(a, b)
    return np.asarray((x - high) - low)


def _quotient(a: Array, b: Array, format: Format, rounding: Rounding) -> Array:
    # An inexact quotient or root of narrower values is too far from any of them to round to one.
    nearest: Array = a / b
    if format is not f64 or rounding == "nearest_even":
        return nearest
    (a, a_exponent), (b, b_exponent) = np.frexp(a), np.frexp(b)
    scaled = np.clip(np.ldexp(nearest, b_exponent - a_exponent), -4, 4)
    return step_toward(nearest, _residual(a, scaled, b) * np.sign(b), rounding)


def _root(x: Array, format: Format, rounding: Rounding) -> Array:
    nearest: Array = np.sqrt(x)
    if format is not f64 or rounding == "nearest_even":
        return nearest
    half = np.frexp(x)[1] // 2
    scaled = np.ldexp(nearest, -half)
    return step_toward(nearest, _residual(np.ldexp(x, -2 * half), scaled, scaled), rounding)


def _fma(a: Array, b: Array, c: Array, format: Format, rounding: Rounding) -> Array:
    if format is not f64:
        return _sum(a * b, c, format, rounding)
    high, low = _two_product(a, b)
    total, error = two_sum(c, high)
    rest, lost = two_sum(error, low)
    nearest, error = two_sum(total, to_odd(rest, lost))
    fused = step_toward(nearest, np.where(error == 0, lost, error), rounding)

    exact_product = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    safe = np.abs(c) < _SAFE[1]
    for factor in (a, b, high):
        safe &= (_SAFE[0] < np.abs(factor)) & (np.abs(factor) < _SAFE[1])
    result = np.where(exact_product | (low == 0), _sum(high, c, format, rounding), fused)
    result = np.where(exact_product | np.isfinite(c), result, c)
    for i in np.flatnonzero(~exact_product & ~safe & np.isfinite(c)):
        result[i] = scalar.apply("fma", f64, *(float(x[i]) for x in (a, b, c)), rounding=rounding)
    return result


def from_integer(x: Array, format: Format, rounding: Rounding) -> Array:
    if x.dtype.itemsize < 8:
        return x.astype(np.float64)
    high, low = (x >> 32).astype(np.float64), (x & 0xFFFFFFFF).astype(np.float64)
    return settle(*two_sum(high * 2.0**32, low), format, rounding)


ROUNDED: dict[str, Callable[..., Array]] = {
    "add": _sum,
    "sub": lambda a, b, format, rounding: _sum(a, -b, format, rounding),
    "mul": _product,
    "div": _quotient,
    "sqrt": _root,
    "fma": _fma,
}
