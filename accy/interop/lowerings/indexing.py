"""Gathers and scatters of slices, and scatters with an arbitrary combining function."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from accy.interop.lowerings.reductions import ScalarFunction
from accy.ir import i1, i64, other_axes
from accy.tensor import control, indexing, positional
from accy.tensor.indexing import clamp, counter
from accy.tensor.positional import Ints, Node, broadcast, expand, full, iota, reshape, transpose
from accy.tensor.reductions import extreme
from accy.tracing.elementwise import maximum, minimum, select


@dataclass(frozen=True)
class Slices:
    """A grid of slices of a tensor. `starts` holds, by axis, an index tensor of the grid's `shape`.

    A slice keeps the axes in `sizes`. They are the axes `window` of the tensor of all the slices.
    """

    shape: Ints
    starts: Mapping[int, Node]
    sizes: Mapping[int, int]
    window: Ints


def _indices(x: Node, slices: Slices) -> tuple[list[Node], list[int], list[int]]:
    """Index tensors, the axes of `x` that they index, and the slices' axes in gathered order."""
    shape, starts, sizes, window = slices.shape, slices.starts, slices.sizes, slices.window
    # An axis that every slice covers completely gets no index, so that it is moved as a row.
    whole = [axis for axis in sizes if axis not in starts and sizes[axis] == x.shape[axis]]
    axes = list(other_axes(x.rank, whole))
    partial = [axis for axis in axes if axis in sizes]
    picked = (*shape, *(sizes[axis] for axis in partial))
    indices = []
    for axis in axes:
        start, size = starts.get(axis), sizes.get(axis, 1)
        format = counter(x.shape[axis] + size)
        if start is not None and size > 1:
            # Beyond these bounds the whole slice is outside. Clamping prevents an overflow.
            start = maximum(start, max(-size, start.format.min))
            start = minimum(start, min(x.shape[axis], start.format.max)).astype(format)
        index = (
            full(format, 0, picked) if start is None else expand(start, picked, range(len(shape)))
        )
        if size > 1:
            index += iota(format, picked, len(shape) + partial.index(axis))
        indices.append(index)
    homes = dict(zip(sizes, window, strict=True))
    outer = other_axes(len(shape) + len(window), window)
    return indices, axes, [*outer, *(homes[axis] for axis in (*partial, *whole))]


def gather_slices(x: Node, slices: Slices) -> Node:
    """Read the slices. A start is clamped so that its slice lies inside `x`."""
    starts = dict(slices.starts)
    for axis, size in slices.sizes.items():
        if axis in starts and size == x.shape[axis]:
            del starts[axis]
        elif axis in starts:
            starts[axis] = clamp(starts[axis], x.shape[axis] - size)
    indices, axes, order = _indices(x, replace(slices, starts=starts))
    picked = indexing.gather(x, indices, axes) if axes else broadcast(x, (*slices.shape, *x.shape))
    return transpose(picked, positional.inverse(order))


def scatter_slices(
    body: ScalarFunction, xs: list[Node], slices: Slices, updates: list[Node]
) -> list[Node]:
    indices, axes, order = _indices(xs[0], slices)
    updates = [transpose(each, order) for each in updates]
    if axes:
        return scatter(body, xs, indices, updates, axes)
    stacked = [reshape(x, (1, *x.shape)) for x in xs]
    results = scatter(body, stacked, [full(i64, 0, slices.shape)], updates, [0])
    return [reshape(x, xs[0].shape) for x in results]


def scatter(
    body: ScalarFunction, xs: list[Node], indices: list[Node], updates: list[Node], axes: Ints
) -> list[Node]:
    """Combine `updates` into `xs` with `body`. Updates that are out of range are dropped."""
    if body.replaces():
        return [indexing.scatter(x, indices, new, axes) for x, new in zip(xs, updates, strict=True)]
    if combiners := body.combiners():
        return [
            indexing.scatter(x, indices, new, axes, op, accumulate=x.format)
            for x, new, op in zip(xs, updates, combiners, strict=True)
        ]
    return _in_rounds(body, xs, indices, updates, axes)


def _in_rounds(
    body: ScalarFunction, xs: list[Node], indices: list[Node], updates: list[Node], axes: Ints
) -> list[Node]:
    """Each round applies the first update that is still waiting for each element."""
    shape, count = indices[0].shape, indices[0].type.size
    format = counter(count)

    def one_round(state: tuple[Node, list[Node]]) -> tuple[Node, list[Node]]:
        is_waiting, current = state
        turns = select(is_waiting, reshape(iota(format, [count]), shape), count)
        every, nobody = range(len(axes)), full(format, count, [xs[0].shape[a] for a in axes])
        first = indexing.gather(
            indexing.scatter(nobody, indices, turns, every, "minimum"), indices, every
        )
        due = [select(is_waiting & (first == turns), indices[0].astype(i64), -1), *indices[1:]]
        combined = body([*(indexing.gather(x, indices, axes) for x in current), *updates])
        pairs = zip(current, combined, strict=True)
        updated = [indexing.scatter(x, due, new, axes) for x, new in pairs]
        return is_waiting & (first < turns), updated

    _, results = control.while_loop(
        lambda state: extreme(state[0], "or", range(len(shape))),
        one_round,
        (full(i1, True, shape), list(xs)),
    )
    return list(results)
