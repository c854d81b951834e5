"""Logarithms: split the argument into a power of two and a factor between 2/3 and 4/3."""

from __future__ import annotations

import math

from accy.expand import double_word
from accy.expand.coefficients import CONSTANTS
from accy.expand.double_word import Pair
from accy.expand.floats import fraction_mask, least_normal, polynomial
from accy.ir import f32
from accy.kernel import Value
from accy.tracing.elementwise import fma, select


def _split_normal(x: Value) -> tuple[Value, Value]:
    """`e` and `f` with x = 2^e·(1 + f) and |f| ≤ 1/3, for a positive normal `x`."""
    format = x.format
    start = format.encode(2 / 3)
    offset = x.bitcast(format.signed) - start
    mantissa = ((offset & fraction_mask(format)) + start).bitcast(format)
    return (offset >> format.fraction_bits).astype(format), mantissa - 1


def _split(x: Value) -> tuple[Value, Value]:
    """As `_split_normal`, for a subnormal too."""
    lift = x.format.fraction_bits
    is_tiny = x < least_normal(x.format)
    exponent, fraction = _split_normal(select(is_tiny, x * 2.0**lift, x))
    return select(is_tiny, exponent - lift, exponent), fraction


def with_special_values(x: Value, logarithm: Value) -> Value:
    """`logarithm` where `x` is positive and finite, and what any logarithm gives elsewhere."""
    not_positive = select(x == 0, x.full(-math.inf), math.nan)
    return select(x > 0, select(x == math.inf, x, logarithm), not_positive)


def _log_near_one(f: Value) -> Pair:
    """log(1 + f), to a few more bits than a float has."""
    square = double_word.exact_product(f, f * -0.5)
    high, low = double_word.ordered_sum(f, square.high)
    series = polynomial(f, [-2 * c for c in CONSTANTS[f.format]["log"]])
    return Pair(high, fma(square.high * f, series, low + square.low))


def _plus_octaves(exponent: Value, logarithm: Pair) -> Pair:
    ln2 = Pair.constant(exponent, CONSTANTS[exponent.format]["ln2"])
    return double_word.ordered_add(double_word.scale(ln2, exponent), logarithm)


def log(x: Value) -> Value:
    exponent, f = _split(x)
    if x.format is not f32:
        return with_special_values(x, _plus_octaves(exponent, _log_near_one(f)).rounded())
    # In f32, ln 2 happens to be so close to its nearest float that no pair is needed.
    constants = CONSTANTS[f32]
    near_one = fma(f * f, polynomial(f, (-0.5, *constants["log"])), f)
    return with_special_values(x, fma(exponent, constants["ln2"][0], near_one))


def log2(x: Value) -> Value:
    exponent, f = _split(x)
    part = double_word.multiply(_log_near_one(f), Pair.constant(x, CONSTANTS[x.format]["log2e"]))
    high, low = double_word.ordered_sum(exponent, part.high)
    return with_special_values(x, high + (low + part.low))


def log1p(x: Value) -> Value:
    total = double_word.exact_sum(x.full(1), x)
    exponent, f = _split_normal(total.high)
    is_small = exponent == 0
    high, low = _log_near_one(select(is_small, x, f))
    low = select(is_small, low, low + total.low / total.high)
    result = with_special_values(total.high, _plus_octaves(exponent, Pair(high, low)).rounded())
    return select(x == 0, x, result)


def precise_log(x: Value) -> Pair:
    """log x for a positive finite `x`, with more spare bits than the format's exponent has."""
    constants = CONSTANTS[x.format]
    exponent, f = _split(x)
    # log(1 + f) = 2·atanh s = 2·(s + s³/3 + s⁵/5 + ...), where s = f / (2 + f).
    s = double_word.divide(f, double_word.ordered_sum(x.full(2), f))
    square = double_word.multiply(s, s)
    fifth = Pair.constant(x, constants["fifth"])
    series = Pair(
        fifth.high, fma(square.high, polynomial(square.high, constants["atanh"]), fifth.low)
    )
    series = double_word.ordered_add(
        Pair.constant(x, constants["third"]), double_word.multiply(square, series)
    )
    high, low = double_word.ordered_add(
        s, double_word.multiply(double_word.multiply(s, square), series)
    )
    return double_word.ordered_sum(*_plus_octaves(exponent, Pair(high * 2, low * 2)))
