"""Steps that move data, by fixed positions or by indices."""

from __future__ import annotations

import math

from accy.ir import INTEGERS, Shape, Type, i32, other_axes
from accy.tensor.positional import Node
from properties.programs.generator import ProgramGenerator, Step


def transpose(gen: ProgramGenerator, x: Node) -> Node:
    return gen.builder.transpose(x, gen.axes(x.rank, x.rank))


def reshape(gen: ProgramGenerator, x: Node) -> Node | None:
    """Merges some neighbouring axes, and perhaps splits them again somewhere else."""
    start = gen.between(0, x.rank)
    end = gen.between(start, x.rank)
    size = math.prod(x.shape[start:end])
    factor = gen.pick([n for n in range(1, 65) if size % n == 0 and n <= max(size, 2)])
    middle = gen.shuffled([factor, size // factor]) if gen.chance(0.6) else [size]
    shape = (*x.shape[:start], *middle, *x.shape[end:])
    return gen.builder.reshape(x, shape) if gen.fits(shape) else None


def broadcast(gen: ProgramGenerator, x: Node) -> Node | None:
    axis = gen.between(0, x.rank)
    shape = (*x.shape[:axis], gen.extent(), *x.shape[axis:])
    return gen.spread(x, shape, other_axes(len(shape), [axis])) if gen.fits(shape) else None


def strided_slice(gen: ProgramGenerator, x: Node) -> Node:
    starts = [gen.between(0, extent // 3) * gen.between(0, 1) for extent in x.shape]
    limits = [extent - gen.between(0, extent // 3) * gen.between(0, 1) for extent in x.shape]
    return gen.builder.slice(x, starts, limits, [gen.pick((1, 1, 1, 2, 3)) for _ in starts])


def reverse(gen: ProgramGenerator, x: Node) -> Node:
    return gen.builder.reverse(x, gen.axes(x.rank, gen.between(1, 2)))


def pad(gen: ProgramGenerator, x: Node) -> Node | None:
    low, high = ([gen.pick((0, 0, 1, 3)) for _ in x.shape] for _ in range(2))
    interior = [gen.pick((0, 0, 0, 1, 2)) for _ in x.shape]
    parts = zip(x.shape, low, high, interior, strict=True)
    if not gen.fits(tuple(a + extent * (gap + 1) + b for extent, a, b, gap in parts)):
        return None
    return gen.builder.pad(x, gen.tensor(Type(x.format)), low, high, interior)


def concatenate(gen: ProgramGenerator, x: Node) -> Node | None:
    if not x.rank:
        return None
    axis = gen.between(0, x.rank - 1)
    extents = [gen.pick((x.shape[axis], gen.extent())) for _ in range(gen.between(1, 2))]

    def with_extent(extent: int) -> Shape:
        return (*x.shape[:axis], extent, *x.shape[axis + 1 :])

    if not gen.fits(with_extent(x.shape[axis] + sum(extents))):
        return None
    others = [gen.tensor(Type(x.format, with_extent(extent))) for extent in extents]
    return gen.builder.concatenate(gen.shuffled([x, *others]), axis)


def views_of_views(gen: ProgramGenerator, x: Node) -> list[Node]:
    """Each kind of view twice running, which a compiler may merge in the wrong order."""
    # Half of all pairs of transposes of three axes commute.
    views = (*[transpose] * 3, reshape, broadcast, strided_slice, reverse, pad)
    once = ((view, view(gen, x)) for view in views)
    twice = (view(gen, first) for view, first in once if first is not None)
    return [second for second in twice if second is not None]


def _indices(gen: ProgramGenerator, shape: Shape, extent: int) -> Node:
    """Given or computed indices, of which most are in range."""
    if gen.chance(0.6):
        return gen.source(Type(gen.pick((i32, *INTEGERS)), shape))
    return gen.tensor(Type(i32, shape)) * 7 % (extent + 2) - 1


def _selection(gen: ProgramGenerator, x: Node) -> tuple[list[Node], tuple[int, ...], Shape] | None:
    """Indices into one or two axes of `x`, those axes, and the shape of what they select."""
    axes = gen.axes(x.rank, gen.pick((1, 1, 2)))
    shape = gen.shape(gen.pick((0, 1, 1, 1, 2)))
    selected = (*shape, *(x.shape[axis] for axis in other_axes(x.rank, axes)))
    if not axes or not gen.fits(selected):
        return None
    return [_indices(gen, shape, x.shape[axis]) for axis in axes], axes, selected


def _gather(gen: ProgramGenerator, x: Node) -> Node | None:
    selection = _selection(gen, x) if x.type.size else None
    return selection and gen.builder.gather(x, *selection[:2])


def _scatter(gen: ProgramGenerator, x: Node) -> Node | None:
    if not (selection := _selection(gen, x)):
        return None
    indices, axes, shape = selection
    updates = gen.tensor(Type(x.format, shape))
    if gen.chance(0.4):
        return gen.builder.scatter(x, indices, updates, axes)
    return gen.builder.scatter(x, indices, updates, axes, op=gen.combiner(x.format))


def dynamic_window(gen: ProgramGenerator, x: Node) -> Node | None:
    if not x.rank or not x.type.size:
        return None
    shape = tuple(gen.pick((extent, gen.between(1, extent))) for extent in x.shape)
    starts = [_indices(gen, (), extent) for extent in x.shape]
    if gen.chance(0.5):
        return gen.builder.dynamic_slice(x, starts, shape)
    return gen.builder.dynamic_update(x, gen.tensor(Type(x.format, shape)), starts)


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
