"""Values that OpInfo's samples seldom hold: NaNs, ties, extremes, and mixed or narrow dtypes."""

import itertools
import math
import random

import pytest

import accy
import oracle
from tests.accy.interop.pytorch.support import assert_agrees, randn, run, torch, with_gradients

pytestmark = pytest.mark.extras
F, nan, inf = torch.nn.functional, math.nan, math.inf

EDGES = [0.0, -0.0, 1e-30, -1e-6, 0.5, -0.5, 1.0, -1.0, 1.0001, 2.5, -3.0, 5.0, 10.0, 1000.0]
EDGES += [25.0, -25.0, 88.0, -80.0, 1e20, -1e20, 3e38, inf, -inf, nan]
UNARY = """abs acos acosh asin asinh atan atanh ceil cosh erf erfc exp expm1 floor frac isfinite
isinf isnan log log10 log1p log2 logical_not neg reciprocal relu round rsqrt sgn sigmoid sign
signbit sinh sqrt square tanh trunc"""
ACTIVATIONS = "celu elu hardshrink hardsigmoid hardtanh leaky_relu logsigmoid mish relu6 selu silu"
BINARY = """add atan2 copysign div eq floor_divide fmax fmin fmod ge hypot logaddexp logical_xor lt
maximum minimum mul ne nextafter pow remainder sub xlogy"""


