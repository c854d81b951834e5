"""Convolutions, their gradients and pools."""

from __future__ import annotations

import accy
from accy.ir import Format, bf16, f16, f32, f64
from accy.tensor.named import Tensor, named, plain
from accy.tensor.positional import Node, cut
from accy.tensor.windows import Window, slide
from properties.thresholds.rows import ALL, AVX512, CPU, GPU, LARGE_CPU, Builder, row

_IMAGES = {"nchw": ("batch", "in", "row", "col"), "nhwc": ("batch", "row", "col", "in")}
_KERNELS = {"nchw": ("out", "in", "row", "col"), "nhwc": ("row", "col", "in", "out")}


def _tensor(
    b: Builder, order: tuple[str, ...], format: Format, is_constant: bool = False, **extents: int
) -> Tensor:
    extents["in"] = extents.pop("channels")
    names = [name for name in order if name in extents]
    make = b.weights if is_constant else b.x
    return named(make(*(extents[name] for name in names), format=format), names)


def _conv(
    b: Builder,
    *extents: int,
    layout: str = "nchw",
    kernel: str = "",
    taps: int = 3,
    stride: int = 1,
    padding: int = 0,
    format: Format = f32,
    is_constant: bool = False,
    is_scaled: bool = False,
    then: str = "",
) -> Node:
    """The extents are the batch, the image's side, its channels and the filters."""
    batch, side, channels, filters = extents
    x = _tensor(b, _IMAGES[layout], format, batch=batch, row=side, col=side, channels=channels)
    sizes = {"out": filters, "row": taps, "col": taps, "channels": channels}
    w = _tensor(b, _KERNELS[kernel or layout], format, is_constant, **sizes)
    bias = named(b.x(filters, format=format), ["out"]) if then == "bias" else None
    with x.trace:
        w = w * 2 if is_scaled else w
        y = accy.conv(x, w, "row", "col", over="in", stride=stride, padding=padding)
        result = plain(y if bias is None else accy.maximum(y + bias, 0))
    if then == "flatten":
        return b.reshape(result, (result.type.size,))
    return result.astype(f64) if then == "widen" else result


def _beside_a_constant(b: Builder, channels: int) -> list[Node]:
    """A large kernel that is an input, in a program that has something to pack."""
    return [_conv(b, 1, 4, channels, channels), b.weights(channels * channels * 9)]


def _shifted_pools(b: Builder, length: int, count: int) -> Node:
    """Windows of one padded vector, from `count` different starts."""
    padded = b.pad(b.x(length), 0, (count,), (0,))
    with padded.trace:
        parts = (cut(padded, {0: slice(at, at + length)}) for at in range(count))
        first, *others = (slide(part, 0, [Window(3)]) for part in parts)
    return b.total(sum(others, first), 1)


def _depthwise(
    b: Builder, side: int, channels: int, layout: str = "nchw", taps: int = 3, stride: int = 1
) -> Node:
    x = _tensor(b, _IMAGES[layout], f32, batch=1, row=side, col=side, channels=channels)
    w = _tensor(b, _KERNELS[layout], f32, row=taps, col=taps, channels=channels)
    with x.trace:
        return plain(accy.conv(x, w, "row", "col", stride=stride, padding=1))


def _pool(
    b: Builder, side: int, channels: int, layout: str = "nchw", taps: int = 3, stride: int = 2
) -> Node:
    x = _tensor(b, _IMAGES[layout], f32, batch=1, row=side, col=side, channels=channels)
    with x.trace:
        return plain(accy.max_pool(x + 1, row=taps, col=taps, stride=stride, padding=1))


def _gradients(
    b: Builder, batch: int, side: int, channels: int, filters: int = 0, layout: str = "nchw"
) -> list[Node]:
    """Those of the image and of the kernel. With no `filters` the convolution is depthwise."""
    x = _tensor(b, _IMAGES[layout], f32, batch=batch, row=side, col=side, channels=channels)
    out = {"out": filters} if filters else {}
    w = _tensor(b, _KERNELS[layout], f32, False, row=3, col=3, channels=channels, **out)
    names = [name.replace("in", "out") if filters else name for name in _IMAGES[layout]]
    sizes = {"batch": batch, "row": side - 2, "col": side - 2, "in": channels, **out}
    dy = named(b.x(*(sizes[name] for name in names)), names)

    def loss(both: tuple[Tensor, Tensor]) -> Tensor:
        return (accy.conv(*both, "row", "col", over=["in"] if filters else []) * dy).sum()

    with x.trace:
        return [plain(each) for each in accy.grad(loss)((x, w))]


ROWS = (
    row(_conv, ALL, 2, 6, 2, 5, padding=1),
    row(_conv, ALL, 2, 7, 3, 19, layout="nhwc", stride=2, then="bias"),
    row(_conv, ALL, 2, 5, 4, 3, taps=1),
    row(_conv, CPU, 2, 7, 9, 5, taps=1, stride=2, format=f64),
    row(_conv, CPU, 1, 6, 9, 10, layout="nhwc", kernel="nchw", format=f16),
    row(_conv, CPU, 2, 8, 3, 18, then="bias", stride=2),
    row(_conv, CPU, 2, 8, 3, 4, taps=2, stride=2),
    row(_conv, LARGE_CPU, 2, 9, 45, 43, is_constant=True, padding=1),
    row(_conv, LARGE_CPU, 1, 7, 260, 37, layout="nhwc", is_constant=True),
    row(_conv, LARGE_CPU, 1, 6, 250, 70),
    row(_conv, LARGE_CPU, 3, 42, 9, 13, then="bias"),
    row(_conv, LARGE_CPU, 1, 25, 30, 35, layout="nhwc"),
    row(_depthwise, ALL, 9, 3),
    row(_depthwise, ALL, 6, 9, layout="nhwc", taps=4),
    row(_depthwise, CPU, 10, 2, taps=8),
    row(_pool, ALL, 7, 3),
    row(_pool, CPU, 41, 2),
    row(_pool, CPU, 12, 70, layout="nhwc"),
    row(_gradients, ALL, 2, 6, 2, 3),
    row(_gradients, ALL, 2, 7, 3, layout="nhwc"),
    row(_gradients, LARGE_CPU, 3, 17, 5, layout="nhwc"),
    row(_gradients, LARGE_CPU, 3, 17, 5),
    row(_gradients, LARGE_CPU, 9, 34, 2, 3),
    row(_gradients, GPU, 1, 6, 9, 4, layout="nhwc"),
    row(_conv, CPU, 1, 6, 2, 9, is_scaled=True, then="widen"),
    row(_conv, CPU, 1, 6, 2, 3, then="flatten"),
    row(_conv, LARGE_CPU, 1, 4, 4000, 16, layout="nhwc"),
    row(_conv, LARGE_CPU, 1, 20, 30, 64),
    row(_beside_a_constant, LARGE_CPU, 45),
    row(_shifted_pools, CPU, 9, 5),
    row(_depthwise, ALL, 17, 2, taps=8),
    row(_conv, LARGE_CPU, 3, 4, 806, 16, layout="nhwc"),
    row(_conv, LARGE_CPU, 2, 4, 888, 45, layout="nhwc"),
    row(_pool, CPU, 12, 64, layout="nhwc"),
    row(_conv, AVX512, 1, 10, 29, 16, layout="nhwc", format=bf16),
)
