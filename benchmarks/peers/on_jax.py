"""The workloads under `jax.jit`, on arrays that are already JAX's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.workloads import EPSILON, GROWTH, STEPS, Workload


def _softmax(x: Any) -> Any:
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


def _layer_norm(x: Any, scale: Any, shift: Any) -> Any:
    centred = x - x.mean(1, keepdims=True)
    variance = (centred * centred).mean(1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + EPSILON) * scale + shift


def _iterate(x: Any) -> Any:
    def step(_: int, state: Any) -> Any:
        x = jnp.where(state[1], GROWTH * state[0] * (1 - state[0]), state[0])
        return x, state[1] & (x < 2)

    return jax.lax.fori_loop(0, STEPS, step, (jnp.abs(x) / 8, jnp.ones(x.shape, bool)))[0]


def _loss(w1: Any, w2: Any, x: Any, y: Any) -> Any:
    return jnp.square(jnp.tanh(x @ w1 / 32) @ w2 - y).mean()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tanh": lambda a, b, c: jnp.tanh(a * b + c),
    "cumsum": lambda x: jnp.cumsum(x),
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "row_sum": lambda x: x.sum(1),
    "column_sum": lambda x: x.sum(0),
    "transpose": lambda x: x.T,
    "gather": lambda table, ids: jnp.take(table, ids, 0, mode="clip") * 2 + 1,
    "product": lambda a, b: a @ b,
    "attention": lambda q, k, v: _softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v,
    "iterate": _iterate,
    "gradient": jax.grad(_loss, (0, 1)),
}


def prepare(workload: Workload) -> Callable[[], Any]:
    jax.clear_caches()
    jitted, arrays = jax.jit(FUNCTIONS[workload.kind]), jax.device_put(workload.arrays())
    jax.block_until_ready(arrays)
    return lambda: jax.block_until_ready(jitted(*arrays))
