"""Right results of many kinds pass or are inconclusive, and wrong ones fail with their pattern."""

import numpy as np
import pytest

import accy
from accy import AccyError, bf16, f16, f32, f64, i32
from oracle.accuracy import Model


def normal(*shape, format=f32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(format.dtype)


def specs(*arrays, axes):
    pairs = zip(arrays, axes.split(), strict=True)
    return [accy.spec(x.dtype, **dict(zip(names, x.shape, strict=True))) for x, names in pairs]


def model_of(function, *arrays, axes, **options):
    return Model(accy.trace(function, *specs(*arrays, axes=axes)), arrays, **options)


def matmul_model(a, b, **options):
    def product(a, b):
        wide = f64 if a.format is f64 else f32
        return a.astype(wide).contract(b.astype(wide), "k")

    return model_of(product, a, b, axes="mk kn", **options)


def judged(model, *outputs):
    return model.judge([np.asarray(x) for x in outputs]).outputs[0]


def in_order(a, b, dtype=np.float32):
    return np.cumsum(a.astype(dtype)[:, None, :] * b.T.astype(dtype), axis=-1)[..., -1]


def in_tiles(a, b, size, rounded):
    total, a, b = 0.0, a.astype(float), b.astype(float)
    for at in range(0, len(b), size):
        total = rounded(total + a[:, at : at + size] @ b[at : at + size])
    return total.astype(np.float32)


def truncated(x):
    return (x.view(np.int64) & -(1 << 29)).view(float)


def tf32(x):
    return ((x.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)


def layer_norm(x):
    centred = x - x.mean("n")
    return centred / accy.sqrt((centred * centred).mean("n") + 1e-5)


def softmax(x):
    weights = accy.exp(x - x.max("n"))
    return weights / weights.sum("n")


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("format", [f32, f16, bf16])
@pytest.mark.parametrize(
    "kind", ["normal", "positive", "constant", "one huge term", "sorted signs"]
)
def test_any_order_and_truncating_tensor_cores_never_fail(kind, format):
    a, b = normal(24, 4096), normal(4096, 24)
    if kind == "constant":
        a, b = np.full_like(a, 0.1), np.full_like(b, 0.7)
    elif kind != "normal":
        a, b = np.abs(a), np.abs(b)
    if kind == "one huge term":
        a, a[:, 0] = a / 1000, 3e4
    if kind == "sorted signs":
        a[:, 2048:] *= -1
    a, b = a.astype(format.dtype), b.astype(format.dtype)
    model = matmul_model(a, b)
    for result in (a.astype("f") @ b.astype("f"), in_order(a, b), in_order(a[:, ::-1], b[::-1])):
        assert judged(model, result).status == "passed"
    on_tensor_cores = judged(model, in_tiles(a, b, 8, truncated))
    assert on_tensor_cores.status != "failed"
    assert on_tensor_cores.status == "passed" or (format is f32 and kind != "normal")
    assert judged(model, np.zeros((24, 24), "f")).status == "failed"


@pytest.mark.parametrize("count", [100, 4096, 2**20])
@pytest.mark.parametrize("first", [0.1, 1e7])
@pytest.mark.parametrize("term", [0.1, 0.3337, 1000.01])
def test_sums_of_constants_and_stagnating_sums_never_fail(term, first, count):
    x = np.full(count, term, "f")
    x[0] = first
    model = model_of(lambda x: x.sum("n"), x, axes="n")
    for total in (np.cumsum(x)[-1], x.sum(), np.cumsum(x.reshape(-1, 4), axis=0)[-1].sum()):
        assert judged(model, total).status != "failed"


def test_one_whole_number_missing_from_a_long_sum_fails():
    x = np.random.default_rng(0).integers(1, 3, 2**20).astype("f")
    model = model_of(lambda x: x.sum("n"), x, axes="n")
    assert judged(model, x.sum()).status == "passed"
    assert judged(model, x.sum() - 1).status == "failed"


def test_near_tie_leaves_open_only_the_rows_that_it_can_change():
    def route(x, gate, experts):
        return experts.gather(x.contract(gate, "k").argmax("e"), "e")

    x, gate, experts = (normal(*s, format=bf16, seed=1) for s in ((2048, 32), (32, 8), (8, 16)))
    model = model_of(route, x, gate, experts, axes="mk ke en")
    scores = x.astype("f") @ gate.astype("f")
    exact, rounded = scores.argmax(1), scores.astype(bf16.dtype).astype("f").argmax(1)
    assert (exact != rounded).any()
    for choice in (exact, rounded):
        verdict = judged(model, experts[choice])
        assert verdict.status != "failed"
        assert verdict.inconclusive[exact != rounded].all()
        assert verdict.passed.mean() > 0.85
    assert verdict.doubt.reason == "choice"
    assert judged(model, experts[scores.argmin(1)]).status == "failed"


def test_integer_outputs_must_be_exact():
    x = normal(64, 50)
    model, right = model_of(lambda x: (x * 3.3).argmax("n"), x, axes="mn"), x.argmax(1).astype("i")
    assert judged(model, right).status == "passed"
    right[7] += 1
    verdict = judged(model, right)
    assert (verdict.status, verdict.failure.index) == ("failed", (7,))


@pytest.mark.parametrize("depth", [256, 4096, 14336])
def test_tf32_fails_by_name_unless_allowed(depth):
    a, b = normal(32, depth), normal(depth, 32)
    failure = judged(matmul_model(a, b), tf32(a) @ tf32(b)).failure
    assert (failure.explained_by, failure.pattern) == ("tf32", "everywhere")
    assert "TF32" in str(failure)
    allowed = matmul_model(a, b, allow="tf32")
    chopped = [(x.view(np.int32) & ~0x1FFF).view(np.float32) for x in (a, b)]
    assert judged(allowed, tf32(a) @ tf32(b)).status == "passed"
    assert judged(allowed, chopped[0] @ chopped[1]).status == "passed"


@pytest.mark.parametrize("format", [f16, bf16])
def test_narrow_accumulator_fails_by_name_unless_allowed(format):
    a, b = normal(32, 512, format=format), normal(512, 32, format=format)
    result = in_tiles(a, b, 16, lambda x: x.astype(format.dtype).astype(float))
    name = f"{format}_accumulator"
    assert judged(matmul_model(a, b), result).failure.explained_by == name
    assert judged(matmul_model(a, b, allow=[name]), result).status == "passed"


def test_scale_error_as_small_as_truncation_is_not_taken_for_it():
    a, b = normal(64, 4096), normal(4096, 64)
    assert judged(matmul_model(a, b), (a @ b) * np.float32(1 - 2e-5)).failure.pattern == "scale"


@pytest.mark.parametrize(
    ("where", "factor", "pattern", "words"),
    [
        (np.s_[:], 1.005, "scale", "1.005"),
        (np.s_[5], 1.01, "row", "row 5"),
        (np.s_[:, 9], 1.01, "column", "column 9"),
        (np.s_[:, 64:], 0.9, "tile_edge", "tile of 64"),
        (np.s_[:, 15::16], 0.9, "tile_edge", "tile of 16"),
        (np.s_[32:], 0.9, "tile_edge", "rows 32"),
        (np.s_[16:32, 16:32], 0.9, "tile", "rows 16"),
        (np.s_[[3, 11, 20], [50, 2, 31]], 2, "scattered", "3 of"),
        (np.s_[4], np.nan, "not_finite", "row 4"),
        (np.s_[4, 4], np.inf, "not_finite", "1 of"),
    ],
)
def test_failure_has_its_pattern_and_its_elements(where, factor, pattern, words):
    a, b = normal(37, 64), normal(64, 70)
    result, wrong = a @ b, np.zeros((37, 70), bool)
    result[where] *= np.float32(factor)
    wrong[where] = True
    verdict = judged(matmul_model(a, b), result)
    assert (verdict.failure.pattern, verdict.failure.explained_by) == (pattern, None)
    assert words in str(verdict)
    assert verdict.failure.times > 10
    assert (verdict.failed == wrong).mean() > 0.99


def test_other_stable_formulas_pass_and_an_unstable_one_fails():
    x = normal(16, 256) + np.float32(1000)
    model, mean = model_of(layer_norm, x, axes="mn"), x.mean(1, keepdims=True)
    scale = 1 / np.sqrt(x.var(1, keepdims=True) + np.float32(1e-5))
    assert judged(model, x * scale - mean * scale).status == "passed"
    in_one_pass = (x * x).mean(1, keepdims=True) - mean * mean
    assert judged(model, (x - mean) / np.sqrt(in_one_pass)).status == "failed"
    a, b, c = (normal(4096, seed=seed) for seed in range(3))
    model = model_of(lambda a, b, c: (a - b) * c, a, b, c, axes="n n n")
    assert judged(model, a * c - b * c).status == "passed"


def test_masks_and_large_logits():
    x = 60 * normal(16, 64)
    x[:, 40:], x[3] = -np.inf, -np.inf
    model = model_of(softmax, x, axes="mn")
    with np.errstate(all="ignore"):
        right, naive = numpy_softmax(x), np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert judged(model, right).status == "passed"
    assert judged(model, np.where(right < 2.0**-126, 0, right)).status == "passed"
    assert judged(model, naive).failure.pattern == "not_finite"
    assert judged(model, np.nan_to_num(right, nan=1)).status == "failed"


def test_huge_masked_values_do_not_excuse_the_others():
    x, mask = normal(16, 64), np.zeros((16, 64), "f")
    mask[:, 8:] = f32.min
    model = model_of(lambda x, mask: accy.tanh(x) + mask, x, mask, axes="mn mn")
    assert judged(model, np.tanh(x) + mask).status == "passed"
    assert judged(model, np.tanh(x) * np.float32(1.001) + mask).status == "failed"


def test_weights_of_attention_may_be_rounded_only_for_narrow_inputs():
    def attention(scores, v):
        return softmax(scores.astype(f32)).contract(v.astype(f32), "n")

    scores, v = normal(32, 64, format=bf16), normal(64, 32, format=bf16)
    wide = scores.astype("f"), v.astype("f")
    result = numpy_softmax(wide[0]).astype(bf16.dtype).astype("f") @ wide[1]
    assert judged(model_of(attention, scores, v, axes="mn nd"), result).status == "passed"
    assert judged(model_of(attention, *wide, axes="mn nd"), result).status == "failed"


def test_flushed_subnormal_operands_pass():
    x = normal(256)
    x[:16] *= np.float32(1e-39)
    model = model_of(lambda x: x * 1e30, x, axes="n")
    for each in (x, np.where(np.abs(x) < 2.0**-126, 0, x)):
        assert judged(model, each * np.float32(1e30)).status == "passed"


def test_tanh_may_have_its_documented_gpu_error_under_approx():
    x = normal(4096)
    wobble = np.random.default_rng(0).uniform(-1, 1, x.shape)
    model = model_of(accy.tanh, x, axes="n")
    assert judged(model, (np.tanh(x) * (1 + 1.2e-5 * wobble)).astype("f")).status == "passed"
    coarse = (np.tanh(x) * (1 + 2.0**-11 * wobble)).astype("f")
    assert judged(model, coarse).failure.explained_by == "approx"
    assert judged(model_of(accy.tanh, x, axes="n", allow="approx"), coarse).status == "passed"


def test_f64_is_judged_to_its_own_precision():
    a, b = normal(32, 512, format=f64), normal(512, 32, format=f64)
    model = matmul_model(a, b)
    assert judged(model, a @ b).status == judged(model, in_order(a, b, float)).status == "passed"
    assert judged(model, a @ b * (1 + 1e-13)).failure.pattern == "scale"
    narrow = in_tiles(a, b, 16, lambda x: x.astype("f").astype(float)).astype(float)
    assert judged(model, narrow).failure.explained_by == "f32_accumulator"


def test_model_too_wide_to_tell_zeros_never_passes_and_names_the_op():
    x = normal(64)
    model = model_of(lambda x: (x + 1e9) - 1e9, x, axes="n")
    for result in (x, np.zeros_like(x), x[::-1]):
        verdict = judged(model, result)
        assert verdict.status == "inconclusive"
        assert not verdict.passed.any()
    assert (verdict.doubt.op.name, verdict.doubt.reason) == ("sub", "growth")
    assert "test_model.py" in str(verdict)
    assert "Try" in str(verdict)


def test_reference_that_overflows_is_inconclusive():
    x = normal(64, format=f16) + np.float16(4000)
    verdict = judged(model_of(lambda x: x * x / x, x, axes="n"), np.full_like(x, np.inf))
    assert (verdict.status, verdict.doubt.op.name) == ("inconclusive", "mul")


def test_deep_loop_passes_and_garbage_from_it_fails():
    def deep(x, w):
        def layer(x):
            return layer_norm(x + accy.tanh(x.contract(w, "n").rename(k="n")))

        return accy.scan(layer, x, length=24)

    x, w = normal(16, 64), normal(64, 64) / np.float32(16)
    program = accy.trace(deep, *specs(x, w, axes="mn nk"))
    model, (right,) = (
        Model(program, [x, w]),
        accy.compile(program, "interp").capture([x, w]).outputs,
    )
    assert judged(model, right).status == "passed"
    for wrong in (np.zeros_like(x), right[::-1], right * np.float32(1.005)):
        assert judged(model, wrong).status == "failed"


def test_same_seed_gives_the_same_verdict():
    x = normal(8, 64)
    first, again, other = (
        judged(model_of(softmax, x, axes="mn", seed=seed), numpy_softmax(x)) for seed in (5, 5, 6)
    )
    assert np.array_equal(first.z, again.z)
    assert not np.array_equal(first.z, other.z)


def test_bad_arguments_are_refused():
    x = normal(4)
    with pytest.raises(AccyError, match="bf16_accumulator"):
        model_of(accy.exp, x, axes="n", allow="bf16")
    model = model_of(accy.exp, x, axes="n")
    with pytest.raises(AccyError, match=r"is int32\[4\]"):
        model.judge([x.astype(i32.dtype)])
    with pytest.raises(AccyError, match="1 outputs, not 2"):
        model.judge([x, x])
