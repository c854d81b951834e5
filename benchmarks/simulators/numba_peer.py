"""Threads a second on the sanitizing devices, beside Numba's CUDA simulator.

Each runs the same two algorithms with the same block shapes. Numba gets a smaller problem, or it
would take hours: it runs one block at a time, so its rate does not depend on the number of blocks.
Each measurement has a process of its own, whose peak memory is shown, Python and NumPy included.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import accy
import fakegpu
from accy import kernel as k
from accy.ir import Array
from accy.ptx_kernel import PtxKernel

BLOCK = 256
TILE = 16
DEPTH = 64
REPEATS = 3

# Numba's simulator looks for this among a kernel's globals, to put its own module there.
cuda: Any = None


@dataclass(frozen=True)
class Problem:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    inputs: tuple[Array, ...]
    expected: Array


def _whole_numbers(*shape: int) -> Array:
    """Every order of summing these gives the same bits."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def reduction(blocks: int) -> Problem:
    x = _whole_numbers(blocks, BLOCK)
    return Problem((blocks,), (BLOCK,), (x.ravel(),), x.sum(axis=1))


def product(tiles: int) -> Problem:
    a, b = _whole_numbers(tiles * TILE, DEPTH), _whole_numbers(DEPTH, tiles * TILE)
    return Problem((tiles, tiles), (TILE, TILE), (a.ravel(), b.ravel()), (a @ b).ravel())


@k.define(*[k.buffer(accy.f32)] * 2)
def block_sums(out: k.Buffer, x: k.Buffer) -> None:
    thread = k.thread_id()
    partial = k.shared(accy.f32, BLOCK)
    partial[thread] = x[k.global_id()]
    k.barrier()
    with k.loop(1, BLOCK.bit_length()) as level:
        half = BLOCK >> level.astype(accy.u32)
        with k.when(thread < half):
            partial[thread] += partial[thread + half]
        k.barrier()
    with k.when(thread == 0):
        out[k.block_id()] = partial[0]


@k.define(*[k.buffer(accy.f32)] * 3)
def tiled_product(out: k.Buffer, a: k.Buffer, b: k.Buffer) -> None:
    x, y, col, row = k.thread_id("x"), k.thread_id("y"), k.global_id("x"), k.global_id("y")
    cols, zero = k.grid_size("x") * TILE, k.constant(accy.u32, 0)
    a_tile, b_tile = k.shared(accy.f32, TILE * TILE), k.shared(accy.f32, TILE * TILE)

    def add_product(i: k.Value, total: k.Value) -> k.Value:
        return total + a_tile[y * TILE + i] * b_tile[i * TILE + x]

    def add_tile(start: k.Value, total: k.Value) -> k.Value:
        a_tile[y * TILE + x] = a[row * DEPTH + start + x]
        b_tile[y * TILE + x] = b[(start + y) * cols + col]
        k.barrier()
        after: k.Value = k.for_loop(zero, TILE, 1, total, add_product)
        k.barrier()
        return after

    out[row * cols + col] = k.for_loop(zero, DEPTH, TILE, 0.0, add_tile)


CUDA_C = f"""
__global__ void block_sums(float *out, const float *x) {{
    __shared__ float partial[{BLOCK}];
    int thread = threadIdx.x;
    partial[thread] = x[blockIdx.x * blockDim.x + thread];
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half /= 2) {{
        if (thread < half) partial[thread] += partial[thread + half];
        __syncthreads();
    }}
    if (thread == 0) out[blockIdx.x] = partial[0];
}}
"""


def _numba_kernels() -> dict[str, Any]:
    global cuda
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    cuda = importlib.import_module("numba.cuda")

    def block_sums(out: Any, x: Any) -> None:
        thread = cuda.threadIdx.x
        partial = cuda.shared.array(BLOCK, np.float32)
        partial[thread] = x[cuda.grid(1)]
        cuda.syncthreads()
        for level in range(1, BLOCK.bit_length()):
            half = BLOCK >> level
            if thread < half:
                partial[thread] += partial[thread + half]
            cuda.syncthreads()
        if thread == 0:
            out[cuda.blockIdx.x] = partial[0]

    def tiled_product(out: Any, a: Any, b: Any) -> None:
        x, y, (col, row) = cuda.threadIdx.x, cuda.threadIdx.y, cuda.grid(2)
        cols, total = cuda.gridDim.x * TILE, np.float32(0)
        a_tile = cuda.shared.array(TILE * TILE, np.float32)
        b_tile = cuda.shared.array(TILE * TILE, np.float32)
        for start in range(0, DEPTH, TILE):
            a_tile[y * TILE + x] = a[row * DEPTH + start + x]
            b_tile[y * TILE + x] = b[(start + y) * cols + col]
            cuda.syncthreads()
            for i in range(TILE):
                total += a_tile[y * TILE + i] * b_tile[i * TILE + x]
            cuda.syncthreads()
        out[row * cols + col] = total

    return {each.__name__: cuda.jit(each) for each in (block_sums, tiled_product)}


def _rate(problem: Problem, run: Callable[[list[Array]], object]) -> float:
    """Threads for each second of processor time, at best, with copies in and out counted."""
    best = np.inf
    for _ in range(REPEATS):
        out = np.full_like(problem.expected, np.nan)
        start = time.process_time()
        run([out, *problem.inputs])
        best = min(best, time.process_time() - start)
        np.testing.assert_array_equal(out, problem.expected)
    return float(np.prod([*problem.grid, *problem.block]) / best)


def _accy_rate(name: str, kernel: accy.Kernel | PtxKernel, problem: Problem) -> float:
    device = accy.device(name)
    return _rate(
        problem, lambda args: device.run(kernel, grid=problem.grid, block=problem.block, args=args)
    )


def _numba_rate(kernel: Any, problem: Problem) -> float:
    return _rate(problem, lambda args: kernel[problem.grid, problem.block](*args))


# For each kernel: its problem, and how large that is for accy and for Numba.
_CASES = {
    "block_sums": (block_sums, reduction, 4096, 4),
    "tiled_product": (tiled_product, product, 32, 2),
}


def _measure(name: str, simulator: str) -> tuple[int, float, int]:
    """The threads, their rate, and this process's peak memory in bytes."""
    kernel, make, large, small = _CASES[name]
    problem = make(small if simulator == "Numba" else large)
    if simulator == "Numba":
        rate = _numba_rate(_numba_kernels()[name], problem)
    elif simulator == "emu, CUDA C":
        rate = _accy_rate("emu", fakegpu.from_cuda(CUDA_C, name), problem)
    else:
        rate = _accy_rate(simulator, kernel, problem)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    threads = int(np.prod([*problem.grid, *problem.block]))
    return threads, rate, peak * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    table = Table("kernel", "simulator", "threads", "threads a second", "against Numba", "peak MB")
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for name in _CASES:
            simulators = ["Numba", "interp", "emu", *["emu, CUDA C"] * (name in CUDA_C)]
            results = [pool.submit(_measure, name, each).result() for each in simulators]
            for simulator, (threads, rate, peak) in zip(simulators, results, strict=True):
                figures = f"{threads:,}", f"{rate:,.0f}", f"{rate / results[0][1]:,.0f}×"
                table.add_row(name, simulator, *figures, f"{peak / 1e6:,.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
