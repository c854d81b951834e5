"""Views and in-place writes, as functions of a storage's latest value.

Every view op only chooses sizes, strides and an offset. So one way to read and one way to write
serve them all, and every alias sees a write.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from accy.interop.lowerings.elementwise import bitcast
from accy.ir import Format, Number, Type, i1, u8
from accy.tensor import positional
from accy.tensor.indexing import counter, gather, scatter
from accy.tensor.positional import Ints, Node, broadcast, cut, full, inverse, iota, transpose
from accy.tensor.windows import pad
from accy.tracing.elementwise import select


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Any) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def axes(self) -> list[int]:
        """The axes that move through the storage, from the slowest to the fastest."""
        moving = [axis for axis, n in enumerate(self.shape) if n > 1 and self.strides[axis]]
        return sorted(moving, key=lambda axis: -self.strides[axis])

    def runs(self) -> list[tuple[int, int, int]] | None:
        """The size, stride and span of those axes, merged where they can be.

        There are none if the axes overlap or interleave, as in `unfold`.
        """
        runs: list[tuple[int, int, int]] = []
        span = 1
        for axis in reversed(self.axes()):
            size, stride = self.shape[axis], self.strides[axis]
            if stride < span:
                return None
            span += (size - 1) * stride
            if runs and stride == runs[-1][0] * runs[-1][1]:
                inner_size, stride, _ = runs.pop()
                size *= inner_size
            runs.append((size, stride, span))
        return runs[::-1]

    def is_one_to_one(self) -> bool:
        return self.runs() is not None and len(self.axes()) == sum(n > 1 for n in self.shape)

    def positions(self, length: int) -> Node:
        format = counter(length)
        steps = (iota(format, self.shape, axis) * self.strides[axis] for axis in self.axes())
        return sum(steps, full(format, self.offset, self.shape))


@dataclass
class Storage:
    """`value` is what the elements at `layout` hold. Any others are uninitialised."""

    layout: Layout
    value: Node

    def read(self, layout: Layout, format: Format, nbytes: int) -> Node:
        if 0 in layout.shape:
            return full(format, 0, layout.shape)
        if layout == self.layout and format is self.value.format:
            return self.value
        return _view(self._flat(format, nbytes), layout)

    def write(self, layout: Layout, value: Node, nbytes: int) -> None:
        if 0 in layout.shape:
            return
        length = nbytes // value.format.nbytes
        is_same = layout == self.layout and value.format is self.value.format
        if not (is_same or (value.type.size == length and layout.is_one_to_one())):
            is_written = _embed(full(i1, True, layout.shape), layout, length, False)
            old = self._flat(value.format, nbytes)
            value = select(is_written, _embed(value, layout, length, 0), old)
            layout = Layout((length,), (1,), 0)
        self.layout, self.value = layout, value

    def _flat(self, format: Format, nbytes: int) -> Node:
        own = self.value.format
        flat = _embed(self.value, self.layout, nbytes // own.nbytes, 0)
        if format is own:
            return flat
        flat, to = flat.astype(u8) if own is i1 else flat, u8 if format is i1 else format
        length = nbytes // to.nbytes
        if to.nbytes > own.nbytes:
            parts = to.nbytes // own.nbytes
            flat = _reshape(cut(flat, {0: slice(length * parts)}), (length, parts))
        shape = (*flat.shape, own.nbytes // to.nbytes) if to.nbytes < own.nbytes else (length,)
        flat = bitcast(flat, Type(to, shape))
        return _reshape(flat, (flat.type.size,)).astype(format)


def _reshape(x: Node, shape: Ints) -> Node:
    """A reshape that replaces an earlier one, so that a trip through the storage leaves no op."""
    maker = x.trace.producers.get(x.var)
    source = x.like(maker.operands[0]) if maker and maker.name == "reshape" else x
    return positional.reshape(source, shape)


def _pad_last(x: Node, fill: Number, low: int, length: int, gap: int = 0) -> Node:
    """`x` with its last axis spread by `gap`, moved by `low`, and padded or cut to `length`."""
    high = length - low - x.shape[-1] - (x.shape[-1] - 1) * gap
    zeros = [0] * (x.rank - 1)
    return pad(x, fill, [*zeros, low], [*zeros, high], [*zeros, gap])


def _view(flat: Node, layout: Layout) -> Node:
    runs = layout.runs()
    if runs is None:
        return gather(flat, layout.positions(flat.shape[0]))
    x, offset = flat, layout.offset
    *outer, (_, stride, span) = runs or [(1, 1, 1)]
    for count, step, whole in outer:
        inner_span = whole - (count - 1) * step
        if x.shape[-1] % step or offset % step + inner_span > step:
            x, offset = _pad_last(x, 0, -offset, count * step), 0
        x = _reshape(x, (*x.shape[:-1], x.shape[-1] // step, step))
        first, offset = divmod(offset, step)
        x = cut(x, {x.rank - 2: slice(first, first + count)})
    x = cut(x, {x.rank - 1: slice(offset, offset + span, stride)})
    axes = layout.axes()
    x = transpose(_reshape(x, [layout.shape[axis] for axis in axes]), inverse(axes))
    stored = [size if axis in axes else 1 for axis, size in enumerate(layout.shape)]
    return broadcast(_reshape(x, stored), layout.shape)


def _embed(value: Node, layout: Layout, length: int, fill: Number) -> Node:
    """A flat storage that holds `value` at `layout`, and `fill` elsewhere."""
    if not value.type.size:
        return full(value.format, fill, (length,))
    if not layout.is_one_to_one():
        return scatter(full(value.format, fill, (length,)), layout.positions(length), value)
    axes, runs = layout.axes(), layout.runs() or [(1, 1, 1)]
    x = _reshape(value, [layout.shape[axis] for axis in sorted(axes)])
    x = _reshape(transpose(x, inverse(inverse(axes))), [size for size, _, _ in runs])
    x = _pad_last(x, fill, 0, runs[-1][2], runs[-1][1] - 1)
    for _, stride, _ in reversed(runs[:-1]):
        x = _pad_last(x, fill, 0, stride)
        x = _reshape(x, (*x.shape[:-2], math.prod(x.shape[-2:])))
    return _pad_last(x, fill, layout.offset, length)
