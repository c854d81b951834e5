"""The layers in PyTorch: its own, which are the reference, and ones with other sums or bugs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.accuracy.programs import Network

EPSILON = 1e-5
_TILE = 16

Matmul = Callable[[Tensor, Tensor], Tensor]


class Eager:
    softmax = staticmethod(lambda x: x.softmax(-1))
    silu = staticmethod(functional.silu)
    relu = staticmethod(functional.relu)
    embedding = staticmethod(functional.embedding)
    max_pool = staticmethod(lambda x: functional.max_pool2d(x, 3, 2, 1))
    average_pool = staticmethod(lambda x: x.mean((2, 3)))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.addmm(bias, x, weight)

    def conv(self, x: Tensor, filters: Tensor, stride: int) -> Tensor:
        return functional.conv2d(x, filters, None, stride, filters.shape[-1] // 2)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return functional.layer_norm(x, scale.shape, scale, shift, EPSILON)

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        return functional.rms_norm(x, scale.shape, scale, EPSILON)

    def batch_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return functional.batch_norm(x, None, None, scale, shift, True, eps=EPSILON)

    def frozen_batch_norm(self, x: Tensor, *statistics: Tensor) -> Tensor:
        return functional.batch_norm(x, *statistics, eps=EPSILON)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Autocast(Eager):
    """Eager layers, but with the layer norm in f32, as `torch.autocast` has it on a GPU.

    On a CPU, the 16-bit layer norm sums the gradients of its scale and shift in 16 bits: they have
    the bits of such a running sum. The standard must reject that, so it is no right result.
    """

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        if x.dtype.itemsize > 2:
            return super().layer_norm(x, scale, shift)
        return super().layer_norm(x.float(), scale.float(), shift.float()).to(x.dtype)


def _tiles(a: Tensor, b: Tensor, size: int) -> Any:
    return zip(a.split(size, -1), b.split(size, -2), strict=True)


def sequential(a: Tensor, b: Tensor) -> Tensor:
    total = torch.zeros(*a.shape[:-1], b.shape[-1])
    for column, row in _tiles(a, b.contiguous(), 1):
        total += column * row
    return total


def split_k(a: Tensor, b: Tensor) -> Tensor:
    return sum(x @ y for x, y in _tiles(a, b, -(-a.shape[-1] // 4)))


def tensor_core(a: Tensor, b: Tensor) -> Tensor:
    """Eight products at a time are added exactly, and then the sum is truncated to f32."""
    total = torch.zeros(*a.shape[:-1], b.shape[-1], dtype=torch.float64)
    for x, y in _tiles(a.double(), b.double(), 8):
        total = ((total + x @ y).view(torch.int64) & -(1 << 29)).view(torch.float64)
    return total.float()


def bf16_accumulator(a: Tensor, b: Tensor) -> Tensor:
    total = torch.zeros(())
    for x, y in _tiles(a, b, _TILE):
        total = (total + x @ y).bfloat16().float()
    return total


def tf32(a: Tensor, b: Tensor) -> Tensor:
    x, y = (((each.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF) for each in (a, b))
    return x.view(torch.float32) @ y.view(torch.float32)


def dropped_tile(a: Tensor, b: Tensor) -> Tensor:
    """The last tile of k is left out, in sums of at least four tiles."""
    k = a.shape[-1] - _TILE * (a.shape[-1] >= 4 * _TILE)
    return a[..., :k] @ b[..., :k, :]


class _Product(torch.autograd.Function):
    """A matmul whose gradients are computed by the same kernel."""

    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor, kernel: Matmul) -> Tensor:
        context.save_for_backward(a, b)
        context.kernel = kernel
        return kernel(a, b)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b = context.saved_tensors
        return context.kernel(gradient, b.mT), context.kernel(a.mT, gradient), None


@dataclass(frozen=True)
class Handwritten(Eager):
    """Layers that compute in f32 and round once, as a kernel does. The defaults are right."""

    matmul: Matmul = torch.matmul
    epsilon: float = EPSILON
    approximation: str = "none"
    correction: int = 0
    diagonal: int = 0

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        return _Product.apply(a.float(), b.float(), self.matmul)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (self._product(x, weight) + bias.float()).to(x.dtype)

    def conv(self, x: Tensor, filters: Tensor, stride: int) -> Tensor:
        size, side = filters.shape[-1], x.shape[-1] // stride
        patches = functional.unfold(x.float(), size, 1, size // 2, stride).mT.flatten(0, 1)
        product = self._product(patches, filters.flatten(1).T)
        return product.reshape(len(x), side, side, -1).permute(0, 3, 1, 2).contiguous().to(x.dtype)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x.float(), approximate=self.approximation).to(x.dtype)

    def _standardised(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        variance = x.var(axes, correction=self.correction, keepdim=True)
        return (x - x.mean(axes, keepdim=True)) / (variance + self.epsilon).sqrt()

    def layer_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return (self._standardised(x.float(), (-1,)) * scale.float() + shift.float()).to(x.dtype)

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        wide = x.float()
        size = ((wide * wide).mean(-1, keepdim=True) + self.epsilon).sqrt()
        return (wide / size * scale.float()).to(x.dtype)

    def batch_norm(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        scale, shift = (each.float()[:, None, None] for each in (scale, shift))
        return (self._standardised(x.float(), (0, 2, 3)) * scale + shift).to(x.dtype)

    def frozen_batch_norm(self, x: Tensor, *statistics: Tensor) -> Tensor:
        mean, variance, scale, shift = (each.float()[:, None, None] for each in statistics)
        return ((x.float() - mean) / (variance + self.epsilon).sqrt() * scale + shift).to(x.dtype)

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = self._product(q, k.mT) * q.shape[-1] ** -0.5
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(self.diagonal)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        # The weights are rounded for the tensor cores, but their gradient is not.
        weights = weights + (weights.to(v.dtype).float() - weights).detach()
        return self._product(weights, v).to(v.dtype)


def forward(network: Network, layers: Eager) -> Callable[..., tuple[Tensor, ...]]:
    return lambda *inputs: (network.function(layers, iter(inputs)),)


def backward(
    network: Network, function: Callable[..., tuple[Tensor, ...]]
) -> Callable[..., tuple[Tensor, ...]]:
    """The gradients of the trained inputs. The last argument is that of the result."""

    def gradients(*arguments: Tensor) -> tuple[Tensor, ...]:
        *values, cotangent = arguments
        pairs = zip(values, network.inputs, strict=True)
        inputs = [x.detach().requires_grad_(each.is_trained) for x, each in pairs]
        with torch.enable_grad():
            trained = [x for x in inputs if x.requires_grad]
            return torch.autograd.grad(function(*inputs), trained, cotangent)

    return gradients
