"""Exponentials: split the argument into a whole power of two and a small rest."""

from __future__ import annotations

import math
from typing import NamedTuple

from accy.expand.coefficients import CONSTANTS
from accy.expand.double_word import Pair, exact_product, exact_sum, ordered_add, ordered_sum
from accy.expand.floats import at_most, bits, clamp, exponent_mask, polynomial, power_of_two
from accy.ir import Format
from accy.kernel import Value
from accy.tracing.elementwise import fma, select


class Whole(NamedTuple):
    """A whole number as a float, and as the low bits of `word` with an offset added."""

    value: Value
    word: Value


def nearest_whole(x: Value, factor: float, offset: int = 0) -> Whole:
    """The whole number nearest x·factor. Adding a number whose last place is 1 rounds to it."""
    shifter = 1.5 * 2.0**x.format.fraction_bits + offset
    shifted = x + shifter if factor == 1 else fma(x, factor, shifter)
    return Whole(shifted - shifter, bits(shifted))


def binary_exponent(x: Value, factor: float) -> Whole:
    """The whole number nearest x·factor, ready for `scaled`."""
    return nearest_whole(x, factor, 2 * x.format.bias)


def scaled(x: Value, exponent: Whole) -> Value:
    """x·2^exponent, in two halves so that only the last product can underflow or overflow."""
    format = x.format
    half = (exponent.word << (format.fraction_bits - 1)) & exponent_mask(format)
    rest = (exponent.word << format.fraction_bits) - half
    return x * half.bitcast(format) * rest.bitcast(format)


def limit(format: Format) -> float:
    """Beyond ± this, e^x and 2^x overflow or vanish, and within it `scaled` is right."""
    return 1.25 * (format.bias + 1)


def bounded(x: Value) -> Value:
    return clamp(x, -limit(x.format), limit(x.format))


def exp(x: Value) -> Value:
    constants = CONSTANTS[x.format]
    ln2 = constants["ln2"]
    x = bounded(x)
    n = binary_exponent(x, constants["log2e"][0])
    rest = fma(n.value, -ln2[1], fma(n.value, -ln2[0], x))
    return scaled(polynomial(rest, (1, 1, *constants["exp"])), n)


def exp2_near_zero(x: Value) -> Value:
    """2^x for |x| ≤ 1/2."""
    return polynomial(x, (1, *CONSTANTS[x.format]["exp2"]))


def exp2(x: Value) -> Value:
    x = bounded(x)
    n = binary_exponent(x, 1)
    return scaled(exp2_near_zero(x - n.value), n)


def reduced(x: Value, low: Value | None = None) -> tuple[Whole, Pair]:
    """`n` and a pair `p` with e^(x + low) = 2^n·(1 + p), to a few more bits than a float has."""
    constants = CONSTANTS[x.format]
    ln2, series = constants["ln2"], constants["expm1"]
    n = binary_exponent(x, constants["log2e"][0])
    rest = fma(n.value, -ln2[0], x)  # exact
    slip = n.value * -ln2[1] if low is None else fma(n.value, -ln2[1], low)
    # The series starts with exactly 1/2, so its largest term needs no rounding.
    square = exact_product(rest, rest * 0.5)
    cubic = square.high * rest * polynomial(rest, [2 * c for c in series])
    high, low = ordered_sum(rest, square.high)
    tail = cubic + (low + square.low)
    return n, Pair(high, tail + fma(slip, high + tail, slip))


def expm1(x: Value) -> Value:
    format = x.format
    # Past this exponent, the lesser of e^x and 1 no longer shows in their difference.
    far = format.fraction_bits + 8
    n, excess = reduced(clamp(x, -far * math.log(2), limit(format)))
    one = power_of_two(-at_most(n.value, far).astype(format.signed), format)
    total = ordered_add(exact_sum(x.full(1), -one), excess)
    return select(x == 0, x, scaled(total.rounded(), n))
