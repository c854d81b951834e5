"""The layers in JAX. Like PyTorch's, they compute in f32 and round once."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax import numpy as jnp

from benchmarks.accuracy.on_torch import EPSILON
from benchmarks.accuracy.programs import Network


def _in_f32(layer: Callable[..., Array]) -> Any:
    def widened(x: Array, *rest: Any) -> Array:
        others = (each.astype(jnp.float32) if isinstance(each, Array) else each for each in rest)
        return layer(x.astype(jnp.float32), *others).astype(x.dtype)

    return staticmethod(widened)


def _standardised(x: Array, axes: tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + EPSILON)


def _channels(x: Array) -> Array:
    return x[:, None, None]


class Layers:
    relu = staticmethod(jax.nn.relu)

    @staticmethod
    def embedding(ids: Array, table: Array) -> Array:
        return table.astype(jnp.float32)[ids].astype(table.dtype)

    @_in_f32
    def softmax(x: Array) -> Array:
        return jax.nn.softmax(x)

    @_in_f32
    def silu(x: Array) -> Array:
        return jax.nn.silu(x)

    @_in_f32
    def gelu(x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    @_in_f32
    def linear(x: Array, weight: Array, bias: Array) -> Array:
        return x @ weight + bias

    @_in_f32
    def conv(x: Array, filters: Array, stride: int) -> Array:
        return lax.conv_general_dilated(
            x, filters, (stride,) * 2, [(filters.shape[-1] // 2,) * 2] * 2
        )

    @_in_f32
    def max_pool(x: Array) -> Array:
        padding = (0, 0), (0, 0), (1, 1), (1, 1)
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)

    @_in_f32
    def average_pool(x: Array) -> Array:
        return x.mean((2, 3))

    @_in_f32
    def layer_norm(x: Array, scale: Array, shift: Array) -> Array:
        return _standardised(x, (-1,)) * scale + shift

    @_in_f32
    def rms_norm(x: Array, scale: Array) -> Array:
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * scale

    @_in_f32
    def batch_norm(x: Array, scale: Array, shift: Array) -> Array:
        return _standardised(x, (0, 2, 3)) * _channels(scale) + _channels(shift)

    @_in_f32
    def frozen_batch_norm(
        x: Array, mean: Array, variance: Array, scale: Array, shift: Array
    ) -> Array:
        factor = scale * lax.rsqrt(variance + EPSILON)
        return (x - _channels(mean)) * _channels(factor) + _channels(shift)

    @_in_f32
    def attention(q: Array, k: Array, v: Array) -> Array:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).swapaxes(1, 2)


def forward(network: Network) -> Callable[..., tuple[Array, ...]]:
    return lambda *inputs: (network.function(Layers, iter(inputs)),)


def backward(network: Network) -> Callable[..., tuple[Array, ...]]:
    def gradients(*arguments: Array) -> tuple[Array, ...]:
        *inputs, cotangent = arguments
        found = jax.vjp(forward(network), *inputs)[1]((cotangent,))
        return tuple(x for x, each in zip(found, network.inputs, strict=True) if each.is_trained)

    return gradients
