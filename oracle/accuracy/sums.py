"""The true value and the error of reductions, running sums and scatters.

A sum is given the error of the worst order that does not look at the values: one term after
another. That error has a random part, which grows with the partial sums, and a drift, which
appears when many terms round the same way because they are alike or too small to count.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from accy.ir import Array, Format, Op, bf16, f32, f64, other_axes
from oracle.accuracy import choices
from oracle.accuracy.elementwise import EXTREMES
from oracle.accuracy.noise import Simulation, finite_or_zero, rounding_error, unit_roundoff
from oracle.accuracy.values import Cause, Value, each_run, in_one_dtype, moved, union
from oracle.truth.scalar_ops.rounding import least_normal, least_subnormal
from oracle.truth.tensor_ops import groups, movement

# The RMS error of one rounding, in unit roundoffs of the value.
ROUNDING_RMS = 0.425
# Sums of whole numbers that fit are exact in any order. They keep a little noise for formulas that
# scale the terms first, but so little that one missing term fails.
WHOLE_SUM_SIGMA = 1 / 32
# The error of a score that is computed twice, and of the logarithm beside it, in roundings.
_LOGARITHM_ROUNDINGS = 4
# The widths of the vectors whose lanes are tried as separate sums.
_LANES = (2, 32)

_COMBINERS: dict[str, np.ufunc] = {
    **EXTREMES,
    "add": np.add,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}

Total = Callable[[Array], Array]


def shuffled_partials(total: Array, squares: Array) -> Array:
    """The mean square of the partial sums, if the terms come in a random order."""
    return np.asarray(total * total / 3 + squares / 6)


def random_error(
    count: Array | int, partials: Array, total: Array, squares: Array, format: Format
) -> Array:
    """The RMS error of a sum whose partial sums have the mean square `partials`."""
    roundings = count * partials + squares + total * total
    return np.asarray(ROUNDING_RMS * unit_roundoff(format) * np.sqrt(roundings))


def underflow_error(
    simulation: Simulation, count: Array | int, squares: Array, format: Format
) -> Array:
    """What a sum loses if its terms or partial sums underflow."""
    flushes = simulation.policy.flushes(format)
    tiny = squares.dtype.type(least_normal(format) if flushes else least_subnormal(format))
    return np.asarray(np.minimum(count * tiny, np.sqrt(count * squares)))


def drift(terms: Array, peak: Array, format: Format, total: Total) -> Array:
    """How much further than by chance the roundings of a sum lean to one side.

    A partial sum is a multiple of its own ULP, so adding a term to it rounds the term to that
    grid, whatever the order. `peak` is the size that partial sums reach, for each term.
    """
    exponent = np.maximum(np.frexp(peak)[1] - 1, format.min_exponent) - format.fraction_bits
    grid, worst = np.ldexp(np.ones_like(peak), exponent), np.zeros((), terms.dtype)
    for spacing in (grid, grid / 2):
        steps = terms / spacing
        lost = (np.rint(steps) - steps) * spacing
        worst = np.maximum(worst, np.abs(total(lost)) - 2 * np.sqrt(total(lost * lost)))
    return np.asarray(worst)


def row_sum(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1))


def _mean_square(x: Array) -> Array:
    return np.asarray(np.einsum("...i,...i->...", x, x) / max(x.shape[-1], 1))


def partial_sums(terms: Array) -> tuple[Array, Array]:
    """For each row, the mean square and the peak of its partial sums in the worst usual order."""
    count, squares = terms.shape[-1], _mean_square(terms) * terms.shape[-1]
    running = np.cumsum(terms, axis=-1)
    peak = np.maximum(np.abs(running).max(axis=-1, initial=0), np.sqrt(squares))
    total = row_sum(terms)
    # Summed from the other end, the partial sums are what these lack of the total.
    partials = np.maximum(_mean_square(running), _mean_square(total[..., None] - running))
    partials = np.maximum(partials, shuffled_partials(total, squares))
    for lanes in (width for width in _LANES if count >= 2 * width):
        whole = terms[..., : count - count % lanes]
        each = whole.reshape(*terms.shape[:-1], count // lanes, lanes).sum(axis=-2)
        partials = np.maximum(partials, _mean_square(each) / 3)
        peak = np.maximum(peak, np.abs(each).max(axis=-1))
    return partials, peak


def with_sum_error(
    op: Op, simulation: Simulation, exact: Value, sigma: Array, lean: Array, size: Array
) -> Value:
    """`lean` is an error that elements may share, and `size` the sum of the terms' magnitudes."""
    format = op.result.format
    width = np.maximum(math.sqrt(3) * np.hypot(sigma, lean), rounding_error(exact.true, format))
    # Sums whose small terms agree to within an ULP err alike, though they are many ULP apart.
    alike_in = format if format.is_narrow else bf16
    result = simulation.result(op, exact, width, np.copysign(lean, exact.true), alike_in)
    limit = min(format.max, simulation.policy.accumulator(format).max)
    may_overflow = size + choices.MARGIN * width > limit
    return result.or_undecided(np.asarray(may_overflow), Cause(op, "overflow"))


