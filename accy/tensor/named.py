"""The tensor: a value whose axes have names, and whose operands line up by them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from accy.ir import AccyError, Array, Format, FormatLike, Number, Var, i64
from accy.ir.graph_ops import Combiner
from accy.tensor import indexing, positional, reductions
from accy.tensor.axes import (
    Extents,
    Names,
    Spec,
    distinct,
    integers,
    keywords,
    positions,
    union,
    without,
)
from accy.tensor.positional import Node
from accy.tracing import Trace, Value, active_trace, as_number, natural_format, step, user_source

Operand: TypeAlias = "Tensor | Number"
Cut: TypeAlias = slice | int
Padding: TypeAlias = Sequence[int]


class Tensor(Value):
    """A value with named axes, as a function given to `trace` or `jit` sees its arguments."""

    def __init__(self, trace: Trace, var: Var, axis_names: Sequence[str] = ()) -> None:
        super().__init__(trace, var)
        self.axis_names: Names = tuple(axis_names)

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.shape, strict=True))

    @property
    def spec(self) -> Spec:
        return Spec(self.format, self.axis_names, self.shape)

    def __repr__(self) -> str:
        return f"<traced {self.spec}>"

    def like(self, var: Var) -> Any:
        return Tensor(self.trace, var, self.axis_names)

    def _align(self, op: str, values: Sequence[Self]) -> Sequence[Any]:
        if all(v.axis_names == self.axis_names and v.shape == self.shape for v in values):
            return values
        has_predicate = op == "select" and self.format.kind == "bool"
        leading = [*values[1:], self] if has_predicate else values
        axes = union(op, (value.axes for value in leading))
        return [named(laid_out(value, axes), axes) for value in values]

    def numpy(self, *axes: str) -> Array:
        """The contents, with the axes in the given order. Only a concrete tensor has them."""
        raise AccyError(
            "traced_value",
            "a traced tensor has no contents yet. Return it, and read the result.",
            user_source(),
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def _at(self, axes: Sequence[str]) -> tuple[int, ...]:
        return positions(self.axis_names, axes)

    def _over(self, axes: Sequence[str]) -> tuple[tuple[int, ...], Extents]:
        """The positions that a reduction takes away, and the axes that it leaves."""
        axes = axes or self.axis_names
        return self._at(axes), without(self.axes, axes)

    @step
    def sum(self, *axes: str, accumulate: FormatLike | None = None) -> Tensor:
        """The sum along `axes`, or along all. Narrow floats accumulate in f32 by default."""
        over, left = self._over(axes)
        return named(reductions.total(plain(self), over, accumulate), left)

    @step
    def mean(self, *axes: str, accumulate: FormatLike | None = None) -> Tensor:
        over, left = self._over(axes)
        return named(reductions.mean(plain(self), over, accumulate), left)

    @step
    def max(self, *axes: str) -> Tensor:
        """The greatest element along `axes`, or NaN if there is one."""
        over, left = self._over(axes)
        return named(reductions.extreme(plain(self), "maximum", over), left)

    @step
    def min(self, *axes: str) -> Tensor:
        """The least element along `axes`, or NaN if there is one."""
        over, left = self._over(axes)
        return named(reductions.extreme(plain(self), "minimum", over), left)

    @step
    def argmax(self, *axes: str) -> Tensor:
        """Where the first NaN or else the first maximum is, as i32. Axes count as merged."""
        over, left = self._over(axes)
        return named(reductions.first_extreme(plain(self), "maximum", over), left)

    @step
    def argmin(self, *axes: str) -> Tensor:
        """Where the first NaN or else the first minimum is, as i32. Axes count as merged."""
        over, left = self._over(axes)
        return named(reductions.first_extreme(plain(self), "minimum", over), left)

    @step
    def reduce(
        self, op: Combiner, init: Operand, *axes: str, accumulate: FormatLike | None = None
    ) -> Tensor:
        """Combine the scalar `init`, once, with the elements along `axes`, or along all."""
        over, left = self._over(axes)
        start = plain(init) if isinstance(init, Tensor) else init
        return named(reductions.reduce(plain(self), op, start, over, accumulate=accumulate), left)

    @step
    def cumsum(self, axis: str, *, accumulate: FormatLike | None = None) -> Tensor:
        """Inclusive running sums."""
        (along,) = self._at([axis])
        return named(reductions.cumsum(plain(self), along, accumulate=accumulate), self.axes)

    @step
    def contract(self, other: Tensor, *axes: str, accumulate: FormatLike | None = None) -> Tensor:
        """Multiply, and sum over `axes`. The other axes that both sides have are batch axes."""
        other = as_tensor(other, self.format)
        summed = self._at(axes), other._at(axes)
        left = without(union("contract", [self.axes, other.axes]), axes)
        batch = [name for name in left if name in self.axis_names and name in other.axis_names]
        paired = self._at(batch), other._at(batch)
        product = reductions.dot_general(
            plain(self), plain(other), summed, paired, accumulate=accumulate
        )
        return named(product, [*batch, *without(left, batch)])

    @step
    def transpose(self, *axes: str) -> Tensor:
        """The same tensor with all of its axes in this order."""
        return named(positional.transpose(plain(self), full_order(self, axes)), axes)

    @step
    def rename(self, axes: Mapping[str, str] | None = None, /, **renamed: str) -> Tensor:
        """Give axes new names, all at once: `x.rename(row="col", col="row")`."""
        new = keywords(axes, renamed)
        self._at(list(new))
        return named(plain(self), distinct(new.get(name, name) for name in self.axis_names))

    @step
    def split(self, axis: str, axes: Extents | None = None, /, **extents: int) -> Tensor:
        """Make one axis into several, the first slowest: `x.split("pixels", row=3, col=4)`."""
        (at,), parts = self._at([axis]), keywords(axes, extents)
        sizes = integers(parts.values(), "an extent")
        if math.prod(sizes) != self.shape[at]:
            raise AccyError(
                "extent_mismatch",
                f"axis {axis!r} has extent {self.shape[at]}, but {parts} make {math.prod(sizes)}",
            )
        names = distinct((*self.axis_names[:at], *parts, *self.axis_names[at + 1 :]))
        shape = (*self.shape[:at], *sizes, *self.shape[at + 1 :])
        return named(positional.reshape(plain(self), shape), names)

    @step
    def merge(self, *axes: str, into: str) -> Tensor:
        """Make axes into one, the first named slowest. It stands where the earliest of them did."""
        at = min(self._at(axes), default=len(self.shape))
        others = without(self.axes, axes)
        names, shape = list(others), list(others.values())
        ordered = plain(self.transpose(*names[:at], *axes, *names[at:]))
        names.insert(at, into)
        shape.insert(at, math.prod(self.axes[name] for name in axes))
        return named(positional.reshape(ordered, shape), distinct(names))

    @step
    def broadcast(self, axes: Extents | None = None, /, **extents: int) -> Tensor:
        """Repeat along new axes, which come last."""
        new = keywords(axes, extents)
        names = distinct((*self.axis_names, *new))
        shape = (*self.shape, *integers(new.values(), "an extent"))
        return named(positional.expand(plain(self), shape, range(len(self.shape))), names)

    @step
    def slice(self, axes: Mapping[str, Cut] | None = None, /, **cuts: Cut) -> Tensor:
        """Cut axes by Python's slices. An integer picks one position, and takes its axis away."""
        given = keywords(axes, cuts)
        slices = {
            at: _as_slice(cut, name, self.shape[at])
            for at, (name, cut) in zip(self._at(list(given)), given.items(), strict=True)
        }
        part = named(positional.cut(plain(self), slices), self.axes)
        picked = [name for name, cut in given.items() if not isinstance(cut, builtins.slice)]
        left = without(part.axes, picked)
        return named(positional.reshape(plain(part), list(left.values())), left)

    @step
    def pad(
        self, fill: Operand, axes: Mapping[str, Padding] | None = None, /, **amounts: Padding
    ) -> Tensor:
        """Surround with a scalar. An axis takes `(low, high)` or `(low, high, interior)`."""
        given = keywords(axes, amounts)
        self._at(list(given))
        triples = [_as_padding(given.get(name, (0, 0)), name) for name in self.axis_names]
        low, high, interior = ([triple[i] for triple in triples] for i in range(3))
        filler = plain(fill) if isinstance(fill, Tensor) else fill
        return named(positional.pad(plain(self), filler, low, high, interior), self.axes)

    @step
    def gather(self, ids: Operand, axis: str) -> Tensor:
        """Pick along `axis` by clamped `ids`, whose axes come first. Shared axes are batch axes."""
        indices, along, picked = self._indexed("gather", ids, axis)
        if self.axes[axis] and not all(self.shape[at] for at in along):
            return named(positional.full(self.format, 0, list(picked.values())), picked)
        return named(indexing.gather(plain(self), indices, along), picked)

    @step
    def scatter(self, ids: Operand, updates: Operand, axis: str) -> Tensor:
        """Put `updates` where `gather` would find them. The last duplicate wins.

        An update whose index is out of range is dropped.
        """
        return self._scatter("replace", ids, updates, axis, None)

    @step
    def scatter_add(
        self, ids: Operand, updates: Operand, axis: str, *, accumulate: FormatLike | None = None
    ) -> Tensor:
        """Add `updates` where `gather` would find them, dropping those that are out of range."""
        return self._scatter("add", ids, updates, axis, accumulate)

    def _indexed(self, op: str, ids: Operand, axis: str) -> tuple[list[Node], list[int], Extents]:
        """The index tensors, the positions that they index, and the axes of what they pick."""
        self._at([axis])
        ids = as_tensor(ids, i64)
        picked = union(op, [ids.axes, without(self.axes, [axis])])
        batch = [name for name in ids.axis_names if name in self.axis_names and name != axis]
        counted = [indexing.positions_along(ids.shape, at) for at in ids._at(batch)]
        return [*counted, plain(ids)], list(self._at([*batch, axis])), picked

    def _scatter(
        self,
        op: Literal["replace", "add"],
        ids: Operand,
        updates: Operand,
        axis: str,
        accumulate: FormatLike | None,
    ) -> Tensor:
        indices, along, picked = self._indexed("scatter", ids, axis)
        updates = as_tensor(updates, self.format)
        if extra := list(without(union("scatter", [picked, updates.axes]), list(picked))):
            raise AccyError(
                "unknown_axis",
                f"the updates have axis {extra[0]!r}, but may have only {list(picked)}. "
                "Broadcast the ids along it, or reduce it away.",
            )
        written = indexing.scatter(
            plain(self), indices, laid_out(updates, picked), along, op, accumulate=accumulate
        )
        return named(written, self.axes)


