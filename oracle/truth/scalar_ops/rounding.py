"""Rounding arrays of wide floats to a format. Results stay in f64, and overflow is infinite."""

from __future__ import annotations

import math

import numpy as np

from accy.ir import Array, Format, Rounding, f32, f64

# Where this is no wider than f64, whatever needs its extra bits goes to the scalar tier.
_EXTENDED = np.dtype(np.longdouble)
HAS_EXTENDED = np.finfo(_EXTENDED).nmant > 60

_EXPONENT_FIELD = np.uint64(0x7FF << 52)
_TO_INTEGER = {"nearest_even": np.rint, "toward_zero": np.trunc, "down": np.floor, "up": np.ceil}


def wide_dtype(format: Format) -> np.dtype[np.floating]:
    """The type in which to compute a result of `format`."""
    return _EXTENDED if format is f64 else np.dtype(np.float64)


def unit_roundoff(format: Format) -> float:
    return math.ldexp(1, -format.fraction_bits - 1)


def least_normal(format: Format) -> float:
    return math.ldexp(1, format.min_exponent)


def least_subnormal(format: Format) -> float:
    return math.ldexp(1, format.min_exponent - format.fraction_bits)


def spacing(x: Array, format: Format) -> Array:
    """The gap between the values of `format` at the magnitude of the f64 `x`."""
    power = (x.view(np.uint64) & _EXPONENT_FIELD).view(np.float64)
    highest = math.ldexp(0.5, math.frexp(format.max)[1])
    return np.asarray(np.clip(power, least_normal(format), highest) * 2.0**-format.fraction_bits)


def excess_ulps(x: Array, format: Format) -> Array:
    """By how many of the format's last gaps the magnitude of `x` exceeds its largest value.

    From 1 on, no finite value is a neighbour of `x`: infinity stands where the next value would.
    """
    return np.asarray((np.abs(x) - format.max) / spacing(np.array([format.max], float), format)[0])


def step_toward(nearest: Array, error: Array, rounding: Rounding) -> Array:
    """The f64 that `nearest + error` rounds to. Only the sign of `error` matters."""
    if rounding == "nearest_even":
        return nearest
    down = ~np.signbit(nearest) if rounding == "toward_zero" else np.asarray(rounding == "down")
    moves = np.where(down, error < 0, error > 0)
    return np.where(moves, np.nextafter(nearest, np.where(down, -np.inf, np.inf)), nearest)


def to_odd(nearest: Array, error: Array) -> Array:
    """An f64 that rounds to every narrower format, in every mode, as `nearest + error` does."""
    inexact = np.abs(error) > 0
    if not inexact.any():
        return nearest
    rounded_away = inexact & (np.signbit(error) != np.signbit(nearest))
    return np.asarray((nearest.view(np.uint64) - rounded_away) | inexact).view(np.float64)


def settle(nearest: Array, error: Array, format: Format, rounding: Rounding) -> Array:
    """An f64 that `round_to` takes to the same value as it would `nearest + error`."""
    return step_toward(nearest, error, rounding) if format is f64 else to_odd(nearest, error)


def round_to(x: Array, format: Format, rounding: Rounding = "nearest_even") -> Array:
    """`x`, an f64 or wider, rounded once."""
    if x.dtype != np.float64:
        nearest = x.astype(np.float64)
        x = settle(nearest, (x > nearest).astype(np.float64) - (x < nearest), format, rounding)
    if format is f64:
        return x
    if format is f32 and rounding == "nearest_even":
        return x.astype(np.float32).astype(np.float64)
    gap = spacing(x, format)
    rounded = _TO_INTEGER[rounding](x / gap) * gap
    beyond = np.abs(rounded) > format.max
    if beyond.any():
        inward = {"nearest_even": False, "toward_zero": True, "down": x > 0, "up": x < 0}[rounding]
        limit = np.where(inward & np.isfinite(x), format.max, np.inf)
        rounded = np.where(beyond, np.copysign(limit, x), rounded)
    return np.asarray(rounded)
