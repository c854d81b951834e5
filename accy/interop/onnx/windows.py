"""Recognising sliding windows, which are chains of views in the IR, as `Conv` and `MaxPool`.

Nothing is assumed of how the views were built. The position that each element comes from is
computed, and must be a sum of multiples of the element's own indices.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accy.interop.onnx.native import native
from accy.ir import Array, Op, Type, other_axes
from accy.tensor.positional import Ints, Node, cut, inverse, reshape, transpose

_VIEWS = "broadcast", "reshape", "slice", "transpose"
# The positions of this many elements take a few seconds, and some hundred megabytes.
_MOST_ELEMENTS = 2**23
_MOST_SPATIAL = 3


class _Run(NamedTuple):
    """An axis of the view: `length` elements, a `step` apart along an `axis` of the source."""

    axis: int
    length: int
    step: int


@dataclass(frozen=True)
class Windows:
    """A view of `source` from `corner`. The `outer` runs count windows; the `inner` are in one."""

    source: Node
    corner: Sequence[int]
    outer: Sequence[_Run]
    inner: Sequence[_Run]

    @property
    def spatial(self) -> list[int]:
        return sorted({run.axis for run in self.outer} & {run.axis for run in self.inner})

    def alone(self, runs: Sequence[_Run]) -> list[_Run]:
        return [run for run in runs if run.axis not in self.spatial]

    def sliding(self, runs: Sequence[_Run]) -> list[_Run]:
        return sorted(run for run in runs if run.axis in self.spatial)

    def image(self) -> Node:
        """The elements that the windows span, as [batch, channel, *space]."""
        batch, channels = self.alone(self.outer), self.alone(self.inner)
        steps = {run.axis: run.step for run in (*batch, *channels)}
        spans = {}
        for axis, start in enumerate(self.corner):
            runs = (run for run in (*self.outer, *self.inner) if run.axis == axis)
            last = start + sum((run.length - 1) * run.step for run in runs)
            spans[axis] = slice(start, last + 1, steps.get(axis, 1))
        x, order = cut(self.source, spans), [*steps, *self.spatial]
        space = [x.shape[axis] for axis in self.spatial]
        x = transpose(x, [*other_axes(x.rank, order), *order])
        return reshape(x, [_size(batch), _size(channels), *space])

    def attributes(self) -> dict[str, tuple[int, ...]]:
        outer, inner = self.sliding(self.outer), self.sliding(self.inner)
        return {
            "dilations": tuple(run.step for run in inner),
            "kernel_shape": tuple(run.length for run in inner),
            "strides": tuple(run.step for run in outer),
        }

    def shape(self, channels: int) -> tuple[int, ...]:
        return _size(self.alone(self.outer)), channels, *_counts(self.sliding(self.outer))

    def as_matrix(self, result: Node) -> Node:
        """From [batch, channel, *space] to [window, channel], with windows in the view's order."""
        runs = [*self.alone(self.outer), None, *self.sliding(self.outer)]
        split = reshape(result, [run.length if run else result.shape[1] for run in runs])
        ordered = transpose(split, [runs.index(run) for run in (*self.outer, None)])
        return reshape(ordered, [_size(self.outer), result.shape[1]])


def convolution(windows: Windows, kernel: Node) -> Node:
    """The matmul of the windows, as rows, with the matrix `kernel`."""
    filters, inner = kernel.shape[1], windows.inner
    channels, sliding = windows.alone(inner), windows.sliding(inner)
    kernel = reshape(kernel, [*_counts(inner), filters])
    kernel = transpose(kernel, [len(inner), *map(inner.index, (*channels, *sliding))])
    kernel = reshape(kernel, [filters, _size(channels), *_counts(sliding)])
    type, image = Type(kernel.format, windows.shape(filters)), windows.image().astype(kernel.format)
    return windows.as_matrix(native("Conv", type, image, kernel, **windows.attributes()))


def max_pool(windows: Windows, image: Node) -> Node:
    """The maximum of each window of `image`, for each channel."""
    type = Type(image.format, windows.shape(image.shape[1]))
    return windows.as_matrix(native("MaxPool", type, image, **windows.attributes()))


def find(x: Node, inner: Ints) -> Windows | None:
    """`x` as overlapping windows, if its `inner` axes run within one and the others count them."""
    views = list(_views(x))
    if not {"broadcast", "slice"} <= {op.name for op in views} or x.type.size > _MOST_ELEMENTS:
        return None
    outer = other_axes(x.rank, inner)
    positions = np.arange(x.type.size).reshape(x.shape).transpose([*outer, *inner])
    positions = positions.reshape(math.prod(x.shape[axis] for axis in outer), -1)
    found = None
    for op in views:  # The source that is furthest back leaves the fewest views to copy.
        positions = _in_operand(op, positions)
        found = _fitted(x.like(op.operands[0]), positions) or found
    return found


def _views(x: Node) -> Iterator[Op]:
    var = x.var
    while (op := x.trace.producer(var, *_VIEWS)) and op.operands[0].shape:
        yield op
        var = op.operands[0]


def _in_operand(op: Op, positions: Array) -> Array:
    """Where the view's elements at `positions` are in its operand. Both count in C order."""
    if op.name == "reshape":
        return positions
    indices = np.unravel_index(positions, op.result.shape)
    if op.name == "slice":
        spans = zip(op.attrs["starts"], indices, op.attrs["steps"], strict=True)
        moved = [start + index * step for start, index, step in spans]
    else:
        axes = op.attrs["axes"] if op.name == "broadcast" else inverse(op.attrs["order"])
        moved = [indices[axis] for axis in axes]
    return np.asarray(np.ravel_multi_index(moved, op.operands[0].shape))


def _fitted(source: Node, positions: Array) -> Windows | None:
    """`positions` has a row for each window."""
    outer, inner = (_runs(line, source.shape) for line in (positions[:, 0], positions[0]))
    if outer is None or inner is None:
        return None
    corner = [int(at) for at in np.unravel_index(positions[0, 0], source.shape)]
    windows = Windows(source, corner, outer, inner)
    if not 0 < len(windows.spatial) <= _MOST_SPATIAL:
        return None
    last, expected = list(corner), positions[0, 0]
    for run in (*outer, *inner):
        last[run.axis] += (run.length - 1) * run.step
        stride = run.step * math.prod(source.shape[run.axis + 1 :])
        expected = np.add.outer(expected, np.arange(run.length) * stride)
    is_inside = all(at < extent for at, extent in zip(last, source.shape, strict=True))
    return windows if is_inside and np.array_equal(expected.ravel(), positions.ravel()) else None


def _runs(line: Array, shape: Ints) -> list[_Run] | None:
    """The nested loops, outermost first, that `line` suggests. Each has its own axis."""
    runs: list[_Run] = []
    while line.size > 1:
        moves = np.diff(np.unravel_index(line, shape))
        axis, is_single = int(moves[:, 0].argmax()), np.count_nonzero(moves[:, 0]) == 1
        if not is_single or moves[axis, 0] <= 0 or any(run.axis == axis for run in runs):
            return None
        turns = np.flatnonzero((moves != moves[:, :1]).any(axis=0))
        count = int(turns[0]) + 1 if turns.size else line.size
        runs.insert(0, _Run(axis, count, int(moves[axis, 0])))
        line = line[::count]
    return runs


def _counts(runs: Sequence[_Run]) -> list[int]:
    return [run.length for run in runs]


def _size(runs: Sequence[_Run]) -> int:
    return math.prod(_counts(runs))
