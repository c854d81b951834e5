"""Rounding a true result once, to any float format and in any mode.

A true result is held as the nearest f64 and a residual, of which only the sign counts. As in all
of this package's arithmetic, the caller silences NumPy with `np.errstate(all="ignore")`.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from accy.ir import Format, Rounding, f16, f32, f64

# An array or a NumPy scalar. NumPy's annotations cannot follow code that takes both.
Lanes: TypeAlias = Any

_TO_WHOLE = {"nearest_even": np.rint, "toward_zero": np.trunc, "down": np.floor, "up": np.ceil}
_SPLITTER = 2.0**27 + 1
_LEAST_F64_EXPONENT = -1074


def reinterpret(x: Lanes, dtype: np.dtype[Any]) -> Lanes:
    return x.view(dtype)[()]


def two_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum, and its exact rounding error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def two_product(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded product, and its exact rounding error, for f64 of moderate size."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def to_odd(nearest: Lanes, residual: Lanes) -> Lanes:
    """An inexact result as its odd f64 neighbour, which any shorter format rounds correctly."""
    is_inexact = abs(residual) > 0
    is_too_far = is_inexact & ((residual < 0) != (nearest < 0))
    return ((nearest.view(np.int64) - is_too_far) | is_inexact).view(np.float64)


def settle(nearest: Lanes, residual: Lanes, to: Format, rounding: Rounding) -> Lanes:
    """The true result `nearest + residual` in `to`. A NaN residual counts as none."""
    if to is not f64:
        return narrow(to_odd(nearest, residual), to, rounding)
    if rounding == "nearest_even":
        return nearest
    upward = np.signbit(nearest) if rounding == "toward_zero" else rounding == "up"
    neighbour = np.nextafter(nearest, np.where(upward, np.inf, -np.inf))
    return np.where(np.where(upward, residual > 0, residual < 0), neighbour, nearest)


def rescale(nearest: Lanes, residual: Lanes, exponent: Lanes) -> tuple[Lanes, Lanes]:
    """A true result times `2**exponent`, which may leave the normal range of f64."""
    scaled = np.ldexp(nearest, exponent)
    lost = nearest - np.ldexp(scaled, -exponent)
    # A subnormal is rounded a second time, and a tie there is one only without a residual.
    is_tie = (lost != 0) & (np.ldexp(abs(lost), exponent - _LEAST_F64_EXPONENT) == 0.5)
    is_beyond = is_tie & (np.sign(residual) == np.sign(lost))
    scaled = np.where(is_beyond, np.nextafter(scaled, np.copysign(np.inf, lost)), scaled)
    return scaled, np.where(lost == 0, residual, np.where(is_beyond, -lost, lost))


def narrow(x: Lanes, to: Format, rounding: Rounding, saturate: bool = False) -> Lanes:
    """An f64 rounded to `to`."""
    if saturate:
        x = np.clip(x, to.min, to.max)
    if to is f64 or (rounding == "nearest_even" and to in (f16, f32)):
        return x.astype(to.dtype)
    spacing = np.maximum(np.frexp(x)[1] - 1, to.min_exponent) - to.fraction_bits
    rounded = np.ldexp(_TO_WHOLE[rounding](np.ldexp(x, -spacing)), spacing)
    beyond = np.inf if to.has_infinity else np.nan
    highest = beyond if rounding in ("nearest_even", "up") else to.max
    lowest = -beyond if rounding in ("nearest_even", "down") else to.min
    rounded = np.where(rounded > to.max, highest, np.where(rounded < to.min, lowest, rounded))
    return np.where(np.isinf(x), np.copysign(beyond, x), rounded).astype(to.dtype)
