"""Which elements of a failed output are wrong, and the pattern that they form."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from accy.ir import Array
from oracle.accuracy.estimates import Estimate, Scores
from oracle.accuracy.verdicts import Failure, Pattern

# The z-score above which an element of a failed output is taken to be one of the wrong ones.
_SUSPICIOUS = 5.0
_TILES = (128, 64, 32, 16, 8)


def failed_elements(estimate: Estimate, scores: Scores) -> Array:
    """The elements that fail alone, or else those of the groups that fail by the most."""
    failed = np.asarray(scores.element_ratio > 1)
    ratios = list(map(np.maximum, scores.rms_ratios, scores.gain_ratios))
    if scores.worst <= 1 or not ratios:
        return failed
    judged = ~estimate.undecided & np.isfinite(estimate.true)
    suspicious = np.abs(scores.z) > _SUSPICIOUS
    # If the whole fails even without its worst elements, then those are not the fault.
    rest = np.where(suspicious, 0, scores.z) ** 2
    if ratios[0] > 1 and np.sqrt(rest.mean()) > estimate.groups[0].rms_limit / 1.25:
        return np.asarray(judged | failed)
    if failed.any():
        return np.asarray(failed | suspicious)
    worst = max(ratios, key=lambda ratio: float(ratio.max()))
    return np.asarray((worst > 1) & judged)


def _listed(noun: str, positions: Sequence[object]) -> str:
    shown = ", ".join(map(str, positions[:4]))
    more = f" and {len(positions) - 4:,} more" if len(positions) > 4 else ""
    return f"{noun}{'s' * (len(positions) > 1)} {shown}{more}"


def _at_tile_edge(wrong: Array, judged: Array, extent: int) -> int | None:
    """The size of a tile such that `wrong` is the last, partial one, or the border of each."""
    for tile in _TILES:
        start = extent - extent % tile
        if 0 < start < extent and np.array_equal(wrong, judged[judged >= start]):
            return tile
        for offset in (0, tile - 1):
            border = judged[judged % tile == offset]
            if wrong.size > 1 and np.isin(wrong, border).all() and wrong.size >= border.size - 1:
                return tile
    return None


def _dense(counts: Array) -> Array:
    return np.flatnonzero(counts >= max(counts.max() / 4, 1))


def _shape_of(
    failed: Array, positions: Sequence[Array], shape: Sequence[int]
) -> tuple[Pattern, str]:
    """A row is all of the last axis, at one position of the others."""
    count = int(failed.sum())
    scattered: tuple[Pattern, str] = "scattered", f"in {count:,} of {failed.size:,} elements"
    if failed.ndim == 0:
        return "everywhere", "everywhere"
    grid = failed.reshape(-1, failed.shape[-1])
    rows, columns = _dense(grid.sum(axis=1)), _dense(grid.sum(axis=0))
    most_rows, most_columns = 2 * rows.size > len(grid), 2 * columns.size > grid.shape[1]
    if most_rows and most_columns:
        return ("everywhere", "everywhere") if count > failed.size / 4 else scattered
    if count < 2 or grid[np.ix_(rows, columns)].mean() < 0.25:
        return scattered
    if tile := _at_tile_edge(positions[-1][columns], positions[-1], shape[-1]):
        where = _listed("column", positions[-1][columns].tolist())
        return "tile_edge", f"at the edge of a tile of {tile}, in {where}"
    if len(grid) == 1:
        return scattered
    at = np.unravel_index(rows, failed.shape[:-1])
    names = np.stack([axis[each] for axis, each in zip(positions, at, strict=False)], axis=1)
    in_rows = _listed("row", (names[:, 0] if failed.ndim == 2 else names).tolist())
    in_columns = _listed("column", positions[-1][columns].tolist())
    if tile := _at_tile_edge(np.unique(names[:, -1]), positions[-2], shape[-2]):
        return "tile_edge", f"at the edge of a tile of {tile}, in {in_rows}"
    if most_columns:
        return "row", f"in {in_rows}"
    if most_rows:
        return "column", f"in {in_columns}"
    is_block = all(each.size > 1 and np.ptp(each) < 2 * each.size for each in (rows, columns))
    return ("tile", f"in a block of {in_rows} and {in_columns}") if is_block else scattered


def _scale_factor(estimate: Estimate, scores: Scores) -> float | None:
    """A factor that accounts for the error of the whole output, if one does."""
    if not estimate.groups or scores.z.size < 2 or not np.isfinite(scores.z).all():
        return None
    factor, rest = estimate.gain(scores.z)
    left, before = (float(np.sqrt(np.mean(z * z))) for z in (rest, scores.z))
    explains = left < max(float(estimate.groups[0].rms_limit.max()), before / 4)
    is_general = scores.gain_ratios[0].max() > 1 and all(
        gain.max() < max(1.0, scores.gain_ratios[0].max()) for gain in scores.gain_ratios[1:]
    )
    return factor if explains and (is_general or left < before / 4) else None


def _times(estimate: Estimate, scores: Scores) -> float:
    """How many times too large the error is.

    The tests bound each z-score, so a large error is measured again. An element that must be zero
    has almost no deviation, so it is measured by the usual one, or any error would seem enormous.
    """
    if math.isinf(scores.worst) or not estimate.groups:
        return scores.worst
    sigmas = estimate.sigma[(estimate.true != 0) & (estimate.sigma > 0)]
    usual = np.median(sigmas) if sigmas.size else 0
    shrink = np.where(estimate.true == 0, estimate.sigma / np.maximum(estimate.sigma, usual), 1)
    z, (whole, *_) = np.nan_to_num(scores.z * shrink), estimate.groups
    ratios = (
        np.nan_to_num(scores.element_ratio * shrink),
        np.sqrt((z * z).sum() / whole.count) / whole.rms_limit,
        *scores.rms_ratios,
        *scores.gain_ratios,
    )
    times = max(float(ratio.max()) for ratio in ratios)
    return times if times > 1 else scores.worst


def describe(
    estimate: Estimate,
    scores: Scores,
    failed: Array,
    observed: Array,
    positions: Sequence[Array],
    shape: Sequence[int],
) -> Failure:
    """`positions` says where the judged elements lie along each axis of an output of `shape`."""
    size = np.where(failed, np.abs(scores.z), -1)
    factor, is_float = None, estimate.format.is_float
    pattern, where = _shape_of(failed, positions, shape)
    observed = observed.astype(np.float64) if is_float else observed
    not_finite = failed & ~np.isfinite(observed) & np.isfinite(estimate.true)
    if not_finite.any():
        place = _shape_of(not_finite, positions, shape)[1]
        size = not_finite
        pattern, where = "not_finite", f"it is NaN or infinite, unlike the true result, {place}"
    elif (factor := _scale_factor(estimate, scores)) is not None:
        shown = f"{factor:.6g}" if abs(factor - 1) > 1e-3 else f"1 {factor - 1:+.2g}"
        pattern, where = "scale", f"everywhere, by a scale factor of {shown.replace(' +', ' + ')}"
        where = where.replace("1 -", "1 - ")
    worst = np.unravel_index(np.argmax(size), size.shape)
    index = tuple(int(axis[at]) for axis, at in zip(positions, worst, strict=True))
    number = float if is_float else int
    values = number(observed[worst]), number(estimate.true[worst])
    return Failure(_times(estimate, scores), pattern, where, index, *values, factor)
