"""Convolution and pooling of tensors with named axes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from accy.ir import AccyError, FormatLike, Number, Type, require
from accy.ir.graph_ops import identity
from accy.ir.scalar_ops import same_type
from accy.tensor import reductions
from accy.tensor.axes import Extents, integers, keywords, positions, union, without
from accy.tensor.convolution import Layouts, convolve
from accy.tensor.named import Tensor, as_tensor, named, plain
from accy.tensor.positional import Node, full, inverse, reshape, transpose
from accy.tensor.windows import Window, slide
from accy.tracing import step

Steps: TypeAlias = int | Mapping[str, int]
Margin: TypeAlias = int | tuple[int, int] | Literal["same"]
Margins: TypeAlias = Margin | Mapping[str, Margin]


@step
def conv(
    x: Tensor,
    kernel: Tensor,
    *axes: str,
    over: str | Sequence[str] = (),
    stride: Steps = 1,
    dilation: Steps = 1,
    padding: Margins = 0,
    accumulate: FormatLike | None = None,
) -> Tensor:
    """Slide `kernel` along `axes` of `x`, and sum the products there and along `over`.

    Other axes that both have are groups. The kernel's own axes take the place of `over`.
    """
    x, kernel = as_tensor(x), as_tensor(kernel)
    require(axes, "bad_arity", 'name the axes to slide along: conv(x, kernel, "row", "col")')
    summed = tuple(over) if isinstance(over, list | tuple) else (over,)
    for each in (x, kernel):
        positions(each.axis_names, (*axes, *summed))
    extents = union("conv", [without(x.axes, axes), without(kernel.axes, axes)])
    windows = _windows(x, {name: kernel.axes[name] for name in axes}, stride, dilation, padding)
    groups = [name for name in without(x.axes, (*axes, *summed)) if name in kernel.axes]
    batch, filters = without(x.axes, kernel.axis_names), without(kernel.axes, x.axis_names)
    names = list(x.axis_names)
    at = min(map(names.index, summed), default=len(names))
    names = [name for name in (*names[:at], *filters, *names[at:]) if name not in summed]

    space = [[name] for name in axes]
    of_x = [list(batch), *space, [*groups, *summed]]
    of_kernel = [*space, list(summed), [*groups, *filters]]
    of_result = [list(batch), *space, [*groups, *filters]]
    layouts = Layouts(
        _layout(x.axis_names, of_x),
        _layout(kernel.axis_names, of_kernel),
        _layout(names, of_result),
    )
    format = same_type(Type(x.format), Type(kernel.format)).format
    wide = reductions.accumulator(format, accumulate)
    a, b = _merged(x, of_x), _merged(kernel, of_kernel)
    if not wide.holds(format):
        a, b = a.astype(wide), b.astype(wide)
    count = math.prod(extents[name] for name in groups)
    extents |= {name: each.count(x.axes[name]) for name, each in windows.items()}
    if not count:
        return named(full(format, 0, [extents[name] for name in names]), names)
    sums = transpose(convolve(a, b, [*windows.values()], wide, layouts, count), layouts.result)
    order = [name for part in of_result for name in part]
    result = named(reshape(sums, [extents[name] for name in order]), order)
    return result.transpose(*names).astype(format)


@step
def max_pool(
    x: Tensor,
    axes: Extents | None = None,
    /,
    *,
    stride: Steps | None = None,
    dilation: Steps = 1,
    padding: Margins = 0,
    **sizes: int,
) -> Tensor:
    """The greatest element of each window: `max_pool(x, row=3, col=3, stride=2, padding=1)`."""
    x = as_tensor(x)
    fill = identity("maximum", x.format)
    slid = _slid(x, fill, keywords(axes, sizes), stride, dilation, padding)
    return named(reductions.extreme(slid, "maximum", range(len(x.shape), slid.rank)), x.axis_names)


@step
def avg_pool(
    x: Tensor,
    axes: Extents | None = None,
    /,
    *,
    stride: Steps | None = None,
    dilation: Steps = 1,
    padding: Margins = 0,
    **sizes: int,
) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    x = as_tensor(x)
    slid = _slid(x, 0, keywords(axes, sizes), stride, dilation, padding)
    return named(reductions.mean(slid, range(len(x.shape), slid.rank)), x.axis_names)


def _slid(
    x: Tensor, fill: Number, sizes: Extents, stride: Steps | None, dilation: Steps, padding: Margins
) -> Node:
    require(sizes, "bad_arity", "give the size of the window along each axis: row=2, col=2")
    positions(x.axis_names, sizes)
    if stride is None or isinstance(stride, Mapping):
        stride = {**sizes, **(stride or {})}
    windows = _windows(x, sizes, stride, dilation, padding)
    return slide(plain(x), fill, [windows.get(name, Window()) for name in x.axis_names])


def _windows(
    x: Tensor, sizes: Extents, stride: Steps, dilation: Steps, padding: Margins
) -> dict[str, Window]:
    def along(option: Any, name: str, default: int) -> Any:
        if not isinstance(option, Mapping):
            return option
        positions(list(sizes), option)
        return option.get(name, default)

    windows = {}
    for name, size in sizes.items():
        numbers = size, along(stride, name, 1), along(dilation, name, 1)
        for what, number in zip(("size", "stride", "dilation"), numbers, strict=True):
            (number,) = integers([number], f"a window's {what}")
            require(number > 0, "bad_attribute", f"the {what} along {name!r} must be at least 1")
        window = _padded(Window(*map(int, numbers)), along(padding, name, 0), x.axes[name])
        if not window.count(x.axes[name]):
            raise AccyError(
                "extent_mismatch",
                f"a window spans {window.span} along {name!r}, which has extent {x.axes[name]}. "
                "Give more padding, or a smaller window.",
            )
        windows[name] = window
    return windows


def _padded(window: Window, margin: Margin, extent: int) -> Window:
    """With "same" there is a window for each stride, and any odd element of padding comes last."""
    if isinstance(margin, str) and margin == "same":
        both = max((extent - 1) // window.stride * window.stride + window.span - extent, 0)
        return replace(window, low=both // 2, high=both - both // 2)
    pair = margin if isinstance(margin, list | tuple) else (margin, margin)
    if isinstance(margin, str) or len(pair) != 2:
        raise AccyError("bad_shape", f'padding is a number, (low, high) or "same", not {margin!r}')
    low, high = integers(pair, "padding")
    require(min(low, high) >= 0, "bad_attribute", "padding cannot be negative. Slice instead.")
    return replace(window, low=low, high=high)


def _layout(names: Sequence[str], parts: Sequence[Sequence[str]]) -> list[int]:
    """Where each of `parts` comes in the order of `names`. An empty one comes first."""
    return inverse(inverse([max(map(names.index, part), default=-1) for part in parts]))


def _merged(x: Tensor, parts: Sequence[Sequence[str]]) -> Node:
    """`x` with one axis for each of `parts`."""
    ordered = plain(x.transpose(*(name for part in parts for name in part)))
    return reshape(ordered, [math.prod(x.axes[name] for name in part) for part in parts])
