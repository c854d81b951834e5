"""The transposes of the linear ops that have one result and no region."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from accy.ir import AccyError, Op, Type, i1, other_axes
from accy.tensor.indexing import clamp, counter, gather, scatter
from accy.tensor.positional import (
    Node,
    cut,
    emit,
    expand,
    full,
    inverse,
    iota,
    move_axis,
    pad,
    repeated_number,
    reshape,
    reverse,
    transpose,
)
from accy.tensor.reductions import total
from accy.tensor.regions import reemit, type_of
from accy.tensor.windows import overlap_add
from accy.tracing.elementwise import select


def not_linear(op: Op) -> AccyError:
    return AccyError(
        "not_differentiable",
        f"grad cannot go back through this {op.name} of a tangent. Write the derivative with "
        "tangents only added, moved, or multiplied by what does not depend on them.",
        op.source,
    )


@dataclass(frozen=True)
class Use:
    """An op's use of a tangent as the operand at `position`. Tangents are None among `operands`."""

    op: Op
    position: int
    operands: Sequence[Node | None]

    @property
    def type(self) -> Type:
        return type_of(self.op.operands[self.position])

    def known(self, position: int) -> Node:
        operand = self.operands[position]
        if operand is None:
            raise not_linear(self.op)
        return operand

    def known_from(self, first: int) -> list[Node]:
        return [self.known(position) for position in range(first, len(self.operands))]


# A rule takes the cotangent of the result, and gives the share of one operand.
Rule: TypeAlias = Callable[[Node, Use], Node]


def _mul(ct: Node, use: Use) -> Node:
    factor = use.known(1 - use.position)
    return factor if repeated_number(ct) == 1 else ct * factor


def _convert(ct: Node, use: Use) -> Node:
    if not ct.format.is_float:
        raise not_linear(use.op)
    return ct.full(1, use.type.format) if repeated_number(ct) == 1 else ct.astype(use.type.format)


def _select(ct: Node, use: Use) -> Node:
    return select(use.known(0), ct, 0) if use.position == 1 else select(use.known(0), 0, ct)


def _broadcast(ct: Node, use: Use) -> Node:
    axes = use.op.attrs["axes"]
    repeated = other_axes(ct.rank, axes)
    sums = overlap_add(ct, repeated[0]) if len(repeated) == 1 else None
    if sums is None:
        sums = total(ct, repeated) if repeated else ct
    return transpose(sums, inverse(inverse(axes)))


def _slice(ct: Node, use: Use) -> Node:
    starts, steps = use.op.attrs["starts"], use.op.attrs["steps"]
    spans = [(count - 1) * step for count, step in zip(ct.shape, steps, strict=True)]
    low = [min(start, start + span) for start, span in zip(starts, spans, strict=True)]
    high = [n - 1 - a - abs(span) for n, a, span in zip(use.type.shape, low, spans, strict=True)]
    forwards = reverse(ct, [axis for axis, step in enumerate(steps) if step < 0])
    return pad(forwards, 0, low, high, [abs(step) - 1 for step in steps])


def _pad(ct: Node, use: Use) -> Node:
    shape, attrs = use.op.operands[0].shape, use.op.attrs
    if use.position == 0:
        steps = tuple(gap + 1 for gap in attrs["interior"])
        return emit("slice", ct, starts=attrs["low"], steps=steps, shape=shape)
    (is_fill,) = reemit(use.op, [full(i1, False, shape), full(i1, True)])
    return total(select(is_fill, ct, 0), range(ct.rank))


def _concatenate(ct: Node, use: Use) -> Node:
    axis = use.op.attrs["axis"]
    start = sum(part.shape[axis] for part in use.op.operands[: use.position])
    return cut(ct, {axis: slice(start, start + use.type.shape[axis])})


def _gather(ct: Node, use: Use) -> Node:
    axes, shape = use.op.attrs["axes"], use.type.shape
    pairs = zip(use.known_from(1), axes, strict=True)
    indices = [clamp(ids, shape[axis] - 1) for ids, axis in pairs]
    return scatter(full(ct.format, 0, shape), indices, ct, axes, "add")


def _scatter(ct: Node, use: Use) -> Node:
    indices, axes, how = use.known_from(2), use.op.attrs["axes"], use.op.attrs["op"]
    if how not in ("add", "replace"):
        raise not_linear(use.op)
    if use.position == 0:
        overwritten = full(ct.format, 0, use.op.operands[1].shape)
        return ct if how == "add" else scatter(ct, indices, overwritten, axes)
    shape, extents = indices[0].shape, [ct.shape[axis] for axis in axes]
    if how == "add":
        pairs = zip(indices, extents, strict=True)
        lands = functools.reduce(operator.and_, (ids == clamp(ids, n - 1) for ids, n in pairs))
    else:
        # Scatter the updates' own numbers, to see which of them were the last to land.
        count, places = math.prod(shape), range(len(axes))
        numbers = reshape(iota(counter(count), [count]), shape)
        last = scatter(full(numbers.format, -1, extents), indices, numbers, places)
        lands = gather(last, indices, places) == numbers
    return select(expand(lands, use.type.shape, range(len(shape))), gather(ct, indices, axes), 0)


def _reduce(ct: Node, use: Use) -> Node:
    if use.op.attrs["op"] != "add":
        raise not_linear(use.op)
    if use.position == 1:
        return total(ct, range(ct.rank)) if ct.rank else ct
    return expand(ct, use.type.shape, other_axes(use.type.rank, use.op.attrs["axes"]))


def _cumsum(ct: Node, use: Use) -> Node:
    axes = [use.op.attrs["axis"]]
    return reverse(reemit(use.op, [reverse(ct, axes)])[0], axes)


def _dot(ct: Node, use: Use) -> Node:
    other = move_axis(use.known(1 - use.position), ct.rank - 1, ct.rank - 2)
    # A cotangent that was just widened loses nothing by staying narrow, where matmuls are faster.
    maker = ct.trace.producer(ct.var, "convert")
    if maker and not maker.attrs["saturate"] and maker.operands[0].format is other.format:
        factor = ct.like(maker.operands[0])
    else:
        factor, other = ct, other.astype(ct.format)
    operands = [factor, other] if use.position == 0 else [other, factor]
    return reemit(use.op, operands)[0].astype(use.type.format)


COTANGENTS: dict[str, Rule] = {
    "add": lambda ct, use: ct,
    "sub": lambda ct, use: -ct if use.position else ct,
    "neg": lambda ct, use: -ct,
    "mul": _mul,
    "div": lambda ct, use: ct / use.known(1),
    "fma": lambda ct, use: ct if use.position == 2 else _mul(ct, use),
    "convert": _convert,
    "select": _select,
    "broadcast": _broadcast,
    "reshape": lambda ct, use: reshape(ct, use.type.shape),
    "transpose": lambda ct, use: transpose(ct, inverse(use.op.attrs["order"])),
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "cumsum": _cumsum,
    "dot": _dot,
}