def _add_rows(op: Op, simulation: Simulation, rows: Value, init: Value) -> Value:
    exact = each_run(lambda x, first: row_sum(x) + first, rows, init)
    if not simulation.runs:
        return exact
    format = simulation.policy.accumulator(op.result.format)
    terms = finite_or_zero(rows.true)
    if first := finite_or_zero(init.true):
        terms = np.concatenate([np.broadcast_to(first, (*terms.shape[:-1], 1)), terms], axis=-1)
    count, total = np.count_nonzero(terms, axis=-1), row_sum(terms)
    size, squares = row_sum(np.abs(terms)), _mean_square(terms) * terms.shape[-1]
    partials, peak = partial_sums(terms)
    lean = drift(terms, peak[..., None], format, row_sum)
    if simulation.policy.long_chains and "terms" in op.attrs:
        # These terms are the sums of chunks, so the drift of the whole can only be bounded.
        count = op.attrs["terms"]
        lean = lean + np.minimum(count * unit_roundoff(format) * peak / 4, size)
    sigma = random_error(count, partials, total, squares, format)
    lean = lean + underflow_error(simulation, count, squares, format)
    if not exact.runs and (np.rint(terms) == terms).all():
        fits = size * unit_roundoff(format) <= 1
        sigma = np.where(fits, np.minimum(sigma, WHOLE_SUM_SIGMA), sigma)
    return with_sum_error(op, simulation, exact, sigma, lean, size)


def _with_product_error(
    op: Op, simulation: Simulation, exact: Value, terms: Array, total: Total
) -> Value:
    if not simulation.runs:
        return exact
    format, powers = op.result.format, finite_or_zero(np.log2(np.abs(terms)))
    count = total((np.abs(terms) != 1).astype(terms.dtype))
    width = rounding_error(exact.true, format) * np.maximum(count, 1)
    highest, lowest = total(np.maximum(powers, 0)), total(np.minimum(powers, 0))
    leaves_range = (highest > math.log2(format.max) - 1) | (lowest < format.min_exponent + 1)
    result = simulation.result(op, exact, width)
    return result.or_undecided(np.asarray(leaves_range), Cause(op, "overflow"))


def reduce(op: Op, simulation: Simulation, is_compared: bool, x: Value, init: Value) -> Value:
    format, axes, name = op.result.format, op.attrs["axes"], op.attrs["op"]
    order = (*other_axes(x.true.ndim, axes), *axes)
    shape = (*op.result.shape, math.prod(x.true.shape[axis] for axis in axes))
    rows = moved(lambda each: each.transpose(order).reshape(shape), x)
    rows, init = (simulation.operand(each, format) for each in (rows, init))
    combine = _COMBINERS[name]

    def fold(terms: Array, first: Array) -> Array:
        return np.asarray(combine.reduce(terms, axis=-1, dtype=terms.dtype, initial=first[()]))

    if format.is_float and name == "add":
        result = _add_rows(op, simulation, rows, init)
    else:
        result = each_run(fold, rows, init)
    if format.is_float and name == "mul":
        first = np.broadcast_to(init.true, (*op.result.shape, 1))
        terms = np.concatenate([first, rows.true], axis=-1)
        result = _with_product_error(op, simulation, result, terms, row_sum)
    if format.is_float and name in EXTREMES and is_compared:
        result = choices.extreme_of_rows(simulation, result, rows)
    undecided = None if rows.undecided is None else np.asarray(rows.undecided.any(axis=-1))
    return result.or_undecided(union([undecided, init.undecided]))


def as_logarithm(op: Op, simulation: Simulation, total: Value, maxima: Array) -> Value:
    """A softmax's sum may be kept as `maximum + log(total)`, and rounded at that size.

    Flash attention's backward pass does so, and subtracts it from scores that it computes anew. The
    roundings of the two sets of scores then no longer cancel.
    """
    maxima = np.broadcast_to(maxima, op.operands[0].shape).astype(total.true.dtype)
    size = np.abs(maxima).max(op.attrs["axes"], initial=0)
    share = _LOGARITHM_ROUNDINGS * rounding_error(size, f64 if op.result.format is f64 else f32)
    # Where that is not small, as in a row that is all masked, the formula is not stable.
    width = np.where(share < 2.0**-8, share, 0) * total.true
    return replace(total, runs=tuple(simulation.noisy_runs(total, width)))


