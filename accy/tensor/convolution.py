"""Convolution, as one matmul of all the windows with the kernel, batched over the groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from accy.ir import Format
from accy.tensor.positional import Ints, Node, expand, inverse, move_axis, reshape, transpose
from accy.tensor.reductions import product
from accy.tensor.windows import Window, slide, surround


@dataclass(frozen=True)
class Layouts:
    """Where in memory's order each axis of a convolution's image, kernel and result is.

    The axes are listed as `convolve` has them. The matmul's rows, columns and terms follow these
    orders, so that it reads and writes along memory.
    """

    image: Ints
    kernel: Ints
    result: Ints


def convolve(
    x: Node,
    kernel: Node,
    windows: Sequence[Window],
    accumulate: Format,
    layouts: Layouts,
    by_feature: int = 1,
    by_batch: int = 1,
) -> Node:
    """`x` is [batch, *space, feature] and `kernel` is [*space, feature, filter].

    The result is [batch, *space, filter], with those axes moved to where `layouts` has them.
    The groups divide the features into `by_feature` parts, or the batch into `by_batch` parts.
    """
    rank, (*sizes, features, filters) = x.rank, kernel.shape
    each, stored = [Window(), *windows, Window()], inverse(layouts.image)
    padded = transpose(
        surround(transpose(x, stored), 0, [each[at] for at in stored]), layouts.image
    )
    slid = slide(padded, 0, [window.bare for window in each])
    groups, batch, counts = by_batch * by_feature, x.shape[0] // by_batch, slid.shape[1 : rank - 1]
    if by_batch > 1:
        slid = reshape(slid, (groups, batch, *counts, features, *sizes))
    else:
        slid = move_axis(reshape(slid, (batch, *counts, groups, features, *sizes)), rank - 1, 0)
    pixels, terms = inverse(layouts.result[:-1]), inverse(layouts.kernel[:-1])
    slid = move_axis(slid, rank, slid.rank - 1)
    slid = transpose(slid, [0, *(1 + at for at in pixels), *(rank + at for at in terms)])
    kernel = reshape(kernel, (*sizes, features, groups, filters // groups))
    kernel = transpose(kernel, [rank - 1, *terms, rank])
    in_windows, in_kernel = range(rank, slid.rank), range(1, rank)

    if layouts.result[-1] == rank - 1 or filters == groups:
        sums = product(slid, kernel, (in_windows, in_kernel), ([0], [0]), accumulate)
    elif layouts.result[0] == 0 and all(window == Window() for window in windows):
        # Each image is a plain matrix already.
        kernels = expand(kernel, (groups, batch, *kernel.shape[1:]), [0, *range(2, rank + 2)])
        summed = range(2, rank + 1), in_windows
        sums = product(kernels, slid, summed, ([0, 1], [0, 1]), accumulate)
        sums = move_axis(sums, 2, rank)
    else:
        sums = product(kernel, slid, (in_kernel, in_windows), ([0], [0]), accumulate)
        sums = move_axis(sums, 1, rank)
    sums = transpose(sums, [*(1 + at for at in inverse(pixels)), 0, rank])
    return transpose(reshape(sums, (batch, *counts, filters)), inverse(layouts.result))
