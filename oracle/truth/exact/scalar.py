"""The scalar tier: each op on one value, in exact arithmetic, written to be checked by eye.

A Python float holds any value of any float format, and an int any integer or `i1`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from accy.ir import Format, Number, Rounding, f32, i1

TF32 = replace(f32, name="tf32", fraction_bits=10, bits=19)


def is_negative(x: float) -> bool:
    return math.copysign(1, x) < 0


def _spacing(magnitude: Fraction, format: Format) -> Fraction:
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    exponent -= magnitude < Fraction(2) ** exponent
    return Fraction(2) ** (max(exponent, format.min_exponent) - format.fraction_bits)


def round_to(
    exact: Fraction | float,
    format: Format,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
) -> float:
    """`exact`, rounded once. It is a float only if it is a zero, an infinity or NaN."""
    if exact == 0 or exact != exact:
        return float(exact)
    sign = -1.0 if exact < 0 else 1.0
    if isinstance(exact, Fraction):
        spacing = _spacing(abs(exact), format)
        steps = abs(exact) / spacing
        if rounding == "nearest_even":
            magnitude = round(steps) * spacing
        elif rounding == ("down" if exact < 0 else "up"):
            magnitude = math.ceil(steps) * spacing
        else:
            magnitude = min(math.floor(steps) * spacing, Fraction(format.max))
        if magnitude <= format.max:
            return sign * float(magnitude)
    if saturate:
        return sign * format.max
    return sign * math.inf if format.has_infinity else math.nan


def _exact(x: float) -> Fraction | float:
    return Fraction(x) if _ordinary(x) else x


def _ordinary(*values: float) -> bool:
    return all(math.isfinite(x) and x != 0 for x in values)


def _product(a: float, b: float) -> Fraction | float:
    return Fraction(a) * Fraction(b) if _ordinary(a, b) else a * b


def _sum(a: Fraction | float, b: Fraction | float, rounding: Rounding) -> Fraction | float:
    if special := [x for x in (a, b) if isinstance(x, float) and not math.isfinite(x)]:
        return sum(special)
    if total := Fraction(a) + Fraction(b):
        return total
    if a == 0 and is_negative(float(a)) == is_negative(float(b)):
        return a
    return -0.0 if rounding == "down" else 0.0


def _quotient(a: float, b: float) -> Fraction | float:
    if _ordinary(a, b):
        return Fraction(a) / Fraction(b)
    return a * math.copysign(math.inf, b) if b == 0 else a / b


def _root(x: float) -> Fraction | float:
    """The square root, or a number so near it that the two round alike."""
    if x < 0 or not _ordinary(x):
        return math.nan if x < 0 else x
    scaled = int(Fraction(x) * 4**700)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**701)


def _remainder(a: float, b: float) -> float:
    if not math.isfinite(a) or math.isnan(b) or b == 0:
        return math.nan
    return a if math.isinf(b) else math.copysign(abs(Fraction(a)) % abs(Fraction(b)), a)


def _integral(rule: Callable[[Fraction], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(rule(Fraction(x)), x) if math.isfinite(x) else x


def _half_away(x: Fraction) -> int:
    return math.floor(abs(x) + Fraction(1, 2))


def _extreme(pick: Callable[..., float], *, ignore_nan: bool) -> Callable[[float, float], float]:
    def rule(a: float, b: float) -> float:
        numbers = [x for x in (a, b) if not math.isnan(x)]
        if len(numbers) < (1 if ignore_nan else 2):
            return math.nan
        return pick(numbers, key=lambda x: (x, not is_negative(x)))

    return rule


def _tf32_round(x: float) -> float:
    if not _ordinary(x):
        return x
    spacing = _spacing(abs(Fraction(x)), TF32)
    return math.copysign(round_to(_half_away(Fraction(x) / spacing) * spacing, f32), x)


ROUNDED: dict[str, Callable[..., Fraction | float]] = {
    "add": lambda a, b, rounding: _sum(_exact(a), _exact(b), rounding),
    "sub": lambda a, b, rounding: _sum(_exact(a), _exact(-b), rounding),
    "mul": lambda a, b, rounding: _product(a, b),
    "div": lambda a, b, rounding: _quotient(a, b),
    "sqrt": lambda x, rounding: _root(x),
    "fma": lambda a, b, c, rounding: _sum(_product(a, b), _exact(c), rounding),
}

_ON_ANY: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "fmin": _extreme(min, ignore_nan=True),
    "fmax": _extreme(max, ignore_nan=True),
    "minimum": _extreme(min, ignore_nan=False),
    "maximum": _extreme(max, ignore_nan=False),
}

ON_FLOATS: dict[str, Callable[..., Number]] = {
    "neg": operator.neg,
    "abs": abs,
    "copysign": math.copysign,
    "rem": _remainder,
    "floor": _integral(math.floor),
    "ceil": _integral(math.ceil),
    "trunc": _integral(math.trunc),
    "round": _integral(_half_away),
    "round_even": _integral(round),
    "isnan": math.isnan,
    "tf32_round": _tf32_round,
}


def _divide(a: int, b: int) -> int:
    return math.trunc(Fraction(a, b)) if b else -1


# A rule takes the width first. Its result is then wrapped.
ON_INTEGERS: dict[str, Callable[..., int]] = {
    "add": lambda bits, a, b: a + b,
    "sub": lambda bits, a, b: a - b,
    "mul": lambda bits, a, b: a * b,
    "div": lambda bits, a, b: _divide(a, b),
    "rem": lambda bits, a, b: a - b * _divide(a, b),
    "neg": lambda bits, x: -x,
    "abs": lambda bits, x: abs(x),
    "shl": lambda bits, x, amount: x << min(amount % 2**bits, bits),
    "shr": lambda bits, x, amount: x >> min(amount % 2**bits, bits),
    "ushr": lambda bits, x, amount: x % 2**bits >> min(amount % 2**bits, bits),
    "umulhi": lambda bits, a, b: (a % 2**bits) * (b % 2**bits) >> bits,
    "and": lambda bits, a, b: a & b,
    "or": lambda bits, a, b: a | b,
    "xor": lambda bits, a, b: a ^ b,
    "not": lambda bits, x: ~x,
    "popcount": lambda bits, x: (x % 2**bits).bit_count(),
    "clz": lambda bits, x: bits - (x % 2**bits).bit_length(),
    "ult": lambda bits, a, b: a % 2**bits < b % 2**bits,
    "ule": lambda bits, a, b: a % 2**bits <= b % 2**bits,
    "ugt": lambda bits, a, b: a % 2**bits > b % 2**bits,
    "uge": lambda bits, a, b: a % 2**bits >= b % 2**bits,
}


def wrap(x: Any, format: Format) -> Any:
    """An integer, or an array of Python's integers, brought into the format's range."""
    return (x - format.min) % 2**format.bits + format.min


def apply(name: str, format: Format, *operands: Any, rounding: Rounding = "nearest_even") -> Any:
    """The one result of an op that is not elementary, on operands of `format`."""
    if name in _ON_ANY:
        return _ON_ANY[name](*operands)
    if not format.is_float:
        return wrap(ON_INTEGERS[name](format.bits, *map(int, operands)), format)
    if name in ROUNDED:
        return round_to(ROUNDED[name](*operands, rounding), format, rounding)
    return ON_FLOATS[name](*operands)


def convert(
    x: Number, to: Format, rounding: Rounding = "nearest_even", saturate: bool = False
) -> Number:
    if to is i1:
        return x != 0
    if to.is_float:
        return round_to(_exact(x), to, rounding, saturate)
    if isinstance(x, float):
        return 0 if math.isnan(x) else int(min(max(x, to.min), to.max))
    return int(wrap(x, to))
