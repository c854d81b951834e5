"""The models under `jax.jit`, with the PyTorch modules' weights in the layouts that Flax uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models.cases import Case
from benchmarks.models.on_torch import build, to_numpy

_EPSILON, _MOMENTUM = 1e-5, 0.1


@dataclass
class _Scope:
    """A layer's weights and buffers. Batch norm leaves its new statistics in `updates`."""

    case: Case
    arrays: Mapping[str, Any]
    updates: dict[str, Any]
    prefix: str = ""

    def __truediv__(self, name: str) -> "_Scope":
        return _Scope(self.case, self.arrays, self.updates, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Any:
        return self.arrays[self.prefix + name]

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.arrays


def _linear(p: _Scope, x: Any) -> Any:
    return x @ p["weight"] + p["bias"] if "bias" in p else x @ p["weight"]


def _layer_norm(p: _Scope, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=_EPSILON) * p["weight"] + p["bias"]


def _rms_norm(p: _Scope, x: Any) -> Any:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + _EPSILON) * p["weight"]


def _heads(x: Any, count: int) -> Any:
    return x.reshape(*x.shape[:2], count, -1)


def _gpt2_block(p: _Scope, x: Any, cache: Any = None) -> Any:
    qkv = _linear(p / "qkv", _layer_norm(p / "norm1", x))
    q, k, v = (_heads(each, p.case.heads) for each in jnp.split(qkv, 3, 2))
    if cache:
        k, v = jnp.concatenate([cache[0], k], 1), jnp.concatenate([cache[1], v], 1)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=not cache)
    x += _linear(p / "out", mixed.reshape(x.shape))
    x += _linear(p / "down", jax.nn.gelu(_linear(p / "up", _layer_norm(p / "norm2", x))))
    return (x, k, v) if cache else x


def _llama_block(p: _Scope, x: Any) -> Any:
    def rotate(x: Any) -> Any:
        (a, b), cos, sin = jnp.split(x, 2, 3), p["cos"][:, None], p["sin"][:, None]
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], 3)

    y = _rms_norm(p / "norm1", x)
    q = _heads(_linear(p / "q", y), p.case.heads)
    k, v = (_heads(_linear(p / name, y), p.case.key_heads) for name in "kv")
    mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x += _linear(p / "out", mixed.reshape(x.shape))
    y = _rms_norm(p / "norm2", x)
    return x + _linear(p / "down", jax.nn.silu(_linear(p / "gate", y)) * _linear(p / "up", y))


def _gpt2(p: _Scope, ids: Any) -> Any:
    x = p["tokens.weight"][ids] + p["positions.weight"][: ids.shape[1]]
    for at in range(p.case.depth):
        x = _gpt2_block(p / f"blocks.{at}", x)
    return _layer_norm(p / "norm", x) @ p["tokens.weight"].T


def _decoder(p: _Scope, ids: Any, *cache: Any) -> Any:
    x, longer = p["tokens.weight"][ids] + p["positions.weight"][cache[0].shape[1]], []
    for at in range(p.case.depth):
        x, *pair = _gpt2_block(p / f"blocks.{at}", x, cache[2 * at : 2 * at + 2])
        longer += pair
    return _layer_norm(p / "norm", x) @ p["tokens.weight"].T, *longer


def _batch_norm(p: _Scope, x: Any) -> Any:
    mean, variance = p["running_mean"], p["running_var"]
    if p.case.is_training:
        count, axes = x.size // x.shape[3], (0, 1, 2)
        mean, variance = x.mean(axes), x.var(axes)
        for name, new in ("running_mean", mean), ("running_var", variance * (count / (count - 1))):
            p.updates[p.prefix + name] = (1 - _MOMENTUM) * p[name] + _MOMENTUM * new
    return (x - mean) * (jax.lax.rsqrt(variance + _EPSILON) * p["weight"]) + p["bias"]


def _conv_norm(p: _Scope, x: Any, stride: int = 1) -> Any:
    kernel = p["conv.weight"]
    x = jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // kernel.shape[2],
    )
    return _batch_norm(p / "norm", x)


def _residual(p: _Scope, x: Any) -> Any:
    is_strided = "skip.conv.weight" in p
    y = _conv_norm(p / "second", jax.nn.relu(_conv_norm(p / "first", x, 1 + is_strided)))
    return jax.nn.relu(y + (_conv_norm(p / "skip", x, 2) if is_strided else x))


def _resnet(p: _Scope, x: Any) -> Any:
    x = jax.nn.relu(_conv_norm(p / "stem", x, 2))
    edges = (0, 0), (1, 1), (1, 1), (0, 0)
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for at in range(4 * p.case.depth):
        x = _residual(p / f"blocks.{at}", x)
    return _linear(p / "head", x.mean((1, 2)))


def _mobilenet_block(p: _Scope, x: Any) -> Any:
    y = jax.nn.relu6(_conv_norm(p / "expand", x))
    return x + _conv_norm(p / "project", jax.nn.relu6(_conv_norm(p / "depthwise", y)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "gpt2-block": _gpt2_block,
    "llama-block": _llama_block,
    "distilgpt2": _gpt2,
    "decoding": _decoder,
    "resnet18": _resnet,
    "mobilenet-block": _mobilenet_block,
}


def _loss(y: Any, target: Any) -> Any:
    if target.shape == y.shape:
        return jnp.square(y - target).mean()
    return (jax.nn.logsumexp(y, -1) - jnp.take_along_axis(y, target[..., None], -1)[..., 0]).mean()


def _axes(case: Case, name: str, rank: int) -> tuple[int, ...]:
    """The order in which JAX has the axes of an array of PyTorch's."""
    if name.endswith("weight") and not name.startswith(("tokens", "positions")):
        return {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}[rank]
    return (0, 2, 1, 3) if case.model == "decoding" and rank == 4 else tuple(range(rank))


def in_torch_layout(case: Case, answer: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: np.asarray(x).transpose(np.argsort(_axes(case, name, x.ndim)))
        for name, x in answer.items()
    }


def prepare(case: Case) -> Callable[[], dict[str, Any]]:
    def placed(tensors: Any) -> dict[str, Any]:
        pairs = to_numpy(dict(tensors)).items()
        return {name: jnp.array(x.transpose(_axes(case, name, x.ndim))) for name, x in pairs}

    def forward(weights: Any, buffers: Any, *args: Any) -> dict[str, Any]:
        y = _FUNCTIONS[case.model](_Scope(case, weights | buffers, {}), *args)
        return {f"output {at}": each for at, each in enumerate(jax.tree.leaves(y))}

    def loss(weights: Any, buffers: Any, x: Any, target: Any) -> Any:
        scope = _Scope(case, weights | buffers, {})
        return _loss(_FUNCTIONS[case.model](scope, x), target), scope.updates

    def step(*args: Any) -> dict[str, Any]:
        (value, updates), gradients = jax.value_and_grad(loss, has_aux=True)(*args)
        return {"loss": value, **gradients, **updates}

    jax.clear_caches()
    module, tensors = build(case)
    inputs = placed((f"input {at}", x) for at, x in enumerate(tensors)).values()
    args = placed(module.named_parameters()), placed(module.named_buffers()), *inputs
    jitted = jax.jit(step if case.is_training else forward)
    jax.block_until_ready(args)
    return lambda: jax.block_until_ready(jitted(*args))
