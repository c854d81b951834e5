"""Ops that create tensors, copy them, or move their elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from accy.interop.pytorch.dtypes import Operand, cast, widen
from accy.interop.pytorch.rules.table import Call, Rule, along
from accy.ir import Number, f64, i1, i64, other_axes
from accy.ir.graph_ops import Combiner, identity
from accy.tensor.indexing import gather, positions_along, scatter
from accy.tensor.positional import (
    Ints,
    Node,
    broadcast,
    concatenate,
    cut,
    full,
    inverse,
    iota,
    move_axis,
    reshape,
    reverse,
    transpose,
)
from accy.tensor.windows import pad
from accy.tracing.elementwise import maximum, select

How: TypeAlias = Literal["replace", Combiner]

_REDUCTIONS: dict[str | None, How] = {
    None: "replace",
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "mul"),
    "amax": "maximum",
    "amin": "minimum",
}


def _filled(call: Call, value: Operand) -> Node:
    return broadcast(cast(value, call.format), call.shape)


def _arange(call: Call, *bounds: Number) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    format = f64 if call.format.is_float else i64
    if (start, step) == (0, 1):
        return iota(call.format, call.shape)
    return cast(start, format) + iota(format, call.shape) * cast(step, format)


def _cat(call: Call, parts: Sequence[Node], dim: int) -> Node:
    filled = [cast(part, call.format) for part in parts if part.type.size]
    return concatenate(filled, dim % len(call.shape))


def _constant_pad(call: Call, x: Node, amounts: Ints, value: Number) -> Node:
    pairs = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return pad(x, cast(value, x.format), pairs[-2::-2], pairs[::-2], [0] * x.rank)


def _repeat(call: Call, x: Node, counts: Ints) -> Node:
    sizes = [*[1] * (len(counts) - x.rank), *x.shape]
    for axis, count in enumerate(counts):
        before, rest = call.shape[:axis], sizes[axis:]
        x = broadcast(reshape(x, (*before, 1, *rest)), (*before, count, *rest))
    return reshape(x, call.shape)


def _from_start(index: Node, extent: int) -> Node:
    """A negative index counts from the end. One that is out of range stays as the user gave it."""
    return select((index < 0) & (index >= -extent), index + extent, index)


def _advanced(x: Node, given: Sequence[Node | None]) -> tuple[list[Node], list[int], list[int]]:
    """Index tensors of one shape, their axes, and the order of `gather`'s axes in the result."""
    present = {axis: index for axis, index in enumerate(given) if index is not None}
    axes, shape = list(present), np.broadcast_shapes(*(index.shape for index in present.values()))
    indices = [
        broadcast(_from_start(index, x.shape[axis]), shape) for axis, index in present.items()
    ]
    # As in NumPy, adjacent indices put their axes in place, and separated ones put them first.
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rest = range(len(shape), len(shape) + x.rank - len(axes))
    return indices, axes, [*rest[:before], *range(len(shape)), *rest[before:]]


def _index(call: Call, x: Node, given: Sequence[Node | None]) -> Node:
    indices, axes, order = _advanced(x, given)
    return transpose(gather(x, indices, axes, in_range=True), order)


def _combine(x: Node, indices: list[Node], updates: Node, axes: Ints, how: How) -> Node:
    if x.format is i1 and how in ("add", "mul"):
        how = "or" if how == "add" else "and"
    return scatter(x, indices, updates, axes, how, in_range=True) if updates.type.size else x


def _index_put(call: Call, x: Node, given: Sequence[Any], values: Node, accumulate: bool) -> Node:
    indices, axes, order = _advanced(x, given)
    shape = [*indices[0].shape, *(x.shape[axis] for axis in other_axes(x.rank, axes))]
    values = reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    updates = broadcast(cast(values, x.format), [shape[axis] for axis in order])
    how: How = "add" if accumulate else "replace"
    return _combine(x, indices, transpose(updates, inverse(order)), axes, how)


def _index_select(call: Call, x: Node, dim: int, index: Node) -> Node:
    x, axis = along(x, dim)
    picked = gather(x, along(index, 0)[0], axis, in_range=True)
    return reshape(move_axis(picked, 0, axis), call.shape)


def _coordinates(index: Node, axis: int) -> list[Node]:
    """Each element's own coordinates, with `index` in place of the one along `axis`."""
    index = along(index, 0)[0]
    return [index if at == axis else positions_along(index.shape, at) for at in range(index.rank)]


def _gather(call: Call, x: Node, dim: int, index: Node, *, sparse_grad: bool) -> Node:
    x, axis = along(x, dim)
    return reshape(gather(x, _coordinates(index, axis), range(x.rank), in_range=True), call.shape)


def _scatter(
    call: Call,
    x: Node,
    dim: int,
    index: Node,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if not index.type.size:
        return x
    x, axis = along(x, dim)
    indices, axes, how = _coordinates(index, axis), range(x.rank), _REDUCTIONS[reduce]
    shape, updates = indices[0].shape, cast(source, x.format)
    updates = broadcast(cut(updates, dict(enumerate(map(slice, shape)))), shape)
    if reduce == "mean":
        x, updates = widen(x), widen(updates)
    if not include_self:
        x = scatter(x, indices, updates.full(identity(how, x.format)), axes)
    x = _combine(x, indices, updates, axes, how)
    if reduce == "mean":
        start = full(i64, int(include_self), x.shape)
        counts = maximum(scatter(start, indices, full(i64, 1, shape), axes, "add"), 1)
        x = x / counts.astype(x.format) if x.format.is_float else x.astype(i64) // counts
    return reshape(x, call.shape)


_UNINITIALISED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
_ZEROS = "_efficientzerotensor new_zeros zero zeros zeros_like"

RULES: dict[str, Rule] = {
    **dict.fromkeys(f"{_UNINITIALISED} {_ZEROS}".split(), lambda call, *_: _filled(call, 0)),
    **dict.fromkeys(("new_ones", "ones", "ones_like"), lambda call, *_: _filled(call, 1)),
    **dict.fromkeys(
        ("fill", "full", "full_like", "new_full", "scalar_tensor"),
        lambda call, *args: _filled(call, args[-1]),
    ),
    **dict.fromkeys(("_unsafe_index", "index"), _index),
    **dict.fromkeys(("_unsafe_index_put", "index_put"), _index_put),
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    "_to_copy": lambda call, x, non_blocking: x,
    "arange": _arange,
    "cat": _cat,
    "clone": lambda call, x: x,
    "constant_pad_nd": _constant_pad,
    "copy": lambda call, x, source, non_blocking: _filled(call, source),
    "embedding": lambda call, table, index, *_: gather(table, index, in_range=True),
    "flip": lambda call, x, dims: reverse(x, [dim % x.rank for dim in dims if x.rank]),
    "gather": _gather,
    "index_select": _index_select,
    "repeat": _repeat,
    "scatter_add": partial(_scatter, reduce="add"),
}
