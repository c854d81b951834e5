"""Double-word arithmetic: a number of twice the precision, as the unevaluated sum of two floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from accy.kernel import Value
from accy.tracing.elementwise import fma, select


class Pair(NamedTuple):
    high: Value
    low: Value

    @staticmethod
    def constant(like: Value, parts: Sequence[float]) -> Pair:
        return Pair(like.full(parts[0]), like.full(parts[1]))

    def rounded(self) -> Value:
        return self.high + self.low


def choose(predicate: Value, if_true: Pair, if_false: Pair) -> Pair:
    return Pair(*(select(predicate, a, b) for a, b in zip(if_true, if_false, strict=True)))


def ordered_sum(large: Value, small: Value) -> Pair:
    """The exact sum, if `large` is zero or its exponent is not below that of `small`."""
    high = large + small
    return Pair(high, small - (high - large))


def exact_sum(a: Value, b: Value) -> Pair:
    high = a + b
    from_b = high - a
    return Pair(high, (a - (high - from_b)) + (b - from_b))


def exact_product(a: Value, b: Value) -> Pair:
    """Exact unless the low part underflows."""
    high = a * b
    return Pair(high, fma(a, b, -high))


def ordered_add(large: Pair, small: Pair) -> Pair:
    """The sum, on the condition of `ordered_sum`."""
    high, low = ordered_sum(large.high, small.high)
    return Pair(high, low + (large.low + small.low))


def multiply(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a.high, b.high)
    return Pair(high, fma(a.high, b.low, fma(a.low, b.high, low)))


def scale(a: Pair, factor: Value) -> Pair:
    high, low = exact_product(a.high, factor)
    return Pair(high, fma(a.low, factor, low))


def divide(a: Pair | Value, b: Pair) -> Pair:
    """The quotient. The low part of `b` must be within the last place of its high part."""
    top = a.high if isinstance(a, Pair) else a
    high = top / b.high
    rest = fma(-high, b.high, top)
    if isinstance(a, Pair):
        rest += a.low
    return Pair(high, fma(-high, b.low, rest) / b.high)
