"""The models in PyTorch: for the peers, for accy's importer, and in f64 for the answers.

Images come with their channels last, which is JAX's usual layout and PyTorch's faster one.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import accy
from accy.ir import Program
from benchmarks.models.cases import Case


def _heads(x: Any, count: int) -> Any:
    return x.unflatten(2, (count, -1)).transpose(1, 2)


class Gpt2Block(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        width, self.heads = case.width, case.heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, case.hidden), nn.Linear(case.hidden, width)

    def forward(self, x: Any, cache: Any = None) -> Any:
        q, k, v = (_heads(each, self.heads) for each in self.qkv(self.norm1(x)).chunk(3, 2))
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=cache is None)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))
        return (x, k, v) if cache else x


class LlamaBlock(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        width, self.heads, self.key_heads = case.width, case.heads, case.key_heads
        d = width // case.heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, d * case.key_heads, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, case.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(case.hidden, width, bias=False)
        angles = torch.outer(torch.arange(case.extent[0]), 1e4 ** (-torch.arange(0, d, 2) / d))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def _rotate(self, x: Any) -> Any:
        a, b = x.chunk(2, 3)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], 3)

    def forward(self, x: Any) -> Any:
        y = self.norm1(x)
        q = self._rotate(_heads(self.q(y), self.heads))
        k, v = self._rotate(_heads(self.k(y), self.key_heads)), _heads(self.v(y), self.key_heads)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        y = self.norm2(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Gpt2(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.tokens = nn.Embedding(case.classes, case.width)
        self.positions = nn.Embedding(1024, case.width)
        self.blocks = nn.ModuleList(Gpt2Block(case) for _ in range(case.depth))
        self.norm = nn.LayerNorm(case.width)
        for table in self.tokens, self.positions:
            table.weight.data *= 0.02

    def forward(self, ids: Any) -> Any:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return functional.linear(self.norm(x), self.tokens.weight)


class Decoder(Gpt2):
    def forward(self, ids: Any, *cache: Any) -> Any:
        """The logits of one token, and each block's keys and values with that token's added."""
        x, longer = self.tokens(ids) + self.positions.weight[cache[0].shape[2]], []
        for at, block in enumerate(self.blocks):
            x, *pair = block(x, cache[2 * at : 2 * at + 2])
            longer += pair
        return functional.linear(self.norm(x), self.tokens.weight), *longer


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight)

    def forward(self, x: Any) -> Any:
        return self.norm(self.conv(x))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, outputs // inputs)
        self.second = ConvNorm(outputs, outputs, 3)
        self.skip = nn.Identity() if inputs == outputs else ConvNorm(inputs, outputs, 1, 2)

    def forward(self, x: Any) -> Any:
        return (self.second(self.first(x).relu_()) + self.skip(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        widths = [case.width << stage for stage in range(4) for _ in range(case.depth)]
        self.stem = ConvNorm(3, case.width, 7, 2)
        self.blocks = nn.Sequential(*map(Residual, [case.width, *widths], widths))
        self.head = nn.Linear(widths[-1], case.classes)

    def forward(self, x: Any) -> Any:
        x = functional.max_pool2d(self.stem(x.permute(0, 3, 1, 2)).relu_(), 3, 2, 1)
        return self.head(self.blocks(x).mean((2, 3)))


class MobileNetBlock(nn.Module):
    """The inverted residual block of MobileNetV2."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.expand = ConvNorm(case.width, case.hidden, 1)
        self.depthwise = ConvNorm(case.hidden, case.hidden, 3, groups=case.hidden)
        self.project = ConvNorm(case.hidden, case.width, 1)

    def forward(self, x: Any) -> Any:
        y = functional.relu6(self.expand(x.permute(0, 3, 1, 2)), inplace=True)
        y = functional.relu6(self.depthwise(y), inplace=True)
        return x + self.project(y).permute(0, 2, 3, 1)


_MODULES = {
    "gpt2-block": Gpt2Block,
    "llama-block": LlamaBlock,
    "distilgpt2": Gpt2,
    "decoding": Decoder,
    "resnet18": ResNet,
    "mobilenet-block": MobileNetBlock,
}


