"""The workloads in NumPy. On f64 arrays they give the answers that all are checked against."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.workloads import EPSILON, GROWTH, STEPS, Workload


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _layer_norm(x: Any, scale: Any, shift: Any) -> Any:
    centred = x - x.mean(1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(1, keepdims=True) + EPSILON) * scale + shift


def _iterate(x: Any) -> Any:
    x, going = np.abs(x) / 8, np.ones(x.shape, bool)
    for _ in range(STEPS):
        x = np.where(going, GROWTH * x * (1 - x), x)
        going &= x < 2
    return x


def _gradient(w1: Any, w2: Any, x: Any, y: Any) -> Any:
    hidden = np.tanh(x @ w1 / 32)
    slope = (hidden @ w2 - y) * (2 / y.size)
    return x.T @ (slope @ w2.T * (1 - hidden * hidden) / 32), hidden.T @ slope


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tanh": lambda a, b, c: np.tanh(a * b + c),
    "cumsum": np.cumsum,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "row_sum": lambda x: x.sum(1),
    "column_sum": lambda x: x.sum(0),
    "transpose": lambda x: np.ascontiguousarray(x.T),
    "gather": lambda table, ids: table[ids] * 2 + 1,
    "product": np.matmul,
    "attention": lambda q, k, v: _softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v,
    "iterate": _iterate,
    "gradient": _gradient,
}


def prepare(workload: Workload) -> Callable[[], Any]:
    function, arrays = FUNCTIONS[workload.kind], workload.arrays()
    if not workload.format.is_narrow:
        return functools.partial(function, *arrays)
    # NumPy's own half arithmetic is many times slower than converting.
    return lambda: function(*(x.astype(np.float32) for x in arrays)).astype(workload.format.dtype)


def check(workload: Workload, name: str, answer: Any) -> None:
    """Stop unless `answer` is near the f64 answer, as a share of that one's largest value."""
    arrays = [x if x.dtype == np.int32 else x.astype(np.float64) for x in workload.arrays()]
    truth = FUNCTIONS[workload.kind](*arrays)
    # `approx` allows tanh 2^-11, and a running sum of millions of terms drifts about as far.
    is_rough = name == "fast" or workload.kind == "cumsum"
    allowed = 2e-2 if workload.format.is_narrow else 1e-3 if is_rough else 2e-5
    for found, wanted in zip(_leaves(answer), _leaves(truth), strict=True):
        error = np.abs(np.asarray(found).astype(np.float64) - wanted).max() / np.abs(wanted).max()
        if not error <= allowed:
            raise SystemExit(f"{name} is wrong by {error:.1e} on {workload}")


def _leaves(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]
