"""Values whose axes are positions, and the ops that make and move them.

Each function leaves out an op that would do nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from accy import limits
from accy.ir import (
    AccyError,
    Array,
    Constant,
    Format,
    FormatLike,
    Number,
    Type,
    Var,
    as_format,
    infer,
    other_axes,
    require,
)
from accy.ir.scalar_ops import same_type
from accy.tensor.arrays import admit, contiguous
from accy.tensor.axes import integers
from accy.tracing import Value, active_trace, as_number, current_trace, natural_format

Ints: TypeAlias = Sequence[int]


class Node(Value):
    """A value of a graph. The operands of an elementwise op have one shape, or are scalars."""

    def _align(self, op: str, values: Sequence[Self]) -> Sequence[Self]:
        shape = max((value.shape for value in values), key=len)
        return [v if v.shape else v.like(expand(v, shape, ()).var) for v in values]

    @property
    def rank(self) -> int:
        return len(self.shape)


def nodes(vars: Iterable[Var]) -> list[Node]:
    trace = current_trace("graph")
    return [Node(trace, var) for var in vars]


def vars_of(values: Iterable[Value]) -> list[Var]:
    return [value.var for value in values]


def emit_all(name: str, /, *operands: Value, **attrs: Any) -> list[Node]:
    trace = active_trace() or (operands[0].trace if operands else current_trace("graph"))
    return [Node(trace, var) for var in trace.emit(name, *vars_of(operands), **attrs)]


def emit(name: str, /, *operands: Value, **attrs: Any) -> Node:
    (result,) = emit_all(name, *operands, **attrs)
    return result


def repeated_constant(x: Value) -> Constant | None:
    """The scalar in every element of `x`, if it is plainly a constant."""
    var = x.var
    while view := x.trace.producer(var, "broadcast", "reshape", "transpose"):
        var = view.operands[0]
    value = x.trace.constant(var)
    return Constant(Type(x.format), value.data) if value and value.is_uniform else None


def repeated_number(x: Value) -> Number | None:
    constant = repeated_constant(x)
    return None if constant is None else as_number(constant.array.item())


def as_array(contents: object, format: FormatLike | None = None) -> Array:
    """An array. Python numbers, alone or in lists, are f32, i32 or i1 unless `format` is given."""
    if hasattr(contents, "__array__") or hasattr(contents, "__dlpack__"):
        contents = np.asarray(admit(contents))
        own = as_format(contents.dtype)
        if format is None or as_format(format) is own:
            # DLPack can describe any strides of whole elements, but no other byte order.
            is_shareable = contents.flags.aligned and contents.dtype.isnative
            return contents if is_shareable else contiguous(contents)
        limits.check("bytes in a constant", contents.nbytes, limits.CONSTANT_BYTES)
    items = np.array(contents, dtype=object)
    if any(isinstance(item, list | tuple) for item in items.flat):
        raise AccyError("constant_size", "the rows differ in length. Pad the short ones.")
    to = natural_format(list(items.flat)) if format is None else as_format(format)
    bits = [to.encode(as_number(item)) for item in items.flat]
    return np.array(bits, to.unsigned.dtype).view(to.dtype).reshape(items.shape)


def constant(contents: object, format: FormatLike | None = None) -> Node:
    """An array, or Python numbers in `format`."""
    return emit("constant", value=Constant.of(as_array(contents, format)))


def full(format: FormatLike, number: Number, shape: Ints = ()) -> Node:
    type = Type(as_format(format), integers(shape, "an extent"))
    return emit("constant", value=Constant.full(type, as_number(number)))


def iota(format: FormatLike, shape: Ints, axis: int = 0) -> Node:
    """Each element's position along `axis`."""
    return emit("iota", type=Type(as_format(format), integers(shape, "an extent")), axis=axis)


def scalar(x: Node | Number, format: Format, role: str) -> Node:
    """The init or the fill of an op, which must be a scalar of `format`."""
    if not isinstance(x, Node):
        return full(format, x)
    if x.shape:
        raise AccyError(
            f"non_scalar_{role}",
            f"the {role} is {x.type}, but must be a scalar. Give a number, "
            "and combine the tensor with the result afterwards.",
        )
    same_type(Type(format), x.type)
    return x


def reshape(x: Node, shape: Ints) -> Node:
    shape = integers(shape, "an extent")
    return x if shape == x.shape else emit("reshape", x, shape=shape)


def transpose(x: Node, order: Ints) -> Node:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    order = integers(order, "an axis")
    return x if order == tuple(range(x.rank)) else emit("transpose", x, order=order)


def inverse(order: Ints) -> list[int]:
    """The places of `order`'s entries, from the least up: for a permutation, its inverse."""
    return sorted(range(len(order)), key=order.__getitem__)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(other_axes(x.rank, [source]))
    order.insert(destination, source)
    return transpose(x, order)


