"""Threads a second on the sanitizing devices, beside Numba's CUDA simulator.

Each runs the same two algorithms with the same block shapes. Numba gets a smaller problem, or it
would take hours: it runs one block at a time, so its rate does not depend on the number of blocks.
"""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import accy
from accy import kernel as k
from accy.ir import Array

DEVICES = ("interp", "emu")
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


def _numba_kernels() -> tuple[Any, Any]:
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

    return cuda.jit(block_sums), cuda.jit(tiled_product)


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


def _accy_rate(name: str, kernel: accy.Kernel, problem: Problem) -> float:
    device = accy.device(name)
    return _rate(
        problem, lambda args: device.run(kernel, grid=problem.grid, block=problem.block, args=args)
    )


def _numba_rate(kernel: Any, problem: Problem) -> float:
    return _rate(problem, lambda args: kernel[problem.grid, problem.block](*args))


def main() -> None:
    table = Table("kernel", "simulator", "threads a second", "against Numba")
    cases = [
        ("shared-memory reduction", block_sums, reduction(4096), reduction(4)),
        ("tiled product", tiled_product, product(32), product(2)),
    ]
    for (title, kernel, large, small), theirs in zip(cases, _numba_kernels(), strict=True):
        baseline = _numba_rate(theirs, small)
        table.add_row(title, "Numba", f"{baseline:,.0f}", "1×")
        for name in DEVICES:
            rate = _accy_rate(name, kernel, large)
            table.add_row("", name, f"{rate:,.0f}", f"{rate / baseline:,.0f}×")
    Console().print(table)


if __name__ == "__main__":
    main()
