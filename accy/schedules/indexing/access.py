"""Which elements of its operands an op needs for one element of its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from accy.ir import ELEMENTWISE, SCALAR_OPS, Op, Shape, Var, other_axes
from accy.schedules.indexing.index import Gathered, Index, Point, ravel, unravel

Element: TypeAlias = tuple[Var, Point]


def _same_point(op: Op, point: Point) -> list[Element]:
    return [(operand, point) for operand in op.operands]


def _broadcast(op: Op, point: Point) -> list[Element]:
    return [(op.operands[0], tuple(point[axis] for axis in op.attrs["axes"]))]


def _transpose(op: Op, point: Point) -> list[Element]:
    order = op.attrs["order"]
    return [(op.operands[0], tuple(point[order.index(axis)] for axis in range(len(order))))]


def _slice(op: Op, point: Point) -> list[Element]:
    parts = zip(point, op.attrs["starts"], op.attrs["steps"], strict=True)
    return [(op.operands[0], tuple(index * step + start for index, start, step in parts))]


def _reshape(op: Op, point: Point) -> list[Element]:
    return [(op.operands[0], reshaped(point, op.result.shape, op.operands[0].shape))]


def reshaped(point: Point, shape: Shape, to: Shape) -> Point:
    """The same element under another shape.

    Each run of axes is converted alone, so that a lane past the end of a row stays in its row.
    """
    result: list[Index] = []
    start = end = 0
    size = to_size = 1
    taken = 0
    while end < len(shape) or taken < len(to):
        if end < len(shape) and (size <= to_size or taken == len(to)):
            size, end = size * shape[end], end + 1
        else:
            to_size, taken = to_size * to[taken], taken + 1
        if size == to_size:
            run = [(i, n) for i, n in zip(point[start:end], shape[start:end], strict=True) if n > 1]
            offset = ravel([i for i, _ in run], [n for _, n in run])
            result += unravel(offset, to[len(result) : taken])
            start = end
    return tuple(result)


def pad_steps(op: Op, point: Point) -> list[tuple[Index, Index]]:
    """For each axis, the operand's position at or before `point`, and how far before."""
    parts = zip(point, op.attrs["low"], op.attrs["interior"], strict=True)
    return [divmod(index - low, gap + 1) for index, low, gap in parts]


def _pad(op: Op, point: Point) -> list[Element]:
    x, fill = op.operands
    return [(x, tuple(position for position, _ in pad_steps(op, point))), (fill, ())]


def _concatenate(op: Op, point: Point) -> list[Element]:
    axis, start, elements = op.attrs["axis"], 0, []
    for part in op.operands:
        elements.append((part, (*point[:axis], point[axis] - start, *point[axis + 1 :])))
        start += part.shape[axis]
    return elements


def _gather(op: Op, point: Point) -> list[Element]:
    table, *indices = op.operands
    axes, rank = op.attrs["axes"], len(indices[0].shape)
    where, window = point[:rank], point[rank:]
    coordinates = dict(zip(other_axes(len(table.shape), axes), window, strict=True))
    for axis, ids in zip(axes, indices, strict=True):
        coordinates[axis] = Index.of(Gathered(ids, where, table.shape[axis]))
    source = tuple(coordinates[axis] for axis in range(len(table.shape)))
    return [*((ids, where) for ids in indices), (table, source)]


def reduced_point(op: Op, row: Point, columns: Sequence[Index]) -> Point:
    """The element of a reduction's operand, with an index for each reduced axis longer than 1."""
    shape, kept, along = op.operands[0].shape, iter(row), iter(columns)
    return tuple(
        next(kept) if axis not in op.attrs["axes"] else next(along) if extent > 1 else Index()
        for axis, extent in enumerate(shape)
    )


# The ops that can be computed one element at a time. An element may be out of range where a pad,
# a concatenation or a vector's tail will discard it.
SOURCES: dict[str, Callable[[Op, Point], list[Element]]] = {
    **dict.fromkeys((*ELEMENTWISE, "constant", "iota", "iterate", "stop_gradient"), _same_point),
    "broadcast": _broadcast,
    "transpose": _transpose,
    "slice": _slice,
    "reshape": _reshape,
    "pad": _pad,
    "concatenate": _concatenate,
    "gather": _gather,
}
VIEWS = frozenset({"broadcast", "transpose", "slice", "reshape", "stop_gradient"})

EXPENSIVE = 8


def cost(op: Op) -> int:
    """Roughly how many instructions one element takes."""
    if op.name in VIEWS or op.name == "constant":
        return 0
    if op.name == "iterate":
        return 4 * EXPENSIVE + sum(map(cost, op.regions[0].ops))
    if op.name in SCALAR_OPS and SCALAR_OPS[op.name].elementary:
        return 3 * EXPENSIVE
    if op.name in ("div", "rem", "sqrt") or op.attrs.get("rounding") not in (None, "nearest_even"):
        return EXPENSIVE
    return len(op.operands) if op.name == "concatenate" else 1
