"""Ops that move and combine a tensor's elements."""

from collections.abc import Sequence

from accy.interop.exporting.indices import last_only, signed_index
from accy.interop.exporting.writer import Rule
from accy.interop.stablehlo.writing.native import native, native_all
from accy.interop.stablehlo.writing.text import array, record
from accy.ir import Format, Op, Region, Type
from accy.ir.graph_ops import identity
from accy.tensor import regions
from accy.tensor.indexing import counter
from accy.tensor.positional import (
    Node,
    concatenate,
    extents,
    full,
    repeated_number,
    reshape,
)
from accy.tracing.value import apply

# By default, a GPU or a TPU rounds the operands of an f32 matmul.
_HIGHEST = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


def _iota(op: Op) -> Node:
    shape, axis = op.result.shape, op.attrs["axis"]
    (positions,) = native_all(
        "iota", [Type(counter(shape[axis]), shape)], iota_dimension=f"{axis} : i64"
    )
    return positions.astype(op.result.format)


def _slice(op: Op, x: Node) -> Node:
    starts, steps = op.attrs["starts"], op.attrs["steps"]
    lasts = [a + (n - 1) * step for a, n, step in zip(starts, op.result.shape, steps, strict=True)]
    if op.result.shape != x.shape:
        x = native(
            "slice",
            op,
            x,
            start_indices=array(map(min, starts, lasts)),
            limit_indices=array(last + 1 for last in map(max, starts, lasts)),
            strides=array(map(abs, steps)),
        )
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    return native("reverse", op, x, dimensions=array(backwards)) if backwards else x


def _pad(op: Op, x: Node, fill: Node) -> Node:
    low, high, interior = (array(op.attrs[key]) for key in ("low", "high", "interior"))
    return native(
        "pad", op, x, fill, edge_padding_low=low, edge_padding_high=high, interior_padding=interior
    )


def _stacked(indices: Sequence[Node]) -> Node:
    """The indices side by side, on a new last axis."""
    signed = list(map(signed_index, indices))
    widest = max((ids.format for ids in signed), key=lambda format: format.bits)
    columns = [reshape(ids.astype(widest), (*ids.shape, 1)) for ids in signed]
    return concatenate(columns, indices[0].rank)


def _gather(op: Op, table: Node, *indices: Node) -> Node:
    axes, rank = op.attrs["axes"], indices[0].rank
    numbers = record(
        "gather",
        offset_dims=range(rank, len(op.result.shape)),
        collapsed_slice_dims=sorted(axes),
        start_index_map=axes,
        index_vector_dim=rank,
    )
    sizes = array(1 if axis in axes else extent for axis, extent in enumerate(table.shape))
    return native(
        "gather", op, table, _stacked(indices), dimension_numbers=numbers, slice_sizes=sizes
    )


def _scatter(op: Op, x: Node, updates: Node, *indices: Node) -> Node:
    axes, rank = op.attrs["axes"], indices[0].rank
    if not updates.type.size:
        return x
    if op.attrs["op"] == "replace" and indices[0].type.size > 1:
        indices = last_only(indices, extents(x, axes))
    numbers = record(
        "scatter",
        update_window_dims=range(rank, updates.rank),
        inserted_window_dims=sorted(axes),
        scatter_dims_to_operand_dims=axes,
        index_vector_dim=rank,
    )
    operands, body = (x, _stacked(indices), updates), _combiner(op.attrs["op"], x.format)
    return native("scatter", op, *operands, bodies=[body], scatter_dimension_numbers=numbers)


def _combiner(name: str, format: Format) -> Region:
    return regions.build(
        [Type(format)] * 2, lambda pair: [pair[1] if name == "replace" else apply(name, *pair)]
    )


def _reduce(op: Op, x: Node, init: Node) -> Node:
    """StableHLO may use its init many times, so one that is no identity is applied last."""
    name, axes = op.attrs["op"], op.attrs["axes"]
    if not x.type.size:
        return native("broadcast_in_dim", op, init, broadcast_dimensions=array([]))
    neutral = identity(name, x.format)
    is_neutral = repeated_number(init) == neutral
    start, body = init if is_neutral else full(x.format, neutral), _combiner(name, x.format)
    total = native("reduce", op, x, start, bodies=[body], dimensions=array(sorted(axes)))
    return total if is_neutral else apply(name, total, init)


def _cumsum(op: Op, x: Node) -> Node:
    window = [x.shape[axis] if axis == op.attrs["axis"] else 1 for axis in range(x.rank)]
    return native(
        "reduce_window",
        op,
        x,
        full(x.format, identity("add", x.format)),
        bodies=[_combiner("add", x.format)],
        window_dimensions=array(window),
        padding=f"dense<{[[extent - 1, 0] for extent in window]}> : tensor<{x.rank}x2xi64>",
    )


def _dot(op: Op, a: Node, b: Node) -> Node:
    rows, columns = a.rank - 2, a.rank - 1
    numbers = record(
        "dot",
        lhs_batching_dimensions=range(rows),
        rhs_batching_dimensions=range(rows),
        lhs_contracting_dimensions=[columns],
        rhs_contracting_dimensions=[rows],
    )
    a, b = a.astype(op.result.format), b.astype(op.result.format)
    return native("dot_general", op, a, b, dot_dimension_numbers=numbers, precision_config=_HIGHEST)


RULES: dict[str, Rule] = {
    "broadcast": lambda op, x: native(
        "broadcast_in_dim", op, x, broadcast_dimensions=array(op.attrs["axes"])
    ),
    "concatenate": lambda op, *parts: native(
        "concatenate", op, *parts, dimension=f"{op.attrs['axis']} : i64"
    ),
    "cumsum": _cumsum,
    "dot": _dot,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reduce": _reduce,
    "reshape": lambda op, x: native("reshape", op, x),
    "scatter": _scatter,
    "slice": _slice,
    "stop_gradient": lambda op, x: x,
    "transpose": lambda op, x: native("transpose", op, x, permutation=array(op.attrs["order"])),
}
