"""Sliding windows, on which convolution and pooling are built."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from accy.ir import Number, Op, other_axes
from accy.tensor import positional
from accy.tensor.positional import Ints, Node, cut, expand, full, repeated_number, reshape
from accy.tensor.reductions import accumulator

# LLVM takes 10 to 20 seconds for the conversions of 7 x 7 shifts in a narrow format.
_MOST_SHIFTS, _MOST_NARROW_SHIFTS = 7, 5


@dataclass(frozen=True)
class Window:
    """One axis of a window. The input is first dilated by `spread`, and then padded."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1
    low: int = 0
    high: int = 0

    @property
    def span(self) -> int:
        return max((self.size - 1) * self.dilation + 1, 0)

    @property
    def bare(self) -> Window:
        """The same window, for an input that has been spread and padded."""
        return Window(self.size, self.stride, self.dilation)

    def count(self, extent: int) -> int:
        """How many windows an axis has."""
        padded = self.low + extent + max(extent - 1, 0) * (self.spread - 1) + self.high
        return max((padded - self.span) // self.stride + 1, 0) if padded > 0 else 0


def pad(x: Node, fill: Node | Number, low: Ints, high: Ints, interior: Ints) -> Node:
    """Negative padding at an end takes elements away."""
    x = positional.pad(x, fill, [max(n, 0) for n in low], [max(n, 0) for n in high], interior)
    ends = enumerate(zip(low, high, x.shape, strict=True))
    return cut(x, {axis: slice(max(-a, 0), max(n + min(b, 0), 0)) for axis, (a, b, n) in ends})


def surround(x: Node, fill: Node | Number, windows: Sequence[Window]) -> Node:
    """`x`, spread and padded as the windows ask."""
    low, high = [each.low for each in windows], [each.high for each in windows]
    return pad(x, fill, low, high, [each.spread - 1 for each in windows])


def slide(x: Node, fill: Node | Number, windows: Sequence[Window]) -> Node:
    """All the windows. The axes of `x` now count windows, and new last axes run within them.

    A window of size 1 gets no new axis. The windows are views, so fusion reads them in place.
    """
    x = surround(x, fill, windows)
    for axis, window in enumerate(windows):
        x = _slide_along(x, axis, window)
    return x


def _slide_along(x: Node, axis: int, window: Window) -> Node:
    size, stride, dilation = window.size, window.stride, window.dilation
    if size == 1:
        return cut(x, {axis: slice(None, None, stride)})
    count = window.bare.count(x.shape[axis])
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if count * size == 0:
        return full(x.format, 0, (*before, count, *after, size))
    if count == 1 or (stride == size * dilation and count * stride <= x.shape[axis]):
        apart = cut(x, {axis: slice(0, count * size * dilation, dilation)})
        split = reshape(apart, (*before, count, size, *after))
        return positional.move_axis(split, axis + 1, x.rank)
    if size <= count:
        skewed = _skewed(x, axis, size, dilation, count, stride)
        return positional.move_axis(skewed, axis, x.rank)
    return positional.move_axis(_skewed(x, axis, count, stride, size, dilation), axis + 1, x.rank)


def _skewed(x: Node, axis: int, rows: int, shift: int, columns: int, step: int) -> Node:
    """Two axes in place of `axis`, whose element (i, j) is its element `i * shift + j * step`.

    The axis is repeated end to end, and cut into rows that are longer than it by `shift`.
    """
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    length = rows * (extent + shift)
    times = -(-length // extent)
    repeats = expand(x, (*before, times, extent, *after), other_axes(x.rank + 1, [axis]))
    line = reshape(repeats, (*before, times * extent, *after))
    grid = reshape(cut(line, {axis: slice(length)}), (*before, rows, extent + shift, *after))
    return cut(grid, {axis + 1: slice(0, (columns - 1) * step + 1, step)})


def overlap_add(x: Node, axis: int) -> Node | None:
    """The sum of `x` along `axis` as a few shifted rows, if `x` is what undoes `_skewed`.

    A gradient has that form. Summed as it stands, each element would be found by a division.
    """

    def source(y: Node | None, name: str) -> tuple[Node, Op] | tuple[None, None]:
        op = None if y is None else x.trace.producer(y.var, name)
        if op is None or (name == "pad" and repeated_number(x.like(op.operands[1])) != 0):
            return None, None
        return x.like(op.operands[0]), op

    def pads_only(op: Op, at: int) -> bool:
        amounts = zip(op.attrs["low"], op.attrs["high"], op.attrs["interior"], strict=True)
        others = [each for other, each in enumerate(amounts) if other != at]
        return not op.attrs["low"][at] and not any(map(any, others))

    before, after = x.shape[:axis], x.shape[axis + 2 :]
    line, _ = source(x, "reshape")
    if line is None or line.shape != (*before, math.prod(x.shape[axis : axis + 2]), *after):
        return None
    shorter, end = source(line, "pad")
    if end and (not pads_only(end, axis) or end.attrs["interior"][axis]):
        return None
    grid, _ = source(shorter if end else line, "reshape")
    rows, margin = source(grid, "pad")
    if grid is None or rows is None or margin is None or grid.rank != x.rank or axis + 1 == x.rank:
        return None
    count, length, extent = grid.shape[axis], grid.shape[axis + 1], x.shape[axis + 1]
    shift, room = length - extent, margin.attrs["high"][axis + 1]
    is_skewed = grid.shape == (*before, count, length, *after) and pads_only(margin, axis + 1)
    most = _MOST_NARROW_SHIFTS if x.format.is_narrow else _MOST_SHIFTS
    if not is_skewed or not 0 < count <= most or not 0 < count * shift <= room:
        return None

    def shifted(row: int) -> Node:
        part = cut(rows, {axis: slice(row, row + 1)})
        part = reshape(part, (*before, rows.shape[axis + 1], *after)).astype(accumulator(x.format))
        amounts = row * shift, room - (row + 1) * shift, margin.attrs["interior"][axis + 1]
        return pad(part, 0, *([n * (at == axis) for at in range(part.rank)] for n in amounts))

    return functools.reduce(operator.add, map(shifted, range(count))).astype(x.format)
