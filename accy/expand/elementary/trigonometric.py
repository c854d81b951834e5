"""Sine, cosine, tangent and the angle of a point."""

from __future__ import annotations

import math

from accy.expand import double_word
from accy.expand.coefficients import CONSTANTS
from accy.expand.double_word import Pair
from accy.expand.elementary.range_reduction import quarter_turns
from accy.expand.floats import flip, has_sign, polynomial, sign_bit
from accy.kernel import Value
from accy.tracing.elementwise import copysign, fma, isnan, select


def _sine_and_cosine(angle: Pair) -> tuple[Pair, Pair]:
    """For an angle of at most about π/4."""
    x, low = angle
    constants = CONSTANTS[x.format]
    square = double_word.exact_product(x, x)
    head = double_word.ordered_sum(x.full(1), square.high * -0.5)
    cube = fma(x, square.high, x * square.low)
    sine_tail = fma(cube, polynomial(square.high, constants["sin"]), low * head.high)
    slips = fma(square.low, -0.5, fma(-x, low, head.low))
    cosine_tail = fma(square.high * square.high, polynomial(square.high, constants["cos"]), slips)
    return Pair(x, sine_tail), Pair(head.high, cosine_tail)


def _sine(turns: Value, rest: Pair) -> Value:
    sine, cosine = _sine_and_cosine(rest)
    size = select((turns & 1) == 0, sine.rounded(), cosine.rounded())
    return flip(size, (turns & 2) << (size.format.bits - 2))


def sin(x: Value) -> Value:
    return flip(_sine(*quarter_turns(abs(x))), sign_bit(x))


def cos(x: Value) -> Value:
    turns, rest = quarter_turns(abs(x))
    return _sine(turns + 1, rest)


def tan(x: Value) -> Value:
    turns, rest = quarter_turns(abs(x))
    sine, cosine = (double_word.ordered_sum(*each) for each in _sine_and_cosine(rest))
    is_even = (turns & 1) == 0
    ratio = double_word.divide(
        double_word.choose(is_even, sine, cosine), double_word.choose(is_even, cosine, sine)
    )
    return flip(ratio.rounded(), sign_bit(x) ^ (turns << (x.format.bits - 1)))


def atan2(y: Value, x: Value) -> Value:
    """A whole number of eighth turns, plus or minus the arctangent of at most one half."""
    constants = CONSTANTS[x.format]
    is_steep, is_behind = abs(y) > abs(x), has_sign(x)
    short, long = _rescaled(select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x)))

    # Near the diagonal, measure from it: atan t = π/4 + atan((t − 1) / (t + 1)).
    is_diagonal = short + short > long
    top = select(is_diagonal, short - long, short)
    t, low = double_word.divide(top, double_word.ordered_sum(long, select(is_diagonal, short, 0)))
    square = t * t
    tail = fma(t * square, polynomial(square, constants["atan"]), fma(-square, low, low))

    eighths = is_diagonal.astype(x.format)
    eighths = select(is_steep, 2 - eighths, eighths)
    eighths = select(is_behind, 4 - eighths, eighths)
    base = double_word.scale(Pair.constant(x, constants["half_pi"]), eighths * 0.5)
    offset = double_word.choose(is_steep ^ is_behind, Pair(-t, -tail), Pair(t, tail))
    angle = double_word.ordered_add(base, offset).rounded()
    return select(isnan(x) | isnan(y), math.nan, copysign(angle, y))


def _rescaled(short: Value, long: Value) -> tuple[Value, Value]:
    """Finite sides in the same ratio, whose sum and whose division's remainder stay in range."""
    lift = 2.0 ** (long.format.bias // 2)
    factor = select(short > 1, 0.25, select(long < lift, long.full(lift), 1))
    is_extreme = (long == 0) | (long == math.inf)
    extreme_ratio = (short == math.inf).astype(long.format)
    return select(is_extreme, extreme_ratio, short * factor), select(is_extreme, 1, long * factor)
