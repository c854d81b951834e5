"""What the contract allows each element of a tensor to be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from accy.ir import Array, Format, Shape, as_format


def bits_of(values: Array) -> Array:
    return values.view(f"u{values.dtype.itemsize}")


def _flip_negatives(signed: Array) -> Array:
    width = 8 * signed.dtype.itemsize
    return np.asarray(signed ^ ((signed >> (width - 1)) & ((1 << (width - 1)) - 1)))


def ordinal(values: Array) -> Array:
    """Integers in the order of `values`, with neighbours one apart, and −0 just below +0."""
    format = as_format(values.dtype)
    return _flip_negatives(values.view(format.signed.dtype)) if format.is_float else values


def from_ordinal(ordinals: Array, format: Format) -> Array:
    return _flip_negatives(ordinals).view(format.dtype) if format.is_float else ordinals


def is_nan(values: Array) -> Array:
    """Read from the bits, since a signalling NaN would make NumPy warn."""
    format = as_format(values.dtype)
    if not format.is_float:
        return np.zeros(values.shape, bool)
    magnitude = bits_of(values) & ((1 << (format.bits - 1)) - 1)
    return np.asarray(magnitude > bits_of(extremes(format)[1]))


def are_alike(a: Array, b: Array) -> Array:
    """Where they have the same bits, or are both NaN."""
    return np.asarray((bits_of(a) == bits_of(b)) | (is_nan(a) & is_nan(b)))


def extremes(format: Format) -> tuple[Array, Array]:
    """The lowest and the highest value, which are the infinities if there are any."""
    lowest, highest = (-np.inf, np.inf) if format.has_infinity else (format.min, format.max)
    return np.array(lowest, format.dtype), np.array(highest, format.dtype)


@dataclass(frozen=True, eq=False)
class Enclosure:
    """Each element is a value from `lo` to `hi`, with −0 below +0, or NaN where `may_be_nan`.

    Where it is certainly NaN, so are `lo` and `hi`. The bits of a NaN are free, except where
    `exact_nan`: that one was only moved, and has the bits of `lo`.

    If `lo` and `hi` are the same array, ops have only one corner to compute.
    """

    lo: Array
    hi: Array
    may_be_nan: Array
    exact_nan: Array

    @staticmethod
    def of(values: Array) -> Enclosure:
        """The enclosure that allows exactly these bits."""
        nan = is_nan(values)
        return Enclosure(values, values, nan, nan)

    @staticmethod
    def between(lo: Array, hi: Array, may_be_nan: Array | bool = False) -> Enclosure:
        """An enclosure of computed values, in which a NaN may have any bits."""
        nan = np.broadcast_to(may_be_nan, lo.shape)
        return Enclosure(lo, hi, nan, np.broadcast_to(False, lo.shape))

    @staticmethod
    def unknown(format: Format, shape: Shape) -> Enclosure:
        """The enclosure that allows every value."""
        lo, hi = (np.broadcast_to(end, shape) for end in extremes(format))
        return Enclosure.between(lo, hi, format.is_float)

    @property
    def format(self) -> Format:
        return as_format(self.lo.dtype)

    @property
    def shape(self) -> Shape:
        return self.lo.shape

    @property
    def is_nan(self) -> Array:
        """Where no number is allowed."""
        return is_nan(self.lo)

    @property
    def is_point(self) -> Array:
        """Where every bit is fixed."""
        same = bits_of(self.lo) == bits_of(self.hi)
        return np.asarray((same & ~self.may_be_nan) | self.exact_nan)

    def map(self, move: Callable[[Array], Array]) -> Enclosure:
        """The enclosure of `move(x)`, for a function that only rearranges elements."""
        return rearrange(move, self)

    def reshape(self, shape: Shape) -> Enclosure:
        return self.map(lambda x: x.reshape(shape))

    def compact(self) -> Enclosure:
        """The same, with one array for both ends if they are equal."""
        if self.lo is self.hi or (bits_of(self.lo) != bits_of(self.hi)).any():
            return self
        return Enclosure(self.lo, self.lo, self.may_be_nan, self.exact_nan)

    def or_unknown(self, undecided: Array) -> Enclosure:
        """This, but anything at all where `undecided`."""
        if not undecided.any():
            return self
        return choose(undecided, Enclosure.unknown(self.format, self.shape), self)


def rearrange(move: Callable[..., Array], *parts: Enclosure) -> Enclosure:
    """The enclosure of `move(*parts)`, for a function that only copies elements."""
    lo = np.asarray(move(*(part.lo for part in parts)))
    single = all(part.lo is part.hi for part in parts)
    return Enclosure(
        lo,
        lo if single else np.asarray(move(*(part.hi for part in parts))),
        np.asarray(move(*(part.may_be_nan for part in parts))),
        np.asarray(move(*(part.exact_nan for part in parts))),
    )


def masked(mask: Array) -> Callable[[Array, Array], Array]:
    """The move that takes its first operand where `mask` holds, and its second elsewhere."""

    def move(if_true: Array, if_false: Array) -> Array:
        return np.where(mask, if_true, if_false)

    return move


def choose(mask: Array, if_true: Enclosure, if_false: Enclosure) -> Enclosure:
    return rearrange(masked(mask), if_true, if_false)


def meet(a: Enclosure, b: Enclosure) -> Array:
    """Where the two enclosures overlap, in a value or in allowing a NaN."""
    overlap = (ordinal(a.lo) <= ordinal(b.hi)) & (ordinal(b.lo) <= ordinal(a.hi))
    return np.asarray((overlap & ~a.is_nan & ~b.is_nan) | (a.may_be_nan & b.may_be_nan))


def hull(a: Enclosure, b: Enclosure) -> Enclosure:
    """The least enclosure that allows all that either does."""
    only_a, only_b = b.is_nan, a.is_nan
    lo = np.where(only_a | (~only_b & (ordinal(a.lo) <= ordinal(b.lo))), a.lo, b.lo)
    hi = np.where(only_a | (~only_b & (ordinal(a.hi) >= ordinal(b.hi))), a.hi, b.hi)
    exact = a.exact_nan & b.exact_nan & (bits_of(a.lo) == bits_of(b.lo))
    return Enclosure(lo, hi, np.asarray(a.may_be_nan | b.may_be_nan), np.asarray(exact))
