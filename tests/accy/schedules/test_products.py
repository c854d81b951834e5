import numpy as np
import pytest

import accy
from accy.backends.ptx import BACKEND
from accy.backends.ptx.assembler import assemble
from accy.ir.targets import TARGETS
from accy.passes.pipeline import DEFAULT, Context
from tests.accy.programs import assert_right, compiled_right, floats, product, schedules, softmax

EXACT = ("small_integers",)


def factors(format, m, k, n, **batch):
    return accy.spec(format, **batch, m=m, k=k), accy.spec(format, **batch, k=k, n=n)


def attention(q, k, v):
    weights = softmax(q.contract(k, "head", accumulate=accy.f32).astype(accy.f32) * 0.125, "ctx")
    return weights.astype(v.format).contract(v, "ctx")


def attention_by_reciprocal(q, k, v):
    scores = q.contract(k, "head") * 0.125
    e = accy.exp(scores - scores.max("ctx"))
    return (e * (1 / e.sum("ctx"))).contract(v, "ctx")


def attention_divided_last(q, k, v):
    scores = k.contract(q * 0.125, "head")
    e = accy.exp(scores - scores.max("ctx"))
    return e.contract(v, "ctx") / e.sum("ctx")


def attention_with_values_first(q, k, v):
    scores = (q / 8).contract(k, "head")
    pos, ctx = (accy.iota(accy.i32, axis, {axis: scores.axes[axis]}) for axis in ("pos", "ctx"))
    mask = accy.select(pos >= ctx, accy.full(q.format, 0), -np.inf)
    return v.contract(softmax(mask + scores, "ctx"), "ctx")


ATTENTIONS = [
    attention,
    attention_by_reciprocal,
    attention_divided_last,
    attention_with_values_first,
]


def heads(pos, ctx, size, format=accy.f32):
    q, k = accy.spec(format, h=2, pos=pos, head=size), accy.spec(format, h=2, ctx=ctx, head=size)
    return q, k, accy.spec(format, h=2, ctx=ctx, out=size)


def fused(program):
    """The kinds of a GPU's kernels, which are known long before their code is."""
    groups = DEFAULT.through("fuse")(program, Context(TARGETS["sm_90"], BACKEND)).nodes
    return [group.kind for group in groups]


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (2, 2, 2), (1, 37, 5), (7, 1, 5), (37, 301, 70), (271, 9, 523)]
)
def test_products_of_odd_sizes(device, m, k, n):
    kinds = ("scaled", *EXACT, "one_special")
    executable = compiled_right(device, product, *factors(accy.f32, m, k, n), kinds=kinds)
    assert len(executable.kernels) == 1


@pytest.mark.parametrize(
    ("format", "batch", "m", "k", "n"),
    [(accy.f32, 4, 256, 192, 256), (accy.f16, 4, 256, 192, 256), (accy.f16, 256, 128, 16, 64)],
    ids=["f32", "f16", "the largest GPU tiles"],
)
def test_a_batch_of_large_products(device, format, batch, m, k, n):
    specs, rng = factors(format, m, k, n, batch=batch), np.random.default_rng(0)
    a, b = (rng.choice(np.float32([-3, -2, -1, 1, 2, 3]), spec.shape) for spec in specs)
    executable = accy.compile(accy.trace(product, *specs), device)
    assert schedules(executable) == ["matrix"]
    assert (executable(a.astype(format.dtype), b.astype(format.dtype)) == a @ b).all()


@pytest.mark.parametrize("format", [accy.f64, accy.f16, accy.bf16, accy.f8e5m2, accy.i8, accy.u64])
@pytest.mark.parametrize("is_turned", [False, True])
def test_products_in_other_formats_and_orders(device, format, is_turned):
    turned = accy.spec(format, k=40, m=19), accy.spec(format, n=35, k=40)
    specs = turned if is_turned else factors(format, 19, 40, 35)
    compiled_right(device, product, *specs, kinds=("scaled", *EXACT))


@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
@pytest.mark.parametrize(("format", "math"), [(accy.f16, "strict"), (accy.f32, "tf32")])
def test_products_on_older_gpus(target, format, math):
    device = accy.device("emu", target=target)
    compiled_right(device, product, *factors(format, 37, 72, 70), math=math, kinds=EXACT)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("format", "math", "has_tensor_op"),
    [
        (accy.f16, "strict", True),
        (accy.bf16, "strict", True),
        (accy.f32, "tf32", True),
        (accy.f32, "fast", False),
    ],
)
def test_gpu_products_use_what_the_target_has(target, format, math, has_tensor_op):
    program = accy.trace(product, *factors(format, 256, 192, 256, batch=4))
    (launch,) = accy.compile(program, target=target, math=math).kernels
    assert ("mma.sync" in launch.code) == (has_tensor_op and target != "sm_75")
    assert ("cp.async.wait_group 1" in launch.code) == (target != "sm_75")
    assert assemble(launch.code, target)


