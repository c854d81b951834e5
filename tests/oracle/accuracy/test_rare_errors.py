"""Sound results whose errors are larger than independent roundings of the formula would give."""

import numpy as np
import pytest

import accy
from accy import bf16, f16, f32
from tests.oracle.accuracy.test_model import (
    in_order,
    in_tiles,
    judged,
    matmul_model,
    model_of,
    normal,
    softmax,
    truncated,
)


@pytest.mark.parametrize("signs", [np.positive, np.abs])
@pytest.mark.parametrize("seed", range(3))
def test_truncation_in_another_order_does_not_fail(signs, seed):
    a, b = signs(normal(32, 4096, seed=seed)), signs(normal(4096, 32, seed=seed))
    order = np.random.default_rng(seed).permutation(4096)
    result = in_tiles(a[:, order], b[order], 8, truncated)
    model = matmul_model(a, b)
    assert judged(model, result).status != "failed"
    grown = 2 * (a.astype(float) @ b) - result
    assert judged(model, grown.astype("f")).status == "failed"


@pytest.mark.parametrize("depth", [4096, 14336])
def test_truncated_tf32_operands_are_not_taken_for_a_truncated_sum(depth):
    a, b = normal(32, depth), normal(depth, 32)
    x, y = ((each.view(np.int32) & ~0x1FFF).view(np.float32) for each in (a, b))
    assert judged(matmul_model(a, b), x @ y).failure.explained_by == "tf32"


def test_softmax_through_the_logarithm_of_its_sum():
    x = normal(64, 16)
    x[:, 0] += 8
    x += np.float32(1000)
    highest = x.max(1, keepdims=True)
    logarithm = highest + np.log(np.exp(x - highest).sum(1, keepdims=True))
    model, result = model_of(softmax, x, axes="mn"), np.exp(x - logarithm)
    assert judged(model, result).status == "passed"
    assert judged(model, result * np.float32(1.001)).status == "failed"


@pytest.mark.parametrize("first", [0.3, 0.45, 0.7, 0.9])
def test_operands_that_are_nearly_equal_round_alike(first):
    def product(x, w):
        return (x.astype(f32) * 1e-4 + first).contract(w.astype(f32), "k")

    x, w = normal(32, 1024, format=bf16), np.abs(normal(1024, 32, format=bf16))
    operand = (x.astype("f") * np.float32(1e-4) + np.float32(first)).astype(bf16.dtype)
    model, result = model_of(product, x, w, axes="mk kn"), operand.astype("f") @ w.astype("f")
    assert judged(model, result).status == "passed"
    assert judged(model, result * np.float32(1.05)).status == "failed"


@pytest.mark.parametrize("seed", range(2))
def test_some_of_very_many_near_ties_are_reversed_from_far_away(seed):
    def gate(x, w):
        return ((x * w).astype(f32).sum("k") > 0).astype(f32)

    # The products nearly cancel, so a tenth of the sums are near ties.
    x = 1 + normal(1 << 16, 8, seed=seed) / 50
    w = (1 + normal(1 << 16, 8, seed=seed + 9) / 50) * np.tile([1, -1], 4)
    x, w = x.astype(bf16.dtype), w.astype(bf16.dtype)
    # It rounds no more often than the program does, but its products are scaled first.
    terms = (x.astype("f") * w.astype("f") * np.float32(1.1)).astype(bf16.dtype).astype("f")
    verdict = judged(model_of(gate, x, w, axes="mk mk", seed=seed), (terms.sum(1) > 0).astype("f"))
    assert verdict.status != "failed"


def test_error_that_alone_may_overflow_leaves_an_infinity_open():
    x = normal(256, format=f16) / np.float16(8)
    model = model_of(lambda x: ((x + 1000) - 1000) * 1000 * 300, x / np.float16(64), axes="n")
    assert judged(model, np.full_like(x, np.inf)).status == "inconclusive"


def test_rows_that_are_nearly_equal_share_the_errors_of_their_sums():
    a, b = normal(1, 128) / 2000 + normal(256, 128) * 1e-9, normal(128, 64)
    a[:, 0] = 11 + normal(256) / 10_000
    model, result = matmul_model(a, b), in_order(a, b)
    assert judged(model, result).status == "passed"
    assert judged(model, result * np.float32(1.0001)).status == "failed"


def test_a_comparison_of_the_nan_from_an_overflow_may_go_either_way():
    def count(x):
        return accy.select(x * 300 * 300 - x * 300 * 200 <= 0, 0, x).astype(f32).sum("k")

    x = 4 + normal(64, 4096, format=f16) / np.float16(8)
    verdict = judged(model_of(count, x, axes="mk"), np.zeros(64, "f"))
    assert (verdict.status, "may overflow" in str(verdict)) == ("inconclusive", True)
    model = model_of(count, x / np.float16(64), axes="mk")
    assert judged(model, np.zeros(64, "f")).status == "failed"
