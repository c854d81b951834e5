"""Average and max pooling over the last `rank` axes, with fixed or adaptive windows."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from accy.interop.lowerings.gradients import vjp
from accy.interop.pytorch.dtypes import widen
from accy.interop.pytorch.rules.table import Call, Rule, per_axis
from accy.ir import Array, Number, other_axes
from accy.ir.graph_ops import identity
from accy.tensor.indexing import counter, gather, positions_along, scatter
from accy.tensor.positional import (
    Ints,
    Node,
    broadcast,
    constant,
    full,
    inverse,
    iota,
    reshape,
    transpose,
)
from accy.tensor.reductions import extreme, total
from accy.tensor.windows import Window, pad, slide
from accy.tracing.elementwise import div, select

# From a tensor and a value for padding to its windows, laid out as `slide` gives them.
Slider: TypeAlias = Callable[[Node, Number], Node]


def _windows(sizes: Ints, counts: Ints, *options: Any) -> list[Window]:
    """`counts` are PyTorch's output sizes, which already reflect `ceil_mode`."""
    kernel, stride, padding, dilation = options
    columns = (per_axis(each, len(sizes)) for each in (kernel, stride or kernel, padding, dilation))
    return [
        Window(size, step, gap, low=low, high=(count - 1) * step + (size - 1) * gap + 1 - n - low)
        for n, count, size, step, low, gap in zip(sizes, counts, *columns, strict=True)
    ]


def _fixed(windows: list[Window]) -> Slider:
    return lambda x, fill: slide(x, fill, [*[Window()] * (x.rank - len(windows)), *windows])


def _adaptive_bounds(size: int, count: int) -> tuple[Array, Array]:
    return np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)


def _adaptive(sizes: Ints, counts: Ints) -> Slider:
    def slider(x: Node, fill: Number) -> Node:
        for axis, (size, count) in enumerate(zip(sizes, counts, strict=True), x.rank - len(sizes)):
            starts, ends = _adaptive_bounds(size, count)
            places = starts[:, None] + np.arange((ends - starts).max())
            # A window that is shorter than the longest is filled from one padded element.
            zeros, high = [0] * x.rank, [int(at == axis) for at in range(x.rank)]
            indices = constant(np.where(places < ends[:, None], places, size))
            picked = gather(pad(x, fill, zeros, high, zeros), indices, axis)
            x = transpose(picked, inverse([axis, x.rank, *other_axes(x.rank, [axis])]))
        return x

    if all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        return _fixed([Window(n // m, n // m) for n, m in zip(sizes, counts, strict=True)])
    return slider


def _average(x: Node, slider: Slider, lengths: list[Array], divisor: int | None = None) -> Node:
    """`lengths` are the numbers of elements that count in each window, along each axis."""
    windows = slider(x, 0)
    sums = total(windows, range(x.rank, windows.rank))
    counts = np.array(divisor) if divisor else functools.reduce(np.multiply.outer, lengths)
    return div(sums, broadcast(constant(counts.astype(x.format.dtype)), sums.shape))


def _avg_pool(rank: int, shape: Ints, x: Node, *options: Any) -> Node:
    kernel, stride, padding, _, counts_padding, divisor = options
    windows = _windows(x.shape[-rank:], shape[-rank:], kernel, stride, padding, 1)
    lengths = []
    for size, count, window in zip(x.shape[-rank:], shape[-rank:], windows, strict=True):
        starts = np.arange(count) * window.stride - window.low
        edge = window.low if counts_padding else 0
        lengths.append(np.minimum(starts + window.size, size + edge) - np.maximum(starts, -edge))
    return _average(x, _fixed(windows), lengths, divisor)


def _adaptive_avg_pool(rank: int, shape: Ints, x: Node, *output_size: Any) -> Node:
    sizes, counts = x.shape[-rank:], shape[-rank:]
    lengths = [ends - starts for starts, ends in map(_adaptive_bounds, sizes, counts)]
    return _average(x, _adaptive(sizes, counts), lengths)


def _forward(pool: Callable[..., Node], rank: int, call: Call, x: Node, *options: Any) -> Node:
    return pool(rank, call.shape, widen(x), *options)


def _backward(pool: Callable[..., Node], rank: int, call: Call, grad: Node, *args: Any) -> Node:
    x, *options = args
    return vjp(lambda x: pool(rank, grad.shape, x, *options), widen(x), widen(grad))


def _maximum(x: Node, rank: int, slider: Slider) -> tuple[Node, Node]:
    """The index, within its plane, is that of the last NaN or else of the first maximum."""
    plane = math.prod(x.shape[-rank:])
    positions = reshape(iota(counter(plane), [plane]), x.shape[-rank:])
    values = slider(x, identity("maximum", x.format))
    places = broadcast(slider(positions, plane), values.shape)
    within = range(x.rank, values.rank)
    best = extreme(values, "maximum", within)
    is_best = values == broadcast(reshape(best, (*best.shape, *[1] * len(within))), values.shape)
    first = extreme(select(is_best, places, plane), "minimum", within)
    last_nan = extreme(select(values != values, places, -1), "maximum", within)
    return best, select(last_nan < 0, first, last_nan)


def _max_pool(rank: int, call: Call, x: Node, *options: Any) -> tuple[Node, Node]:
    return _maximum(x, rank, _fixed(_windows(x.shape[-rank:], call.shape[-rank:], *options[:4])))


def _adaptive_max_pool(rank: int, call: Call, x: Node, output_size: Any) -> tuple[Node, Node]:
    return _maximum(x, rank, _adaptive(x.shape[-rank:], call.shape[-rank:]))


def _max_pool_backward(rank: int, call: Call, grad: Node, x: Node, *options: Any) -> Node:
    grad, indices, outer = widen(grad), options[-1], x.shape[:-rank]
    planes = [positions_along(grad.shape, axis) for axis in range(len(outer))]
    zeros = full(grad.format, 0, (*outer, math.prod(x.shape[-rank:])))
    return reshape(scatter(zeros, [*planes, indices], grad, range(zeros.rank), "add"), x.shape)


_BY_RANK: dict[str, Callable[[int], Rule]] = {
    "_adaptive_avg_pool{}d": lambda rank: partial(_forward, _adaptive_avg_pool, rank),
    "_adaptive_avg_pool{}d_backward": lambda rank: partial(_backward, _adaptive_avg_pool, rank),
    "adaptive_max_pool{}d": lambda rank: partial(_adaptive_max_pool, rank),
    "adaptive_max_pool{}d_backward": lambda rank: partial(_max_pool_backward, rank),
    "avg_pool{}d": lambda rank: partial(_forward, _avg_pool, rank),
    "avg_pool{}d_backward": lambda rank: partial(_backward, _avg_pool, rank),
    "max_pool{}d_with_indices": lambda rank: partial(_max_pool, rank),
    "max_pool{}d_with_indices_backward": lambda rank: partial(_max_pool_backward, rank),
}
RULES = {name.format(rank): rule(rank) for name, rule in _BY_RANK.items() for rank in (2, 3)}
