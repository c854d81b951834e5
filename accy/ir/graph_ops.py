"""Tensor ops of graphs. Axes are positions here; only a program's ports name them."""

from __future__ import annotations

import math
import typing
from collections.abc import Sequence
from typing import Literal, TypeAlias

from accy.errors import AccyError, require
from accy.ir.formats import Format, Number, i1
from accy.ir.scalar_ops import SCALAR_OPS, same_type
from accy.ir.table import Types, define
from accy.ir.types import Shape, Type, check_shape

Axes: TypeAlias = tuple[int, ...]
Combiner: TypeAlias = Literal["add", "mul", "minimum", "maximum", "fmin", "fmax", "and", "or"]
COMBINERS: tuple[Combiner, ...] = typing.get_args(Combiner)


def identity(op: str, format: Format) -> Number:
    """The value that changes no other when `op` combines them."""
    infinity = math.inf if format.has_infinity else format.max
    match op:
        case "add":
            return -0.0 if format.is_float else 0
        case "mul":
            return 1
        case "fmin" | "fmax" if format.is_float:
            return math.nan
        case "minimum" | "fmin":
            return infinity
        case "maximum" | "fmax":
            return -infinity if format.is_float else format.min
        case "and":
            return -1 if format.is_signed else format.max
        case _:
            return 0


def other_axes(rank: int, axes: Sequence[int]) -> Axes:
    """The axes of a tensor of `rank` that are not among `axes`, in order."""
    return tuple(axis for axis in range(rank) if axis not in axes)


def _extents(shape: Shape, axes: Sequence[int]) -> Shape:
    for axis in axes:
        require(0 <= axis < len(shape), "unknown_axis", f"{list(shape)} has no axis {axis}")
    require(len(set(axes)) == len(axes), "repeated_axis", f"{list(axes)} repeats an axis")
    return tuple(shape[axis] for axis in axes)


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    _extents(shape, axes)
    return _extents(shape, other_axes(len(shape), axes))


def _one_each(x: Type, *lists: Sequence[int]) -> None:
    for values in lists:
        require(len(values) == x.rank, "shape_mismatch", f"{x} needs {x.rank} of {list(values)}")


def _combines(op: str, x: Type) -> None:
    require(x.format in SCALAR_OPS[op].formats, "bad_format", f"{op} does not take {x.format}")


@define("iota", "graph", "tile")
def _iota(*, type: Type, axis: int) -> Type:
    """Each element's position along `axis`, converted as from an i64."""
    _extents(type.shape, [axis])
    return type


@define("stop_gradient", "graph")
def _stop_gradient(x: Type) -> Type:
    return x


@define("broadcast", "graph", "tile")
def _broadcast(x: Type, *, shape: Shape, axes: Axes = ()) -> Type:
    """Axis `i` of `x` becomes axis `axes[i]` of the result; the others repeat it."""
    check_shape(shape)
    fits = _extents(shape, axes) == x.shape
    require(fits, "shape_mismatch", f"{x} is not axes {list(axes)} of {list(shape)}")
    return Type(x.format, shape)


@define("reshape", "graph", "tile")
def _reshape(x: Type, *, shape: Shape) -> Type:
    check_shape(shape)
    result = Type(x.format, shape)
    require(result.size == x.size, "shape_mismatch", f"{x} and {result} differ in size")
    return result


@define("transpose", "graph", "tile")
def _transpose(x: Type, *, order: Axes) -> Type:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    _one_each(x, order)
    return Type(x.format, _extents(x.shape, order))


@define("slice", "graph")
def _slice(x: Type, *, starts: Axes, steps: Axes, shape: Shape) -> Type:
    """Element `i` of the result is element `start + i * step` of `x`. A step may be negative."""
    _one_each(x, starts, steps, shape)
    for extent, start, step, count in zip(x.shape, starts, steps, shape, strict=True):
        inside = count == 0 or (0 <= start < extent and 0 <= start + (count - 1) * step < extent)
        require(step != 0, "bad_attribute", "a step cannot be 0")
        require(inside, "shape_mismatch", f"it reaches outside {x}")
    return Type(x.format, shape)


