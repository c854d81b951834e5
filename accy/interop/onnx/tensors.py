"""Ops that move a tensor's elements."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from accy.interop.exporting.indices import last_only, signed_index
from accy.interop.exporting.writer import Rule
from accy.interop.onnx.control import counted_loop
from accy.interop.onnx.native import formats, integers, native
from accy.ir import Op, Shape, Type, i1, i64, other_axes, u8
from accy.tensor import indexing
from accy.tensor.positional import (
    Node,
    concatenate,
    cut,
    expand,
    extents,
    full,
    inverse,
    iota,
    pad,
    reshape,
    transpose,
)
from accy.tracing.elementwise import isnan, select
from accy.tracing.value import apply

_REDUCTIONS = {"replace": "none", "add": "add", "mul": "mul", "minimum": "min", "maximum": "max"}


def _move(name: str, shape: Shape, data: Sequence[Node], *others: Node, **attrs: Any) -> Node:
    """An op that does not take the 8-bit floats moves their bits."""
    format = data[0].format
    carrier = format if format in formats(name) else u8
    operands = (x.bitcast(carrier) for x in data)
    return native(name, Type(carrier, shape), *operands, *others, **attrs).bitcast(format)


def _iota(op: Op) -> Node:
    shape, axis = op.result.shape, op.attrs["axis"]
    bounds = (full(i64, number) for number in (0, shape[axis], 1))
    positions = native("Range", Type(i64, (shape[axis],)), *bounds)
    return expand(positions.astype(op.result.format), shape, [axis])


def _broadcast(op: Op, x: Node) -> Node:
    shape, axes = op.result.shape, op.attrs["axes"]
    aligned = range(min(axes, default=len(shape)), len(shape))
    x = reshape(transpose(x, inverse(axes)), [shape[at] if at in axes else 1 for at in aligned])
    return x if x.shape == shape else _move("Expand", shape, [x], integers(shape))


def _transpose(op: Op, x: Node) -> Node:
    return _move("Transpose", op.result.shape, [x], perm=op.attrs["order"]) if x.rank else x


def _slice(op: Op, x: Node) -> Node:
    shape, starts, steps = op.result.shape, op.attrs["starts"], op.attrs["steps"]
    spans = zip(starts, shape, steps, strict=True)
    ends = (start + (n - 1) * step + (1 if step > 0 else -1) for start, n, step in spans)
    # An end of -1 would count from the back.
    bounds = starts, (end if end >= 0 else int(i64.min) for end in ends), range(x.rank), steps
    return _move("Slice", shape, [x], *map(integers, bounds)) if x.rank else x


def _pad(op: Op, x: Node, fill: Node) -> Node:
    if not x.type.size:
        return expand(fill, op.result.shape, ())
    for axis, gap in enumerate(op.attrs["interior"]):
        if gap and x.shape[axis] > 1:
            x = _spaced(x, fill, axis, gap)
    if x.shape == op.result.shape:
        return x
    return native("Pad", Type(x.format, op.result.shape), x, _amounts(op), fill)


def _amounts(op: Op) -> Node:
    return integers((*op.attrs["low"], *op.attrs["high"]))


def _spaced(x: Node, fill: Node, axis: int, gap: int) -> Node:
    """Each element along `axis` becomes a padded row, and the last row's padding is cut off."""
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    column = reshape(x, (math.prod(before) * extent, 1, math.prod(after)))
    rows = pad(column, fill, (0, 0, 0), (0, gap, 0))
    return cut(reshape(rows, (*before, extent * (gap + 1), *after)), {axis: slice(-gap)})


def _wide(ids: Node) -> Node:
    return signed_index(ids).astype(i64)