@pytest.mark.parametrize("name", [*UNARY.split(), *ACTIVATIONS.split(), "softplus"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_is_relatively_accurate_over_its_whole_range(name, dtype):
    fn, x = getattr(torch, name, None) or getattr(F, name), torch.tensor(EDGES, dtype=dtype)
    actual = run(accy.from_torch(fn, x), x)
    rtol = 8 * torch.finfo(dtype).eps if name != "erfc" else max(torch.finfo(dtype).eps, 1e-12)
    expected = fn(x.double()).to(actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("name", BINARY.split())
def test_a_binary_op_agrees_on_every_pair_of_special_values(name):
    x = torch.tensor([0.0, -0.0, 0.1, 0.5, 1.0, -1.0, 2.0, -7.5, 1e30, inf, -inf, nan])
    assert_agrees(getattr(torch, name), x[:, None], x, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integer_ops_wrap_and_round_as_in_pytorch(dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor([info.min, info.max, 0, 1, 2, 7, 33, 70, -2, -7]).to(dtype)

    def fn(a, b):
        by = torch.where(b == 0, 3, b)
        divided = a // by, a % by, a.fmod(by), a.div(by, rounding_mode="trunc"), a / b
        others = a << b, a >> b, a**3, a ** (b % 5), a * b, a - b, -a, a.abs(), a.sign(), ~a
        scalars = a + 300, a > 300, a == -2, a < 2.5, a * 0.5, a.clamp(1, 9), 5 - a
        return divided, others, scalars, a.sum(), a.cumsum(0), a.prod(), a.float().bool()

    assert_agrees(fn, x[:, None], x)


def test_types_are_promoted_as_in_pytorch():
    dtypes = torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64
    xs = [torch.tensor([0, 1, 3]).to(dtype) for dtype in dtypes]

    def fn(xs):
        pairs = itertools.product(xs, [*xs, *(x[2] for x in xs), True, 2, 2.5])
        return [(a + b, a * b, a / b, a < b, torch.where(a > 0, a, b)) for a, b in pairs]

    assert_agrees(fn, xs, rtol=0, atol=0)


def test_narrow_floats_are_computed_in_f32_and_rounded_once():
    x = torch.full((4, 4096), 60.0, dtype=torch.float16)

    def fn(x):
        sums = x.mean(), (x / 60).sum(1), (x / 60).cumsum(1), x.var(), x.norm(dim=1)
        return sums, x * 1e-8, (x * 1000).softmax(1), x @ x.T / 60

    program = assert_agrees(fn, x, rtol=0, atol=0)
    # Eager PyTorch scales before it subtracts the mean, and is off by 2^-10 here.
    assert not run(accy.from_torch(lambda x: F.layer_norm(x, [4096]), x), x).any()
    (dot,) = (op for op in program.body.ops if op.name == "dot")
    assert (dot.operands[0].format, dot.result.format) == (accy.f16, accy.f32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scalar_beside_a_narrow_tensor_is_rounded_where_pytorch_rounds_it(dtype):
    def fn(x, s):
        rounded = x + 0.1, 0.1 - x, x + 1001, x + s, s * x, s / x, x.atan2(s), 1.3**x, x**3, x**-2
        kept = x * 0.1, x * s, x / 0.1, x / s, x // 0.1, x * 1001, F.softplus(x, 0.3)
        return rounded, kept, x.abs() ** 0.3, x.div(0.1, rounding_mode="trunc")

    assert_agrees(fn, randn(512, dtype=dtype), torch.tensor(0.1), rtol=0, atol=0)


def test_a_sum_is_accurate_whether_or_not_it_rounds_its_scalar():
    def fn(x):
        return x + 0.1

    x = randn(64, 64, dtype=torch.bfloat16)
    oracle.assert_accurate(fn(x), fn, x)
    oracle.assert_accurate(fn(x.float()).bfloat16(), fn, x)
    with pytest.raises(AssertionError, match="finding"):
        oracle.assert_accurate(x + 0.11, fn, x)


@pytest.mark.parametrize("to", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_fp8_overflows_as_in_pytorch(dtype, to):
    x = torch.tensor([0.3, 448, 464, 465, -500, 61440, 1e9, inf, -inf, nan], dtype=dtype)
    assert_agrees(lambda x: x.to(to).float(), x, rtol=0, atol=0)


def test_a_matmul_of_bytes_sums_in_i32():
    assert_agrees(lambda a: torch._int_mm(a, a), (randn(32, 32) * 50).to(torch.int8))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.group_norm(x, 2, x.new_full([4], 1.7), x.new_zeros(4)),
        lambda x: F.batch_norm(x, None, None, training=True),
        F.instance_norm,
        lambda x: x.var(2),
        lambda x: x.softmax(2),
        lambda x: x.log_softmax(2),
    ],
)
def test_a_large_mean_costs_no_accuracy(fn):
    spread = torch.tensor([-3.0, -1.0, 1.0, 3.0, -2.0, 2.0, 0.0, 0.0]).repeat(2, 4, 1)
    x = spread + 2.0**16
    torch.testing.assert_close(run(accy.from_torch(fn, x), x), fn(spread))


def test_ties_and_nans_are_resolved_as_in_pytorch():
    rows = [[1, 3, 3, 1, 0, -0.0], [2, nan, 5, nan, 2, inf], [-inf] * 6, [0, -0.0, 0, -1, -1, 0]]
    x = torch.tensor(rows)

    def fn(x):
        extremes = x.max(1), x.min(1), x.argmax(), x.argmin(0), x.amax(1), x.cummax(1), x.cummin(1)
        orders = x.sort(), x.sort(descending=True, stable=True), x.topk(2)[0], x.median(1)[0]
        pools = (
            F.max_pool2d(x[None], 3, 2, 1, return_indices=True),
            F.adaptive_max_pool2d(x[None], (3, 4), return_indices=True),
        )
        return extremes, orders, pools, x.nanmedian(1)[0], x.logsumexp(1), x.logcumsumexp(1)

    assert_agrees(fn, x)


def test_negative_and_repeated_indices():
    def fn(x, i):
        written = x.index_put((i,), x[:4]), x.index_put((i, i), x[0, :4, :1], accumulate=True)
        return x[i], x[:, i], x[i, :, i[:1]], x[:, i[:, None], i], x.take(i), written

    assert_agrees(fn, randn(5, 5, 3), torch.tensor([-1, 0, 2, -3]))


@pytest.mark.parametrize("position", [2, -3])
def test_a_scalar_tensor_is_an_index_like_a_number(position):
    def fn(x, i):
        rows, mask, y = torch.tensor([2, 0]), torch.eye(3, 4, dtype=torch.bool), x.clone()
        y[:, i] = y[:, i] * 2
        y[i, ..., x.argmax() % 5] = 7
        y[rows, i.int()] = x[0, 0]
        plain = x[i], x[..., i], x[None, i, 1:, i], x[i, ..., None], x[True, i], x[..., i, None, :]
        advanced = x[i, :, rows], x[rows, i, rows], x[mask, i], x.take(i)
        return torch.cat([each.flatten() for each in (y, *plain, *advanced)])

    x, i = randn(3, 4, 5, grad=True), torch.tensor(position)
    assert_agrees(with_gradients(fn), x, i)
    assert_agrees(torch.func.grad(lambda x, i: x[i].square().sum()), x, i)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
def test_distances_and_their_gradients(p):
    def fn(a, b):
        return torch.cat([torch.cdist(a, b, p).flatten(), F.pdist(b, p)])

    # The first rows of the two are equal.
    a, b = randn(2, 2, 3, grad=True), randn(4, 3, seed=1)
    b[0] = a.detach()[0, 0]
    assert_agrees(with_gradients(fn), a, b.requires_grad_())


def test_weighted_bags_and_their_gradients():
    def fn(weight, scales, indices, offsets):
        options = {"mode": "sum", "per_sample_weights": scales, "padding_idx": 2}
        return F.embedding_bag(indices, weight, offsets, **options)

    floats = randn(5, 3, grad=True), randn(6, grad=True)
    indices, offsets = torch.tensor([4, 2, 0, 4, 1, 3]), torch.tensor([0, 3, 3])
    assert_agrees(with_gradients(fn), *floats, indices, offsets)


def test_empty_tensors():
    def fn(x, y):
        sums = x.sum(0), x.mean(0), x.prod(0), x.T @ x, x.any(0), x.all(), x.logsumexp(0)
        return sums, torch.cat([x, y]), x.softmax(0), x.sort(0), x.cumsum(0), y[x[:, 0].long()]

    assert_agrees(fn, randn(0, 3), randn(2, 3))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_convolution_and_its_gradients(seed):
    rng = random.Random(seed)
    rank, groups, is_transposed = rng.randint(1, 3), rng.randint(1, 2), seed % 2

    def each(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    stride, dilation, padding, kernel = each(1, 4), each(1, 2), each(0, 2), each(1, 3)
    extra = [
        rng.randrange(max(pair)) * is_transposed for pair in zip(stride, dilation, strict=True)
    ]
    channels = (2 * groups, 3) if is_transposed else (3 * groups, 2)
    shapes = (2, 2 * groups, *each(5, 6)), (*channels, *kernel), (3 * groups,)
    options = stride, padding, dilation, bool(is_transposed), extra, groups
    inputs = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    assert_agrees(with_gradients(lambda *xs: torch.convolution(*xs, *options)), *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_with_shared_heads_and_a_row_that_is_all_masked(dtype):
    mask = torch.rand(5, 7, generator=torch.Generator().manual_seed(0)) < 0.7
    mask[2] = False
    shapes = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)
    inputs = [randn(*shape, seed=at, dtype=dtype, grad=True) for at, shape in enumerate(shapes)]
    tolerance = 2e-5 if dtype is torch.float32 else 0.06
    for options in ({"attn_mask": mask}, {"is_causal": True, "scale": 0.2}):

        def fn(*xs, options=options):
            return F.scaled_dot_product_attention(*xs, enable_gqa=True, **options)

        assert_agrees(with_gradients(fn), *inputs, rtol=tolerance, atol=tolerance)


def _random_view(rng, x):
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    return rng.choice(
        [
            lambda: x.transpose(axis, rng.randrange(x.ndim)),
            lambda: x[(*[slice(None)] * axis, slice(rng.randrange(size), None, rng.randint(1, 3)))],
            lambda: x.narrow(axis, 0, rng.randint(1, size)),
            lambda: x.select(axis, rng.randrange(size)) if x.ndim > 1 else x[None],
            lambda: x.diagonal(0, 0, -1) if x.ndim > 1 else x[:, None],
            lambda: x.unfold(axis, min(size, 2), 2),
            lambda: x.reshape(-1, size),
            x.contiguous,
        ]
    )()


@pytest.mark.parametrize("seed", range(60))
def test_every_alias_sees_a_write_through_a_random_view(seed):
    def fn(x):
        rng, views = random.Random(seed), [x, x * 2]
        for step in range(8):
            views.append(_random_view(rng, rng.choice(views[-3:])))
            if rng.random() < 0.5:
                views[-1].mul_(-2).add_(step)
        return [*views, views[0].unfold(0, 3, 1), views[-1].expand(2, *views[-1].shape)]

    assert_agrees(fn, randn(6, 4, 5).permute(1, 2, 0), rtol=0, atol=0)


def test_other_kinds_of_write():
    def fn(x):
        y, z, total = x.clone(), torch.empty(0), torch.zeros(4, dtype=torch.float64)
        y[y < 0] = 0
        y[:, torch.tensor([True, False, True, False])] += 1
        y.view(torch.int32)[0] &= 0x7FFF0000
        y.view(torch.uint8)[1, ::4] = 0
        y.t_().unsqueeze_(0)
        torch.add(x, 1, out=z)
        torch.sum(x, 0, out=total)
        counts = torch.ones(4, dtype=torch.int32)
        counts <<= 2
        return y, z, total, counts, x.view(torch.int64), F.relu(x * 1, inplace=True)

    assert_agrees(fn, randn(3, 4))
