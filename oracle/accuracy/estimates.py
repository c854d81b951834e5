"""What one output should be, and the statistical tests of an observed output against that."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accy.ir import Array, Format, f32, f64
from accy.ir.graph_ops import Axes
from oracle.accuracy.noise import unit_roundoff
from oracle.accuracy.values import Value
from oracle.truth.scalar_ops.rounding import least_normal, least_subnormal, spacing, wide_dtype

# A z-score is an error over the element's standard deviation. One element may have this much.
ELEMENT_LIMIT = 15.0
# The RMS z-score of a group may be this, plus so many times its spread among the runs. That spread
# is large where the group is small or its errors are correlated.
_RMS_LIMIT_OF_ALL, _RMS_LIMIT_OF_PART, _RMS_SPREADS = 1.6, 2.0, 9.0
# The scale factor that best fits a group may be so many of its standard deviations from 1.
_GAIN_LIMIT_OF_ALL, _GAIN_LIMIT_OF_PART = 8.0, 10.0
# The share of an output's elements that must be conclusive for the output to pass.
CONCLUSIVE_SHARE = 0.9


@dataclass(frozen=True, eq=False)
class Group:
    """The limits for each set of elements that differ only along `axes`. Arrays keep those axes."""

    axes: Axes
    count: Array
    rms_limit: Array
    gain_limit: Array


@dataclass(frozen=True, eq=False)
class Scores:
    """`z` is infinite where an element is of the wrong kind, or a wrong integer.

    The ratios are statistics over their limits: one for each element, and two for each group.
    """

    z: Array
    element_ratio: Array
    rms_ratios: tuple[Array, ...]
    gain_ratios: tuple[Array, ...]

    @cached_property
    def worst(self) -> float:
        ratios = (self.element_ratio, *self.rms_ratios, *self.gain_ratios)
        return max(float(ratio.max(initial=0)) for ratio in ratios)


def _quantile(x: Array, share: float) -> Array:
    """Of the magnitudes that are finite and not zero; 0 if there are none."""
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    rank = int(share * (sizes.size - 1))
    return np.asarray(np.partition(sizes, rank)[rank] if sizes.size else 0, x.dtype)


def _groupings(shape: tuple[int, ...]) -> list[Axes]:
    """The whole output, its rows, and its slices at each position of each axis."""
    long = tuple(axis for axis, extent in enumerate(shape) if extent > 1)
    slices = (tuple(other for other in long if other != axis) for axis in long)
    parts = (axes for axes in (long[-1:], *slices) if axes and axes != long)
    return [long, *dict.fromkeys(parts)]


def _total(x: Array, axes: Axes) -> Array:
    return np.asarray(x.sum(axes, keepdims=True))


class Estimate:
    """The true value and the standard deviation of each element of an output, or of its sample.

    `saturates` says that the program uses a function such as erf or tanh. A stable formula may
    cancel that against 1, so tiny results are held only to the precision of the usual ones.
    """

    def __init__(self, value: Value, format: Format, saturates: bool) -> None:
        self.format, self.doubt, self.loss = format, value.doubt, value.loss
        self.choice = value.choice
        self.groups: tuple[Group, ...] = ()
        if not format.is_float:
            self.true, self.sigma = np.array(value.true), np.zeros(value.true.shape)
            self.undecided = np.asarray(value.mask | value.varies())
            self.scale, self.is_exact = np.zeros(()), True
            return
        is_copy = value.is_stored and not value.runs
        value = value.widened(format)
        self.true = np.array(value.true, wide_dtype(format))
        self._at_limit = np.isfinite(self.true) & (np.abs(self.true) > 0.8 * format.max)
        value = value.map(self._saturated)
        sigma = value.sigma()
        self.is_exact = not (sigma > 0).any()
        self.undecided = np.asarray(value.mask | np.isinf(sigma))
        self._ordinary = np.asarray(np.isfinite(self.true) & ~self.undecided)
        self._centre = np.where(self._ordinary, value.true, 0)
        self.scale = _quantile(self._centre, 0.5)
        floor = np.zeros_like(sigma) if is_copy else self._floor(saturates)
        self.sigma = np.where(self._ordinary, np.maximum(sigma, floor), 0)
        self._noise = np.where(self._ordinary, sigma, 0)
        self._strength = self._over_sigma(self._centre)
        self.groups = self._calibrate([self._over_sigma(error) for error in value.errors()])

    def _saturated(self, x: Array) -> Array:
        """Where the true value is at the end of the range, an overflow counts as the last value."""
        if not self._at_limit.any():
            return x
        if not self.format.has_infinity:
            x = np.where(self._at_limit & np.isnan(x), np.copysign(np.inf, self.true), x)
        return np.where(self._at_limit, np.clip(x, self.format.min, self.format.max), x)

    def _floor(self, saturates: bool) -> Array:
        format, size = self.format, np.abs(self._centre)
        gaps = spacing(size.astype(np.float64).reshape(-1), format).reshape(size.shape)
        floor = np.maximum(gaps.astype(size.dtype) / np.sqrt(12), size * unit_roundoff(format) / 4)
        if saturates:
            usual = np.minimum(_quantile(size, 0.75), 1)
            floor = np.maximum(floor, 2 * unit_roundoff(f64 if format is f64 else f32) * usual)
        return np.asarray(floor)

    def _over_sigma(self, x: Array) -> Array:
        counts = self.sigma > 0
        return np.where(counts, x / np.where(counts, self.sigma, 1), 0).astype(np.float64)

    def _calibrate(self, runs: list[Array]) -> tuple[Group, ...]:
        """Set each limit by how much its statistic varies among the runs."""
        as_written, *noisy = runs or [np.zeros(self.true.shape)] * 2
        # Rounding a value that was rounded before is biased, by a small part of an ULP.
        least_gain = unit_roundoff(self.format) / (64 if self.format.is_narrow else 2)
        groupings = _groupings(self.true.shape)
        energies, fits = [z * z for z in noisy], [z * self._strength for z in noisy]
        groups = []
        for axes in groupings:
            is_all = axes == groupings[0]
            count = np.maximum(_total(self._noise > 0, axes), 1)
            mean_squares = np.stack([_total(energy, axes) / count for energy in energies])
            spread = np.maximum(mean_squares.std(axis=0), np.sqrt(2 / count))
            rms_limit = (
                _RMS_LIMIT_OF_ALL if is_all else _RMS_LIMIT_OF_PART
            ) + _RMS_SPREADS * spread
            rms_limit = np.maximum(rms_limit, 2 * np.sqrt(_total(as_written**2, axes) / count))
            weight = np.sqrt(_total(self._strength**2, axes))
            gain = np.sqrt(np.mean([_total(fit, axes) ** 2 for fit in fits], axis=0))
            gain = np.maximum(gain, np.abs(_total(as_written * self._strength, axes)) / 2)
            gain = np.maximum(gain, np.maximum(weight, least_gain * weight**2))
            gain_limit = (_GAIN_LIMIT_OF_ALL if is_all else _GAIN_LIMIT_OF_PART) * gain
            if self.format.is_narrow and not is_all:
                # A row's or a channel's factor, such as 1 / sum, may itself be stored rounded.
                gain_limit = np.maximum(gain_limit, 1.5 * unit_roundoff(self.format) * weight**2)
            groups.append(Group(axes, count, rms_limit, np.maximum(gain_limit, 1)))
        return tuple(groups)

    def scores(self, observed: Array) -> Scores:
        if not self.format.is_float:
            # NumPy reads any nonzero byte as true, but an i1 that is not 0 or 1 is wrong.
            bits = self.format.unsigned.dtype
            differs = (observed.view(bits) != self.true.view(bits)) & ~self.undecided
            z = np.where(differs, np.inf, 0.0)
            return Scores(z, z, (), ())
        observed = self._saturated(observed.astype(self.true.dtype))
        error = np.where(self._ordinary, observed - self._centre, 0)
        z = self._over_sigma(error)
        is_wrong_kind = np.where(
            self._ordinary,
            ~np.isfinite(observed) | ((self.sigma == 0) & (error != 0)),
            ~self.undecided & (np.isfinite(observed) | (observed == -self.true)),
        )
        z = np.where(is_wrong_kind, np.inf, z)
        # An error that is not small beside its value may be far from Gaussian, as after an `exp`.
        skew = 1 + 2 / np.maximum(np.abs(self._strength), 1) * (self._noise >= self.sigma)
        bounded = np.where(is_wrong_kind, 0, np.clip(z, -ELEMENT_LIMIT, ELEMENT_LIMIT))
        energy, fit = np.where(self._noise > 0, bounded * bounded, 0), bounded * self._strength
        return Scores(
            z,
            np.abs(z) / (ELEMENT_LIMIT * skew),
            tuple(np.sqrt(_total(energy, g.axes) / g.count) / g.rms_limit for g in self.groups),
            tuple(np.abs(_total(fit, g.axes)) / g.gain_limit for g in self.groups),
        )

    def gain(self, z: Array) -> tuple[float, Array]:
        """The factor `g` that best fits `observed = g * true`, and the z-scores that it leaves."""
        z = np.where(np.isfinite(z), z, 0)
        excess = float((z * self._strength).sum() / max((self._strength**2).sum(), 1e-300))
        return 1 + excess, z - excess * self._strength

    @cached_property
    def tells_zeros(self) -> bool:
        """Whether all zeros would clearly fail, or else are the exact result."""
        if self.is_exact or self._noise.max(initial=0) <= least_subnormal(self.format):
            return True
        return self.scores(np.where(self._ordinary, 0, self.true)).worst > 1.25 or bool(
            (np.abs(self._strength) > 2 * ELEMENT_LIMIT).any()
        )

    @property
    def is_zero(self) -> bool:
        """Whether the output is zero but for rounding, as the gradient of a key's bias is."""
        return self.format.is_float and bool((np.abs(self._strength) < 2.0**-8).all())

    def too_wide(self, scale: Array | None = None) -> Array:
        """The elements whose error is not small beside themselves or the usual element.

        An output that `is_zero` has no size of its own, so it may be given the `scale` of others.
        """
        if not self.format.is_float:
            return np.zeros(self.true.shape, bool)
        if scale is not None and self.is_zero:
            return np.asarray(self._noise > scale / 16)
        if not self.tells_zeros:
            return self._ordinary
        size = np.maximum(np.abs(self._centre), self.scale)
        tiny = min(least_normal(self.format), least_normal(f32))
        return np.asarray(self._noise > np.maximum(size / 2, tiny))

    def mismatched_specials(self, observed: Array) -> Array:
        """Where one is NaN and the other infinite, which depends on the formula."""
        if not self.format.is_float:
            return np.zeros(self.true.shape, bool)
        observed = observed.astype(self.true.dtype)
        both = ~np.isfinite(self.true) & ~np.isfinite(observed)
        return np.asarray(both & (np.isnan(observed) != np.isnan(self.true)))
