"""The range of each float op over intervals, before its result is rounded.

Most ops are monotonic in each operand on either side of zero, so their range is that of their
corners. The rest say what the corners miss.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from accy.ir import Array, Format, Rounding, f32
from oracle.truth.exact.scalar import TF32
from oracle.truth.intervals import Span
from oracle.truth.scalar_ops.arithmetic import ROUNDED
from oracle.truth.scalar_ops.elementary import neighbours
from oracle.truth.scalar_ops.estimates import ESTIMATES
from oracle.truth.scalar_ops.rounding import round_to, spacing


def _half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def tf32_round(x: Array) -> Array:
    gap = spacing(x, TF32)
    return round_to(_half_away(x / gap) * gap, f32)


EXACT: dict[str, Callable[..., Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": _half_away,
    "round_even": np.rint,
    "tf32_round": tf32_round,
    "rem": np.fmod,
}

# For each operand, the points besides its ends at which an op turns, jumps or leaves its domain.
_ZEROS = (-0.0, 0.0)
_TURNS: dict[str, tuple[tuple[float, ...], ...]] = {
    "mul": (_ZEROS, _ZEROS),
    "fma": (_ZEROS, _ZEROS, ()),
    "div": (_ZEROS, _ZEROS),
    "atan2": (_ZEROS, _ZEROS),
    "pow": (_ZEROS, (0.0,)),
    "sqrt": (_ZEROS,),
    "rsqrt": (_ZEROS,),
    "log": (_ZEROS,),
    "log2": (_ZEROS,),
    "log1p": ((-1.0,),),
}


def _stops(x: Span, turns: Sequence[float]) -> list[Array]:
    passed = [at for at in turns if x.lo is not x.hi and ((x.lo <= at) & (at <= x.hi)).any()]
    return [*x.ends, *map(x.nearest_to, passed)]


def _corners(name: str, at: Callable[..., tuple[Array, Array]], operands: Sequence[Span]) -> Span:
    turns = _TURNS.get(name, [()] * len(operands))
    if name in ("mul", "fma") and not any(np.isinf(end).any() for x in operands for end in x.ends):
        # A zero factor matters only beside an infinite one.
        turns = [()] * len(operands)
    bounds = (at(*corner) for corner in itertools.product(*map(_stops, operands, turns)))
    result = reduce(Span.hull, (Span(lo, hi, np.isnan(lo)) for lo, hi in bounds))
    if name == "pow":
        # It alone can make a number of a NaN.
        return result
    return reduce(Span.or_nan, (x.may_be_nan for x in operands), result)


def _passes(x: Span, phase: float, period: float) -> Array:
    """Where `x` may hold a `phase + k * period`, in units of π."""
    lo, hi = ((end / np.pi - phase) / period for end in (x.lo, x.hi))
    slack = 2.0**-49 * (1 + x.magnitude)
    return np.asarray(x.varies & ~(np.ceil(lo - slack) > hi + slack))


def _wave(result: Span, x: Span, *, peak: float) -> Span:
    return result.including(_passes(x, peak, 2), 1, 1).including(_passes(x, peak + 1, 2), -1, -1)


def _tan(result: Span, x: Span) -> Span:
    return result.including(_passes(x, 0.5, 1), -np.inf, np.inf)


def _pow(result: Span, x: Span, y: Span) -> Span:
    # Between the corners, the power of a negative base changes sign and leaves its domain.
    wild = np.signbit(x.lo) & (x.lo <= 0) & y.varies
    result = result.including(wild, -np.inf, np.inf).or_nan(wild & (x.lo < 0))
    finite_negative = x.varies & (x.lo < 0) & (np.floor(y.lo) < y.lo)
    can_be_one = (x.lo <= 1) & (x.hi >= 1)
    result = result.including(can_be_one | ((y.lo <= 0) & (y.hi >= 0)), 1, 1)
    nan_base = x.may_be_nan & ~(y.magnitude == 0)
    nan_power = y.may_be_nan & ~((x.lo == 1) & (x.hi == 1))
    return result.or_nan(finite_negative | nan_base | nan_power | (x.may_be_nan & y.may_be_nan))


def _rem(result: Span, a: Span, b: Span) -> Span:
    # With one quotient throughout, and no change of sign, the remainder is monotonic.
    fewest, most = a.least_magnitude / b.magnitude, a.magnitude / b.least_magnitude
    one_quotient = np.floor(fewest * (1 - 2.0**-50)) == np.floor(most * (1 + 2.0**-50))
    wraps = (a.varies | b.varies) & ~(one_quotient & (most < np.inf))
    wraps &= (a.least_magnitude < np.inf) & (b.magnitude > 0)
    reach = np.minimum(a.magnitude, b.magnitude)
    lo, hi = np.where(np.signbit(a.lo), -reach, 0.0), np.where(np.signbit(a.hi), -0.0, reach)
    return result.including(wraps, lo, hi).or_nan(b.least_magnitude == 0)


_INTERIORS: dict[str, Callable[..., Span]] = {
    "sin": partial(_wave, peak=0.5),
    "cos": partial(_wave, peak=0.0),
    "tan": _tan,
    "pow": _pow,
    "rem": _rem,
}


def span(name: str, format: Format, rounding: Rounding, *operands: Span, ulps: float = 0) -> Span:
    """An elementary function's ends then round outward; any other's, by `rounding`.

    `ulps` is the error that the caller will allow, which decides where f64 must overflow.
    """

    def at(*corner: Array) -> tuple[Array, Array]:
        if name in ESTIMATES:
            return neighbours(name, format, *corner, ulps=ulps)
        value = EXACT[name](*corner) if name in EXACT else ROUNDED[name](*corner, format, rounding)
        return value, value

    result = _corners(name, at, operands)
    certain = all(x.lo is x.hi and (x.may_be_nan == np.isnan(x.lo)).all() for x in operands)
    if name in _INTERIORS and not certain:
        return _INTERIORS[name](result, *operands)
    return result
