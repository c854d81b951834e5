"""Directed rounding on f32 and f64: round to nearest, then correct by the sign of the error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from accy.expand.double_word import exact_product, exact_sum, ordered_sum
from accy.expand.floats import bits, clamp, decompose, flip, has_sign, power_of_two, sign_bit
from accy.ir import Rounding, f32, f64
from accy.kernel import Value
from accy.tracing import apply
from accy.tracing.elementwise import add, fma, select, sqrt

# Of two terms whose exponents are further apart than this, only the lesser one's sign matters.
_FAR = 200


class Nearest(NamedTuple):
    """A result rounded to nearest. `error` has the sign of the true result less `value`.

    It is zero or NaN where `value` is exact. An overflow is inexact; a true infinity is not.
    """

    value: Value
    error: Value

    def rounded(self, rounding: Rounding) -> Value:
        truncated, is_inexact = self._truncated()
        if rounding != "toward_zero":
            is_outward = has_sign(self.value) if rounding == "down" else ~has_sign(self.value)
            truncated = select(is_inexact & is_outward, truncated + 1, truncated)
        return truncated.bitcast(self.value.format)

    def to_odd(self) -> Value:
        """The odd neighbour if inexact. Dropping two or more bits from it is a single rounding."""
        truncated, is_inexact = self._truncated()
        return select(is_inexact, truncated | 1, truncated).bitcast(self.value.format)

    def _truncated(self) -> tuple[Value, Value]:
        outward = flip(self.error, sign_bit(self.value))
        nearest = bits(self.value)
        return select(outward < 0, nearest - 1, nearest), (outward < 0) | (outward > 0)


def compute(name: str, operands: Sequence[Value], rounding: Rounding) -> Value:
    if name == "sub":
        return add(operands[0], -operands[1], rounding=rounding)
    if name in ("add", "fma") and rounding == "down":
        # Terms that cancel give −0 in this mode alone, and the mirror image has that for free.
        mirrored = [-operands[0], *operands[1:-1], -operands[-1]]
        return -compute(name, mirrored, "up")
    if name != "add" and operands[0].format is f32:
        return _in_f64(name, [x.astype(f64) for x in operands], rounding)
    return _NEAREST[name](*operands).rounded(rounding)


def _in_f64(name: str, operands: Sequence[Value], rounding: Rounding) -> Value:
    # A product is exact there, and no inexact quotient or root comes close enough to an f32.
    wide: Value
    if name == "fma":
        wide = add(operands[0] * operands[1], operands[2], rounding=rounding)
    else:
        wide = apply(name, *operands)
    return wide.astype(f32, rounding=rounding)


def nearest_sum(a: Value, b: Value) -> Nearest:
    # With the terms in order, nothing overflows unless the sum does.
    in_order = abs(a) >= abs(b)
    return Nearest(*ordered_sum(select(in_order, a, b), select(in_order, b, a)))


def _rescaled(x: Value, exponent: Value) -> Value:
    """x / 2^exponent, kept far from both ends of the range."""
    mantissa, own = decompose(x)
    return mantissa * power_of_two(clamp(own - exponent, -_FAR, _FAR), x.format)


def _nearest_product(a: Value, b: Value) -> Nearest:
    (left, left_exponent), (right, right_exponent) = decompose(a), decompose(b)
    product = a * b
    return Nearest(product, fma(left, right, -_rescaled(product, left_exponent + right_exponent)))


def _nearest_quotient(a: Value, b: Value) -> Nearest:
    (top, top_exponent), (bottom, bottom_exponent) = decompose(a), decompose(b)
    quotient = a / b
    rest = fma(-_rescaled(quotient, top_exponent - bottom_exponent), bottom, top)
    return Nearest(quotient, rest * bottom)


def _nearest_root(x: Value) -> Nearest:
    root = sqrt(x)
    lift = select(x < 1, x.full(2.0**_FAR), 1)
    return Nearest(root, fma(-(root * lift), root * lift, x * lift * lift))


def _nearest_fma(a: Value, b: Value, c: Value) -> Nearest:
    """The error is Boldo and Muller's, on operands scaled so that the product is near 1."""
    (left, left_exponent), (right, right_exponent) = decompose(a), decompose(b)
    result, exponent = fma(a, b, c), left_exponent + right_exponent
    product = exact_product(left, right)
    lesser = exact_sum(_rescaled(c, exponent), product.low)
    greater = exact_sum(product.high, lesser.high)
    return Nearest(result, greater.high - _rescaled(result, exponent) + greater.low + lesser.low)


_NEAREST: dict[str, Callable[..., Nearest]] = {
    "add": nearest_sum,
    "mul": _nearest_product,
    "div": _nearest_quotient,
    "sqrt": _nearest_root,
    "fma": _nearest_fma,
}
