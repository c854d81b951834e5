"""The true value and the error of a matmul, from a few other matmuls of its operands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from accy.ir import Array, Format, Op, f32, f64
from oracle.accuracy import sums
from oracle.accuracy.noise import Simulation, finite_or_zero, rounding_error, unit_roundoff
from oracle.accuracy.values import Value, each_run, union
from oracle.truth.exact.scalar import TF32

# Partial sums are looked at in so many places along k, and in so many interleaved lanes.
_STOPS = 4
# Drift is measured on a sample of the results that has about so many products in all.
_DRIFT_PRODUCTS = 1 << 20
# A tensor core truncates its accumulator after every 4 to 16 products, and each product to a bit
# or two below that. Per product, it loses up to about this many unit roundoffs of the partial sum.
TRUNCATION = 0.3


def _high_part(x: Array, axis: int, bits: int) -> Array:
    exponent = np.frexp(np.abs(x).max(axis, keepdims=True, initial=0))[1] - bits
    return np.asarray(np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent))


def _is_moderate(x: Array) -> bool:
    size = np.abs(x)
    return bool(((size < 2.0**400) & ((size > 2.0**-400) | (size == 0))).all())


def multiply(a: Array, b: Array) -> Array:
    """`a @ b`. BLAS has no type wider than f64, so the leading bits are multiplied exactly."""
    is_small = a.size * b.shape[-1] < 1 << 16
    if a.dtype.itemsize <= 8 or is_small or not (_is_moderate(a) and _is_moderate(b)):
        return np.asarray(a @ b)
    bits = (52 - a.shape[-1].bit_length()) // 2
    a64, b64 = a.astype(np.float64), b.astype(np.float64)
    a_high, b_high = _high_part(a64, -1, bits), _high_part(b64, -2, bits)
    a_low, b_low = (a - a_high).astype(np.float64), (b - b_high).astype(np.float64)
    return np.asarray((a_high @ b_high).astype(a.dtype) + (a_high @ b_low + a_low @ b64))


def _stretches(a: Array, b: Array, count: int) -> Iterator[Array]:
    """The sums of up to `count` successive stretches of k."""
    step = max(-(-a.shape[-1] // count), 1)
    for start in range(0, a.shape[-1], step):
        yield multiply(a[..., start : start + step], b[..., start : start + step, :])


def _partials(a: Array, b: Array, total: Array, squares: Array) -> Array:
    """The mean square of the partial sums, in the worst of the usual orders."""
    shuffled = sums.shuffled_partials(total, squares)
    if a.shape[-1] < 4 * _STOPS:
        return np.asarray(2 * shuffled)
    running, in_order = np.zeros_like(total), np.zeros_like(total)
    for stretch in _stretches(a, b, _STOPS):
        middle = running + stretch / 2
        in_order += (middle * middle + stretch * stretch / 12) / _STOPS
        running += stretch
    even = multiply(np.ascontiguousarray(a[..., ::2]), b[..., ::2, :])
    in_lanes = (even * even + (total - even) ** 2) / 6
    return np.asarray(np.maximum(np.maximum(shuffled, in_order), in_lanes))


def _relative_drift(a: Array, b: Array, format: Format) -> Array:
    """The drift of each result over the peak of its partial sums.

    It is measured for one result in each row and each column, or in as many as are affordable.
    """
    (*batch, m, k), n = a.shape, b.shape[-1]
    count, longer = math.prod(batch), max(m, n)
    picks = np.arange(count * longer)
    if picks.size * k > _DRIFT_PRODUCTS:
        picks = np.unique(np.linspace(0, picks.size - 1, max(_DRIFT_PRODUCTS // k, 8)).astype(int))
    matrix, position = np.divmod(picks, longer)
    at = np.unravel_index(matrix, batch) if batch else ()
    rows, columns = (*at, position % m), (*at, position % n)
    terms = a[rows] * b.swapaxes(-1, -2)[columns]
    peak = np.maximum(np.abs(np.cumsum(terms, -1)).max(-1), np.sqrt(sums.row_sum(terms * terms)))
    found = finite_or_zero(sums.drift(terms, peak[:, None], format, sums.row_sum) / peak)
    usual = np.sort(found)[found.size * 3 // 4]
    by_row, by_column = np.full((*batch, m), usual), np.full((*batch, n), usual)
    np.maximum.at(by_row, rows, found)
    np.maximum.at(by_column, columns, found)
    return np.asarray(np.maximum(by_row[..., :, None], by_column[..., None, :]))


def _as_multiplied(
    simulation: Simulation, x: Value, format: Format, is_scaled: bool
) -> Iterator[Array] | None:
    """The runs of an operand, if an implementation may round it before it multiplies."""
    narrow = x.narrow_input
    if narrow and (is_scaled or (x.runs and not (x.held_in and narrow.holds(x.held_in)))):
        return simulation.noisy_runs(x, rounding_error(x.true, narrow), format=narrow)
    if format is f32 and "tf32" in simulation.policy and not x.held_in:
        # A tensor core that is given f32 bits drops the low ones, which shrinks every operand.
        width = rounding_error(x.true, TF32)
        return simulation.noisy_runs(x, width, np.copysign(width, x.true))
    return None


def _exact_runs(op: Op, simulation: Simulation, is_scaled: bool, a: Value, b: Value) -> Value:
    format = op.operands[0].format
    left = _as_multiplied(simulation, a, format, is_scaled)
    right = _as_multiplied(simulation, b, format, False)
    if left is None and right is None:
        return each_run(multiply, a, b)
    numbers = range(simulation.runs + 1)
    runs = map(multiply, left or map(a.run, numbers), right or map(b.run, numbers))
    return Value(multiply(a.true, b.true), tuple(runs))


def _may_truncate(op: Op, simulation: Simulation, a: Value, b: Value) -> bool:
    if op.result.format is f64:
        return False
    is_narrow = all(x.narrow_input or x.held_in for x in (a, b)) or op.operands[0].format.is_narrow
    return is_narrow or "tf32" in simulation.policy or simulation.policy.truncates_f32


def _of_floats(op: Op, simulation: Simulation, is_scaled: bool, a: Value, b: Value) -> Value:
    to, k = op.result.format, a.true.shape[-1]
    a, b = (simulation.operand(x.widened(to), op.operands[0].format).widened(to) for x in (a, b))
    if not simulation.runs or not (k and op.result.type.size):
        return each_run(multiply, a, b)
    exact, format = _exact_runs(op, simulation, is_scaled, a, b), simulation.policy.accumulator(to)
    left, right = finite_or_zero(a.true), finite_or_zero(b.true)
    total = exact.true if left is a.true and right is b.true else multiply(left, right)
    squares = np.abs(multiply(left * left, right * right))
    partials = _partials(left, right, total, squares)
    # No more products than either operand has nonzero elements can round.
    count = np.minimum(
        np.count_nonzero(left, axis=-1)[..., :, None],
        np.count_nonzero(right, axis=-2)[..., None, :],
    )
    sigma = sums.random_error(count, partials, total, squares, format)
    lean = _relative_drift(left, right, format) * np.sqrt(np.maximum(3 * partials, squares))
    lean += sums.underflow_error(simulation, count, squares, format)
    if _may_truncate(op, simulation, a, b):
        share = TRUNCATION * unit_roundoff(f32) * (count + 4)
        sigma, lean = np.hypot(sigma, share * np.sqrt(partials)), lean + share * np.abs(total) / 2
    size = np.sqrt(count * squares)
    is_whole = not exact.runs and all((np.rint(x) == x).all() for x in (left, right))
    if is_whole or (size > min(to.max, format.max) / 2).any():
        size = multiply(np.abs(left), np.abs(right))
    if is_whole:
        fits = size * unit_roundoff(format) <= 1
        sigma = np.where(fits, np.minimum(sigma, sums.WHOLE_SUM_SIGMA), sigma)
        lean = np.where(fits, 0, lean)
    return sums.with_sum_error(op, simulation, exact, sigma, lean, size)


def _of_integers(to: Format, a: Array, b: Array) -> Array:
    largest = (max(-int(x.min(initial=0)), int(x.max(initial=0))) for x in (a, b))
    if math.prod(largest) * a.shape[-1] < 2**53:
        # BLAS is exact here, and many times faster than NumPy's loop on integers.
        exact = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
        return np.asarray(exact.astype(to.dtype))
    return np.asarray((a.astype(np.uint64) @ b.astype(np.uint64)).astype(to.dtype))


def dot(op: Op, simulation: Simulation, is_scaled: bool, a: Value, b: Value) -> Value:
    """`is_scaled` says that the result is multiplied by a constant, which `a` may take first."""
    to = op.result.format
    if to.is_float:
        result = _of_floats(op, simulation, is_scaled, a, b)
    else:
        result = replace(each_run(lambda x, y: _of_integers(to, x, y), a, b), is_stored=True)
    rows = None if a.undecided is None else a.undecided.any(axis=-1, keepdims=True)
    columns = None if b.undecided is None else b.undecided.any(axis=-2, keepdims=True)
    return result.or_undecided(union([rows, columns]))  # type: ignore[list-item]
