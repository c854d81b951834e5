"""`fma`, from ops that leave a compiler nothing to round differently.

No result that may be -0 is the first choice of a float `select`, where ONNX Runtime loses its sign.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from accy.expand.conversions import nearest_in
from accy.expand.directed import nearest_sum
from accy.expand.floats import bits, decompose, fraction_mask, has_sign
from accy.ir import f32, f64, i64, u64
from accy.tracing.elementwise import clz, maximum, minimum, select, umulhi

# A graph's value. The expansions' helpers are typed for a kernel's, but use only what both have.
Lanes: TypeAlias = Any

_FRACTION = f64.fraction_bits
# The bit of a `_Wide` term that is worth one. It leaves room for a product, a carry and a sign.
_POINT = 124
# Below the result's last place: the half, and whether there is anything more.
_SPARE = 2


class _Wide(NamedTuple):
    """An integer of 128 bits. Its shifts rely on ours, which give 0 for a negative amount too."""

    high: Lanes
    low: Lanes

    def plus(self, other: _Wide) -> _Wide:
        low = self.low + other.low
        return _Wide(self.high + other.high + (low < self.low).astype(u64), low)

    def negated(self, where: Lanes) -> _Wide:
        high = ~self.high + (self.low == 0).astype(u64)
        return _Wide(select(where, high, self.high), select(where, -self.low, self.low))

    def shortened(self, count: Lanes) -> _Wide:
        """Shifted to the right, and odd if that dropped a set bit."""
        count = minimum(maximum(count, 0), 127).bitcast(u64)
        low = self.low >> count | self.high << (64 - count) | self.high >> (count - 64)
        dropped = self.low << (64 - minimum(count, 64)) | self.high << (128 - count)
        return _Wide(self.high >> count, low | (dropped != 0).astype(u64))


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    if a.format is f64:
        return _in_integers(a, b, c)
    # The product is exact in f64, and a sum that is rounded to odd can be rounded again.
    product, addend = a.astype(f64) * b.astype(f64), c.astype(f64)
    plain = product + addend
    total = select(abs(plain) > 0, nearest_sum(product, addend).to_odd(), plain)
    # Compilers reach a narrow format by way of f32.
    return (nearest_in(total, f32).to_odd() if a.format.is_narrow else total).astype(a.format)


def _in_integers(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    (left, left_exponent), (right, right_exponent), (addend, own) = map(_unpacked, (a, b, c))
    exponent = maximum(left_exponent + right_exponent, own)
    shift = (_POINT - 2 * _FRACTION) // 2
    left, right = left << shift, right << shift
    product = _Wide(umulhi(left, right), left * right)
    product = product.shortened(exponent - left_exponent - right_exponent)
    term = _Wide(addend << (_POINT - _FRACTION - 64), addend.full(0)).shortened(exponent - own)
    total = product.negated(has_sign(a) ^ has_sign(b)).plus(term.negated(has_sign(c)))
    is_negative = has_sign(total.high)
    size = _rounded(total.negated(is_negative), exponent - _POINT)
    has_product = _is_ordinary(a) & _is_ordinary(b)
    special = select(has_product, select(c == 0, bits(a * b), bits(c)), bits(a * b + c))
    ordinary = select(is_negative, bits(-size), bits(size))
    return select(has_product & _is_ordinary(c), ordinary, special).bitcast(f64)


def _is_ordinary(x: Lanes) -> Lanes:
    return (x != 0) & (abs(x) < math.inf)


def _unpacked(x: Lanes) -> tuple[Lanes, Lanes]:
    mantissa, exponent = decompose(x)
    return bits(mantissa) & fraction_mask(f64) | 1 << _FRACTION, exponent


def _rounded(x: _Wide, scale: Lanes) -> Lanes:
    """The f64 nearest to `x` times two to the `scale`."""
    top = select(x.high == 0, 63 - clz(x.low), 127 - clz(x.high)).bitcast(i64)
    exponent = maximum(top + scale, f64.min_exponent)
    surplus = exponent - scale - (_FRACTION + _SPARE)
    kept = x.shortened(surplus).low << maximum(-surplus, 0).bitcast(u64)
    mantissa = (kept + 1 + (kept >> _SPARE & 1)) >> _SPARE
    # The leading bit, and any carry out of it, add to the exponent's field.
    packed = ((exponent - f64.min_exponent).bitcast(u64) << _FRACTION) + mantissa
    size = select(exponent > f64.bias, math.inf, packed.bitcast(f64))
    return select(top < 0, 0.0, size)
