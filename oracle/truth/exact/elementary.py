"""The scalar tier's elementary functions: C's special values, the rational cases, then mpmath."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from math import inf, nan

import mpmath

from accy.ir import Format, f64
from oracle.truth.exact.scalar import is_negative, round_to

# Two to this power, and its reciprocal, are outside the range of every format.
_FAR = 1100

# At −inf, −0, +0 and +inf.
_SPECIAL = {
    "exp": (0.0, 1.0, 1.0, inf),
    "exp2": (0.0, 1.0, 1.0, inf),
    "expm1": (-1.0, -0.0, 0.0, inf),
    "log": (nan, -inf, -inf, inf),
    "log2": (nan, -inf, -inf, inf),
    "log1p": (nan, -0.0, 0.0, inf),
    "tanh": (-1.0, -0.0, 0.0, 1.0),
    "erf": (-1.0, -0.0, 0.0, 1.0),
    "sin": (nan, -0.0, 0.0, nan),
    "cos": (nan, 1.0, 1.0, nan),
    "tan": (nan, -0.0, 0.0, nan),
    "rsqrt": (nan, -inf, inf, 0.0),
}

# Past these arguments, the result stays between the same two values of every format.
_SETTLED = {
    "exp": (-_FAR, _FAR),
    "exp2": (-_FAR, _FAR),
    "expm1": (-50, _FAR),
    "tanh": (-25, 25),
    "erf": (-7, 7),
}


def as_fraction(x: mpmath.mpf) -> Fraction:
    sign, mantissa, exponent, _ = x._mpf_
    return Fraction(2) ** int(exponent) * int(-mantissa if sign else mantissa)


def _refine(function: Callable[..., mpmath.mpf], *operands: float) -> Fraction:
    """A close value with no f64 between it and the true result, which must not be one."""
    precision = 128
    while True:
        with mpmath.workprec(precision):
            value = as_fraction(function(*map(mpmath.mpf, operands)))
        margin = abs(value) / 2 ** (precision - 24)
        if round_to(value - margin, f64, "down") == round_to(value + margin, f64, "down"):
            return value
        precision *= 2


def _log2(x: mpmath.mpf) -> mpmath.mpf:
    return mpmath.log(x, 2)


def _unary(name: str, x: float) -> Fraction | float:
    if math.isnan(x):
        return nan
    if x == 0 or math.isinf(x):
        at_minus_infinity, at_minus_zero, at_zero, at_infinity = _SPECIAL[name]
        if x == 0:
            return at_minus_zero if is_negative(x) else at_zero
        return at_minus_infinity if x < 0 else at_infinity
    pole = {"log": 0, "log2": 0, "rsqrt": 0, "log1p": -1}.get(name, -inf)
    if x <= pole:
        return -inf if x == pole else nan
    least, greatest = _SETTLED.get(name, (x, x))
    x = min(max(x, least), greatest)
    mantissa, exponent = math.frexp(x)
    if name == "rsqrt":
        return _pow(x, -0.5)
    if name == "exp2":
        return _pow(2.0, x)
    if (name == "log2" and mantissa == 0.5) or (name == "log" and x == 1):
        return Fraction(exponent - 1)
    return _refine(_log2 if name == "log2" else getattr(mpmath, name), x)


def _positive_power(x: float, y: float) -> Fraction:
    size = y * math.log2(x)
    if abs(size) > _FAR:
        return Fraction(2) ** (_FAR if size > 0 else -_FAR)
    base, power = Fraction(x), Fraction(y)
    while power.denominator > 1:
        root = Fraction(math.isqrt(base.numerator), math.isqrt(base.denominator))
        if root * root != base:
            break
        base, power = root, 2 * power
    # Any other power is irrational, or has more bits than an f64.
    if power.denominator == 1 and abs(power) <= _FAR:
        return base**power.numerator
    return _refine(mpmath.power, x, y)


def _pow(x: float, y: float) -> Fraction | float:
    if y == 0 or x == 1 or (x == -1 and math.isinf(y)):
        return 1.0
    if math.isnan(x) or math.isnan(y):
        return nan
    if -inf < x < 0 and math.isfinite(y) and y != math.floor(y):
        return nan
    sign = -1 if is_negative(x) and math.isfinite(y) and Fraction(y) % 2 == 1 else 1
    if x == 0 or math.isinf(x) or math.isinf(y):
        return sign * (inf if (abs(x) > 1) == (y > 0) else 0.0)
    return Fraction(sign) if x == -1 else sign * _positive_power(abs(x), y)


def _atan2(y: float, x: float) -> Fraction | float:
    if math.isnan(x) or math.isnan(y):
        return nan
    if math.isinf(x) or math.isinf(y):
        y, x = (math.copysign(math.isinf(each), each) for each in (y, x))
    if y == 0 and not is_negative(x):
        return y
    angle = _refine(mpmath.atan2, abs(y), x if y else -1)
    return -angle if is_negative(y) else angle


def true_value(name: str, *operands: float) -> Fraction | float:
    """The result, or a value with no f64 between the two. Only special values are floats."""
    if name in _SPECIAL:
        return _unary(name, *operands)
    return {"pow": _pow, "atan2": _atan2}[name](*operands)


def faithful(name: str, format: Format, *operands: float, ulps: float = 0) -> tuple[float, float]:
    """The true result's two neighbours, which are equal if the format holds it.

    Both are infinite from one gap past the largest finite value, unless that is within `ulps`.
    """
    value = true_value(name, *operands)
    if isinstance(value, float) and math.isfinite(value):
        return value, value
    if isinstance(value, Fraction):
        last_gap = Fraction(2) ** (math.frexp(format.max)[1] - 1 - format.fraction_bits)
        excess = (abs(value) - Fraction(format.max)) / last_gap
        if excess >= 1 and excess > ulps:
            value = inf if value > 0 else -inf
    return round_to(value, format, "down"), round_to(value, format, "up")
