"""Tiles: where they come from, and how they are rearranged, reduced and multiplied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from accy import tracing
from accy.ir import (
    AccyError,
    Array,
    Constant,
    Format,
    FormatLike,
    Number,
    Shape,
    Type,
    as_format,
    f32,
    i1,
    i32,
    other_axes,
    require,
)
from accy.ir.graph_ops import Combiner, identity
from accy.ir.kernel_ops import Axis
from accy.ir.tile_ops import ACCUMULATORS
from accy.kernel.values import Value, as_value, plain
from accy.tracing import as_number, common_format, current_trace, step, user_source
from accy.tracing.value import NonValue

Axes: TypeAlias = int | Sequence[int] | None


class Tile(Value):
    """An array that a whole block holds. Operands broadcast as in NumPy."""

    def _align(self, op: str, values: Sequence[Self]) -> Sequence[Self]:
        shape = common_shape(*values)
        return [value.broadcast(shape) for value in values]

    def __bool__(self) -> NoReturn:
        raise AccyError(
            "traced_bool",
            "a tile has no truth value yet. Choose with accy.select, or branch with "
            "`with t.when(p.any()):`, and combine conditions with & | ~.",
            user_source(),
        )

    __iter__ = None  # type: ignore[assignment]

    @step
    def __getitem__(self, key: Any) -> Self:
        """Adds axes, as in `x[:, None]`."""
        keys = key if isinstance(key, tuple) else (key,)
        kept = [each for each in keys if each is not None]
        if len(kept) > len(self.shape) or not all(
            isinstance(each, slice) and each == slice(None) for each in kept
        ):
            raise AccyError(
                "bad_operand", "a tile takes only : and None. Cut it with x.extract(index, shape)."
            )
        extents = iter(self.shape)
        return self.reshape([*(1 if each is None else next(extents) for each in keys), *extents])

    def __add__(self, other: Any) -> Self:
        if isinstance(other, NonValue):  # a pointer takes a tile of offsets on either side
            return NotImplemented
        return tracing.apply("add", self, other)

    def __matmul__(self, other: Tile) -> Tile:
        return matmul(self, other)

    @step
    def load(self, *_: object, **__: object) -> NoReturn:
        """Refused, as `store` is: a parameter declared with `t.scalar` is a value already."""
        raise AccyError(
            "bad_parameter",
            f"this {self.type} is a value, and has no memory to load or store. "
            "Declare memory with t.cells or t.pointer.",
        )

    store = load

    @step
    def reshape(self, *shape: int | Sequence[int]) -> Self:
        extents = as_shape(*shape)
        return self if extents == self.shape else self.emit("reshape", self, shape=extents)

    @step
    def broadcast(self, *shape: int | Sequence[int]) -> Self:
        """Repeat along new leading axes, and along those of extent 1."""
        extents = as_shape(*shape)
        if extents == self.shape:
            return self
        axes = range(len(extents) - len(self.shape), len(extents))
        kept = {axis: n for axis, n in zip(axes, self.shape, strict=True) if n > 1}
        if axes.start < 0 or any(extents[axis] != n for axis, n in kept.items()):
            raise AccyError("shape_mismatch", f"{self.type} does not broadcast to {list(extents)}")
        return self.emit("broadcast", self.reshape(*kept.values()), shape=extents, axes=tuple(kept))

    @step
    def permute(self, *order: int | Sequence[int]) -> Self:
        """Axis `i` of the result is axis `order[i]` of this tile."""
        return self.emit("transpose", self, order=tuple(map(self._axis, as_shape(*order))))

    @step
    def extract(self, index: Sequence[Tile | int], shape: Sequence[int]) -> Self:
        """One of the pieces of `shape` that tile this one. A traced index is clamped."""
        extents = as_shape(shape)
        places: Sequence[Any] = index if isinstance(index, tuple | list) else [index]
        for place, part, whole in zip(places, extents, self.shape, strict=False):
            if not isinstance(place, Value) and not 0 <= as_number(place) * part < whole:
                raise AccyError(
                    "out_of_bounds", f"{self.type} has no piece {index} of {list(extents)}"
                )
        return self.emit("subtile", self, *map(_piece_index, places), shape=extents)

    @step
    def reduce(self, op: Combiner, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """Combine along some axes, or all. Narrow floats do so in f32, and round once."""
        rank = len(self.shape)
        axes = tuple(sorted(range(rank) if axis is None else map(self._axis, as_shape(axis))))
        wide = self._widened()
        init = as_tile(0 if op == "add" else identity(op, wide.format), wide.format)
        result = self.emit("reduce", wide, init, op=op, axes=axes).astype(self.format)
        kept = other_axes(rank, axes)
        ones = [n if each in kept else 1 for each, n in enumerate(self.shape)]
        return result.reshape(ones) if keepdims else result

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self.reduce("add", axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self.reduce("maximum", axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self.reduce("minimum", axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self.astype(i1).reduce("or", axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self.astype(i1).reduce("and", axis, keepdims=keepdims)

    @step
    def scan(self, op: Combiner, axis: int = -1, *, reverse: bool = False) -> Self:
        """Combine each element with those before it along `axis`, or with those after it."""
        result = self.emit("prefix", self._widened(), op=op, axis=self._axis(axis), reverse=reverse)
        return result.astype(self.format)

    def cumsum(self, axis: int = -1, *, reverse: bool = False) -> Self:
        return self.scan("add", axis, reverse=reverse)

    def _widened(self) -> Self:
        return self.astype(f32) if self.format.is_narrow else self

    def _axis(self, axis: int) -> int:
        (number,), rank = as_shape(axis), len(self.shape)
        require(-rank <= number < rank, "unknown_axis", f"{self.type} has no axis {number}")
        return number % rank


Operand: TypeAlias = Tile | Number


def emit(name: str, /, *operands: tracing.Value, **attrs: Any) -> Tile:
    """Add an op with one result to the tile kernel that is being traced."""
    trace = current_trace("tile")
    (result,) = trace.emit(name, *(operand.var for operand in operands), **attrs)
    return Tile(trace, result)


def as_shape(*given: int | Sequence[int]) -> Shape:
    """Ints, given one by one or as one sequence."""
    listed = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    numbers = tuple(map(plain, listed))  # type: ignore[arg-type]
    if not all(type(number) is int for number in numbers):
        raise AccyError("bad_shape", f"extents and axes are Python ints, not {listed!r}")
    return numbers


def as_tile(operand: Operand, format: Format | None = None, shape: Shape | None = None) -> Tile:
    """A number as a constant of `format`, and either kind of operand broadcast to `shape`."""
    if isinstance(operand, Tile):
        return operand if shape is None else operand.broadcast(shape)
    return Tile(current_trace("tile"), as_value(operand, format, shape or ()).var)


def common_shape(*operands: object) -> Shape:
    """The shape that the tiles among `operands` broadcast to."""
    tiles = [operand for operand in operands if isinstance(operand, tracing.Value)]
    try:
        return np.broadcast_shapes(*(tile.shape for tile in tiles))
    except ValueError:
        types = " and ".join(str(tile.type) for tile in tiles)
        raise AccyError("shape_mismatch", f"{types} do not broadcast together") from None


def as_integer(operand: Operand, format: Format) -> Tile:
    """An index or offset in `format`."""
    tile = as_tile(operand, format)
    require(tile.format.is_integer, "bad_format", f"an index is an integer, not {tile.format}")
    return tile.astype(format)


def _piece_index(index: Operand) -> Tile:
    if isinstance(index, Tile) and index.format.is_integer and not i32.holds(index.format):
        lowest = 0 if index.format.is_signed else index.format.min
        index = tracing.apply("maximum", tracing.apply("minimum", index, i32.max), lowest)
    return as_integer(index, i32)


@step
def full(format: FormatLike, value: Number, *shape: int | Sequence[int]) -> Tile:
    """A tile of one number, and with no shape a scalar."""
    return as_tile(as_number(value), as_format(format), as_shape(*shape))


@step
def constant(array: Array) -> Tile:
    """A tile with the format, shape and contents of a NumPy array."""
    is_array = isinstance(array, np.ndarray | np.generic)
    require(is_array, "bad_operand", "it takes a NumPy array. For a number: t.full(format, 1).")
    return emit("constant", value=Constant.of(array))


@step
def iota(format: FormatLike, count: int) -> Tile:
    """0, 1, 2... up to `count`, which is left out."""
    return emit("iota", type=Type(i32, as_shape(count)), axis=0).astype(format)


@step
def block_id(axis: Axis = "x") -> Tile:
    """This block's place in the grid, as an i32."""
    return emit("block_id", axis=axis).astype(i32)


@step
def grid_size(axis: Axis = "x") -> Tile:
    """The number of blocks, as an i32."""
    return emit("grid_size", axis=axis).astype(i32)


@step
def cat(a: Tile, b: Tile, axis: int = 0) -> Tile:
    """Two tiles of one shape, joined along `axis`."""
    first, second = (as_tile(each, common_format([a, b])) for each in (a, b))
    return emit("concatenate", first, second, axis=first._axis(axis))


@step
def matmul(a: Tile, b: Tile, accumulator: Operand = 0) -> Tile:
    """`a @ b + accumulator`. Narrow floats give f32, and i8 and u8 give i32."""
    a, b = as_tile(a), as_tile(b)
    shape = (*a.shape[:-1], *b.shape[-1:])
    return emit("matmul", a, b, as_tile(accumulator, ACCUMULATORS.get(a.format, a.format), shape))
