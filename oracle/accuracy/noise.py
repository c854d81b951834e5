"""The random errors that stand for roundings in the simulated runs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from accy.ir import Array, Format, Op, Rounding, f32, f64
from oracle.accuracy.policy import Policy
from oracle.accuracy.values import Cause, Value, compact
from oracle.truth.scalar_ops import rounding

RUNS = 16
# Half an ULP is from 0.5 to 1 unit roundoff of the value, and this is its RMS over a binade.
_MEAN_HALF_ULP = 0.736
# So many runs, the last ones, give independent errors even to elements that are equal.
_INDEPENDENT_RUNS = 4


def unit_roundoff(format: Format) -> float:
    """Where no type is wider than f64, the true value has an error too, and small noise is lost."""
    unit = rounding.unit_roundoff(format)
    return 4 * unit if format is f64 and not rounding.HAS_EXTENDED else unit


def rounding_error(x: Array, format: Format) -> Array:
    """The half-width of uniform noise that is as large as the error of rounding `x`."""
    size = np.abs(x)
    subnormal = np.minimum(2 * size, x.dtype.type(rounding.least_subnormal(format)) / 2)
    return np.asarray(np.maximum(size * (_MEAN_HALF_ULP * unit_roundoff(format)), subnormal))


def finite_or_zero(x: Array) -> Array:
    finite = np.isfinite(x)
    return x if finite.all() else np.where(finite, x, 0)


def rms(x: Array) -> float:
    return float(np.sqrt(np.mean(finite_or_zero(x) ** 2))) if x.size else 0.0


def rounded(x: Array, format: Format, mode: Rounding = "nearest_even") -> Array:
    """`x` rounded to `format`, but still in its own wide type."""
    result = np.asarray(rounding.round_to(x.reshape(-1), format, mode), x.dtype).reshape(x.shape)
    return result if format.has_infinity else np.where(np.isinf(result), np.nan, result)


class Simulation:
    """One evaluation's policy and random numbers. With no `runs`, it finds only true values."""

    def __init__(self, policy: Policy, seed: int, runs: int = RUNS) -> None:
        self.policy, self.runs = policy, runs
        self._random = np.random.default_rng(seed % 2**64)

    def _multipliers(self, count: int) -> Array:
        return np.asarray(self._random.integers(0, 2**32, count, np.uint32) | np.uint32(1))

    def _hash(self, x: Array) -> Array:
        """Equal values round alike, so their errors add up in a sum. Noise must do the same.

        The last bits are left out, since they differ between equal elements of a BLAS result.
        """
        bits = x.astype(np.float64, copy=False).view(np.uint64) >> np.uint64(6)
        for multiplier in self._random.integers(0, 2**64, 2, np.uint64) | np.uint64(1):
            bits *= multiplier
            bits ^= bits >> np.uint64(32)
        return np.asarray(bits).astype(np.uint32)

    def uniform(self, x: Array, width: Array, format: Format | None) -> Iterator[Array]:
        """For each noisy run, a new array of errors within ±`width` for the elements of `x`.

        In a narrow `format`, many values may share an ULP without being equal, and close ones round
        alike. So each ULP gets a sawtooth, as in a real rounding, but with a random phase.
        """
        scale, offsets = finite_or_zero(width) * 2.0**-31, None
        if format is not None and format.is_narrow:
            bits, below = x.astype(np.float64).view(np.uint64), 52 - format.fraction_bits
            offsets = (bits >> np.uint64(below - 32)).astype(np.uint32)
            x = np.asarray(bits >> np.uint64(below) << np.uint64(below)).view(np.float64)
        keys = self._hash(x)
        for number, multiplier in enumerate(self._multipliers(self.runs)):
            if number == self.runs - _INDEPENDENT_RUNS:
                keys, offsets = self._random.integers(0, 2**32, x.shape, np.uint32), None
            steps = np.asarray(keys * multiplier)
            if offsets is not None:
                steps += offsets
            error = steps.view(np.int32).astype(scale.dtype)
            error *= scale
            yield error

    def shared(self) -> Array:
        """For each noisy run, one factor for all elements. Their RMS is 1."""
        factors = np.linspace(-1, 1, self.runs)
        return np.asarray(self._random.permutation(factors) / math.sqrt(np.mean(factors**2)))

    def noisy_runs(
        self, x: Value, width: Array, bias: Array | None = None, format: Format | None = None
    ) -> Iterator[Array]:
        """The runs of `x` with uniform noise, and with an error of RMS `bias` that has one sign.

        Earlier roundings make values equal that truly differ, so the first run says which are.
        """
        yield x.run(0)
        bias = None if bias is None else finite_or_zero(bias)
        errors = zip(self.uniform(x.run(0), width, format), self.shared(), strict=True)
        for number, (error, factor) in enumerate(errors, 1):
            if bias is not None:
                error += bias * factor
            error += x.run(number)
            yield error

    def turns(self, x: Array, period: int) -> list[Array]:
        """For each run, the elements whose turn it is. Each has one in `period` noisy runs."""
        turns = self._hash(x) % period
        masks = [np.asarray(turns == turn) for turn in range(period)]
        never = np.zeros(x.shape, bool)
        return [never, *(masks[number % period] for number in range(self.runs))]

    def _half_of_runs(self) -> list[bool]:
        return [False, *(self._random.permutation(self.runs) % 2 == 0)]

    def flushed(self, x: Value, format: Format) -> Value:
        """`x`, with its subnormals flushed to zero in half of the runs."""
        if not (self.runs and format.is_float and self.policy.flushes(format)):
            return x
        size = np.abs(compact(x.true))
        subnormal = (size < rounding.least_normal(format)) & (size > 0)
        if not subnormal.any():
            return x
        without = x.map(lambda each: each * ~subnormal)
        sources = (without if flushes else x for flushes in self._half_of_runs())
        return replace(x, runs=tuple(source.run(number) for number, source in enumerate(sources)))

    def operand(self, x: Value, format: Format) -> Value:
        """`x` as arithmetic reads it. A computed value had its subnormals flushed when made."""
        x = x.widened(format)
        return x if x.runs else self.flushed(x, format)

    def result(
        self,
        op: Op,
        exact: Value,
        width: Array,
        bias: Array | None = None,
        alike_in: Format | None = None,
    ) -> Value:
        """The result of `op`, from the one that it would have with no error of its own.

        Elements err alike if they are well within an ULP of `alike_in`, or of their own format.
        """
        format, mode = op.result.format, op.attrs.get("rounding", "nearest_even")
        if ulps := self.policy.extra_ulps(op.name, format):
            width = width + 3 * ulps * rounding_error(exact.true, format)
        as_written, *noisy = self.noisy_runs(exact, width, bias, alike_in or format)
        runs = rounded(as_written, format, mode), *noisy
        result = self.flushed(replace(exact, runs=runs, is_stored=False), format)
        result = replace(result, held_in=format if format.is_narrow else None)
        return result if op.attrs.get("saturate") else self._overflowed(op, result)

    def _overflowed(self, op: Op, x: Value) -> Value:
        """Half of the runs overflow, and the others keep the value in a wider format."""
        format, size = op.result.format, np.abs(x.true)
        reach = size
        if format.exponent_bits < f32.exponent_bits:
            # In so short a range, the error alone may overflow.
            reach = size + 8 * finite_or_zero(np.abs(x.runs[-1] - x.true))
        if not ((reach > format.max / 2) & (size < np.inf)).any():
            return x
        # An overflow that is close must show in the runs, as a close choice does.
        beyond = np.isfinite(size) & (size + 5 * finite_or_zero(x.sigma()) > format.max)
        infinity = np.copysign(np.inf if format.has_infinity else np.nan, x.true)
        runs = tuple(
            np.where(beyond, infinity, run) if overflows else run
            for run, overflows in zip(x.runs, self._half_of_runs(), strict=True)
        )
        doubt = x.doubt or (Cause(op, "overflow") if beyond.any() else None)
        return replace(x, runs=runs, doubt=doubt)
