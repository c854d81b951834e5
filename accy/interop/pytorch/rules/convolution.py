"""Convolutions in any number of dimensions, plain and transposed, with their gradients."""

from typing import Any

from accy.interop.lowerings.convolution import convolve, convolve_transposed
from accy.interop.pytorch.dtypes import cast, opmath, unsupported, widen
from accy.interop.pytorch.rules.table import Call, Rule, per_axis
from accy.ir import other_axes
from accy.tensor.convolution import Layouts
from accy.tensor.positional import Ints, Node, cut, expand, full, move_axis, reshape, transpose
from accy.tensor.reductions import total
from accy.tensor.windows import Window


def _windows(weight: Node, stride: Ints, padding: Ints, dilation: Ints) -> list[Window]:
    columns = (per_axis(each, weight.rank - 2) for each in (stride, dilation, padding))
    rows = zip(weight.shape[2:], *columns, strict=True)
    return [Window(size, step, gap, low=edge, high=edge) for size, step, gap, edge in rows]


def _channels_last(x: Node) -> Node:
    return move_axis(x, 1, x.rank - 1)


def _layouts(rank: int, batch: int = 0) -> Layouts:
    """Features come before space. The batch is axis `batch` of the image and the result."""
    space = range(2, rank)
    image = [batch, *space, 1 - batch]
    return Layouts(image, kernel=[*space, 1, 0], result=image)


def _forward(x: Node, weight: Node, windows: list[Window], groups: int) -> Node:
    kernel = transpose(weight, [*range(2, weight.rank), 1, 0])
    to, layouts = opmath(x.format), _layouts(x.rank)
    return convolve(_channels_last(x), kernel, windows, to, layouts, groups)


def _transposed(x: Node, weight: Node, windows: list[Window], groups: int, shape: Ints) -> Node:
    inputs, outputs, *sizes = weight.shape
    grouped = reshape(weight, (groups, inputs // groups, outputs, *sizes))
    kernel = transpose(grouped, [*range(3, grouped.rank), 1, 0, 2])
    kernel = reshape(kernel, (*sizes, inputs // groups, groups * outputs))
    to, layouts = opmath(x.format), _layouts(x.rank)
    return convolve_transposed(_channels_last(x), kernel, windows, to, layouts, groups, shape[2:])


def _weight_gradient(x: Node, grad: Node, windows: list[Window], groups: int) -> Node:
    """A convolution of `x` with `grad`, in which the batch and the channels change roles."""
    if not grad.type.size or not x.type.size:
        sizes = [window.size for window in windows]
        return full(x.format, 0, (grad.shape[1], x.shape[1] // groups, *sizes))
    swapped = []
    for size, count, each in zip(x.shape[2:], grad.shape[2:], windows, strict=True):
        high = (each.size - 1) * each.dilation + (count - 1) * each.stride + 1 - size - each.low
        swapped.append(Window(count, each.dilation, each.stride, low=each.low, high=high))
    kernel = transpose(grad, [*range(2, x.rank), 0, 1])
    to, layouts = opmath(x.format), _layouts(x.rank, batch=1)
    return convolve(move_axis(x, 0, x.rank - 1), kernel, swapped, to, layouts, 1, groups)


def _convolution(call: Call, x: Node, weight: Node, bias: Node | None, *options: Any) -> Node:
    stride, padding, dilation, is_transposed, _, groups = options
    if x.format is not weight.format:
        raise unsupported(f"the input is {x.format}, but the weight is {weight.format}")
    windows = _windows(weight, stride, padding, dilation)
    if is_transposed:
        y = _transposed(x, weight, windows, groups, call.shape)
    else:
        y = _forward(x, weight, windows, groups)
    return y if bias is None else y + expand(cast(bias, y.format), y.shape, [1])


def _backward(call: Call, grad: Node, x: Node, weight: Node, *options: Any) -> list[Node]:
    _, stride, padding, dilation, is_transposed, _, groups, _ = options
    windows = _windows(weight, stride, padding, dilation)
    if is_transposed:
        # Output padding can leave room for more windows than the input has elements.
        sizes = dict(enumerate(map(slice, x.shape)))
        grad_x = cut(_forward(grad, weight, windows, groups), sizes)
        grad_weight = _weight_gradient(grad, x, windows, groups)
    else:
        grad_x = _transposed(grad, weight, windows, groups, x.shape)
        grad_weight = _weight_gradient(x, grad, windows, groups)
    return [grad_x, grad_weight, total(widen(grad), other_axes(grad.rank, [1]))]


RULES: dict[str, Rule] = {
    "_convolution": lambda call, *args: _convolution(call, *args[:9]),
    "convolution": _convolution,
    "convolution_backward": _backward,
}
