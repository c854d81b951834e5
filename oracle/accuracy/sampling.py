"""Choosing the elements to judge when a program is too large, and screening all the others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from accy.ir import Array, Op, Region, Shape
from oracle.accuracy.estimates import Estimate
from oracle.accuracy.evaluation import Evaluator
from oracle.accuracy.noise import Simulation, finite_or_zero
from oracle.accuracy.policy import Policy
from oracle.accuracy.slicing import SMALL, Positions, Selection, Slicer, stored_values, whole
from oracle.accuracy.values import Value

_SAMPLE = 1 << 16
_BLOCK = 1 << 20
# Budgets in elements computed, where so many multiply-adds of a matmul count as one element.
_MODEL_BUDGET, _SCREEN_BUDGET, _PRODUCTS_PER_ELEMENT = 1 << 27, 1 << 33, 100
# Screening picks so many elements, and so many positions of each axis, for a proper judgement.
_SUSPECTS = 8


def sliced(body: Region, selections: Sequence[Selection]) -> Region:
    slicer = Slicer(body)
    return slicer.finish(list(map(slicer.part, body.yields, selections)))


def _sizes(body: Region) -> Iterator[tuple[Op, int]]:
    """The ops whose results differ between runs, with the elements that they fill."""
    stored = stored_values(body)
    for op in body.ops:
        if op.name not in ("broadcast", "transpose", "slice") and not stored.issuperset(op.results):
            yield op, sum(math.prod(var.shape) for var in op.results)


def _work(body: Region) -> float:
    return sum(
        size * (1 + op.operands[0].shape[-1] / _PRODUCTS_PER_ELEMENT) if op.name == "dot" else size
        for op, size in _sizes(body)
    )


def _load(body: Region) -> float:
    """Above 1 if the graph takes too long or too much memory to evaluate in every run."""
    largest = max((size for _, size in _sizes(body)), default=0)
    return max(_work(body) / _MODEL_BUDGET, largest / SMALL)


def _shrunk(shape: Shape, size: int) -> Shape:
    """`shape`, with its longest axis halved until it has at most `size` elements."""
    counts = list(shape)
    while math.prod(counts) > size:
        longest = counts.index(max(counts))
        counts[longest] = -(-counts[longest] // 2)
    return tuple(counts)


def _spread(extent: int, count: int, seed: int) -> Positions:
    """A random position in each of `count` equal stretches, but always the first and the last."""
    if count >= extent:
        return range(extent)
    edges = np.arange(count + 1) * extent // count
    picks = np.random.default_rng([seed % 2**64, extent, count]).integers(edges[:-1], edges[1:])
    picks[0], picks[-1] = 0, extent - 1
    return tuple(picks.tolist())


def choose(body: Region, seed: int) -> tuple[Selection, ...]:
    """The elements of each output to judge: all of them if that is affordable."""
    shapes = [var.shape for var in body.yields]

    def selections(counts: Sequence[Shape]) -> tuple[Selection, ...]:
        return tuple(
            tuple(map(_spread, shape, each, itertools.repeat(seed)))
            for shape, each in zip(shapes, counts, strict=True)
        )

    def load(counts: Sequence[Shape]) -> float:
        return _load(sliced(body, selections(counts)))

    def halved(counts: Sequence[Shape], axis: int) -> list[Shape]:
        return [tuple(-(-n // 2) if i == axis else n for i, n in enumerate(c)) for c in counts]

    counts = [_shrunk(shape, _SAMPLE) if math.prod(shape) > SMALL else shape for shape in shapes]
    current = load(counts)
    while current > 1 and (rank := max(map(len, counts), default=0)):
        options = [halved(counts, axis) for axis in range(rank)]
        less, fewer = min(zip(map(load, options), options, strict=True))
        if less > 0.75 * current:
            break
        current, counts = less, fewer
    return selections(counts)


def _blocks(shape: Shape) -> Iterator[Selection]:
    steps = _shrunk(shape, _BLOCK)
    starts = (range(0, n, step) for n, step in zip(shape, steps, strict=True))
    for corner in itertools.product(*starts):
        yield tuple(
            range(at, min(at + step, n)) for at, step, n in zip(corner, steps, shape, strict=True)
        )


def _index(block: Selection) -> tuple[slice, ...]:
    return tuple(slice(p[0], p[-1] + 1) for p in block)


class _BlockWriter(Evaluator):
    """The op "write" stores a block as soon as it is known, so that no two are held at once."""

    def rule(self, op: Op, *operands: Value) -> Value | list[Value]:
        if op.name != "write":
            return super().rule(op, *operands)
        op.attrs["into"][...] = operands[0].true
        return []


def true_output(body: Region, inputs: Sequence[Array], number: int) -> Array | None:
    """All of an output's true value, rounded to its format; or None if that takes too long."""
    var, slicer = body.yields[number], Slicer(body)
    result = np.empty(var.shape, var.format.dtype)
    for block in _blocks(var.shape):
        with slicer.scope():
            part = slicer.part(var, block)
        slicer.ops.append(Op("write", (part,), (), {"into": result[_index(block)]}))
    blocks = slicer.finish([])
    if _work(blocks) > _SCREEN_BUDGET:
        return None
    _BlockWriter(blocks, Simulation(Policy(), 0, runs=0)).evaluate(inputs)
    return result


