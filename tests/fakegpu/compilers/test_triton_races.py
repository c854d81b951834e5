"""What Triton replicates across threads is no race, and what its user gets wrong still is."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import accy
import fakegpu

pytestmark = pytest.mark.extras
triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def rows(out, x, y, N: tl.constexpr):
    """A dot product, an RMS norm, a layer norm, a softmax, a scan in place and an argmax."""
    i, row = tl.arange(0, N), tl.program_id(0)
    a, b = tl.load(x + row * N + i), tl.load(y + i)
    tl.store(out + row, tl.sum(a * b))
    normed = a / tl.sqrt(tl.sum(a * a) / N)
    centred = normed - tl.sum(normed * b) / N
    centred *= tl.rsqrt(tl.sum(centred * centred) / N)
    e = tl.exp(centred - tl.max(centred))
    tl.store(x + row * N + i, tl.cumsum(e / tl.sum(e) * b, 0))
    tl.store(out + 2 + row, tl.argmax(a * b, 0).to(tl.float32))
    tl.atomic_add(out + 4, tl.sum(e * a))


@triton.jit
def tiles(out, x, y, M: tl.constexpr, N: tl.constexpr):
    """Reductions and scans on each axis, a transpose and a matmul."""
    i, j = tl.arange(0, M), tl.arange(0, N)
    a, b = tl.load(x + i[:, None] * N + j[None, :]), tl.load(y + i[:, None] * N + j[None, :])
    down, across = tl.sum(a * b, 0), tl.sum(a * a, 1)
    tl.store(out + j, down)
    t = tl.trans(a * down[None, :] + across[:, None])
    tl.store(out + 256 + j[:, None] * M + i[None, :], tl.cumsum(t * t, 1) + tl.cumsum(t, 0))
    if M >= 16 and N >= 16:
        product = tl.dot(a.to(tl.float16), tl.trans(b).to(tl.float16))
        tl.atomic_add(out + 128 + i, tl.sum(product * product, 1))


@triton.jit
def careless(out, x, y, FAULT: tl.constexpr):
    i = tl.arange(0, 128)
    if FAULT == "scatter":
        tl.store(out + i // 2, tl.load(x + i))
    if FAULT == "sum":
        tl.store(out, tl.sum(tl.load(x + tl.program_id(0) * 128 + i)))
    if FAULT == "scalar" or FAULT == "mended":
        old = tl.load(y + tl.program_id(0))
        if FAULT == "mended":
            tl.debug_barrier()
        tl.store(y + tl.program_id(0), old + 1)
        tl.store(out + tl.program_id(0) * 128 + i, old + i)


def compiled(function, warps=4, **constants):
    return fakegpu.from_triton(function, "*fp32, *fp32, *fp32", constants, num_warps=warps)


def run(kernel, grid, args=None):
    args = np.random.default_rng(0).standard_normal((3, 4096), np.float32) if args is None else args
    before, emu = args.astype(float), accy.device("emu")
    with emu.collecting() as found:
        emu.run(kernel, grid=grid, args=[*args])
    return found.errors, args[0], *before[1:]


@pytest.mark.parametrize(("n", "warps"), [(16, 4), (64, 1), (128, 4), (256, 8)])
def test_reductions_of_products_are_no_race(n, warps):
    errors, out, x, y = run(compiled(rows, warps, N=n), 2)
    assert not errors
    assert_allclose(out[:2], x[: 2 * n].reshape(2, n) @ y[:n], atol=1e-4)


@pytest.mark.parametrize(("m", "n", "warps"), [(2, 8, 4), (64, 2, 8), (16, 32, 2)])
def test_tiles_are_no_race(m, n, warps):
    errors, out, x, y = run(compiled(tiles, warps, M=m, N=n), 1)
    assert not errors
    assert_allclose(out[:n], (x * y)[: m * n].reshape(m, n).sum(0), atol=1e-4)


@pytest.mark.parametrize("barrier", range(6))
def test_a_deleted_barrier_is_a_race_even_on_constant_inputs(barrier):
    kernel = compiled(rows, N=128)
    *before, after = str(kernel).split("bar.sync", barrier + 1)
    damaged = kernel.parse("bar.sync".join(before) + "// " + after)
    errors, *_ = run(damaged, 1, np.ones((3, 128), np.float32))
    assert ("race", "global_smem") in [(error.kind, error.buffer) for error in errors]


@pytest.mark.parametrize(
    ("fault", "marks"),
    [("scatter", ["// 2"] * 2), ("sum", ["tl.sum"] * 2), ("scalar", ["old =", "old + 1"])],
)
def test_a_race_in_the_users_kernel_is_reported_at_its_lines(fault, marks):
    (error,), *_ = run(compiled(careless, FAULT=fault), 2, np.zeros((3, 256), np.float32))
    lines, first = inspect.getsourcelines(careless.fn)
    assert error.kind == "race"
    assert all(mark in lines[at.line - first] for mark, at in zip(marks, error.places, strict=True))


def test_a_barrier_lets_a_replicated_value_be_overwritten():
    errors, *_ = run(compiled(careless, FAULT="mended"), 2)
    assert not errors
