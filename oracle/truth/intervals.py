"""Intervals of real numbers, before they are rounded to enclosures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from accy.ir import Array, Format, Rounding
from oracle.truth.enclosure import Enclosure
from oracle.truth.scalar_ops.rounding import excess_ulps, least_normal, round_to, spacing


def _on_ties(a: Array, b: Array, picked: Array, merge: np.ufunc) -> Array:
    return np.where(a == b, merge(a.view(np.uint64), b.view(np.uint64)).view(np.float64), picked)


def _least(a: Array, b: Array) -> Array:
    """Ignoring NaN, and with −0 below +0."""
    return _on_ties(a, b, np.fmin(a, b), np.bitwise_or)


def _greatest(a: Array, b: Array) -> Array:
    return _on_ties(a, b, np.fmax(a, b), np.bitwise_and)


def _widen(values: Array) -> Array:
    """In f64, with every NaN quiet: C's `fmin` does not ignore a signalling one."""
    return np.asarray(values.astype(np.float64) * 1.0)


@dataclass(frozen=True, eq=False)
class Span:
    """As an `Enclosure`, but in f64, so that its ends need not be values of any one format."""

    lo: Array
    hi: Array
    may_be_nan: Array

    @staticmethod
    def of(enclosure: Enclosure) -> Span:
        lo = _widen(enclosure.lo)
        hi = lo if enclosure.lo is enclosure.hi else _widen(enclosure.hi)
        return Span(lo, hi, enclosure.may_be_nan)

    @property
    def ends(self) -> tuple[Array, ...]:
        return (self.lo,) if self.lo is self.hi else (self.lo, self.hi)

    @property
    def magnitude(self) -> Array:
        """The greatest absolute value."""
        return np.asarray(np.maximum(np.abs(self.lo), np.abs(self.hi)))

    @property
    def least_magnitude(self) -> Array:
        return np.asarray(np.abs(np.clip(0, self.lo, self.hi)))

    @property
    def varies(self) -> Array:
        """Where it holds more than one real number."""
        return np.asarray(self.lo < self.hi)

    def nearest_to(self, value: float) -> Array:
        """Its member that is nearest to `value`."""
        return _least(_greatest(self.lo, np.where(np.isnan(self.lo), np.nan, value)), self.hi)

    def hull(self, other: Span) -> Span:
        nan = self.may_be_nan | other.may_be_nan
        return Span(_least(self.lo, other.lo), _greatest(self.hi, other.hi), nan)

    def including(self, where: Array, lo: Array | float, hi: Array | float) -> Span:
        """This span, extended to cover `lo` to `hi` at the selected elements."""
        if not where.any():
            return self
        lo, hi = np.where(where, lo, np.nan), np.where(where, hi, np.nan)
        return self.hull(Span(lo, hi, np.zeros_like(where)))

    def or_nan(self, where: Array) -> Span:
        return Span(self.lo, self.hi, self.may_be_nan | where)

    def padded(self, relative: Array | float, absolute: Array | float) -> Span:
        """Wider by an error of `relative` times the magnitude, plus `absolute`."""
        lo, hi = (
            np.where(np.isinf(end), end, end + sign * (relative * np.abs(end) + absolute))
            for end, sign in ((self.lo, -1), (self.hi, 1))
        )
        return self.hull(Span(lo, hi, self.may_be_nan))

    def flushed(self, format: Format) -> Span:
        """With the zeros that its subnormals may become."""
        tiny = least_normal(format)
        positive, negative = (self.lo > 0) & (self.lo < tiny), (self.hi < 0) & (self.hi > -tiny)
        return self.including(positive, 0.0, 0.0).including(negative, -0.0, -0.0)

    def rounded(self, format: Format, rounding: Rounding = "nearest_even") -> Span:
        lo = round_to(self.lo, format, rounding)
        hi = lo if self.lo is self.hi else round_to(self.hi, format, rounding)
        return Span(lo, hi, self.may_be_nan)

    def outward(self, format: Format) -> Span:
        lo, hi = round_to(self.lo, format, "down"), round_to(self.hi, format, "up")
        return Span(lo, hi, self.may_be_nan)

    def faithful(self, format: Format) -> Span:
        """As `outward`, but an end that is a whole gap or more past the range must overflow."""
        rounded = self.outward(format)
        lo, hi = (
            np.where(excess_ulps(end, format) >= 1, np.copysign(np.inf, end), near)
            for end, near in ((self.lo, rounded.lo), (self.hi, rounded.hi))
        )
        return Span(lo, hi, self.may_be_nan)

    def within_ulps(self, format: Format, ulps: float) -> Span:
        """The values of `format` that are at most `ulps` from a member. It may hold none."""
        # A member just past the next power of two may reach further than the end itself.
        below, above = (
            ulps * spacing(np.minimum(2 * np.abs(end), self.magnitude), format)
            for end in (self.lo, self.hi)
        )
        lo, hi, most = self.lo - below, self.hi + above, format.max
        lo = np.where(lo < -most, -np.inf, round_to(lo, format, "up"))
        hi = np.where(hi > most, np.inf, round_to(hi, format, "down"))
        lo, hi = np.where(np.isinf(self.lo), self.lo, lo), np.where(np.isinf(self.hi), self.hi, hi)
        return Span(lo, hi, self.may_be_nan)

    def enclosure(self, format: Format) -> Enclosure:
        """Convert a span whose ends are rounded. A format with no infinity gets NaN instead."""
        lo, hi, nan = self.lo, self.hi, self.may_be_nan
        if not format.has_infinity and (infinite := np.isinf(lo) | np.isinf(hi)).any():
            no_number = (lo == np.inf) | (hi == -np.inf)
            ends = [
                np.where(no_number, np.nan, np.clip(x, format.min, format.max)) for x in self.ends
            ]
            lo, hi, nan = ends[0], ends[-1], nan | infinite
        low = lo.astype(format.dtype, copy=False)
        return Enclosure.between(low, low if lo is hi else hi.astype(format.dtype, copy=False), nan)
