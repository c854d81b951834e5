"""References, inputs and subjects that are PyTorch's or JAX's."""

import numpy as np
import pytest

import accy
import fakegpu
import oracle
from accy import f32
from accy import kernel as k

pytestmark = pytest.mark.extras


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_module_is_its_own_reference(torch, dtype):
    nn, dtype = torch.nn, getattr(torch, dtype)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.LayerNorm(128)).to(dtype)
    x = torch.randn(16, 64, dtype=dtype, requires_grad=True)
    oracle.assert_accurate(model(x), model, x)
    with pytest.raises(AssertionError, match="times too large"):
        oracle.assert_accurate(model(x) * 1.05, model, x)


def test_wrong_gelu_fails(torch):
    gelu, x = torch.nn.functional.gelu, torch.randn(4096)
    oracle.assert_accurate(gelu(x), gelu, x)
    with pytest.raises(AssertionError, match="times too large"):
        oracle.assert_accurate(gelu(x, approximate="tanh"), gelu, x)


def test_subject_gets_tensors_and_numbers_as_the_reference_does(torch):
    def gradient(batch, power):
        return torch.autograd.grad((batch["x"] * batch["y"]).pow(power).sum(), batch["x"])

    inputs = {"x": torch.randn(64, requires_grad=True), "y": torch.randn(64)}, 3
    assert oracle.check(gradient, subject=gradient, inputs=inputs, standard="accuracy").ok
    wrong = oracle.check(gradient, subject=lambda batch, _: gradient(batch, 2), inputs=inputs)
    assert [finding.kind for finding in wrong.findings] == ["wrong_value"]


def test_subject_that_works_in_place_leaves_the_inputs_alone(torch):
    x = torch.randn(64)
    before = x.clone()
    assert oracle.check(torch.exp, subject=torch.exp_, inputs=[x], standard="accuracy").ok
    assert torch.equal(x, before)


def test_subject_of_a_program_gets_arrays_unless_it_is_a_module(torch):
    model, x = torch.nn.LayerNorm(256), torch.randn(4, 256, requires_grad=True)
    program = accy.from_torch(model, x)
    assert oracle.check(program, subject=model, standard="accuracy").ok
    options = {"inputs": [x], "standard": "accuracy"}
    assert oracle.check(program, subject=lambda x: model(torch.from_numpy(x)), **options).ok
    oracle.assert_accurate(accy.compile(program, "interp")(x), program, x)


@pytest.mark.parametrize("takes_all", [True, False])
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_reference_of_a_launch_is_traced(library, takes_all):
    module = pytest.importorskip(library)

    @k.define(k.buffer(f32, 128), k.buffer(f32, 128), k.scalar(f32), block=128, grid=1)
    def swish(out, x, beta):
        at = k.thread_id()
        out[at] = x[at] / (1 + accy.exp(-beta * x[at]))

    def by_tanh(x, beta=1.0):
        return x * (0.5 + 0.5 * module.tanh(x * beta / 2))

    x = module.asarray(np.random.default_rng(0).standard_normal(128, "f"))
    if library == "torch":
        x.requires_grad_()
    for beta, is_right in (1.0, True), (1.01, False):
        reference = (lambda out, x, _: by_tanh(x)) if takes_all else by_tanh
        args = [module.zeros(128), x, beta]
        launch = oracle.Launch(swish, args=args, outputs=[0], reference=reference)
        report = oracle.check(launch, on="interp", standard="accuracy")
        assert (report.ok, bool(report.findings)) == (is_right, not is_right)


def test_jax_function_is_a_reference():
    jax = pytest.importorskip("jax")

    def layer(weights, x, scale):
        return {"y": jax.nn.softmax(x @ weights["w"] * scale + weights["b"])}

    keys = jax.random.split(jax.random.key(0), 3)
    w, b, x = map(jax.random.normal, keys, [(64, 32), (32,), (16, 64)])
    inputs = {"w": w, "b": b}, x, 0.125
    oracle.assert_accurate(jax.jit(layer)(*inputs), layer, *inputs)
    assert oracle.check(layer, subject=jax.jit(layer), inputs=inputs, standard="accuracy").ok
    with pytest.raises(AssertionError, match="times too large"):
        oracle.assert_accurate(layer(*inputs[:2], 0.1251), layer, *inputs)


def test_layer_norm_of_pytorch_passes_against_the_textbook_formula(torch):
    def definition(x):
        centred = x - x.mean("col")
        return centred / accy.sqrt((centred * centred).mean("col") + 1e-5)

    def subject(x):
        return torch.nn.functional.layer_norm(torch.from_numpy(x), [256])

    program = accy.trace(definition, accy.spec(f32, row=4, col=256))
    assert oracle.check(program, subject=subject, standard="accuracy").ok


@pytest.mark.parametrize("is_stable", [True, False])
def test_triton_attention_must_subtract_its_maximum(torch, is_stable):
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def attend(out, queries, keys, values, STABLE: tl.constexpr):
        at = 32 * tl.arange(0, 32)[:, None] + tl.arange(0, 32)
        scores = 0.125 * tl.dot(tl.load(queries + at), tl.trans(tl.load(keys + at)))
        weights = tl.exp(scores - STABLE * tl.max(scores, 1, keep_dims=True))
        total = tl.dot(weights.to(tl.bfloat16), tl.load(values + at))
        tl.store(out + at, total / tl.sum(weights, 1, keep_dims=True))

    def attention(*qkv):
        heads = (x[None, None] for x in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*heads, scale=0.125)

    reference = accy.from_torch(attention, *torch.zeros(3, 32, 32, dtype=torch.bfloat16))
    kernel = fakegpu.from_triton(attend, ["*bf16"] * 4, {"STABLE": int(is_stable)})
    args = [accy.spec(accy.bf16, row=32, col=32)] * 4
    launch = oracle.Launch(kernel, grid=1, args=args, outputs=[0], reference=reference)
    report = oracle.check(launch, on="emu", standard="accuracy")
    assert report.ok == is_stable
    assert [each.cause for each in report.findings] == ([] if is_stable else ["NaN or infinity"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_batch_norm_may_round_its_statistics_or_not(torch, dtype):
    layer = torch.nn.BatchNorm2d(8, track_running_stats=False).to(getattr(torch, dtype))
    x = (torch.randn(4, 8, 8, 8) + 9).to(layer.weight.dtype)
    wide = torch.nn.functional.batch_norm(x.float(), None, None, training=True).to(x.dtype)
    for result in (layer(x), wide):
        oracle.assert_accurate(result, layer, x)
    with pytest.raises(AssertionError, match="too large"):
        oracle.assert_accurate(wide * 1.02, layer, x)