def plain(x: Tensor) -> Node:
    """`x` without its names."""
    node = Node(x.trace, x.var)
    (active_trace() or node.trace).check([node.var])
    return node


def named(x: Node, names: Sequence[str] | Extents) -> Tensor:
    return Tensor(x.trace, x.var, tuple(names))


def laid_out(x: Tensor, axes: Extents) -> Node:
    """`x` transposed and repeated to `axes`, which include its own."""
    places = map(list(axes).index, x.axis_names)
    return positional.expand(plain(x), list(axes.values()), list(places))


def as_tensor(operand: object, format: Format | None = None) -> Tensor:
    """`operand`, or a scalar for a number: of `format`, else of its dtype, else f32, i32 or i1."""
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, np.generic) and format is None:
        return named(positional.constant(operand), ())
    number = as_number(operand)
    return named(positional.full(format or natural_format([number]), number), ())


def conformed(x: object, model: Spec, kind: str, what: str) -> Node:
    """`x`, which must have the format and axes of `model`, in its order. A number takes them."""
    if isinstance(x, Tensor) and (x.format, x.axes) != (model.format, model.axes):
        raise AccyError(
            kind,
            f"the {what} is {x.spec}, but must be {model}. Make them agree with astype or "
            "broadcast, or write a number as accy.full(format, value, **extents).",
        )
    return laid_out(as_tensor(x, model.format), model.axes)


