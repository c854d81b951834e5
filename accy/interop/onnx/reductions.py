"""Ops that combine a tensor's elements. Integers that ONNX does not sum wrap the same in i32."""

import math

from accy.interop.exporting.writer import Rule
from accy.interop.lowerings.reductions import fold
from accy.interop.onnx import windows
from accy.interop.onnx.control import counted_loop
from accy.interop.onnx.native import formats, integers, native
from accy.ir import Op, Type, f32, i1, i32, i64, other_axes, u8
from accy.ir.graph_ops import identity
from accy.tensor.indexing import gather
from accy.tensor.positional import (
    Node,
    broadcast,
    expand,
    extents,
    full,
    move_axis,
    repeated_number,
    reshape,
    transpose,
)
from accy.tensor.reductions import extreme, product, total
from accy.tracing.elementwise import isnan, select
from accy.tracing.value import apply

_REDUCE = {"add": "ReduceSum", "mul": "ReduceProd", "minimum": "ReduceMin", "maximum": "ReduceMax"}
_ON_INTEGERS = {"fmin": "minimum", "fmax": "maximum"}
_ON_FLAGS = {**_ON_INTEGERS, "and": "minimum", "or": "maximum"}


def _reduce(op: Op, x: Node, init: Node) -> Node:
    """ONNX's reductions have no init, so one that is no identity is applied last."""
    name, format = op.attrs["op"], x.format
    if not x.type.size:
        return broadcast(init, op.result.shape)
    if not format.is_float:
        name = (_ON_FLAGS if format is i1 else _ON_INTEGERS).get(name, name)
    result = _reduced(name, x, op.attrs["axes"]) if op.attrs["axes"] else x
    is_neutral = op.attrs["axes"] and repeated_number(init) == identity(name, format)
    return result if is_neutral else apply(name, result, init)


def _reduced(name: str, x: Node, axes: tuple[int, ...]) -> Node:
    """ONNX does not say that integers wrap here, nor that an extreme keeps a NaN.

    In ONNX Runtime neither holds.
    """
    format, theirs = x.format, _REDUCE.get(name)
    if theirs is None or (format not in formats(theirs) if format.is_float else name == "mul"):
        return fold(lambda pair: [apply(name, *pair)], [x], axes)[0]
    if name == "maximum" and format is f32 and (pools := windows.find(x, axes)):
        return reshape(_pooled(pools), extents(x, other_axes(x.rank, axes)))
    wide = u8 if format is i1 else format if format in formats(theirs) else i32
    if format.is_integer and name == "add":
        if math.prod(extents(x, axes)) << format.bits > i64.max:
            ones = full(format, 1, extents(x, axes))
            return product(x, ones, (axes, range(len(axes))), ((), ()), format)
        wide = i64
    type = Type(wide, extents(x, other_axes(x.rank, axes)))
    result = native(theirs, type, x.astype(wide), integers(axes), keepdims=0).astype(format)
    if format.is_float and name in ("minimum", "maximum"):
        return select(_reduced("maximum", isnan(x), axes), math.nan, result)
    return result


def _pooled(pools: windows.Windows) -> Node:
    """`MaxPool` need not keep a NaN either."""
    image = pools.image()
    has_nan = windows.max_pool(pools, isnan(image).astype(image.format)) > 0
    maxima = select(has_nan, math.nan, windows.max_pool(pools, image))
    return extreme(maxima, "maximum", [1] if maxima.shape[1] > 1 else [])


def _convolution(a: Node, b: Node) -> Node | None:
    """An f32 matmul of windows, on either side, with one matrix."""
    *batch, rows, terms = a.shape
    if math.prod(batch) > 1:
        return None
    if found := windows.find(a, [a.rank - 1]):
        return windows.convolution(found, reshape(b, b.shape[-2:]).astype(f32))
    if found := windows.find(b, [b.rank - 2]):
        kernel = transpose(reshape(a, (rows, terms)), (1, 0)).astype(f32)
        return transpose(windows.convolution(found, kernel), (1, 0))
    return None


def _cumsum(op: Op, x: Node) -> Node:
    format, axis = x.format, op.attrs["axis"]
    if format.is_float and format not in formats("CumSum"):
        rows = move_axis(x, axis, 0)
        start = full(format, identity("add", format), rows.shape[1:])
        _, sums = counted_loop(rows.shape[0], lambda at, s: [s[0] + gather(rows, at)] * 2, [start])
        return move_axis(sums, 0, axis)
    wide = x if format in formats("CumSum") else x.astype(i32)
    return native("CumSum", wide.type, wide, full(i64, axis)).astype(format)


def _dot(op: Op, a: Node, b: Node) -> Node:
    to, shape = op.result.format, op.result.shape
    if not a.type.size:
        return full(to, 0, shape)
    if to is f32 and (convolved := _convolution(a, b)) is not None:
        return reshape(convolved, shape)
    if a.format.is_integer and a.format.bits == 8 and i32.bits >= to.bits:
        return native("MatMulInteger", Type(i32, shape), a, b).astype(to)
    if to.is_float and to not in formats("MatMul"):
        terms, rank = (*shape, a.shape[-1]), a.rank
        left = expand(a, terms, (*range(rank - 1), rank))
        right = expand(b, terms, (*range(rank - 2), rank, rank - 1))
        return total(left * right, [rank], to)
    wide = to if to in formats("MatMul") else i32
    return native("MatMul", Type(wide, shape), a.astype(wide), b.astype(wide)).astype(to)


RULES: dict[str, Rule] = {"cumsum": _cumsum, "dot": _dot, "reduce": _reduce}
