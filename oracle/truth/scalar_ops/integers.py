"""The scalar ops on integers and `i1`: at points, and over intervals that may wrap."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import reduce

import numpy as np

from accy.ir import Array, Format, i1
from oracle.truth.enclosure import Enclosure, bits_of, choose
from oracle.truth.exact import scalar


def _divide(a: Array, b: Array) -> Array:
    magnitude = bits_of(np.abs(a)) // np.maximum(bits_of(np.abs(b)), 1)
    quotient = np.where((a < 0) != (b < 0), -magnitude, magnitude).view(a.dtype)
    return np.where(b == 0, ~b, quotient)


def _shift(shift: np.ufunc, x: Array, amount: Array) -> Array:
    """In two steps, each by less than the width."""
    total = np.minimum(bits_of(amount), 8 * x.itemsize).astype(x.dtype)
    return np.asarray(shift(shift(x, total // 2), total - total // 2))


def _high_product(a: Array, b: Array) -> Array:
    half = 4 * a.itemsize
    (a1, a0), (b1, b0) = (np.divmod(bits_of(x), 1 << half) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> half)
    carry = (a0 * b1 + middle % (1 << half)) >> half
    return np.asarray(a1 * b1 + (middle >> half) + carry)


def _leading_zeros(x: Array) -> Array:
    smeared = bits_of(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> min(shift, 8 * x.itemsize - 1)
    return np.asarray(np.bitwise_count(~smeared))


_POINTS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "neg": np.negative,
    "abs": np.abs,
    "shl": lambda x, amount: _shift(np.left_shift, x, amount),
    "shr": lambda x, amount: _shift(np.right_shift, x, amount),
    "ushr": lambda x, amount: _shift(np.right_shift, bits_of(x), amount),
    "umulhi": _high_product,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popcount": lambda x: np.bitwise_count(bits_of(x)),
    "clz": _leading_zeros,
}


def wrapped(lo: Array, hi: Array, format: Format) -> Enclosure:
    """Wrap an interval of unbounded integers. If that splits it, every value is allowed."""
    lo, hi = np.asarray(lo, object), np.asarray(hi, object)
    low, high = (np.asarray(scalar.wrap(end, format), object) for end in (lo, hi))
    torn = np.asarray(high - low != hi - lo, bool)
    return Enclosure.between(low.astype(format.dtype), high.astype(format.dtype)).or_unknown(torn)


def convert(x: Enclosure, to: Format) -> Enclosure:
    at_points, varies = Enclosure.of(x.lo.astype(to.dtype)), x.lo != x.hi
    return choose(varies, wrapped(x.lo, x.hi, to), at_points) if varies.any() else at_points


def _unbounded_corners(name: str, format: Format, *operands: Enclosure) -> Enclosure:
    rule = np.frompyfunc(scalar.ON_INTEGERS[name], 1 + len(operands), 1)
    stops = [[x.lo.astype(object), x.hi.astype(object)] for x in operands]
    if name == "abs":
        stops[0].append(np.clip(0, operands[0].lo, operands[0].hi).astype(object))
    corners = [rule(format.bits, *corner) for corner in itertools.product(*stops)]
    return wrapped(reduce(np.minimum, corners), reduce(np.maximum, corners), format)


def _remainder(a: Enclosure, b: Enclosure) -> Enclosure:
    reach = np.where(b.lo > 0, b.hi - 1, a.format.max).astype(a.lo.dtype)
    lowest = np.where(b.lo > 0, -reach, a.lo) if a.format.is_signed else 0
    return Enclosure.between(np.clip(a.lo, lowest, 0), np.clip(a.hi, 0, reach))


def _over_intervals(name: str, format: Format, *operands: Enclosure) -> Enclosure:
    a, b = operands[0], operands[-1]
    if format is i1:
        stops = itertools.product(*((x.lo, x.hi) for x in operands))
        corners = list(itertools.starmap(_POINTS[name], stops))
        return Enclosure.between(reduce(np.minimum, corners), reduce(np.maximum, corners))
    zero = np.zeros_like(a.lo)
    match name:
        case "add" | "sub" | "mul" | "neg" | "abs" | "not":
            return _unbounded_corners(name, format, *operands)
        case "div":
            return _unbounded_corners(name, format, a, b).or_unknown((b.lo <= 0) & (b.hi >= 0))
        case "shl" | "shr":
            return _unbounded_corners(name, format, a, b).or_unknown(b.lo < 0)
        case "ushr" | "umulhi":
            return _unbounded_corners(name, format, a, b).or_unknown((a.lo < 0) | (b.lo < 0))
        case "rem":
            return _remainder(a, b)
        case "and":
            highest = np.minimum(*(np.where(x.lo < 0, format.max, x.hi) for x in operands))
            return Enclosure.between(zero, highest).or_unknown((a.lo < 0) & (b.lo < 0))
        case "popcount" | "clz":
            return Enclosure.between(zero, zero + format.bits)
        case _:
            return Enclosure.unknown(format, a.shape)


def apply(name: str, *operands: Enclosure) -> Enclosure:
    format = operands[0].format
    at_points = Enclosure.of(_POINTS[name](*(x.lo for x in operands)).astype(format.dtype))
    varies = reduce(np.logical_or, (x.lo != x.hi for x in operands))
    if not varies.any():
        return at_points
    return choose(varies, _over_intervals(name, format, *operands), at_points)
