"""Each composed op against JAX. The inputs are small integers, so every order gives one result."""

import math

import ml_dtypes
import mpmath
import numpy as np
import pytest

import accy
import oracle
from oracle.truth.verdicts import ulp_distance

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
pytestmark = pytest.mark.extras


def whole(*shape, dtype=np.float32, low=-4, high=5):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


def ours(fn, *arguments):
    return accy.compile(accy.from_jax(fn, *arguments), "interp")(*arguments)


def convolution(lhs, rhs, strides, padding, **options):
    def fn(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, **options)

    return fn, whole(*lhs), whole(*rhs)


def pooled(x, init, op, *window, **options):
    return lax.reduce_window(x, np.array(init, x.dtype), op, *window, **options)


def last_nonzero(a, b):
    """Associative, but not commutative."""
    return lax.select(b != 0, b, a)


def ids(*values, dtype=np.int32):
    return np.array(values, dtype)


EDGES = np.array([0.0, -0.0, 1.0, -2.5, 65519.0, 3e-5, 1e38, np.inf, -np.inf, np.nan], np.float32)
BYTES = np.array([-128, -7, -1, 0, 1, 2, 8, 9, 127], np.int8)
WINDOWED = lax.GatherDimensionNumbers((0, 3), (1,), (2, 1))
CASES = {
    "plain convolution": convolution((2, 3, 7, 6), (4, 3, 3, 2), (1, 1), "SAME"),
    "dilated convolution": convolution(
        (2, 2, 6, 5),
        (3, 2, 2, 3),
        (2, 1),
        [(-1, 2), (3, -2)],
        lhs_dilation=(2, 3),
        rhs_dilation=(3, 2),
    ),
    "feature groups": convolution((2, 6, 9), (9, 2, 3), (3,), "VALID", feature_group_count=3),
    "batch groups": convolution((6, 2, 5, 4), (9, 2, 1, 4), (2, 1), "VALID", batch_group_count=3),
    "other layouts": convolution(
        (3, 5, 2, 6), (2, 4, 3, 3), (1, 2), "SAME", dimension_numbers=("CWNH", "HOWI", "WCHN")
    ),
    "transposed convolution": convolution(
        (2, 4, 5, 4),
        (6, 2, 3, 2),
        (1, 1),
        ((2, 1), (-1, 3)),
        lhs_dilation=(2, 3),
        rhs_dilation=(1, 2),
        feature_group_count=2,
    ),
    "no spatial axes": convolution((2, 3), (4, 3), (), []),
    "window past the end": convolution((1, 1, 2), (1, 1, 3), (1,), "VALID"),
    "dilated pooling": (
        lambda x: pooled(
            x,
            -np.inf,
            lax.max,
            (2, 3),
            (2, 1),
            [(1, 2), (0, 1)],
            base_dilation=(2, 1),
            window_dilation=(3, 2),
        ),
        whole(6, 9),
    ),
    "tiled pooling": (lambda x: pooled(x, 0, lax.add, (2, 3), (2, 3), "VALID"), whole(7, 9)),
    "pooling's gradient": (
        jax.grad(lambda x: (pooled(x, -np.inf, lax.max, (3, 2), (2, 1), "SAME") ** 2).sum()),
        whole(7, 6),
    ),
    "long running ops": (
        lambda x: (
            lax.cumsum(x, 1),
            lax.cumsum(x, 1, True),
            lax.cummax(x, 1, True),
            lax.cumprod(x | 1, 1),
        ),
        whole(2, 37, dtype=np.int32),
    ),
    "long argmax": (lambda x: (x.argmax(1), x.argmin()), whole(3, 77)),
    "ordered reduction": (
        lambda x: lax.reduce(x, np.float32(0), last_nonzero, (1,)),
        whole(40, 71) * (whole(40, 71, high=40) == 0).astype(np.float32)
        + np.eye(40, 71, 31, np.float32),
    ),
    "flags": (lambda p: (p.any(0), p.all(1), p + p[::-1], p * p[::-1], p @ p.T), whole(3, 4) > 0),
    "gather of windows": (
        lambda x, i: lax.gather(x, i, WINDOWED, (2, 1, 3), mode="clip"),
        whole(4, 5, 6),
        whole(3, 2, 2, dtype=np.int32, high=9),
    ),
    "batched gather": (
        jax.vmap(lambda x, i: lax.dynamic_slice(x, (i, 1), (2, 3)), (1, 0)),
        whole(5, 3, 6),
        ids(0, 9, 2),
    ),
    "take along": (
        lambda x, i: jnp.take_along_axis(x, i, 1),
        whole(4, 5),
        whole(4, 3, dtype=np.int32, high=7),
    ),
    "scatters": (
        lambda x, i, u: (
            x.at[:, i].add(u),
            x.at[:, i].max(u),
            x.at[:, i].min(u),
            x.at[1:, 2].set(7),
        ),
        whole(3, 5),
        ids(4, 0, 4, 9, -1),
        whole(3, 5, high=9),
    ),
    "batched scatter": (
        jax.vmap(lambda x, u, i: lax.dynamic_update_slice(x, u, (i,))),
        whole(3, 7),
        whole(3, 2),
        ids(0, 6, 3),
    ),
    "scatter with any region": (
        lambda x, i: x.at[i].apply(lambda v: 2 * v + 1),
        whole(4, 2),
        ids(3, 1, 3, 7, 3),
    ),
    "stable sort": (lambda x: (jnp.sort(x, 0), jnp.argsort(x, 1, descending=True)), whole(5, 21)),
    "sort of edges": (lambda x: (jnp.argsort(x), lax.top_k(x[:-1], 4)), EDGES),
    "two keys": (
        lambda a, b: lax.sort((a, b), num_keys=2),
        whole(13, high=0),
        whole(13, dtype=np.int8),
    ),
    "loops": (
        lambda x, n: (
            lax.scan(lambda c, row: (c + row * x[0], c), x[1], x),
            lax.while_loop(lambda c: c < n, lambda c: 2 * c, 1),
        ),
        whole(4, 3),
        np.int32(20),
    ),
    "rows written in a loop": (
        lambda x: (
            lax.scan(lambda c, row: (c + row, c.sum()), x[0], x, reverse=True),
            lax.fori_loop(
                1, 4, lambda i, y: lax.dynamic_update_slice(y, x[i][None], (7 - i * i, 0)), x
            ),
            lax.fori_loop(
                1, 5, lambda i, y: lax.dynamic_update_slice(y, 2 * y[i - 1][None], (i, 0)), x
            ),
        ),
        whole(5, 3),
    ),
    "top k": (lambda x: (lax.top_k(x, 5), lax.top_k(x, 35), lax.top_k(x > 2, 9)), whole(2, 2, 40)),
    "branches": (
        lambda x, i: lax.map(
            lambda k: lax.switch(k, [jnp.abs, jnp.negative, lambda v: v * x], x), i
        ),
        whole(3),
        ids(-1, 0, 1, 2, 3),
    ),
    "negative padding": (
        lambda x: lax.pad(x, np.float32(9), [(-2, 1, 1), (2, -3, 0)]),
        whole(4, 5),
    ),
    "integer edges": (
        lambda a, b: (
            lax.shift_left(a, b),
            lax.shift_right_logical(a, b),
            lax.shift_right_arithmetic(a.view(np.uint8), b.view(np.uint8)),
            lax.div(a, b),
            lax.rem(a, b),
            lax.sign(a),
            lax.clamp(b, a, np.int8(3)),
            lax.mulhi(a, b),
        ),
        *np.meshgrid(BYTES, BYTES),
    ),
    "float edges": (
        lambda x: (
            lax.sign(x),
            lax.is_finite(x),
            x.astype(bool),
            lax.reduce_precision(x, 5, 10),
            lax.reduce_precision(x, 8, 1),
            lax.reduce_precision(x.astype(np.float16), 3, 2),
            lax.nextafter(x[:, None] + 0 * x, x[None] * jnp.ones((10, 1)))[2:],
        ),
        EDGES,
    ),
    "bitcasts between widths": (
        lambda x: (lax.bitcast_convert_type(x, np.uint8), lax.bitcast_convert_type(x, np.uint32)),
        whole(3, 2, dtype=np.float16),
    ),
    "mixed products": (
        lambda a, b: (
            lax.dot(a, a.T, preferred_element_type=np.int32),
            lax.dot(b, b.T, preferred_element_type=np.float32),
        ),
        whole(3, 5, dtype=np.int8, low=100, high=127),
        whole(3, 5, dtype=ml_dtypes.bfloat16, low=100, high=127),
    ),
    "random bits": (lambda key: jax.random.uniform(key, (5,)), ids(0, 42, dtype=np.uint32)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_gives_what_jax_gives(name):
    fn, *arguments = CASES[name]
    pairs = zip(*map(jax.tree.leaves, (ours(fn, *arguments), jax.jit(fn)(*arguments))), strict=True)
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_cube_root_is_within_one_ulp(dtype):
    sizes = np.geomspace(float(np.finfo(dtype).smallest_subnormal), float(np.finfo(dtype).max) / 2)
    x = np.array([*sizes, 27, 0, np.inf], dtype)
    with mpmath.workprec(100):
        expected = np.array([float(mpmath.cbrt(float(v))) for v in x], dtype)
    assert ulp_distance(ours(lax.cbrt, -x), -expected).max() <= 1


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_long_sum_of_narrow_floats_does_not_stall(dtype):
    def fn(bias, x):
        return jax.grad(lambda bias: ((x + bias) * x).sum())(bias), jnp.cumsum(x, 0)[-1]

    x = np.ones((2560, 1), dtype)
    assert [y.item() for y in ours(fn, x[0], x)] == [2560, 2560]


def test_chlo_functions_are_close_to_jax():
    def fn(x):
        names = "acos acosh asin asinh atan atanh cosh erf erf_inv erfc logistic sinh square"
        return [getattr(lax, name)(x) for name in names.split()]

    x = np.array([0, 1e-9, 0.3, -0.9, 1, -1, 2, -7, np.inf, -np.inf, np.nan], np.float32)
    np.testing.assert_allclose(ours(fn, x), jax.jit(fn)(x), rtol=1e-5)


def test_arguments_and_results_nest_and_keep_their_names():
    def fn(params, unused, x):
        return {"y": [params["w"] * x + params["more"][0]], "nothing": None}

    arguments = {"w": whole(3), "more": (whole(3, high=9),)}, whole(2), np.float32(2)
    names = [port.name for port in accy.from_jax(fn, *arguments).inputs]
    assert names == ["params.more.0", "params.w", "unused", "x"]
    np.testing.assert_equal(ours(fn, *arguments), fn(*arguments))


@pytest.mark.parametrize("format", ["f64", "i64", "u64", "bf16", "f8e4m3", "f8e5m2", "f16"])
@pytest.mark.parametrize("count", [3, 200])
def test_formats_and_closed_over_constants_are_kept(format, count):
    held = whole(count, low=0).astype(getattr(accy, format).dtype)
    result = ours(lambda x: x + held, held)
    assert result.dtype == held.dtype
    assert result.tobytes() == (held + held).tobytes()


def test_ops_and_refusals_name_the_line_of_the_jax_code():
    def fn(x):
        return lax.lgamma(x)

    with pytest.raises(accy.AccyError) as caught:
        accy.from_jax(fn, whole(3))
    line = fn.__code__.co_firstlineno + 1
    assert str(caught.value) == f"test_against_jax.py:{line}: chlo.lgamma is not supported"
    (op,) = accy.from_jax(lambda x: lax.exp(x), whole(3)).body.ops
    assert op.source == (__file__, line + 6)


def test_a_scan_does_not_carry_what_it_stacks():
    program = accy.from_jax(lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x), whole(9, 3))
    (loop,) = (op for op in program.body.ops if op.regions)
    assert loop.name == "scan"
    assert {x.shape for x in loop.operands[: loop.attrs["carries"]]} == {(), (3,)}


def test_a_typed_key_is_given_as_its_data():
    key = jax.random.key(7)
    program = accy.from_jax(jax.random.bits, key)
    assert accy.compile(program, "interp")(jax.random.key_data(key)) == jax.random.bits(key)


def test_an_unknown_op_is_named_before_its_types():
    with pytest.raises(accy.AccyError, match=r"^test_against_jax\.py:\d+: stablehlo\.fft is not"):
        accy.from_jax(jnp.fft.fft, whole(4))


def test_what_jax_cannot_trace_is_refused():
    with pytest.raises(accy.AccyError, match="JAX cannot trace"):
        accy.from_jax(lambda x: x if x > 0 else -x, np.float32(1))


def weights(**shapes):
    rng = np.random.default_rng(0)
    return {k: (rng.normal(size=s) / math.sqrt(s[0])).astype(np.float32) for k, s in shapes.items()}


def transformer(p, x):
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    q, k, v = (part.reshape(2, 8, 2, 8) for part in jnp.split(norm(x) @ p["qkv"], 3, -1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(8)
    attention = jax.nn.softmax(jnp.where(jnp.tri(8, dtype=bool), scores, -jnp.inf))
    x += jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu(norm(x) @ p["up"], approximate=False) @ p["down"]


def network(p, x):
    layout = ("NHWC", "HWIO", "NHWC")
    for name in ("first", "second"):
        x = jax.nn.relu(lax.conv_general_dilated(x, p[name], (1, 1), "SAME", None, None, layout))
        x = pooled(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return jax.nn.log_softmax(x.reshape(len(x), -1) @ p["dense"])


@pytest.mark.parametrize(
    ("model", "params", "shape"),
    [
        (transformer, weights(qkv=(16, 48), out=(16, 16), up=(16, 32), down=(32, 16)), (2, 8, 16)),
        (network, weights(first=(3, 3, 3, 4), second=(3, 3, 4, 8), dense=(32, 10)), (2, 8, 8, 3)),
    ],
)
def test_a_model_matches_jax_and_passes(model, params, shape):
    x = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    program = accy.from_jax(model, params, x)
    np.testing.assert_allclose(
        accy.compile(program)(params, x), jax.jit(model)(params, x), atol=1e-4
    )
    report = oracle.check(program, on="cpu", inputs=(params, x))
    assert report.ok, str(report)


def test_the_zeros_between_an_input_s_elements_still_meet_an_infinite_weight():
    def spread(x, w):
        return lax.conv_general_dilated(x, w, (1,), ((1, 1),), lhs_dilation=(2,))

    x, w = np.ones((1, 1, 3), np.float32), np.array([[[1, np.inf, 2]], [[1, 4, 2]]], np.float32)
    found = accy.compile(accy.from_jax(spread, x, w))(x, w)
    np.testing.assert_array_equal(found[0], [[np.inf, np.nan] * 2 + [np.inf], [4, 3, 4, 3, 4]])
