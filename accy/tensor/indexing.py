"""Reading and writing positional values at computed places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from accy.ir import AccyError, Format, FormatLike, Type, i32, i64, require
from accy.ir.graph_ops import Combiner
from accy.ir.scalar_ops import same_type
from accy.tensor.axes import integers
from accy.tensor.positional import (
    Ints,
    Node,
    cut,
    emit,
    expand,
    iota,
    move_axis,
    one_each,
)
from accy.tensor.reductions import accumulator
from accy.tracing.elementwise import maximum, minimum, select


def counter(count: int) -> Format:
    """A signed format that holds `count`."""
    return i32 if count <= i32.max else i64


def positions_along(shape: Ints, axis: int) -> Node:
    return iota(counter(shape[axis]), shape, axis)


def clamp(ids: Node, last: int) -> Node:
    """The nearest integers from 0 to `last`."""
    ids = maximum(ids, 0) if ids.format.is_signed else ids
    return minimum(ids, last) if last < ids.format.max else ids


def _listed(indices: Node | Sequence[Node], axes: int | Ints) -> tuple[list[Node], tuple[int, ...]]:
    listed = [indices] if isinstance(indices, Node) else list(indices)
    return listed, integers(axes if isinstance(axes, Sequence) else [axes], "an axis")


def gather(
    table: Node, indices: Node | Sequence[Node], axes: int | Ints = 0, *, in_range: bool = False
) -> Node:
    """Pick along `axes` by clamped indices. The result has their shape, then the other axes."""
    indices, axes = _listed(indices, axes)
    return emit("gather", table, *indices, axes=axes, in_range=in_range)


def scatter(
    x: Node,
    indices: Node | Sequence[Node],
    updates: Node,
    axes: int | Ints = 0,
    op: Literal["replace", Combiner] = "replace",
    *,
    accumulate: FormatLike | None = None,
    in_range: bool = False,
) -> Node:
    """Put `updates` where `gather` would find them, dropping those that are out of range."""
    indices, axes = _listed(indices, axes)
    same_type(Type(x.format), Type(updates.format))
    wide = accumulator(x.format, accumulate, op)
    operands = x.astype(wide), updates.astype(wide), *indices
    return emit("scatter", *operands, axes=axes, op=op, in_range=in_range).astype(x.format)


def _start(start: Node | int, extent: int, size: int) -> Node | int:
    """The nearest start at which `size` elements fit."""
    require(0 <= size <= extent, "shape_mismatch", f"{size} elements do not fit in {extent}")
    if not isinstance(start, Node):
        return min(max(*integers([start], "a start"), 0), extent - size)
    if start.shape or not start.format.is_integer:
        raise AccyError("bad_type", f"a start is {start.type}, but must be a scalar integer")
    if size == extent:
        return 0
    return clamp(start, extent - size).astype(counter(extent))


def dynamic_slice(x: Node, starts: Sequence[Node | int], shape: Ints) -> Node:
    """The block of `shape` at `starts`, which are clamped so that it lies inside `x`."""
    one_each(x, starts, "starts")
    one_each(x, integers(shape, "an extent"), "extents")
    for axis, (extent, size) in enumerate(zip(x.shape, shape, strict=True)):
        start = _start(starts[axis], extent, size)
        if isinstance(start, Node):
            x = move_axis(gather(x, iota(start.format, [size]) + start, axis), 0, axis)
        else:
            x = cut(x, {axis: slice(start, start + size)})
    return x


def dynamic_update(x: Node, update: Node, starts: Sequence[Node | int]) -> Node:
    """`x` with `update` written at `starts`, which are clamped so that it lies inside `x`."""
    one_each(x, starts, "starts")
    one_each(x, update.shape, "axes in the update")
    same_type(Type(x.format), Type(update.format))
    clamped = list(map(_start, starts, x.shape, update.shape))
    if update.type.size == 0:
        return x
    covered = None
    for axis, (extent, size) in enumerate(zip(x.shape, update.shape, strict=True)):
        if size < extent:
            offset, start = positions_along([extent], 0), clamped[axis]
            if isinstance(start, Node) or start:
                offset -= start
            update = move_axis(gather(update, offset, axis), 0, axis)
            inside = expand((offset >= 0) & (offset < size), x.shape, [axis])
            covered = inside if covered is None else covered & inside
    return update if covered is None else select(covered, update, x)
