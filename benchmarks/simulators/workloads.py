"""The kernels with their inputs and NumPy's answers. Work grows about in proportion to `scale`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fakegpu
from accy.ir import Array
from benchmarks.simulators import cuda_kernels
from benchmarks.simulators.launches import Workload

_THREADS = 256
_F16_ROUNDOFF, _F32_ROUNDOFF = 2.0**-11, 2.0**-24
_TRITON_TYPES = {"float16": "fp16", "float32": "fp32", "int32": "i32"}

_random = np.random.default_rng


def _size(wanted: float, step: int) -> int:
    return max(1, round(wanted / step)) * step


def _cuda(
    source: str,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    args: tuple[Any, ...],
    expected: Array,
    bound: Array | float = 0.0,
) -> Workload:
    kernel = fakegpu.from_cuda(source)
    return Workload(kernel.text, kernel.entry, grid, block, 0, args, expected, bound)


def _triton(
    entry: str,
    grid: tuple[int, ...],
    constants: dict[str, int],
    args: tuple[Any, ...],
    expected: Array,
    bound: Array,
    **options: Any,
) -> Workload:
    """Compiled with what Triton's launcher would assume of these integers."""
    function = getattr(importlib.import_module("benchmarks.simulators.triton_kernels"), entry)
    named = dict(zip(function.arg_names, args, strict=False))
    signature = ["*" * bool(x.ndim) + _TRITON_TYPES[x.dtype.name] for x in args]
    multiples = [name for name, x in named.items() if isinstance(x, np.int32) and x % 16 == 0]
    kernel = fakegpu.from_triton(
        function, signature, constants, multiples_of_16=multiples, **options
    )
    args += (np.uint64(0),) * kernel.hidden
    block, shared = kernel.block, kernel.shared_bytes
    return Workload(kernel.text, entry, grid, block, shared, args, expected, bound, constants)


def elementwise(scale: float) -> Workload:
    """Doubling is exact, so the answer is the same whether or not the sum is fused."""
    n = _size(2**24 * scale, 32)
    x, y = _random(0).standard_normal((2, n), np.float32)
    args = np.zeros_like(x), x, y, np.float32(2), np.int32(n)
    return _cuda(cuda_kernels.SAXPY, (-(-n // _THREADS),), (min(n, _THREADS),), args, 2 * x + y)


def reduction(scale: float) -> Workload:
    n = _size(2**24 * scale, _THREADS)
    x = _random(0).standard_normal((n // _THREADS, _THREADS), np.float32)
    args = np.zeros(len(x), np.float32), x, np.int32(n)
    bound = _THREADS.bit_length() * _F32_ROUNDOFF * abs(x).sum(1)
    return _cuda(cuda_kernels.BLOCK_SUMS, (len(x),), (_THREADS,), args, x.sum(1, np.float64), bound)


def _product(n: int, dtype: type) -> tuple[tuple[Any, ...], Array, Array]:
    """A square matmul's arguments, its answer, and the worst error of its sums in f32."""
    a, b = _random(0).standard_normal((2, n, n)).astype(dtype)
    left, right = a.astype(np.float64), b.astype(np.float64)
    bound = n * _F32_ROUNDOFF * (abs(left) @ abs(right))
    return (np.zeros_like(a), a, b, np.int32(n)), left @ right, bound


def sgemm(scale: float) -> Workload:
    n = _size(1024 * scale ** (1 / 3), 32)
    return _cuda(cuda_kernels.SGEMM, (n // 32, n // 32), (32, 32), *_product(n, np.float32))


def divergent(scale: float) -> Workload:
    """The lengths of Collatz sequences."""
    n = _size(2**21 * scale, _THREADS)
    steps, at, x = np.zeros(n, np.int32), np.arange(n), np.arange(1, n + 1)
    while len(at := at[x != 1]):
        x = x[x != 1]
        x = np.where(x % 2, 3 * x + 1, x // 2)
        steps[at] += 1
    args = np.zeros_like(steps), np.int32(n)
    return _cuda(cuda_kernels.COLLATZ, (n // _THREADS,), (_THREADS,), args, steps)


def matmul(scale: float, target: str) -> Workload:
    n = _size(1024 * scale ** (1 / 3), 128)
    args, expected, bound = _product(n, np.float16)
    bound += _F16_ROUNDOFF * abs(expected)
    constants = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32}
    return _triton("matmul", (n // 128, n // 128), constants, args, expected, bound, target=target)


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(-1, keepdims=True)


def attention(scale: float) -> Workload:
    """Causal. Both the weights and the result are rounded to f16."""
    heads, length, width = 4, _size(1024 * scale**0.5, 128), 64
    q, k, v = _random(0).standard_normal((3, heads, length, width)).astype(np.float16)
    scores = q.astype(np.float64) @ k.astype(np.float64).mT * width**-0.5
    weights = _softmax(np.where(np.tri(length, dtype=bool), scores, -np.inf))
    args = np.zeros_like(q), q, k, v, np.float32(width**-0.5), np.int32(length)
    constants = {"WIDTH": width, "BLOCK_M": 128, "BLOCK_N": 64}
    bound = 3 * _F16_ROUNDOFF * (weights @ abs(v))
    return _triton("attention", (length // 128, heads), constants, args, weights @ v, bound)


def softmax(scale: float) -> Workload:
    rows, n = _size(32 * scale, 1), 128_000
    x = _random(0).standard_normal((rows, n), np.float32)
    args, expected = (np.zeros_like(x), x, np.int32(n)), _softmax(x)
    return _triton(
        "softmax", (rows,), {"BLOCK": 4096}, args, expected, 1e-5 * expected, num_warps=8
    )


def one_warp() -> Workload:
    return elementwise(0)


def endless_wait(source: str) -> Workload:
    """Nothing sets the flag."""
    out = np.zeros(_THREADS, np.int32)
    return _cuda(source, (1,), (_THREADS,), (out, np.zeros(1, np.int32)), out + 1)


WORKLOADS: dict[str, Callable[[float], Workload]] = {
    "elementwise": elementwise,
    "reduction": reduction,
    "sgemm": sgemm,
    "divergent": divergent,
    "matmul": partial(matmul, target="sm_80"),
    "matmul_sm90": partial(matmul, target="sm_90"),
    "attention": attention,
    "softmax": softmax,
}
