"""Ops that combine a tensor's elements. Integers that ONNX does not sum wrap the same in i32."""

from accy.interop.exporting.writer import Rule
from accy.interop.lowerings.reductions import fold
from accy.interop.onnx.control import counted_loop
from accy.interop.onnx.native import formats, integers, native
from accy.ir import Op, Type, i1, i32, i64, other_axes, u8
from accy.ir.graph_ops import identity
from accy.tensor.indexing import gather
from accy.tensor.positional import (
    Node,
    broadcast,
    expand,
    full,
    move_axis,
    repeated_number,
)
from accy.tensor.reductions import total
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
    format, theirs = x.format, _REDUCE.get(name)
    if theirs is None or (format.is_float and format not in formats(theirs)):
        return fold(lambda pair: [apply(name, *pair)], [x], axes)[0]
    wide = u8 if format is i1 else format if format in formats(theirs) else i32
    type = Type(wide, tuple(x.shape[axis] for axis in other_axes(x.rank, axes)))
    return native(theirs, type, x.astype(wide), integers(axes), keepdims=0).astype(format)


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
