"""The workloads in PyTorch with its library kernels, eager or under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import accy
from benchmarks.workloads import EPSILON, GROWTH, STEPS, Workload


def _attention(*qkv: Any) -> Any:
    # With a batch axis it takes its fused kernel.
    return functional.scaled_dot_product_attention(*(x[None] for x in qkv))[0]


def _iterate(x: Any) -> Any:
    x, going = x.abs() / 8, torch.ones_like(x, dtype=torch.bool)
    for _ in range(STEPS):
        x = torch.where(going, GROWTH * x * (1 - x), x)
        going &= x < 2
    return x


def _loss(w1: Any, w2: Any, x: Any, y: Any) -> Any:
    return (torch.tanh(x @ w1 / 32) @ w2 - y).square().mean()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tanh": lambda a, b, c: torch.tanh(a * b + c),
    "cumsum": lambda x: x.cumsum(0),
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x, *affine: functional.layer_norm(x, x.shape[1:], *affine, EPSILON),
    "row_sum": lambda x: x.sum(1),
    "column_sum": lambda x: x.sum(0),
    "transpose": lambda x: x.T.contiguous(),
    "gather": lambda table, ids: table.index_select(0, ids) * 2 + 1,
    "product": lambda a, b: a @ b,
    "attention": _attention,
    "iterate": _iterate,
    "gradient": torch.func.grad(_loss, (0, 1)),
}


def prepare(
    workload: Workload, *, compiled: bool = False, device: str = "cpu"
) -> Callable[[], Any] | None:
    function = FUNCTIONS[workload.kind]
    if compiled:
        if workload.kind == "iterate":
            return None  # it had not compiled after nine minutes
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    tensors = [_tensor(array).to(device, copy=True) for array in workload.arrays()]
    return lambda: function(*tensors)


def _tensor(array: Any) -> Any:
    if array.dtype == accy.bf16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(answer: Any) -> Any:
    if isinstance(answer, tuple):
        return tuple(map(to_numpy, answer))
    return answer.float().cpu().numpy()
