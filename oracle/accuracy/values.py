"""A tensor as the model knows it: its true value, and its value in each simulated run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from accy.ir import Array, Format, Op
from oracle.truth.scalar_ops.rounding import wide_dtype


@dataclass(frozen=True)
class Cause:
    """An op that lost precision. `reason` is a key of `oracle.accuracy.verdicts.ADVICE`."""

    op: Op
    reason: str
    growth: float = 0.0


@dataclass(frozen=True, eq=False)
class Value:
    """`runs` is empty if the value is exact.

    Otherwise the first run rounds just as the program is written, which shows any bias in those
    roundings, and the others have noise in place of each rounding.
    """

    true: Array
    runs: tuple[Array, ...] = ()
    # Where nothing can be said, because the runs may not show all that can happen.
    undecided: Array | None = None
    # It has only been moved, so even the signs of its zeros and the bits of its NaNs are known.
    is_stored: bool = False
    # A narrow format that is known to hold it in every implementation.
    held_in: Format | None = None
    # The most precise format among the narrow inputs that it depends on.
    narrow_input: Format | None = None
    # The op that first made it undecided or overflowed, and the one that most grew its error.
    doubt: Cause | None = None
    loss: Cause | None = None
    relative_error: float = 0.0
    # The first op that gave integers or truth values which differ between the runs.
    choice: Op | None = None

    def run(self, number: int) -> Array:
        return self.runs[number] if self.runs else self.true

    def map(self, function: Callable[[Array], Array]) -> Value:
        """Apply `function` to the true value and to every run. Runs that are shared stay so."""
        distinct = {id(x): x for x in (self.true, *self.runs)}
        mapped = {key: np.asarray(function(x)) for key, x in distinct.items()}
        runs = tuple(mapped[id(x)] for x in self.runs)
        return replace(self, true=mapped[id(self.true)], runs=runs)

    def widened(self, format: Format) -> Value:
        """In the type in which ops of `format` are computed."""
        dtype = wide_dtype(format) if format.is_float else self.true.dtype
        if self.true.dtype == dtype:
            return self
        return self.map(lambda x: np.broadcast_to(compact(x).astype(dtype), x.shape))

    def or_undecided(self, where: Array | None, cause: Cause | None = None) -> Value:
        if where is None or not where.any():
            return self
        mask = np.broadcast_to(union([self.undecided, where]), self.true.shape)  # type: ignore[arg-type]
        return replace(self, undecided=mask, doubt=self.doubt or cause)

    @property
    def mask(self) -> Array:
        """`undecided`, as an array even if nothing is."""
        return np.broadcast_to(False, self.true.shape) if self.undecided is None else self.undecided

    def varies(self) -> Array:
        """Where some run differs from the true value."""
        nowhere = np.zeros(self.true.shape, bool)
        return np.asarray(reduce(np.logical_or, (x != self.true for x in self.runs), nowhere))

    def errors(self) -> Iterable[Array]:
        """Each run's error. It is zero where both have the same infinity, or both are NaN."""
        if np.isfinite(self.true).all():
            return (x - self.true for x in self.runs)
        nan = np.isnan(self.true)
        alike = (((x == self.true) | (nan & np.isnan(x)), x) for x in self.runs)
        return (np.where(same, 0, x - self.true) for same, x in alike)

    def sigma(self) -> Array:
        """The RMS error. It is infinite where runs disagree on whether the value is finite."""
        if not self.runs:
            return np.zeros_like(self.true)
        errors = iter(self.errors())
        as_written, total = np.abs(next(errors)), np.zeros_like(self.true)
        for error in errors:
            error *= error
            total += error
        sigma = np.maximum(np.sqrt(total / (len(self.runs) - 1)), as_written / 2)
        return np.where(np.isnan(sigma), np.inf, sigma)


def compact(x: Array) -> Array:
    """`x` with only one element along each axis that repeats it."""
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]


def union(masks: Iterable[Array | None]) -> Array | None:
    present = [mask for mask in masks if mask is not None]
    return np.asarray(reduce(np.logical_or, present)) if present else None


def each_run(function: Callable[..., Array], *operands: Value) -> Value:
    """`function` of the true values, and of each run. Nothing in the result is undecided."""
    count = max((len(x.runs) for x in operands), default=0)
    runs = (function(*(x.run(number) for x in operands)) for number in range(count))
    true = function(*(x.true for x in operands))
    return Value(np.asarray(true), tuple(map(np.asarray, runs)))


def in_one_dtype(*parts: Value) -> list[Value]:
    """Stored values keep their own narrow type until they meet others."""
    dtypes = {part.true.dtype for part in parts}
    if len(dtypes) == 1:
        return list(parts)
    widest = max(np.dtype(np.float64), *dtypes, key=lambda dtype: dtype.itemsize)
    return [part.map(lambda x: x.astype(widest, copy=False)) for part in parts]


def moved(move: Callable[..., Array], *parts: Value) -> Value:
    """The result of an op that only copies elements, given what it does to arrays."""
    result = parts[0].map(move) if len(parts) == 1 else each_run(move, *in_one_dtype(*parts))
    is_decided = all(part.undecided is None for part in parts)
    formats = {part.held_in for part in parts}
    return replace(
        result,
        undecided=None if is_decided else np.asarray(move(*(part.mask for part in parts))),
        is_stored=all(part.is_stored for part in parts),
        held_in=formats.pop() if len(formats) == 1 else None,
    )
