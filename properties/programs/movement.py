"""Steps that move data, by fixed positions or by indices."""

from __future__ import annotations

import math

from accy.ir import INTEGERS, Shape, Type, i32, other_axes
from accy.tensor.positional import Node
from properties.programs.grower import Grower, Step


def transpose(grower: Grower, x: Node) -> Node:
    return grower.builder.transpose(x, grower.axes(x.rank, x.rank))


def reshape(grower: Grower, x: Node) -> Node | None:
    """Merges some neighbouring axes, and perhaps splits them again somewhere else."""
    start = grower.between(0, x.rank)
    end = grower.between(start, x.rank)
    size = math.prod(x.shape[start:end])
    factor = grower.pick([n for n in range(1, 65) if size % n == 0 and n <= max(size, 2)])
    middle = grower.shuffled([factor, size // factor]) if grower.chance(0.6) else [size]
    shape = (*x.shape[:start], *middle, *x.shape[end:])
    return grower.builder.reshape(x, shape) if grower.fits(shape) else None


def broadcast(grower: Grower, x: Node) -> Node | None:
    axis = grower.between(0, x.rank)
    shape = (*x.shape[:axis], grower.extent(), *x.shape[axis:])
    return grower.spread(x, shape, other_axes(len(shape), [axis])) if grower.fits(shape) else None


def strided_slice(grower: Grower, x: Node) -> Node:
    starts = [grower.between(0, extent // 3) * grower.between(0, 1) for extent in x.shape]
    limits = [extent - grower.between(0, extent // 3) * grower.between(0, 1) for extent in x.shape]
    return grower.builder.slice(x, starts, limits, [grower.pick((1, 1, 1, 2, 3)) for _ in starts])


def reverse(grower: Grower, x: Node) -> Node:
    return grower.builder.reverse(x, grower.axes(x.rank, grower.between(1, 2)))


def pad(grower: Grower, x: Node) -> Node | None:
    low, high = ([grower.pick((0, 0, 1, 3)) for _ in x.shape] for _ in range(2))
    interior = [grower.pick((0, 0, 0, 1, 2)) for _ in x.shape]
    parts = zip(x.shape, low, high, interior, strict=True)
    if not grower.fits(tuple(a + extent * (gap + 1) + b for extent, a, b, gap in parts)):
        return None
    return grower.builder.pad(x, grower.tensor(Type(x.format)), low, high, interior)


def concatenate(grower: Grower, x: Node) -> Node | None:
    if not x.rank:
        return None
    axis = grower.between(0, x.rank - 1)
    extents = [grower.pick((x.shape[axis], grower.extent())) for _ in range(grower.between(1, 2))]

    def with_extent(extent: int) -> Shape:
        return (*x.shape[:axis], extent, *x.shape[axis + 1 :])

    if not grower.fits(with_extent(x.shape[axis] + sum(extents))):
        return None
    others = [grower.tensor(Type(x.format, with_extent(extent))) for extent in extents]
    return grower.builder.concatenate(grower.shuffled([x, *others]), axis)


def views_of_views(grower: Grower, x: Node) -> list[Node]:
    """Each kind of view twice running, which a compiler may merge in the wrong order."""
    # Half of all pairs of transposes of three axes commute.
    views = (*[transpose] * 3, reshape, broadcast, strided_slice, reverse, pad)
    once = ((view, view(grower, x)) for view in views)
    twice = (view(grower, first) for view, first in once if first is not None)
    return [second for second in twice if second is not None]


def _indices(grower: Grower, shape: Shape, extent: int) -> Node:
    """Given or computed indices, of which most are in range."""
    if grower.chance(0.6):
        return grower.source(Type(grower.pick((i32, *INTEGERS)), shape))
    return grower.tensor(Type(i32, shape)) * 7 % (extent + 2) - 1


def _selection(grower: Grower, x: Node) -> tuple[list[Node], tuple[int, ...], Shape] | None:
    """Indices into one or two axes of `x`, those axes, and the shape of what they select."""
    axes = grower.axes(x.rank, grower.pick((1, 1, 2)))
    shape = grower.shape(grower.pick((0, 1, 1, 1, 2)))
    selected = (*shape, *(x.shape[axis] for axis in other_axes(x.rank, axes)))
    if not axes or not grower.fits(selected):
        return None
    return [_indices(grower, shape, x.shape[axis]) for axis in axes], axes, selected


def _gather(grower: Grower, x: Node) -> Node | None:
    selection = _selection(grower, x) if x.type.size else None
    return selection and grower.builder.gather(x, *selection[:2])


def _scatter(grower: Grower, x: Node) -> Node | None:
    if not (selection := _selection(grower, x)):
        return None
    indices, axes, shape = selection
    updates = grower.tensor(Type(x.format, shape))
    if grower.chance(0.4):
        return grower.builder.scatter(x, indices, updates, axes)
    return grower.builder.scatter(x, indices, updates, axes, op=grower.combiner(x.format))


def dynamic_window(grower: Grower, x: Node) -> Node | None:
    if not x.rank or not x.type.size:
        return None
    shape = tuple(grower.pick((extent, grower.between(1, extent))) for extent in x.shape)
    starts = [_indices(grower, (), extent) for extent in x.shape]
    if grower.chance(0.5):
        return grower.builder.dynamic_slice(x, starts, shape)
    return grower.builder.dynamic_update(x, grower.tensor(Type(x.format, shape)), starts)


STEPS = (
    Step(transpose, 2),
    Step(reshape, 1.5),
    Step(broadcast, 1.2),
    Step(strided_slice, 1),
    Step(reverse, 0.6),
    Step(pad, 0.7),
    Step(concatenate, 0.8),
    Step(_gather, 1),
    Step(_scatter, 0.8),
    Step(dynamic_window, 0.3),
)
