"""Powers: the general one, and the reciprocal square root."""

from __future__ import annotations

import math

from accy.expand import double_word
from accy.expand.elementary import exponential
from accy.expand.elementary.logarithm import precise_log, with_special_values
from accy.expand.floats import has_sign
from accy.kernel import Value
from accy.tracing.elementwise import copysign, select, sqrt, trunc


def rsqrt(x: Value) -> Value:
    # The root halves the error of the quotient, so this order is faithful where 1/sqrt(x) is not.
    # The scale keeps the quotient normal.
    is_small = x < 1
    root = sqrt(select(is_small, x.full(2.0**-64), 2.0**64) / abs(x))
    size = root * select(is_small, x.full(2.0**32), 2.0**-32)
    return select(x < 0, math.nan, copysign(size, x))


def pow(x: Value, y: Value) -> Value:
    size = _positive_power(abs(x), y)
    is_whole = trunc(y) == y
    is_odd = is_whole & (trunc(y * 0.5) != y * 0.5)
    result = select(is_odd & has_sign(x), -size, size)
    result = select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    is_one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf))
    return select(is_one, 1, result)


def _positive_power(x: Value, y: Value) -> Value:
    """e^(y·log x), which is right for zeros and infinities too unless the product is 0·∞."""
    high, low = precise_log(x)
    high, low = double_word.scale(double_word.Pair(with_special_values(x, high), low), y)
    low = select(abs(high) < exponential.limit(x.format), low, 0)
    n, excess = exponential.reduced(exponential.bounded(high), low)
    high, low = double_word.ordered_sum(x.full(1), excess.high)
    return exponential.scaled(high + (low + excess.low), n)