def build(case: Case) -> tuple[Any, list[Any]]:
    """The module and its arguments, the same in every process. In training, the target is last."""
    torch.manual_seed(0)
    module = _MODULES[case.model](case).train(case.is_training)
    # With the default ones and zeros, a norm that left out its weights would pass the check.
    for name, vector in module.state_dict().items():
        if "norm" in name and vector.is_floating_point():
            vector += torch.rand_like(vector) / 2 - 0.25
    shape = case.batch, *case.extent
    if case.model == "decoding":
        cached = case.batch, case.heads, case.extent[0] - 1, case.width // case.heads
        ids = torch.randint(case.classes, (case.batch, 1))
        return module, [ids, *(torch.randn(cached) for _ in range(2 * case.depth))]
    if case.model == "distilgpt2":
        x, target = (torch.randint(case.classes, shape) for _ in range(2))
    elif case.model == "resnet18":
        x, target = torch.randn(*shape, 3), torch.randint(case.classes, shape[:1])
    else:
        x, target = (torch.randn(*shape, case.width) for _ in range(2))
    return module, [x, target] if case.is_training else [x]


def _loss(y: Any, target: Any) -> Any:
    if target.is_floating_point():
        return functional.mse_loss(y, target)
    return functional.cross_entropy(y.flatten(0, -2), target.flatten())


def _numbered(outputs: Any) -> dict[str, Any]:
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    return {f"output {at}": each for at, each in enumerate(outputs)}


def _statistics(module: Any) -> dict[str, Any]:
    return {name: each for name, each in module.named_buffers() if "running" in name}


def prepare(
    case: Case, backend: Any = None, device: str = "cpu", dtype: Any = torch.float32
) -> Callable[[], dict[str, Any]]:
    """Eager, or under `torch.compile`. Inductor may treat the weights as constants if accy does."""
    module, args = build(case)
    module.to(device, dtype, memory_format=torch.channels_last)
    args = [x.to(device, dtype if x.is_floating_point() else None) for x in args]
    weights, statistics = dict(module.named_parameters()), _statistics(module)
    function = (lambda x, target: _loss(module(x), target)) if case.is_training else module
    if backend:
        torch.compiler.reset()
        options = {"freezing": True} if backend == "inductor" and not case.is_training else None
        function = torch.compile(
            function, backend=backend, dynamic=False, fullgraph=True, options=options
        )

    def step() -> dict[str, Any]:
        loss = function(*args)
        gradients = torch.autograd.grad(loss, list(weights.values()))
        return {"loss": loss, **dict(zip(weights, gradients, strict=True)), **statistics}

    return step if case.is_training else torch.no_grad()(lambda: _numbered(function(*args)))


def to_numpy(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.detach().cpu().numpy() for name, each in tensors.items()}


def program(case: Case) -> tuple[Program, list[Any]]:
    """The accy program and its arguments. The weights are constants, except in training."""
    module, args = build(case)
    arrays = [x.numpy() for x in args]

    def forward(*args: Any) -> dict[str, Any]:
        with torch.no_grad():
            return _numbered(module(*args))

    if not case.is_training:
        return accy.from_torch(forward, *args), arrays

    def step(weights: Any, statistics: Any, x: Any, target: Any) -> dict[str, Any]:
        loss = _loss(torch.func.functional_call(module, (weights, statistics), x), target)
        gradients = torch.autograd.grad(loss, list(weights.values()))
        return {"loss": loss, **dict(zip(weights, gradients, strict=True)), **statistics}

    state = dict(module.named_parameters()), _statistics(module)
    return accy.from_torch(step, *state, *args), [*map(to_numpy, state), *arrays]


def checker(case: Case) -> Callable[[str, Mapping[str, Any]], None]:
    """A function that stops unless each array of a first call is near that of PyTorch in f64."""
    truth = to_numpy(prepare(case, dtype=torch.float64)())
    # A rounding error can move a value across the kink of a ReLU, which changes the gradients.
    has_kinks = case.has_images and case.is_training

    def check(name: str, answer: Mapping[str, Any]) -> None:
        if {key: np.shape(x) for key, x in answer.items()} != {
            k: x.shape for k, x in truth.items()
        }:
            raise SystemExit(f"{name} gives other arrays than PyTorch on {case}")
        for key, wanted in truth.items():
            is_rough = name == "fast" or (has_kinks and key.endswith(("weight", "bias")))
            error = np.linalg.norm(answer[key] - wanted) / np.linalg.norm(wanted)
            if not error <= (2e-2 if is_rough else 2e-5):
                raise SystemExit(f"{name} is wrong by {error:.1e} in {key} of {case}")

    return check
