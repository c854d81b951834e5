"""`mma` on every device, against dot products recorded on GPUs by Khattak and Mikaitis."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.ir import TARGETS

FORMATS = {"f16": accy.f16, "bf16": accy.bf16, "tf32": accy.f32}


def multiply_add(device, format, a, b, c, sums=accy.f32):
    """`a @ b + c` for stacks of matrices, with the fragments that `k.mma` documents."""
    depth = a.shape[-1]

    @k.define(k.buffer(format), k.buffer(format), k.buffer(sums), block=32)
    def kernel(a, b, c):
        g, t, n = k.lane_id() // 4, k.lane_id() % 4, k.block_id()
        if format is accy.f32:
            in_a = [(g + 8 * (i % 2), t + 4 * (i // 2)) for i in range(4)]
            in_b = [t + 4 * i for i in range(2)]
        else:
            in_a = [(g + 8 * (i // 2 % 2), 2 * t + i % 2 + 8 * (i // 4)) for i in range(8)]
            in_b = [2 * t + i % 2 + 8 * (i // 2) for i in range(4)]
        in_c = [(n * 16 + g + 8 * (i // 2)) * 8 + 2 * t + i % 2 for i in range(4)]
        total = k.mma(
            k.pack(*(a[(n * 16 + row) * depth + col] for row, col in in_a)),
            k.pack(*(b[(n * depth + row) * 8 + g] for row in in_b)),
            k.pack(*(c[at] for at in in_c)),
        )
        for at, value in zip(in_c, total, strict=True):
            c[at] = value

    c = c.astype(sums.dtype)
    device.run(kernel, grid=len(a), args=[a.astype(format.dtype), b.astype(format.dtype), c])
    return c


@pytest.mark.parametrize(
    ("name", "sums"), [*((name, accy.f32) for name in FORMATS), ("f16", accy.f16)]
)
def test_fragments_make_up_the_matrix_product(device, name, sums):
    rng, depth = np.random.default_rng(0), 8 if name == "tf32" else 16
    a, b, c = (rng.integers(-9, 9, (3, *shape)) for shape in [(16, depth), (depth, 8), (16, 8)])
    assert (multiply_add(device, FORMATS[name], a, b, c, sums) == a @ b + c).all()


@pytest.mark.skipif("ACCY_CORPORA" not in os.environ, reason="ACCY_CORPORA is not set")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("gpu", "target"), [("a100", "sm_80"), ("h100", "sm_90")])
def test_mma_gives_the_recorded_bits(device, gpu, target, name):
    core = TARGETS[target].tensor_core
    if device.name == "cuda" and device.target.name != target:
        pytest.skip(f"the recordings are of {target}")
    if device.target.tensor_core != core:
        device = type(device)(
            replace(device.target, tensor_core=core) if device.name == "cpu" else TARGETS[target]
        )
    recorded = np.load(Path(os.environ["ACCY_CORPORA"], "tensor-core", f"{gpu}_{name}.npz"))
    (count, terms), depth = recorded["a"].shape, 8 if name == "tf32" else 16
    # Eight dot products lie on the diagonal of each matrix product.
    stack, place = np.divmod(np.arange(count), 8)
    a, b, c = (np.zeros((stack[-1] + 1, *shape)) for shape in [(16, depth), (depth, 8), (16, 8)])
    a[stack, place, :terms], b[stack, :terms, place] = recorded["a"], recorded["b"]
    c[stack, place, place] = recorded["c"]
    observed = multiply_add(device, FORMATS[name], a, b, c)[stack, place, place]
    assert observed.tobytes() == recorded["d"].tobytes()


@pytest.mark.parametrize("name", ["interp", "emu"])
def test_sm_75_refuses_mma(name):
    matrices = np.ones((1, 16, 16)), np.ones((1, 16, 8)), np.ones((1, 16, 8))
    with pytest.raises(accy.AccyError, match="sm_75") as caught:
        multiply_add(accy.device(name, target="sm_75"), accy.f16, *matrices)
    assert caught.value.kind == "unsupported"