def errs_like(simulation: Simulation, total: Value, like: Value) -> Value:
    """A sum of positive terms, given the relative errors of a similar one that was simulated."""
    if not like.runs:
        return total
    # The signs keep these errors independent of those that they copy.
    signs = [1, *np.sign(simulation.shared())]
    pairs = zip(signs, like.errors(), strict=True)
    errors = (finite_or_zero(sign * error / like.true) for sign, error in pairs)
    runs = tuple(np.asarray(total.true * (1 + error)) for error in errors)
    return replace(total, runs=runs, is_stored=False)


def cumsum(op: Op, simulation: Simulation, x: Value) -> Value:
    axis, x = op.attrs["axis"], simulation.operand(x, op.result.format)

    def running(terms: Array) -> Array:
        return np.cumsum(terms, axis, dtype=terms.dtype)

    result = each_run(running, x)
    if op.result.format.is_float and simulation.runs:
        format, terms = simulation.policy.accumulator(op.result.format), finite_or_zero(x.true)
        total, squares, size = running(terms), running(terms * terms), running(np.abs(terms))
        peak = np.maximum(np.maximum.accumulate(np.abs(total), axis), np.sqrt(squares))
        count = running((terms != 0).astype(terms.dtype))
        # Each rounding stays in all later sums, so those errors are added to the terms.
        steps = rounding_error(peak, format) * (terms != 0)
        sums = map(running, simulation.noisy_runs(x, steps))
        result = replace(result, runs=tuple(sums))
        lean = np.maximum.accumulate(drift(terms, peak, format, running), axis)
        lean = lean + underflow_error(simulation, count, squares, format)
        result = with_sum_error(op, simulation, result, rounding_error(peak, format), lean, size)
    later = None if x.undecided is None else np.logical_or.accumulate(x.undecided, axis)
    return result.or_undecided(later)


def _combine_updates(op: Op, simulation: Simulation, places: Array, *operands: Value) -> Value:
    """The error of a scatter that adds or multiplies. The last operand holds its exact results."""
    x, updates, exact = operands
    grouping = groups.for_scatter(x.true.size, places)
    terms = grouping.terms(x.true, updates.true)

    def total(each: Array) -> Array:
        return grouping.fold(np.add, each).reshape(x.true.shape)

    if op.attrs["op"] == "mul":
        return _with_product_error(op, simulation, exact, terms, total)
    format, terms = simulation.policy.accumulator(op.result.format), finite_or_zero(terms)
    count, size, squares = total((terms != 0) * 1.0), total(np.abs(terms)), total(terms * terms)
    # Atomics land in any order, so all the terms of one sign may come first.
    peak = (size + np.abs(total(terms))) / 2
    sigma = random_error(np.maximum(count - 2, 0), peak * peak / 3, total(terms), squares, format)
    lean = drift(terms, grouping.spread(peak.ravel()), format, total)
    lean = lean + np.minimum(count * least_normal(op.result.format), size) * (
        size * unit_roundoff(op.result.format) < least_normal(op.result.format)
        if simulation.policy.flushes(op.result.format)
        else size < count * least_normal(op.result.format)
    )
    return with_sum_error(op, simulation, exact, sigma, lean, size)


def scatter(op: Op, simulation: Simulation, x: Value, updates: Value, *indices: Value) -> Value:
    shape, name, format = op.result.shape, op.attrs["op"], op.result.format
    places = each_run(lambda *ids: movement.destinations(shape, ids, op.attrs["axes"]), *indices)

    def put(combiner: str, into: Array, new: Array, at: Array) -> Array:
        if combiner == "replace":
            return movement.replace(into, new, at)
        grouping = groups.for_scatter(into.size, at)
        return grouping.fold(_COMBINERS[combiner], grouping.terms(into, new)).reshape(shape)

    if name != "replace":
        x, updates = (simulation.operand(each, format) for each in (x, updates))
    x, updates = in_one_dtype(x, updates)
    result = each_run(lambda *arrays: put(name, *arrays), x, updates, places)
    if format.is_float and name in ("add", "mul") and simulation.runs:
        result = _combine_updates(op, simulation, places.true, x, updates, result)
    if x.undecided is not None or updates.undecided is not None:
        for at in (places.true, *places.runs):
            result = result.or_undecided(put("or", x.mask, updates.mask, at))
    return result.or_undecided(union(np.asarray(ids.mask.any()) for ids in indices))