@define("pad", "graph")
def _pad(x: Type, fill: Type, *, low: Axes, high: Axes, interior: Axes) -> Type:
    _one_each(x, low, high, interior)
    same_type(Type(x.format), fill)
    require(min((0, *low, *high, *interior)) == 0, "bad_attribute", "padding cannot be negative")
    parts = zip(x.shape, low, high, interior, strict=True)
    return Type(x.format, tuple(a + n + max(n - 1, 0) * gap + b for n, a, b, gap in parts))


@define("concatenate", "graph", "tile")
def _concatenate(first: Type, *rest: Type, axis: int) -> Type:
    parts = (first, *rest)
    same_type(*(Type(part.format, _without(part.shape, [axis])) for part in parts))
    total = sum(part.shape[axis] for part in parts)
    return Type(first.format, (*first.shape[:axis], total, *first.shape[axis + 1 :]))


def _indexed(x: Type, indices: Sequence[Type], axes: Axes) -> Type:
    require(0 < len(indices) == len(axes), "bad_arity", "it takes one index tensor for each axis")
    for ids in indices:
        require(ids.format.is_integer, "bad_format", f"indices are integers, not {ids.format}")
        require(ids.shape == indices[0].shape, "shape_mismatch", "the indices differ in shape")
    return Type(x.format, (*indices[0].shape, *_without(x.shape, axes)))


@define("gather", "graph")
def _gather(table: Type, *indices: Type, axes: Axes, in_range: bool = False) -> Type:
    """Picks along `axes` by clamped indices. The result has their shape, then the other axes.

    `in_range` changes no result. It says that inputs which give any other index are invalid.
    """
    result = _indexed(table, indices, axes)
    require(all(_extents(table.shape, axes)), "empty_axis", "it cannot pick from an empty axis")
    return result


@define("scatter", "graph")
def _scatter(
    x: Type,
    updates: Type,
    *indices: Type,
    axes: Axes,
    op: Literal["replace", Combiner] = "replace",
    in_range: bool = False,
) -> Type:
    """Puts `updates` where `gather` would find them, and drops those that are out of range.

    With "replace" the last duplicate in C order wins. Otherwise they combine as in `reduce`.
    `in_range` is as for `gather`.
    """
    same_type(_indexed(x, indices, axes), updates)
    if op != "replace":
        _combines(op, x)
    return x


@define("reduce", "graph", "tile")
def _reduce(x: Type, init: Type, *, op: Combiner, axes: Axes) -> Type:
    """Combines `init`, once, with the elements along `axes`, in any order.

    Partial results may be kept wider only in f32 and f64. A narrow float rounds at every step,
    so to accumulate one in f32 a front end converts before and after.
    """
    require(not init.shape, "non_scalar_init", f"the init is {init}, not a scalar")
    same_type(Type(x.format), init)
    _combines(op, x)
    return Type(x.format, _without(x.shape, axes))


@define("cumsum", "graph")
def _cumsum(x: Type, *, axis: int) -> Type:
    """Inclusive sums, each in any order, and rounded as in `reduce`."""
    _extents(x.shape, [axis])
    _combines("add", x)
    return x


@define("dot", "graph")
def _dot(a: Type, b: Type, *, to: Format) -> Type:
    """`[*batch, m, k]` times `[*batch, k, n]`, summed from +0 in the format `to`.

    Operands widen to `to` exactly. Products may be fused, and partial sums kept wider, only in
    f32 and f64. Other contractions are this one between transposes and reshapes.
    """
    same_type(Type(a.format), Type(b.format))
    if a.format is i1 or not to.holds(a.format):
        raise AccyError("bad_format", f"{a.format} products cannot be summed in {to}")
    fits = a.rank == b.rank >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    require(fits, "shape_mismatch", f"{a} cannot multiply {b}")
    return Type(to, (*a.shape[:-1], b.shape[-1]))


@define("custom_call", "graph")
def _custom_call(*operands: Type, target: str, version: int, results: tuple[Type, ...]) -> Types:
    require(target, "empty_target", "the target's name is empty")
    require(version >= 1, "bad_version", f"the version is {version}; versions start from 1")
    return results