def _surprise(observed: Array, true: Array | None, sample: Estimate) -> Array:
    """Roughly each element's z-score, going by the errors in the sample."""
    if not sample.format.is_float:
        return np.zeros(observed.shape) if true is None else (observed != true) * np.inf
    observed, usual = observed.astype(np.float64), float(sample.scale)
    if true is None:
        largest = float(np.abs(finite_or_zero(sample.true)).max())
        return np.where(np.isnan(observed), np.inf, np.abs(observed) / (8 * largest + 1e-300))
    true = true.astype(np.float64)
    relative = np.sqrt(np.mean(finite_or_zero(sample.sigma / (np.abs(sample.true) + usual)) ** 2))
    z = np.abs(observed - true) / ((np.abs(true) + usual) * float(relative))
    unclear = np.isnan(z)
    if unclear.any():
        alike = (observed == true) | (np.isnan(observed) & np.isnan(true))
        z = np.where(unclear, np.where(alike, 0, np.inf), z)
    return np.asarray(z)


def with_suspects(
    selection: Selection, observed: Array, true: Array | None, sample: Estimate
) -> Selection:
    """`selection`, and the positions of the elements, rows and columns that look most wrong."""
    shape = observed.shape
    lines = [axis for axis, n in enumerate(shape) if n <= _BLOCK and observed.size >= 16 * n]
    energies = {axis: np.zeros(shape[axis]) for axis in lines}
    elements = []
    for block in _blocks(shape):
        at = _index(block)
        z = _surprise(observed[at], None if true is None else true[at], sample)
        worst = np.unravel_index(np.argmax(z), z.shape)
        if z[worst] > 8:
            elements.append((z[worst], tuple(p[i] for p, i in zip(block, worst, strict=True))))
        energy = np.minimum(z, 8) ** 2
        for axis in lines:
            energies[axis][at[axis]] += energy.sum(tuple(set(range(z.ndim)) - {axis}))
    picked = [index for _, index in sorted(elements, reverse=True)[:_SUSPECTS]]
    found = [{index[axis] for index in picked} for axis in range(len(shape))]
    for axis, energy in energies.items():
        highest = np.argsort(-energy)[:_SUSPECTS]
        found[axis].update(highest[energy[highest] * shape[axis] > 4 * observed.size].tolist())
    return tuple(
        p if p == everything or more.issubset(p) else tuple(sorted({*p, *more}))
        for p, everything, more in zip(selection, whole(shape), found, strict=True)
    )
