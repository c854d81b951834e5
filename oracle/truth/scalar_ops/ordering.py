"""The ops that only compare, pick or relabel bits, and so never round."""

from __future__ import annotations

import numpy as np

from accy.ir import Array, Format
from oracle.truth.enclosure import (
    Enclosure,
    bits_of,
    choose,
    extremes,
    from_ordinal,
    hull,
    is_nan,
    ordinal,
    rearrange,
)
from oracle.truth.intervals import Span
from oracle.truth.tensor_ops.groups import PAIRWISE, Fold

EXTREMES = ("minimum", "maximum", "fmin", "fmax")


def _truth(can_be_true: Array, can_be_false: Array) -> Enclosure:
    return Enclosure.between(~can_be_false, can_be_true).compact()


def isnan(x: Enclosure) -> Enclosure:
    return _truth(x.may_be_nan, ~x.is_nan)


def compare(name: str, first: Enclosure, second: Enclosure) -> Enclosure:
    if name.startswith("u"):  # as in `ult`, which reads both as unsigned
        name = name[1:]
        first, second = (bitcast(x, x.format.unsigned) for x in (first, second))
    if name in ("gt", "ge"):
        first, second = second, first
    a, b = (Span.of(x) if x.format.is_float else x for x in (first, second))
    nan = a.may_be_nan | b.may_be_nan
    if name in ("lt", "gt"):
        return _truth(a.lo < b.hi, nan | (a.hi >= b.lo))
    if name in ("le", "ge"):
        return _truth(a.lo <= b.hi, nan | (a.hi > b.lo))
    equal, unequal = (a.lo <= b.hi) & (b.lo <= a.hi), nan | (a.lo < b.hi) | (b.lo < a.hi)
    return _truth(equal, unequal) if name == "eq" else _truth(unequal, equal)


def select(predicate: Enclosure, if_true: Enclosure, if_false: Enclosure) -> Enclosure:
    decided = choose(predicate.lo, if_true, if_false)
    undecided = predicate.lo != predicate.hi
    return choose(undecided, hull(if_true, if_false), decided) if undecided.any() else decided


def extreme(name: str, terms: Enclosure, fold: Fold) -> Enclosure:
    """The least or the greatest of each result's terms."""
    format, absent = terms.format, terms.is_nan
    # Written for a maximum. For a minimum, each pair is the other way round.
    order = 1 if name in ("maximum", "fmax") else -1
    ufuncs: list[np.ufunc] = [np.maximum, np.minimum]
    pick, opposite = ufuncs[::order]
    near, far = [ordinal(terms.lo), ordinal(terms.hi)][::order]
    worst, best = [ordinal(end) for end in extremes(format)][::order]
    at_most = fold(pick, np.where(absent, worst, far))
    if name in ("fmin", "fmax"):
        nan, no_number = fold(np.minimum, terms.may_be_nan), fold(np.minimum, absent)
        # If every term may be NaN, any one of them may be all that is left.
        alone = fold(opposite, np.where(absent, best, near))
        at_least = np.where(nan, alone, fold(pick, np.where(terms.may_be_nan, worst, near)))
    else:
        nan, no_number = fold(np.maximum, terms.may_be_nan), fold(np.maximum, absent)
        at_least = fold(pick, near)
    ends = np.minimum(at_least, at_most), np.maximum(at_least, at_most)
    lo, hi = (from_ordinal(np.asarray(end), format) for end in ends)
    if no_number.any():
        lo, hi = (np.where(no_number, np.array(np.nan, format.dtype), end) for end in (lo, hi))
    return Enclosure.between(lo, hi, nan).compact()


def extreme_of_two(name: str, a: Enclosure, b: Enclosure) -> Enclosure:
    return extreme(name, rearrange(PAIRWISE.terms, a, b), PAIRWISE.fold)


def _sign_bit(format: Format) -> int:
    return 1 << (format.bits - 1)


def _is_negative(x: Array) -> Array:
    return np.asarray(bits_of(x) >> (8 * x.itemsize - 1) == 1)


def negate(x: Enclosure) -> Enclosure:
    lo, hi = ((bits_of(end) ^ _sign_bit(x.format)) for end in (x.hi, x.lo))
    lo, hi = (np.asarray(end).view(x.format.dtype) for end in (lo, hi))
    return Enclosure(lo, lo if x.lo is x.hi else hi, x.may_be_nan, x.exact_nan)


def magnitude(x: Enclosure) -> Enclosure:
    a, b = (bits_of(end) & (_sign_bit(x.format) - 1) for end in (x.lo, x.hi))
    crosses = _is_negative(x.lo) & ~_is_negative(x.hi) & ~x.is_nan
    lo, hi = np.where(crosses, 0, np.minimum(a, b)), np.maximum(a, b)
    dtype = x.format.dtype
    return Enclosure(lo.view(dtype), hi.view(dtype), x.may_be_nan, x.exact_nan).compact()


def copysign(x: Enclosure, sign: Enclosure) -> Enclosure:
    free = sign.may_be_nan & ~sign.exact_nan
    negative = _truth(free | _is_negative(sign.lo), free | ~_is_negative(sign.hi))
    return select(negative, negate(magnitude(x)), magnitude(x))


def bitcast(x: Enclosure, to: Format) -> Enclosure:
    if to is x.format:
        return x
    a = x.lo.view(to.dtype)
    undecided = ~x.is_point
    if not undecided.any():
        return Enclosure.of(a)
    # Bits keep or reverse their order while the top one stays the same and no NaN is among them.
    b = x.hi.view(to.dtype)
    torn = x.may_be_nan | (_is_negative(a) != _is_negative(b)) | is_nan(a) | is_nan(b)
    return hull(Enclosure.of(a), Enclosure.of(b)).or_unknown(undecided & torn)
