"""A thread's scalars and vectors, and its ids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from accy import limits, tracing
from accy.ir import (
    SCALAR_OPS,
    WARP,
    AccyError,
    Array,
    Constant,
    Format,
    FormatLike,
    Number,
    Shape,
    Type,
    as_format,
    i32,
    i64,
)
from accy.ir.kernel_ops import Axis
from accy.tracing import as_number, common_format, current_trace, natural_format, step, user_source


class Value(tracing.Value):
    """A scalar, or a vector whose lanes `v[i]` reads. Arithmetic repeats a scalar in each lane."""

    def _align(self, op: str, values: Sequence[Self]) -> Sequence[Self]:
        shape = max(value.shape for value in values)
        if all(value.shape == shape for value in values):
            return values
        if op in SCALAR_OPS and SCALAR_OPS[op].predicate and not all(v.shape for v in values):
            raise AccyError(
                "shape_mismatch",
                f"a vector cannot be compared with a scalar. Write k.splat(x, {shape[0]}).",
            )
        return [v if v.shape else v.emit("splat", v, lanes=shape[0]) for v in values]

    def __bool__(self) -> NoReturn:
        raise AccyError(
            "traced_bool",
            "a traced value has no truth value yet. Branch with `with k.when(p):`, k.cond or "
            "accy.select, and combine conditions with & | ~.",
            user_source(),
        )

    def __index__(self) -> NoReturn:
        raise AccyError(
            "traced_number",
            "a traced value is not a Python number yet. Loop with k.loop(0, n) or k.for_loop, "
            "convert with x.astype(format), and use accy's functions in place of math's.",
            user_source(),
        )

    def __getitem__(self, lane: int) -> Value:
        return extract(self, lane)

    def __iter__(self) -> Iterator[Value]:
        return (self[lane] for lane in range(self.type.size))


Operand: TypeAlias = Value | Number


def emit(name: str, /, *operands: tracing.Value, **attrs: Any) -> Value:
    """Add an op with one result to the kernel that is being traced."""
    trace = current_trace("kernel")
    (result,) = trace.emit(name, *(operand.var for operand in operands), **attrs)
    return Value(trace, result)


def perform(name: str, /, *operands: tracing.Value, **attrs: Any) -> None:
    """Add an op with no result."""
    current_trace("kernel").emit(name, *(operand.var for operand in operands), **attrs)


def as_value(operand: Operand, format: Format | None = None, shape: Shape = ()) -> Value:
    """A number as a constant of `format`, and a scalar repeated to `shape`."""
    if not isinstance(operand, Value):
        type = Type(format or natural_format([operand]), shape)
        return emit("constant", value=Constant.full(type, as_number(operand)))
    return splat(operand, shape[0]) if shape and not operand.shape else operand


def index_format(numbers: Sequence[object]) -> Format:
    """The format of Python ints that count or index: i32, or i64 where that is needed."""
    return i32 if all(abs(as_number(number)) <= i32.max for number in numbers) else i64


def plain(count: int) -> int:
    """A NumPy integer as a Python one. The op that receives anything else refuses it."""
    return int(count) if isinstance(count, np.integer) else count


@step
def constant(format: FormatLike, value: Number | Sequence[Number] | Array) -> Value:
    """A scalar from a number, or a vector from a sequence of them."""
    element = Type(as_format(format))
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, Sequence):
        return as_value(as_number(value), element.format)
    data = b"".join(Constant.full(element, as_number(lane)).data for lane in value)
    lanes = Constant(Type(element.format, (len(value),)), data)
    return emit("constant", value=Constant.of(lanes.array) if value else lanes)


@step
def splat(x: Value, lanes: int) -> Value:
    return emit("splat", as_value(x), lanes=plain(lanes))


@step
def pack(*lanes: Operand) -> Value:
    """A vector of these scalars."""
    limits.check("vector lanes", len(lanes), limits.VECTOR_LANES)
    format = common_format(lanes)
    return emit("pack", *(as_value(lane, format) for lane in lanes))


@step
def extract(vector: Value, lane: int) -> Value:
    return emit("extract", as_value(vector), lane=plain(lane))


@step
def insert(vector: Value, lane: int, x: Operand) -> Value:
    """`vector` with one lane replaced."""
    vector = as_value(vector)
    return emit("insert", vector, as_value(x, vector.format), lane=plain(lane))


@step
def permute(vector: Value, lanes: Sequence[int], other: Value | None = None) -> Value:
    """The chosen lanes of `vector`. Those of `other` are numbered after them."""
    operands = map(as_value, (vector, vector if other is None else other))
    return emit("permute", *operands, lanes=tuple(map(plain, lanes)))


@step
def thread_id(axis: Axis = "x") -> Value:
    return emit("thread_id", axis=axis)


@step
def block_id(axis: Axis = "x") -> Value:
    return emit("block_id", axis=axis)


@step
def block_size(axis: Axis = "x") -> Value:
    return emit("block_size", axis=axis)


@step
def grid_size(axis: Axis = "x") -> Value:
    """The number of blocks."""
    return emit("grid_size", axis=axis)


@step
def global_id(axis: Axis = "x") -> Value:
    return block_id(axis) * block_size(axis) + thread_id(axis)


def thread_rank() -> Value:
    """The thread's place in its block, with x fastest."""
    return (thread_id("z") * block_size("y") + thread_id("y")) * block_size("x") + thread_id("x")


@step
def lane_id() -> Value:
    return thread_rank() % WARP


@step
def warp_id() -> Value:
    """The warp's place in its block."""
    return thread_rank() // WARP
