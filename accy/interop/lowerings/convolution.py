"""Convolutions whose operands and result may each have a different format, and their transposes."""

import math

from accy.interop.lowerings.elementwise import convert
from accy.interop.lowerings.matmul import factors
from accy.ir import Format, i1, i64
from accy.tensor import convolution
from accy.tensor.convolution import Layouts
from accy.tensor.indexing import gather
from accy.tensor.positional import (
    Ints,
    Node,
    broadcast,
    concatenate,
    cut,
    expand,
    full,
    inverse,
    iota,
    reshape,
    reverse,
)
from accy.tensor.reductions import total
from accy.tensor.windows import Window
from accy.tracing.elementwise import select

_MOST_PHASES = 16


def convolve(
    x: Node,
    kernel: Node,
    windows: list[Window],
    to: Format,
    layouts: Layouts,
    by_feature: int,
    by_batch: int = 1,
) -> Node:
    """The axes and the groups are those of `accy.tensor.convolution.convolve`."""
    x, kernel, accumulate = factors(x, kernel, to)
    spreads = math.prod(window.spread for window in windows)
    is_transposed = 1 < spreads <= _MOST_PHASES and all(window.stride == 1 for window in windows)
    if is_transposed and by_batch == 1 and x.type.size and kernel.type.size:
        sizes = [window.count(n) for window, n in zip(windows, x.shape[1:], strict=False)]
        if all(sizes):
            return convert(_spread(x, kernel, windows, accumulate, layouts, by_feature, sizes), to)
    sums = convolution.convolve(x, kernel, windows, accumulate, layouts, by_feature, by_batch)
    return convert(sums, to)


def _spread(
    x: Node,
    kernel: Node,
    windows: list[Window],
    to: Format,
    layouts: Layouts,
    groups: int,
    sizes: Ints,
) -> Node:
    """A convolution of an input with zeros between its elements, that does not multiply them.

    Their products are zero, or NaN if the kernel is not finite, so one of each is added instead.
    """
    forward = [
        Window(each.size, each.spread, each.dilation, low=each.span - 1 - each.low)
        for each in windows
    ]
    flipped = reverse(kernel, range(len(windows)))
    sums = convolve_transposed(x, flipped, forward, to, layouts, groups, sizes)
    if not to.is_float:
        return sums
    products = total(kernel.astype(to) * 0, [len(windows)])
    shape = (*(window.spread for window in windows), *products.shape)
    is_skipped = full(i1, False, shape)
    for axis, window in enumerate(windows):
        phase, tap = (iota(i64, shape, at) for at in (axis, len(windows) + axis))
        is_skipped |= (
            phase + tap * window.dilation + -window.low % window.spread
        ) % window.spread != 0
    taps = range(len(windows), 2 * len(windows))
    skipped = total(select(is_skipped, broadcast(products, shape), 0), taps)
    phases = [iota(i64, sizes, axis) % window.spread for axis, window in enumerate(windows)]
    return sums + expand(
        gather(skipped, phases, range(len(windows))), sums.shape, layouts.result[1:]
    )


def convolve_transposed(
    x: Node,
    kernel: Node,
    windows: list[Window],
    to: Format,
    layouts: Layouts,
    groups: int,
    sizes: Ints,
) -> Node:
    """The gradient of the input of a convolution with `windows`, whose spatial `sizes` are given.

    The layouts are those of `convolve`. Positions that are equal modulo the stride use the same
    taps, so each such set is a plain convolution, and no zeros are put between the elements of `x`.
    """
    counts = [-(-size // window.stride) for size, window in zip(sizes, windows, strict=True)]

    def phases(kernel: Node, chosen: list[Window]) -> Node:
        if (at := len(chosen)) == len(windows):
            if not kernel.type.size:
                ends = x.shape[0], *counts, kernel.shape[-1]
                return full(to, 0, [ends[axis] for axis in inverse(layouts.result)])
            return convolve(x, kernel, chosen, to, layouts, groups)
        window, axis, parts = windows[at], layouts.result[at + 1], []
        common = math.gcd(window.stride, window.dilation)
        for phase in range(window.stride):
            reach = [phase + window.low - tap * window.dilation for tap in range(window.size)]
            taps = [tap for tap in range(window.size) if reach[tap] % window.stride == 0]
            if taps:
                picked = slice(taps[-1], None, -(window.stride // common))
                first, step = reach[taps[-1]] // window.stride, window.dilation // common
                high = first + counts[at] + (len(taps) - 1) * step - x.shape[at + 1]
                own = Window(len(taps), dilation=step, low=-first, high=high)
            else:
                picked, own = slice(0), Window()
            part = phases(cut(kernel, {at: picked}), [*chosen, own])
            parts.append(reshape(part, (*part.shape[: axis + 1], 1, *part.shape[axis + 1 :])))
        shape = (*part.shape[:axis], counts[at] * window.stride, *part.shape[axis + 1 :])
        return cut(reshape(concatenate(parts, axis + 1), shape), {axis: slice(sizes[at])})

    return phases(kernel, [])
