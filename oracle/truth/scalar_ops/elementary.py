"""True values of the elementary functions, placed exactly among the values of a format.

An estimate decides the two neighbours of the true result unless it is within its own error of
one of them. That is so for most tiny and huge arguments, where a rule says on which side the
result lies. The few that remain go to the scalar tier.
"""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, reduce

import numpy as np

from accy.ir import Array, Format, as_format, f32, f64, require
from oracle.truth.exact import elementary
from oracle.truth.scalar_ops.estimates import ESTIMATES, is_ordinary
from oracle.truth.scalar_ops.rounding import (
    HAS_EXTENDED,
    excess_ulps,
    round_to,
    spacing,
    wide_dtype,
)

# An estimate's relative error is less than this many epsilons of its type.
_MARGIN = 32


def _above_one(x: Array, near: Array) -> tuple[Array, Array]:
    return near == 1, np.sign(x)


def _toward_zero(x: Array, near: Array) -> tuple[Array, Array]:
    return (near == x) | (np.abs(near) == 1), -np.sign(x)


def _is_power_of_two(x: Array) -> Array:
    return np.asarray(np.abs(np.frexp(x)[0]) == 0.5)


def _exp2_side(x: Array, near: Array) -> tuple[Array, Array]:
    whole = np.floor(x) == x
    return whole | (near == 1), np.sign(x) * ~whole


def _pow_side(x: Array, y: Array, near: Array) -> tuple[Array, Array]:
    exponent = (np.frexp(x)[1] - 1) * y
    exact = (y == 1) | (_is_power_of_two(x) & (np.floor(y) == y) & (np.abs(exponent) < 2000))
    side = np.sign(np.abs(x) - 1) * np.sign(y) * np.sign(near)
    return exact | (np.abs(near) == 1), side * ~exact


def _atan2_side(y: Array, x: Array, near: Array) -> tuple[Array, Array]:
    return _is_power_of_two(x) & (near * x == y), -np.sign(y)


# From finite, nonzero operands and the value that the result is very near: where the rule
# applies, and the sign of the true result less that value.
_SIDES: dict[str, Callable[..., tuple[Array, Array | int]]] = {
    "exp": _above_one,
    "exp2": _exp2_side,
    "expm1": lambda x, near: ((near == x) | (near == -1), 1),
    "log": lambda x, near: (x == 1, 0),
    "log2": lambda x, near: (_is_power_of_two(x), 0),
    "log1p": lambda x, near: (near == x, -1),
    "tanh": _toward_zero,
    "erf": _toward_zero,
    "sin": lambda x, near: ((near == x) | (np.abs(near) == 1), -np.sign(near)),
    "cos": lambda x, near: (np.abs(near) == 1, -near),
    "tan": lambda x, near: ((near == x) & (np.abs(x) < 1), np.sign(x)),
    "rsqrt": lambda x, near: (_is_power_of_two(near) & (near * near * x == 1), 0),
    "pow": _pow_side,
    "atan2": _atan2_side,
}


@lru_cache(maxsize=1 << 16)
def _exact_side(name: str, near: float, *operands: float) -> int:
    value = elementary.true_value(name, *operands)
    return (value > Fraction(near)) - (value < Fraction(near))


def _side(name: str, operands: list[Array], near: Array) -> Array:
    known, sign = _SIDES[name](*operands, near)
    ordinary = reduce(np.logical_and, map(is_ordinary, operands))
    side = np.where(ordinary, sign, 0.0)
    for i in np.flatnonzero(ordinary & ~known):
        side[i] = _exact_side(name, float(near[i]), *(float(x[i]) for x in operands))
    return side


def _locate(name: str, format: Format, *operands: Array) -> Array:
    """`true_value`, for operands of `format` that may already have been widened."""
    wide = wide_dtype(format)
    operands = tuple(x.astype(wide, copy=False) for x in operands)
    value = ESTIMATES[name](*operands)
    # The values of f32 include those of every narrower format.
    near = value.astype((f64 if format is f64 else f32).dtype).astype(wide)
    epsilon = np.finfo(wide).eps
    close = np.abs(value - near) < _MARGIN * epsilon * np.abs(value)
    if close.any():
        where = slice(None) if close.all() else np.flatnonzero(close)
        near = near[where]
        side = _side(name, [x[where] for x in operands], near)
        value[where] = near + side * epsilon * np.abs(near)
    return value


def neighbours(name: str, format: Format, *operands: Array, ulps: float = 0) -> tuple[Array, Array]:
    """Two f64 that round down and up to the true result's neighbours in `format`.

    No f64 can say how far a result is past the range of f64. So both are infinite there, unless
    the largest finite value is a neighbour or is within `ulps`.
    """
    if format is f64 and not HAS_EXTENDED:
        rows = zip(*(x.tolist() for x in operands), strict=True)
        pairs = np.array([elementary.faithful(name, f64, *row, ulps=ulps) for row in rows])
        below, above = pairs.reshape(-1, 2).T
        return below, above
    value = _locate(name, format, *operands)
    if format is f64:
        excess = excess_ulps(value, f64)
        value = np.where((excess >= 1) & (excess > ulps), value * np.inf, value)
        return round_to(value, f64, "down"), round_to(value, f64, "up")
    return value, value


def true_value(name: str, *operands: Array) -> Array:
    """An elementary function of 1-D arrays, in f64, or in `np.longdouble` if they are f64.

    The relative error is at most 2^-46 (2^-57 for f64), and no value of the operands' format lies
    between this and the true result. A result far outside the format's range is clamped.
    """
    format = as_format(operands[0].dtype)
    require(name in ESTIMATES, "unknown_op", f"{name!r} is not one of: {' '.join(ESTIMATES)}")
    require(format.is_float, "bad_format", f"{name} takes floats, not {format}")
    require(
        HAS_EXTENDED or format is not f64, "unsupported", "this host has no float wider than f64"
    )
    with np.errstate(all="ignore"):
        return _locate(name, format, *operands)


def ulp_error(observed: Array, truth: Array) -> Array:
    """The error as a fraction of the gap between the neighbours of `truth`: below 1 if faithful.

    A result that falls short of the power of two below `truth` is measured in the finer gap there.
    A wrong NaN, infinity or sign of zero is infinitely wrong. Where `truth` is out of range,
    what overflow gives counts as exact, and so does the largest finite value if it is a neighbour.
    """
    format = as_format(observed.dtype)
    with np.errstate(all="ignore"):
        wide, size = observed.astype(truth.dtype), np.abs(truth)
        scale = np.minimum(np.maximum(np.abs(wide), size / 2), size)
        gap = spacing(round_to(scale, f64, "toward_zero"), format)
        error: Array = (np.abs(wide - truth) / gap).astype(np.float64, copy=False)
        if not error.max(initial=0) < 1:
            # The quotient may itself have rounded up to 1.
            error[(error == 1) & (wide - gap < truth) & (truth < wide + gap)] = 1 - 2.0**-53
            error[np.isnan(error)] = np.inf
            error[np.isnan(wide) & np.isnan(truth)] = 0
        if (zero := wide == 0).any():
            error[zero & (np.signbit(wide) != np.signbit(truth))] = np.inf
        if (beyond := size > format.max).any():
            overflowed = wide == truth * np.inf if format.has_infinity else np.isnan(wide)
            at_limit = (wide == np.copysign(format.max, truth)) & (excess_ulps(truth, format) < 1)
            past_the_range = np.where(overflowed | at_limit, 0, np.maximum(error, 1))
            error = np.where(beyond, past_the_range, error)
        return error
