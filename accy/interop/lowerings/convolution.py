"""Convolution, as one matmul of all the windows with the kernel, batched over the groups."""

import math

from accy.interop.lowerings.matmul import contract
from accy.interop.lowerings.windows import Window, slide
from accy.ir import Format
from accy.tensor.positional import Ints, Node, concatenate, cut, full, move_axis, reshape


def convolve(
    x: Node, kernel: Node, windows: list[Window], to: Format, by_feature: int, by_batch: int = 1
) -> Node:
    """`x` is [batch, *space, feature], like the result, and `kernel` is [*space, feature, filter].

    The groups divide the features into `by_feature` parts, or the batch into `by_batch` parts.
    """
    features, filters = kernel.shape[-2:]
    slid = slide(x, 0, [Window(), *windows, Window()])
    groups, batch = by_batch * by_feature, x.shape[0] // by_batch
    counts, within = slid.shape[1 : x.rank - 1], slid.shape[x.rank :]
    if by_batch > 1:
        slid, group_axis = reshape(slid, (groups, batch, *counts, features, *within)), 0
    else:
        slid, group_axis = reshape(slid, (batch, *counts, groups, features, *within)), x.rank - 1
    kernel = reshape(kernel, (*within, features, groups, filters // groups))
    summed = [*range(x.rank + 1, slid.rank), x.rank], range(len(within) + 1)
    sums = contract(slid, kernel, summed, ([group_axis], [len(within) + 1]), to)
    return reshape(move_axis(sums, 0, x.rank - 1), (batch, *counts, filters))


def convolve_transposed(
    x: Node, kernel: Node, windows: list[Window], to: Format, groups: int, sizes: Ints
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
            return convolve(x, kernel, chosen, to, groups)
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
