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


def on_target(device, target):
    """`device`, or one of its kind with the tensor core of `target`."""
    core = TARGETS[target].tensor_core
    if device.name == "cuda" and device.target.name != target:
        pytest.skip(f"the expected bits are those of {target}")
    if device.target.tensor_core == core:
        return device
    is_cpu = device.name == "cpu"
    return type(device)(replace(device.target, tensor_core=core) if is_cpu else TARGETS[target])


def dots(device, format, cases, sums=accy.f32):
    """The result for each `(a, b, c)`, where `a` and `b` are the first terms of a dot product."""
    depth = 8 if format is accy.f32 else 16
    a, b, c = (np.zeros((len(cases), *shape)) for shape in [(16, depth), (depth, 8), (16, 8)])
    for i, (row, column, start) in enumerate(cases):
        a[i, 0, : len(row)], b[i, : len(column), 0], c[i, 0, 0] = row, column, start
    return multiply_add(device, format, a, b, c, sums)[:, 0, 0]


@pytest.mark.parametrize("name", ["bf16", "tf32"])
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_sum_is_truncated_but_overflows_to_infinity(device, target, name):
    most = accy.f32.max
    cases = [
        ([2.0**64], [2.0**64], 0),
        ([-(2.0**100)], [2.0**100], 1),
        ([2.0**52], [2.0**52], most),  # exactly 2^128
        ([2.0**51], [2.0**52], most),  # half a spacing below that
        ([2.0**64, -(2.0**64)], [2.0**64, 2.0**63], 0),  # only the block's sum can overflow
    ]
    found = dots(on_target(device, target), FORMATS[name], cases)
    assert found.tolist() == [np.inf, -np.inf, np.inf, most, 2.0**127]


@pytest.mark.parametrize(("target", "last_bit"), [("sm_80", -156), ("sm_90", -158)])
def test_tiny_products_lose_the_bits_below_the_floor_of_alignment(device, target, last_bit):
    # 2^-140 less a trifle truncates to the f32 before it, unless the trifle is lost first.
    cases = [([2.0**-70, -(2.0**-70)], [2.0**-70, 2.0 ** (last_bit + 70 - n)], 0) for n in (0, 1)]
    found = dots(on_target(device, target), accy.bf16, cases)
    assert found.tolist() == [2.0**-140 - 2.0**-149, 2.0**-140]


@pytest.mark.parametrize(("target", "last_bit"), [("sm_80", -44), ("sm_90", -46)])
def test_an_f16_sum_has_a_floor_of_its_own(device, target, last_bit):
    # 2^-25 is a tie that rounds to zero, unless a trifle is kept beside it.
    cases = [([2.0**-12, 2.0**-23], [2.0**-13, 2.0 ** (last_bit + 23 - n)], 0) for n in (0, 1)]
    found = dots(on_target(device, target), accy.f16, cases, accy.f16)
    assert found.tolist() == [2.0**-24, 0]


def test_a_sum_of_negative_zeros_is_positive(device):
    assert dots(device, accy.f16, [([-0.0] * 16, [1] * 16, -0.0)]).tobytes() == bytes(4)


@pytest.mark.skipif("ACCY_CORPORA" not in os.environ, reason="ACCY_CORPORA is not set")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("gpu", "target"), [("a100", "sm_80"), ("h100", "sm_90")])
def test_mma_gives_the_recorded_bits(device, gpu, target, name):
    device = on_target(device, target)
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