def expand(x: Node, shape: Ints, axes: Ints) -> Node:
    """Axis `i` of `x` becomes axis `axes[i]` of the result; the others repeat it."""
    if len(shape) == x.rank:
        return transpose(x, inverse(axes))
    return emit("broadcast", x, shape=tuple(shape), axes=tuple(axes))


def extents(x: Node, axes: Ints) -> tuple[int, ...]:
    """The extents of `axes`, which must be distinct axes of `x`."""
    for axis in integers(axes, "an axis"):
        require(0 <= axis < x.rank, "unknown_axis", f"{x.type} has no axis {axis}")
    require(len(set(axes)) == len(axes), "repeated_axis", f"{list(axes)} repeats an axis")
    return tuple(x.shape[axis] for axis in axes)


def one_each(x: Node, values: Sequence[object], what: str) -> None:
    if len(values) != x.rank:
        raise AccyError("shape_mismatch", f"{x.type} needs {x.rank} {what}, not {len(values)}")


def broadcast_in_dim(x: Node, shape: Ints, axes: Ints) -> Node:
    """Axis `i` of `x` becomes axis `axes[i]` of the result, and is repeated if its extent is 1."""
    shape, axes = integers(shape, "an extent"), integers(axes, "an axis")
    one_each(x, axes, "axes")
    stretched = dict(enumerate(shape))
    kept = [i for i, axis in enumerate(axes) if x.shape[i] != 1 or stretched.get(axis, 1) == 1]
    x, axes = reshape(x, extents(x, kept)), tuple(axes[i] for i in kept)
    infer("broadcast", "graph", [x.type], {"shape": shape, "axes": axes})
    return expand(x, shape, axes)


def broadcast(x: Node, shape: Ints) -> Node:
    """`x` repeated to `shape` by NumPy's rule, which lines up the last axes."""
    rank = len(integers(shape, "an extent"))
    require(rank >= x.rank, "shape_mismatch", f"{x.type} has more axes than {list(shape)}")
    return broadcast_in_dim(x, shape, range(rank - x.rank, rank))


def cut(x: Node, slices: dict[int, slice]) -> Node:
    """`x` with Python's slices applied to some axes."""
    for each in slices.values():
        integers(
            [n for n in (each.start, each.stop, each.step) if n is not None], "a slice's bound"
        )
        require(each.step != 0, "bad_attribute", "the step of a slice cannot be 0")
    picked = [range(n)[slices.get(axis, slice(None))] for axis, n in enumerate(x.shape)]
    if picked == list(map(range, x.shape)):
        return x
    starts = tuple(each.start if each else 0 for each in picked)
    steps = tuple(each.step if len(each) > 1 else 1 for each in picked)
    return emit("slice", x, starts=starts, steps=steps, shape=tuple(map(len, picked)))


def strided_slice(x: Node, starts: Ints, limits: Ints, strides: Ints | None = None) -> Node:
    """From each start up to, but not including, its limit. Strides are positive."""
    strides = [1] * x.rank if strides is None else strides
    for bounds in (starts, limits, strides):
        one_each(x, integers(bounds, "a slice's bound"), "starts, limits and strides")
    for extent, start, limit, stride in zip(x.shape, starts, limits, strides, strict=True):
        require(0 <= start <= limit <= extent, "shape_mismatch", f"the slice exceeds {x.type}")
        require(stride > 0, "bad_attribute", "a stride must be positive; reverse goes backwards")
    return cut(x, dict(enumerate(map(slice, starts, limits, strides))))


def reverse(x: Node, axes: Ints) -> Node:
    extents(x, axes)
    return cut(x, dict.fromkeys(axes, slice(None, None, -1)))


def pad(x: Node, fill: Node | Number, low: Ints, high: Ints, interior: Ints | None = None) -> Node:
    """`fill` before, after and between the elements along each axis."""
    given = {"low": low, "high": high, "interior": [0] * x.rank if interior is None else interior}
    amounts = {key: integers(value, "padding") for key, value in given.items()}
    (padded,), _ = infer("pad", "graph", [x.type, Type(x.format)], amounts)
    if isinstance(fill, Node) or padded != x.type:
        fill = scalar(fill, x.format, "fill")
        return x if padded == x.type else emit("pad", x, fill, **amounts)
    return x


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    infer("concatenate", "graph", [part.type for part in parts], {"axis": axis})
    filled = [part for part in parts if part.shape[axis]] or parts[:1]
    return filled[0] if len(filled) == 1 else emit("concatenate", *filled, axis=axis)


def stop_gradient(x: Node) -> Node:
    return emit("stop_gradient", x) if x.format.is_float else x
