"""Reductions, running sums and products of positional values, in their accumulators."""

from __future__ import annotations

import math

from accy.ir import AccyError, Format, FormatLike, Number, Type, as_format, f32, i1, i32, other_axes
from accy.ir.graph_ops import Combiner, identity
from accy.ir.scalar_ops import same_type
from accy.tensor.axes import integers
from accy.tensor.positional import (
    Ints,
    Node,
    emit,
    expand,
    extents,
    full,
    iota,
    reshape,
    scalar,
    transpose,
)
from accy.tracing.elementwise import isnan, select


def accumulator(format: Format, accumulate: FormatLike | None = None, op: str = "add") -> Format:
    """The format in which `op` combines many values of `format`."""
    rounds = op in ("add", "mul")
    if format is i1 and rounds:
        raise AccyError("bad_format", f"{op} does not take i1. Convert first: x.astype(accy.i32).")
    if accumulate is None:
        return f32 if format.is_narrow and rounds else format
    chosen = as_format(accumulate)
    if (chosen.is_float, chosen.is_integer) != (format.is_float, format.is_integer):
        raise AccyError(
            "bad_format",
            f"{format} cannot accumulate in {chosen}. Convert first: x.astype(accy.{chosen}).",
        )
    return chosen


def reduce(
    x: Node, op: Combiner, init: Node | Number, axes: Ints, *, accumulate: FormatLike | None = None
) -> Node:
    """Combine `init`, once, with the elements along `axes`."""
    extents(x, axes)
    wide = accumulator(x.format, accumulate, op)
    is_zero = isinstance(init, int) and init == 0  # which needs no conversion
    start = full(wide, 0) if is_zero else scalar(init, x.format, "init").astype(wide)
    axes = tuple(sorted(integers(axes, "an axis")))
    return emit("reduce", x.astype(wide), start, op=op, axes=axes).astype(x.format)


def total(x: Node, axes: Ints, accumulate: FormatLike | None = None) -> Node:
    return reduce(x, "add", 0, axes, accumulate=accumulate)


def extreme(x: Node, op: Combiner, axes: Ints) -> Node:
    return reduce(x, op, identity(op, x.format), axes) if axes else x


def mean(x: Node, axes: Ints, accumulate: FormatLike | None = None) -> Node:
    if not x.format.is_float:
        raise AccyError(
            "bad_format", f"mean takes floats, not {x.format}. Convert first: x.astype(accy.f32)."
        )
    wide = accumulator(x.format, accumulate)
    # A narrow format may not hold the count.
    sums = total(x.astype(wide), axes, wide).astype(accumulator(wide))
    return (sums / math.prod(extents(x, axes))).astype(wide).astype(x.format)


def merged_last(x: Node, axes: Ints) -> Node:
    """`x` with `axes` made into one, the first slowest, after the others."""
    count, kept = math.prod(extents(x, axes)), other_axes(x.rank, axes)
    return reshape(transpose(x, (*kept, *axes)), (*extents(x, kept), count))


def first_extreme(x: Node, op: Combiner, axes: Ints) -> Node:
    """The position of the first NaN, or else of the first extreme, counting through `axes`."""
    count = math.prod(extents(x, axes))
    if count == 0:
        raise AccyError("empty_axis", "an empty axis has no argmax or argmin")
    if count - 1 > i32.max:
        raise AccyError("limit", f"{count:,} positions do not fit i32. Split the axis.")
    x, axis = (x, axes[0]) if len(axes) == 1 else (merged_last(x, axes), x.rank - len(axes))
    is_extreme = x == expand(extreme(x, op, [axis]), x.shape, other_axes(x.rank, [axis]))
    if x.format.is_float:
        is_extreme |= isnan(x)
    return extreme(select(is_extreme, iota(i32, x.shape, axis), count - 1), "minimum", [axis])


def cumsum(x: Node, axis: int, *, accumulate: FormatLike | None = None) -> Node:
    """Inclusive sums along `axis`."""
    wide = accumulator(x.format, accumulate)
    if extents(x, [axis]) <= (1,) and wide.holds(x.format):
        return x
    return emit("cumsum", x.astype(wide), axis=axis).astype(x.format)


def product(
    a: Node, b: Node, contracting: tuple[Ints, Ints], batch: tuple[Ints, Ints], to: Format
) -> Node:
    """`dot` between transposes and reshapes: the batch axes, then `a`'s others, then `b`'s."""
    taken = [(*batch[side], *contracting[side]) for side in (0, 1)]
    if extents(a, taken[0]) != extents(b, taken[1]) or len(batch[0]) != len(batch[1]):
        raise AccyError(
            "shape_mismatch",
            f"axes {list(taken[0])} of {a.type} do not match axes {list(taken[1])} of {b.type}",
        )
    rows, columns = other_axes(a.rank, taken[0]), other_axes(b.rank, taken[1])
    outer = extents(a, batch[0])

    def matrices(x: Node, batch: Ints, first: Ints, second: Ints) -> Node:
        sizes = math.prod(extents(x, first)), math.prod(extents(x, second))
        return reshape(transpose(x, (*batch, *first, *second)), (*outer, *sizes))

    left = matrices(a, batch[0], rows, contracting[0])
    right = matrices(b, batch[1], contracting[1], columns)
    shape = (*outer, *extents(a, rows), *extents(b, columns))
    return reshape(emit("dot", left, right, to=to), shape)


def dot_general(
    a: Node,
    b: Node,
    contracting: tuple[Ints, Ints],
    batch: tuple[Ints, Ints] = ((), ()),
    *,
    accumulate: FormatLike | None = None,
) -> Node:
    """Sums of products. `contracting` and `batch` each pair axes of `a` with axes of `b`."""
    format = same_type(Type(a.format), Type(b.format)).format
    wide = accumulator(format, accumulate)
    if not wide.holds(format):
        a, b = a.astype(wide), b.astype(wide)
    return product(a, b, contracting, batch, wide).astype(format)