def test_tiles_may_reach_far_past_a_thin_matrix():
    program = accy.trace(product, *factors(accy.i8, 2, 2, 2**28))
    assert schedules(accy.compile(program, target="sm_90")) == ["matrix"]


def test_the_answer_does_not_depend_on_the_number_of_threads(monkeypatch):
    def both(a, b):
        return product(a, b), a.sum()

    program, rng = accy.trace(both, *factors(accy.f32, 300, 300, 300)), np.random.default_rng(0)
    a, b = rng.standard_normal((2, 300, 300), np.float32)
    answers = set()
    for threads in "1", "2", "5":
        monkeypatch.setenv("ACCY_NUM_THREADS", threads)
        answers.add(tuple(result.tobytes() for result in accy.compile(program)(a, b)))
    assert len(answers) == 1


@pytest.mark.parametrize(
    ("fn", "pos", "ctx", "size"),
    [(attention, 128, 128, 64), *((fn, 37, 70, 20) for fn in ATTENTIONS)],
)
def test_short_attention_is_one_kernel(device, fn, pos, ctx, size):
    executable = compiled_right(device, fn, *heads(pos, ctx, size), kinds=("scaled",))
    assert schedules(executable) == ["matrix"]
    assert len(executable.plan.buffers) == 4


@pytest.mark.parametrize("fn", ATTENTIONS)
def test_long_attention_is_one_gpu_kernel_only_with_rescale(device, fn):
    program = accy.trace(fn, *heads(33, 171, 6))
    executable = accy.compile(program, device, math={"rescale"})
    assert_right(executable, ("scaled", "one_special", "huge"))
    assert len(fused(program)) > 1
    assert len(executable.kernels) == 1


@pytest.mark.parametrize("fn", ATTENTIONS)
@pytest.mark.parametrize("format", [accy.f32, accy.bf16, accy.f64])
@pytest.mark.parametrize(("ctx", "math"), [(128, "strict"), (4099, "rescale")])
def test_attention_is_one_gpu_kernel_in_any_format(fn, format, ctx, math):
    program = accy.trace(fn, *heads(128, ctx, 64, format), math=math)
    assert fused(program) == ["attention"]


def test_weights_that_cannot_be_rescaled_are_computed_in_passes(device):
    def rounded(q, k, v):
        scores = q.contract(k, "head")
        weights = accy.exp(scores - scores.max("ctx")).astype(accy.i32)
        return weights.contract(v.astype(accy.i32), "ctx")

    program = accy.trace(rounded, *heads(3, 170, 2))
    q, k, v = (np.ones(port.shape, np.float32) for port in program.inputs)
    k[:, [100, 169]] = 2  # the only scores whose weights do not truncate to 0
    assert (accy.compile(program, device, math={"rescale"})(q, k, v) == 2).all()


def test_online_softmax_survives_chunks_and_rows_that_are_all_masked(device):
    def masked(q, k, v, mask):
        return softmax(q.contract(k, "head") + mask, "ctx").contract(v, "ctx")

    program = accy.trace(masked, *heads(2, 200, 4), floats(pos=2, ctx=200))
    q, k, v = (np.ones(port.shape, np.float32) for port in program.inputs[:3])
    mask = np.full((2, 200), -np.inf, np.float32)
    mask[0, 198:] = 0
    result = accy.compile(program, device, math={"rescale"})(q, k, v, mask)
    assert (result[:, 0] == 1).all()
    assert np.isnan(result[:, 1]).all()


@pytest.mark.parametrize(
    ("fn", "format", "ctx", "math"),
    [
        (attention, accy.f32, 160, "strict"),
        (attention, accy.f16, 1024, "fast"),
        (attention_with_values_first, accy.f16, 1024, "fast"),
        (attention_with_values_first, accy.f64, 80, "strict"),
    ],
)
def test_attention_assembles(fn, format, ctx, math):
    program = accy.trace(fn, *heads(128, ctx, 64, format))
    (launch,) = accy.compile(program, target="sm_90", math=math).kernels
    assert ("mma.sync" in launch.code) == (format is accy.f16)
    assert assemble(launch.code, "sm_90")


def test_half_attention(device):
    compiled_right(device, attention, *heads(37, 70, 24, accy.f16), kinds=("scaled", "constant"))
