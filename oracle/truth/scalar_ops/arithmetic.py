"""The correctly rounded ops on arrays of f64, by error-free transformations.

Each gives an f64 that `round_to` finishes. For a narrower format that is the true result, or a
value so near it that they round alike; for f64 it is already rounded.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from accy.ir import Array, Format, Rounding, f64
from oracle.truth.exact import scalar
from oracle.truth.scalar_ops.rounding import settle, step_toward, to_odd

# So many binades from a product, a term only says which way to round it.
_FAR = 300
_TINY = np.finfo(np.float64).tiny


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


def _moderate_fma(a: Array, b: Array, c: Array, rounding: Rounding) -> Array:
    """In f64, where no step can overflow or underflow."""
    high, low = _two_product(a, b)
    total, error = two_sum(c, high)
    rest, lost = two_sum(error, low)
    nearest, error = two_sum(total, to_odd(rest, lost))
    fused = step_toward(nearest, np.where(error == 0, lost, error), rounding)
    return np.where(low == 0, _sum(high, c, f64, rounding), fused)


def _fma(a: Array, b: Array, c: Array, format: Format, rounding: Rounding) -> Array:
    if format is not f64:
        return _sum(a * b, c, format, rounding)
    (x, a_exponent), (y, b_exponent), (z, c_exponent) = map(np.frexp, (a, b, c))
    exponent = a_exponent + b_exponent
    z = np.ldexp(z, np.clip(c_exponent - exponent, -_FAR, _FAR))
    scaled = _moderate_fma(x, y, z, rounding)
    result = np.ldexp(scaled, exponent)
    result = step_toward(result, np.where(np.isinf(result), -result, 0), rounding)

    # A product under a quarter of the last place of `c` only says which way to round.
    is_negligible = exponent <= np.frexp(np.maximum(np.abs(c), _TINY))[1] - f64.fraction_bits - 4
    nudged = step_toward(np.where(c == 0, 0 * x * y, c), x * y, rounding)
    result = np.where(np.isfinite(c), np.where(is_negligible, nudged, result), c)
    exact_product = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    result = np.where(exact_product, _sum(a * b, c, format, rounding), result)
    # Scaling back has rounded these a second time.
    twice = (np.abs(result) <= _TINY) & (scaled != 0) & ~exact_product & ~is_negligible
    for i in np.flatnonzero(twice):
        operands = float(a[i]), float(b[i]), float(c[i])
        result[i] = scalar.apply("fma", f64, *operands, rounding=rounding)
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
