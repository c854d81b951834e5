"""Nearest-neighbour upsampling, and the gradients of upsampling, padding and grid sampling."""

from functools import partial
from typing import Any

import torch

from accy.interop.lowerings.gradients import vjp
from accy.interop.pytorch.dtypes import widen
from accy.interop.pytorch.rules.table import Call, Rule
from accy.ir import f64
from accy.tensor.indexing import gather
from accy.tensor.positional import Ints, Node, constant, full, move_axis


def _nearest(name: str, call: Call, x: Node, sizes: Ints, *scales: float | None) -> Node:
    """Which element is nearest depends on rounding, so PyTorch's kernel upsamples the indices."""
    dtype = torch.float64 if x.format is f64 else torch.float32
    for at, size in enumerate(sizes):
        shape = [-1 if axis == at + 2 else 1 for axis in range(x.rank)]
        ramp = torch.arange(x.shape[at + 2], dtype=dtype, device="cpu").reshape(shape)
        target = [size if axis == at else 1 for axis in range(len(sizes))]
        own = [scale if axis == at else None for axis, scale in enumerate(scales)]
        picked = getattr(torch.ops.aten, name).default(ramp, target, *own)
        x = move_axis(gather(x, constant(picked.flatten().int().numpy()), at + 2), 0, at + 2)
    return x


def _gradient(name: str, call: Call, grad: Node, *options: Any) -> Node:
    """For an op that is linear in its first operand, whose value therefore does not matter."""
    forward, grad = getattr(torch.ops.aten, name).default, widen(grad)
    return vjp(lambda x: call.apply(forward, x, *options), full(grad.format, 0, call.shape), grad)


def _upsample(name: str, call: Call, grad: Node, size: Ints, _: Ints, *options: Any) -> Node:
    return _gradient(name, call, grad, size, *options)


def _pad(name: str, call: Call, grad: Node, _: Node, padding: Ints) -> Node:
    return _gradient(name, call, grad, padding)


def _grid_sample(call: Call, grad: Node, x: Node, grid: Node, *options: Any) -> tuple[Node, Node]:
    def sample(x: Node, grid: Node) -> Node:
        return call.apply(torch.ops.aten.grid_sampler_2d.default, x, grid, *options[:3])

    grad, x, grid = map(widen, (grad, x, grid))
    return vjp(lambda x: sample(x, grid), x, grad), vjp(partial(sample, x), grid, grad)


_NEAREST = [
    f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]
_SMOOTH = [f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]
_PADDING = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]

RULES: dict[str, Rule] = {
    **{f"{name}_backward": partial(_upsample, name) for name in _NEAREST + _SMOOTH},
    **{name: partial(_nearest, name) for name in _NEAREST},
    **{f"{name}_backward": partial(_pad, name) for name in _PADDING},
    "grid_sampler_2d_backward": _grid_sample,
}
