"""Ops that choose: comparisons, extremes and roundings to whole numbers.

A small error can reverse a close choice, and that changes the result by far more than the error
itself. A few runs would seldom show it by chance, so each close choice is reversed in one of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from accy.ir import Array
from oracle.accuracy.noise import Simulation
from oracle.accuracy.values import Value, each_run, union

# A choice is close if an error of so many standard deviations reverses it.
MARGIN = 5.0


def _gap(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return np.asarray(a.astype(np.float64) - b.astype(np.float64))
    return np.where(a == b, 0, a - b)


def _is_close(gap: Array, sigma: Array) -> Array:
    """A few runs underrate some deviations, so the margin grows with the number of near ties.

    It follows the tail of Student's t, and leaves about one chance in 10,000 of a reversal past it.
    """
    distance = np.where(sigma > 0, np.abs(gap), np.inf)
    near_ties = int(np.count_nonzero(distance <= sigma))
    margin = min(MARGIN + 0.5 * math.log(max(near_ties, 1)), 2 * MARGIN)
    return np.asarray(distance <= margin * sigma)


def _reversed(
    simulation: Simulation, result: Value, other: Value, close: Array, key: Array
) -> Value:
    if not close.any():
        return result
    runs = (
        np.where(close & reverses, other.run(number), result.run(number))
        for number, reverses in enumerate(simulation.turns(key, simulation.runs))
    )
    return replace(result, runs=tuple(runs))


def compare(simulation: Simulation, test: Callable[..., Array], a: Value, b: Value) -> Value:
    result = each_run(test, a, b)
    if not result.runs or a.true.dtype == bool:
        return result
    gap = each_run(_gap, a, b)
    close = _is_close(gap.true, gap.sigma())
    result = _reversed(simulation, result, Value(~result.true), close, gap.true)
    result = result if result.varies().any() else Value(result.true)
    # After an overflow has made a NaN, `x > 0` and `not x <= 0` differ, and either may be used.
    return result.or_undecided(union(np.isnan(x) & ~np.isnan(gap.true) for x in gap.runs))


def extreme_of_two(
    simulation: Simulation, pick: np.ufunc, is_compared: bool, a: Value, b: Value
) -> Value:
    """`is_compared` says that the result is later compared, perhaps to learn which operand won."""
    result = each_run(pick, a, b)
    if not result.runs:
        return result
    if a.runs and b.runs:
        gap = each_run(_gap, a, b)
        sigma = gap.sigma()
    else:
        gap, sigma = Value(_gap(a.true, b.true)), (a if a.runs else b).sigma()
    close = _is_close(gap.true, sigma) & np.isfinite(sigma)
    if is_compared and a.runs and b.runs:
        first_wins = np.asarray(result.true == a.true)
        other = each_run(lambda x, y: np.asarray(np.where(first_wins, y, x)), a, b)
    else:
        # A ReLU that is zero in every run may still be above zero in the next.
        other = Value(pick(result.true + 1.5 * sigma, result.true - 1.5 * sigma))
    return _reversed(simulation, result, other, close, gap.true)


def extreme_of_rows(simulation: Simulation, result: Value, rows: Value) -> Value:
    """Some runs take a close runner-up for the `result`, so that an argmax then finds that one."""
    if not rows.runs or rows.true.shape[-1] < 2:
        return result
    winner = np.argmax(rows.true == result.true[..., None], axis=-1, keepdims=True)
    gap = rows.map(lambda x: _gap(x, np.take_along_axis(x, winner, -1)))
    close = _is_close(gap.true, gap.sigma())
    rival = np.argmin(np.where(close, np.abs(gap.true), np.inf), axis=-1, keepdims=True)
    runner_up = rows.map(lambda x: np.take_along_axis(x, rival, -1)[..., 0])
    return _reversed(simulation, result, runner_up, np.asarray(close.any(axis=-1)), result.true)


def pushed(simulation: Simulation, x: Value, sigma: Array) -> Value:
    """`x`, with each element at either end of its margin in some runs."""
    if not x.runs:
        return x
    reach = np.where(np.isfinite(sigma), MARGIN * sigma, 0)
    masks = simulation.turns(x.true, simulation.runs // 2)
    # An element has a turn in each half of the runs.
    ends = (x.true + (reach if 2 * n < len(masks) else -reach) for n in range(len(masks)))
    return replace(x, runs=tuple(map(np.where, masks, ends, x.runs)))


def step(simulation: Simulation, function: Callable[[Array], Array], x: Value) -> Value:
    """A monotonic function with steps, such as `floor`."""
    result = each_run(function, pushed(simulation, x, x.sigma()))
    return result if result.varies().any() else Value(result.true)
