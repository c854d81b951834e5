"""Convolutions whose operands and result may each have a different format, and their transposes."""

import math

from accy.interop.lowerings.elementwise import convert
from accy.interop.lowerings.matmul import factors
from accy.ir import Format
from accy.tensor import convolution
from accy.tensor.convolution import Layouts
from accy.tensor.positional import Ints, Node, concatenate, cut, full, reshape
from accy.tensor.windows import Window


def convolve(
    x: Node, kernel: Node, windows: list[Window], to: Format, layouts: Layouts, *groups: int
) -> Node:
    """The axes and the groups are those of `accy.tensor.convolution.convolve`."""
    x, kernel, accumulate = factors(x, kernel, to)
    return convert(convolution.convolve(x, kernel, windows, accumulate, layouts, *groups), to)


def convolve_transposed(
    x: Node, kernel: Node, windows: list[Window], to: Format, layouts: Layouts, groups: int, sizes: Ints
) -> Node:
    """The gradient of the input of a convolution with `windows`, whose spatial `sizes` are given.

    The layouts are those of `convolve`. Positions that are equal modulo the stride use the same
    taps, so each such set is a plain convolution, and no zeros are put between the elements of `x`.
    """
    counts = [-(-size // window.stride) for size, window in zip(sizes, windows, strict=True)]

    def phases(kernel: Node, chosen: list[Window]) -> Node:
        if (at := len(chosen)) == len(windows):
            if not kernel.type.size:
                return full(to, 0, (x.shape[0], *counts, kernel.shape[-1]))
            return convolve(x, kernel, chosen, to, layouts, groups)
        window, parts = windows[at], []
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
            parts.append(reshape(part, (*part.shape[: at + 2], 1, *part.shape[at + 2 :])))
        shape = (*part.shape[: at + 1], counts[at] * window.stride, *part.shape[at + 2 :])
        return cut(reshape(concatenate(parts, at + 2), shape), {at + 1: slice(sizes[at])})

    return phases(kernel, [])
