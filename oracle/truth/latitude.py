"""The tolerance policy: what an executor may do beyond the strict meaning of an op."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TypeAlias

import numpy as np

from accy.ir import FORMATS, OPS, Array, Format, Freedoms, Rounding, bf16, f32, require
from oracle.truth.enclosure import Enclosure
from oracle.truth.intervals import Span


@dataclass(frozen=True)
class Leeway:
    """A result that an executor's specification leaves open, but only within a wider enclosure.

    `widen` takes an op, a result's enclosure and those of the operands, and gives a wider one.
    """

    words: str
    widen: Callable[..., Enclosure]


# By an op's name: a leeway, or a function of the op and its operands' enclosures that says where
# any result will do.
OpenCases: TypeAlias = Mapping[str, Leeway | Callable[..., Array]]


@dataclass(frozen=True)
class TolerancePolicy:
    """The freedoms that are granted, and the error in ULP that is allowed to single ops.

    A key of `ulps` is an op's name, or that and a format's, as in "tanh f32".
    If it `is_real`, any result may go unrounded. One that `is_stored` is no intermediate, so even
    under `excess` it is rounded in the end, though perhaps by way of a wider format.
    """

    freedoms: Freedoms = frozenset()
    ulps: Mapping[str, float] = field(default_factory=dict)
    is_real: bool = False
    is_stored: bool = False
    open_cases: OpenCases = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, count in self.ulps.items():
            op, _, format = str(name).partition(" ")
            known = op in OPS and "graph" in OPS[op].dialects and (not format or format in FORMATS)
            require(known, "unknown_op", f"ulps names {name!r}, which is not an op")
            valid = isinstance(count, Real) and 0 <= count < math.inf
            require(valid, "bad_number", f"ulps for {name} is {count!r}; write a number from 0 up")

    def __contains__(self, freedom: str) -> bool:
        return freedom in self.freedoms

    def granting(self, *freedoms: str) -> TolerancePolicy:
        return replace(self, freedoms=self.freedoms.union(freedoms)) if freedoms else self

    def keeps_wide(self, format: Format) -> bool:
        """If so, an enclosure in `format` stands for all the real numbers between its ends."""
        return self.is_real or ("excess" in self and format.is_narrow)

    def read(self, x: Enclosure) -> Span:
        """The values that an op may take its float operand to have."""
        span = Span.of(x)
        if self.keeps_wide(x.format) and not x.format.has_infinity:
            # What would have overflowed to NaN may still be a number.
            span = span.including(x.may_be_nan & ~x.exact_nan, -np.inf, np.inf)
        return span.flushed(x.format) if "flush" in self else span

    def round(self, name: str, exact: Span, format: Format, rounding: Rounding | None) -> Span:
        """The results that `name` may give. With no `rounding`, it may go either way."""
        if "flush" in self:
            exact = exact.flushed(format)
        if self.is_stored and rounding == "nearest_even":
            coarsest = bf16 if format.bits < bf16.bits else f32
            result = exact.outward(coarsest).rounded(format)
        elif self.keeps_wide(format) and not (self.is_stored and rounding is None):
            result = exact.outward(format)
        elif rounding is None:
            result = exact.faithful(format)
        else:
            result = exact.rounded(format, rounding)
        if (ulps := self.ulps_for(name, format)) is not None:
            result = result.hull(exact.within_ulps(format, ulps))
        return result

    def ulps_for(self, name: str, format: Format) -> float | None:
        keys = self.ulps.keys() & {name, f"{name} {format}"}
        return max((self.ulps[key] for key in keys), default=None)
