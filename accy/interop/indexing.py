"""StableHLO's general gather and scatter, as ours with an index tensor for each axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from accy.interop import combining
from accy.interop.combining import Scalarwise
from accy.interop.syntax import Site
from accy.ir import i1, i64, other_axes
from accy.tensor import control, indexing
from accy.tensor.indexing import clamp, counter, positions_along
from accy.tensor.positional import (
    Ints,
    Node,
    broadcast,
    cut,
    expand,
    extents,
    full,
    inverse,
    iota,
    move_axis,
    reshape,
    transpose,
)
from accy.tensor.reductions import extreme
from accy.tracing.elementwise import maximum, minimum, select


@dataclass(frozen=True)
class _Places:
    """`indices` pick along `axes`. Axis `i` of what they pick is axis `order[i]` of the slices."""

    indices: list[Node]
    axes: list[int]
    order: list[int]


def _starts(
    vectors: Node, vector_axis: int, index_map: Ints, batching: tuple[Ints, Ints]
) -> tuple[tuple[int, ...], dict[int, Node]]:
    """How the slices are laid out, and where each starts along the operand's indexed axes."""
    if vector_axis == vectors.rank:
        vectors = reshape(vectors, (*vectors.shape, 1))
    vectors = move_axis(vectors, vector_axis, 0)
    shape = vectors.shape[1:]
    starts = {
        axis: reshape(cut(vectors, {0: slice(at, at + 1)}), shape)
        for at, axis in enumerate(index_map)
    }
    for axis, own in zip(*batching, strict=True):
        starts[axis] = positions_along(shape, own - 1 if own > vector_axis else own)
    return shape, starts


def _places(
    x: Node, shape: Ints, starts: Mapping[int, Node], sizes: Mapping[int, int], window: Ints
) -> _Places:
    """`sizes` is for the axes of `x` that a slice keeps, which are axes `window` of the slices.

    An axis that every slice covers whole gets no index, so that it is moved as a row.
    """
    whole = [axis for axis in sizes if axis not in starts and sizes[axis] == x.shape[axis]]
    axes = list(other_axes(x.rank, whole))
    partial = [axis for axis in axes if axis in sizes]
    picked = (*shape, *(sizes[axis] for axis in partial))
    indices = []
    for axis in axes:
        start, size = starts.get(axis), sizes.get(axis, 1)
        format = counter(x.shape[axis] + size)
        if start is not None and size > 1:
            # So far out, a whole slice is outside; and no sum can wrap back in.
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
    return _Places(indices, axes, [*outer, *(homes[axis] for axis in (*partial, *whole))])


def gather(site: Site, x: Node, vectors: Node) -> Node:
    if 0 in (x.type.size, site.type.size):
        return full(x.format, 0, site.type.shape)
    batching = site["operand_batching_dims"], site["start_indices_batching_dims"]
    shape, starts = _starts(vectors, site["index_vector_dim"], site["start_index_map"], batching)
    kept = other_axes(x.rank, [*site["collapsed_slice_dims"], *batching[0]])
    sizes = {axis: site["slice_sizes"][axis] for axis in kept}
    for axis, size in sizes.items():
        if axis in starts and size == x.shape[axis]:
            del starts[axis]
        elif axis in starts:
            starts[axis] = clamp(starts[axis], x.shape[axis] - size)
    places = _places(x, shape, starts, sizes, site["offset_dims"])
    if places.axes:
        picked = indexing.gather(x, places.indices, places.axes)
    else:
        picked = broadcast(x, (*shape, *x.shape))
    return transpose(picked, inverse(places.order))


def scatter(site: Site, *operands: Node) -> list[Node]:
    count = len(site.types)
    xs, vectors = combining.promoted(operands[:count], site.types), operands[count]
    updates = combining.promoted(operands[count + 1 :], site.types)
    if 0 in (xs[0].type.size, updates[0].type.size):
        return xs
    batching = site["input_batching_dims"], site["scatter_indices_batching_dims"]
    index_map, window = site["scattered_dims_to_operand_dims"], site["update_window_dims"]
    shape, starts = _starts(vectors, site["index_vector_dim"], index_map, batching)
    kept = other_axes(xs[0].rank, [*site["inserted_window_dims"], *batching[0]])
    sizes = dict(zip(kept, extents(updates[0], window), strict=True))
    places = _places(xs[0], shape, starts, sizes, window)
    updates = [transpose(each, places.order) for each in updates]
    body = combining.reducer(site.bodies[0], site.types)
    if places.axes:
        return update(body, xs, places.indices, updates, places.axes)
    stacked = [reshape(x, (1, *x.shape)) for x in xs]
    results = update(body, stacked, [full(i64, 0, shape)], updates, [0])
    return [reshape(x, xs[0].shape) for x in results]


def update(
    body: Scalarwise, xs: Sequence[Node], indices: list[Node], updates: Sequence[Node], axes: Ints
) -> list[Node]:
    """Our scatter, with any region. Updates that are out of range are dropped."""
    if body.replaces():
        return [indexing.scatter(x, indices, new, axes) for x, new in zip(xs, updates, strict=True)]
    if combiners := body.combiners():
        return [
            indexing.scatter(x, indices, new, axes, op, accumulate=x.format)
            for x, new, op in zip(xs, updates, combiners, strict=True)
        ]
    return _in_rounds(body, xs, indices, updates, axes)


def _in_rounds(
    body: Scalarwise, xs: Sequence[Node], indices: list[Node], updates: Sequence[Node], axes: Ints
) -> list[Node]:
    """Each round applies the first update that is still waiting for each place."""
    shape, count = indices[0].shape, indices[0].type.size
    format = counter(count)

    def one_round(state: tuple[Node, list[Node]]) -> tuple[Node, list[Node]]:
        is_waiting, current = state
        turns = select(is_waiting, reshape(iota(format, [count]), shape), count)
        every, nobody = range(len(axes)), full(format, count, extents(xs[0], axes))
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