def leading(x: Tensor, axis: str) -> Tensor:
    """`x` with `axis` first."""
    positions(x.axis_names, [axis])
    return x.transpose(axis, *(name for name in x.axis_names if name != axis))


def full_order(x: Tensor, axes: Sequence[str]) -> tuple[int, ...]:
    """The positions of `axes`, which must name every axis of `x`."""
    order = positions(x.axis_names, axes)
    if missing := list(without(x.axes, axes)):
        raise AccyError(
            "missing_axis", f"axis {missing[0]!r} is left out. List all of {list(x.axis_names)}."
        )
    return order


def _as_slice(cut: Cut, axis: str, extent: int) -> slice:
    if isinstance(cut, slice):
        return cut
    if isinstance(cut, Tensor):
        raise AccyError(
            "bad_operand", f"a slice is fixed. Pick by a tensor: x.gather(i, {axis!r})."
        )
    (position,) = integers([cut], "what is not a slice")
    if not -extent <= position < extent:
        raise AccyError("out_of_bounds", f"axis {axis!r} of {extent} has no position {position}")
    return slice(position % extent, position % extent + 1)


def _as_padding(amounts: Padding, axis: str) -> tuple[int, ...]:
    if not isinstance(amounts, Sequence) or len(amounts) not in (2, 3):
        raise AccyError(
            "bad_shape",
            f"write {axis}=(low, high) or {axis}=(low, high, interior), not {amounts!r}",
        )
    return (*amounts, 0)[:3]