def _gather(op: Op, table: Node, *indices: Node) -> Node:
    """ONNX counts a negative index from the back, and refuses one that is out of range."""
    axes, outer = op.attrs["axes"], indices[0].shape
    pairs = zip(indices, extents(table, axes), strict=True)
    clamped = [indexing.clamp(_wide(ids), extent - 1) for ids, extent in pairs]
    if len(axes) > 1:
        table = transpose(table, (*axes, *other_axes(table.rank, axes)))
        stacked = concatenate([reshape(ids, (*outer, 1)) for ids in clamped], len(outer))
        return _move("GatherND", op.result.shape, [table], stacked)
    (axis,) = axes
    shape = (*table.shape[:axis], *outer, *table.shape[axis + 1 :])
    picked, places = (
        _move("Gather", shape, [table], *clamped, axis=axis),
        range(axis, axis + len(outer)),
    )
    return transpose(picked, (*places, *other_axes(picked.rank, places)))


def _scatter(op: Op, x: Node, updates: Node, *indices: Node) -> Node:
    """The indexed axes become one. Updates that are dropped land in spare rows after it."""
    axes, name, count = op.attrs["axes"], op.attrs["op"], indices[0].type.size
    if not updates.type.size:
        return x
    places, order = extents(x, axes), (*axes, *other_axes(x.rank, axes))
    rows, moved = math.prod(places), transpose(x, order)
    rest = moved.shape[len(axes) :]
    if name == "replace" and count > 1:
        indices = last_only(indices, places)
    row, is_inside = _row([reshape(_wide(ids), [count]) for ids in indices], places)
    # Without a reduction, no two updates may have the same row.
    spares = count if name == "replace" else 1
    row = select(is_inside, row, iota(i64, [count]) + rows if spares > 1 else row.full(rows))
    table = concatenate([reshape(moved, (rows, *rest)), full(x.format, 0, (spares, *rest))], 0)
    table = _update_rows(name, table, row, reshape(updates, (count, *rest)))
    return transpose(reshape(cut(table, {0: slice(rows)}), moved.shape), inverse(order))


def _row(indices: Sequence[Node], places: Shape) -> tuple[Node, Node]:
    """The position in C order, and whether every index is in range."""
    row = indexing.clamp(indices[0], places[0] - 1)
    is_inside = row == indices[0]
    for ids, extent in zip(indices[1:], places[1:], strict=True):
        clamped = indexing.clamp(ids, extent - 1)
        row, is_inside = row * extent + clamped, is_inside & (clamped == ids)
    return row, is_inside


def _update_rows(name: str, table: Node, row: Node, updates: Node) -> Node:
    format = table.format
    if format is i1 and name != "replace":
        extreme = "minimum" if name in ("and", "minimum", "fmin") else "maximum"
        return _update_rows(extreme, table.astype(u8), row, updates.astype(u8)).astype(i1)
    if format not in formats("ScatterND") and name == "replace":
        return _update_rows(name, table.bitcast(u8), row, updates.bitcast(u8)).bitcast(format)
    if format in formats("ScatterND") and name in _REDUCTIONS:
        column = reshape(row, (row.type.size, 1))
        new = native("ScatterND", table.type, table, column, updates, reduction=_REDUCTIONS[name])
        if format.is_float and name in ("minimum", "maximum"):  # which need not keep a NaN
            gets_nan = _update_rows("or", table.full(False, i1), row, isnan(updates))
            return select(gets_nan, math.nan, select(isnan(table), table, new))
        return new
    return counted_loop(row.type.size, partial(_update_one, name, row, updates), [table])[0]


def _update_one(name: str, row: Node, updates: Node, trip: Node, carries: list[Node]) -> list[Node]:
    turn, (table,) = reshape(trip, [1]), carries
    at = indexing.gather(row, turn)
    combined: Node = apply(name, indexing.gather(table, at), indexing.gather(updates, turn))
    return [_update_rows("replace", table, at, combined)]


RULES: dict[str, Rule] = {
    "broadcast": _broadcast,
    "concatenate": lambda op, *parts: _move("Concat", op.result.shape, parts, **op.attrs),
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": lambda op, x: _move("Reshape", op.result.shape, [x], integers(op.result.shape)),
    "scatter": _scatter,
    "slice": _slice,
    "stop_gradient": lambda op, x: x,
    "transpose": _transpose,
}
