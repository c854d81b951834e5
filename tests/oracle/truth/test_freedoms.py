"""Each freedom lets in what it names, and without it that result is outside."""

import numpy as np
import pytest

from accy.ir import AccyError, Constant, Type, f8e4m3, f16, f32, u32
from oracle.truth import evaluate, is_conclusive
from tests.oracle.truth.support import allows, build, enclose, is_exactly, one_op

single = np.float32


def assert_needs(freedoms, result, body, *inputs):
    program = build(body, *inputs)
    (granted,) = evaluate(program, inputs, allow=freedoms)
    assert allows(granted, result)
    for missing in freedoms:
        assert not allows(evaluate(program, inputs, allow=freedoms - {missing})[0], result)


MOVES = {
    "as it is": lambda op, p: p,
    "negated twice": lambda op, p: op("neg", op("neg", p)),
    "reshaped": lambda op, p: op(
        "reshape", op("broadcast", p, shape=(1, 1), axes=(1,)), shape=(1,)
    ),
    "padded": lambda op, p: op(
        "slice",
        op("pad", p, op.constant(single(0)), low=(1,), high=(0,), interior=(0,)),
        starts=(1,),
        steps=(1,),
        shape=(1,),
    ),
    "cast and cast back": lambda op, p: op("bitcast", op("bitcast", p, to=u32), to=f32),
    "summed alone": lambda op, p: op("cumsum", p, axis=0),
    "scattered": lambda op, p: op("scatter", op("abs", p), p, op.constant([0]), axes=(0,)),
    "gathered": lambda op, p: op("gather", p, op.constant(np.zeros(1, np.int32)), axes=(0,)),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES.keys())
def test_contract_fuses_a_product_however_it_was_moved(move):
    a, c = single([4097]), single([4097 * 4097])
    assert_needs({"contract"}, 1, lambda op, a, c: op("sub", move(op, op("mul", a, a)), c), a, c)
    assert_needs({"contract"}, -1, lambda op, a, c: op("sub", c, move(op, op("mul", a, a))), a, c)


def test_contract_fuses_products_into_a_sum():
    def body(op, a, c):
        return op("reduce", op("mul", a, a), c, op="add", axes=(0,))

    assert_needs({"contract"}, 1, body, single([4097]), single(-4097 * 4097))


def test_contract_leaves_directed_rounding_alone():
    def body(op, a, c):
        return op("sub", op("mul", a, a, rounding="down"), c)

    assert is_exactly(enclose(body, single(4097), single(4097 * 4097), math="contract"), 0)


def test_reciprocal_allows_two_roundings():
    x = single(41)
    assert_needs({"reciprocal"}, x * (1 / x), lambda op, x: op("div", x, x), x)


def test_a_reciprocal_may_be_contracted():
    def body(op, x):
        return op("sub", op("div", x, x), op.constant(single(1)))

    assert_needs({"reciprocal", "contract"}, 2.0**-25, body, single(3))


def test_approx_allows_its_bound_and_no_more():
    x = single(4)
    assert_needs({"approx"}, 0.5 + 2.0**-23, lambda op, x: op("rsqrt", x), x)
    assert allows(one_op("rsqrt", x, approx=True), 0.5 + 2.0**-23)
    assert not allows(one_op("rsqrt", x, math="approx"), 0.5 + 3 * 2.0**-24)
    assert is_exactly(one_op("exp", single([0, -np.inf]), math="approx"), [1, 0])
    assert is_exactly(one_op("sqrt", np.float64(4), math="approx"), 2)


def test_flush_applies_to_operands_and_results_and_keeps_the_sign():
    def product(op, a, b):
        return op("mul", a, b)

    assert_needs({"flush"}, -0.0, product, single(2.0**-100), single(-(2.0**-40)))
    assert_needs({"flush"}, 0.0, product, single(2.0**-140), single(2.0**100))
    assert not allows(one_op("mul", single(2.0**-100), single(2.0**-40), flush=True), -0.0)
    assert is_exactly(one_op("mul", single(2.0**-126), single(1), math="flush"), 2.0**-126)


@pytest.mark.parametrize("format", [np.float32, np.float64])
def test_flush_applies_to_what_would_round_up_to_the_least_normal(format):
    least, one = np.array(np.finfo(format).tiny), np.array(1, format)
    almost_one = np.asarray(np.nextafter(one, 0, dtype=format))
    assert_needs({"flush"}, -0.0, lambda op, a, b: op("mul", a, b), least, np.asarray(-almost_one))
    assert is_exactly(one_op("mul", least, one, math="flush"), least)


@pytest.mark.parametrize("format", [f16, f8e4m3], ids=str)
def test_excess_skips_an_overflow(format):
    x = np.array(256, format.dtype)
    assert_needs({"excess"}, 256, lambda op, x: op("div", op("mul", x, x), x), x)


def test_excess_skips_a_pair_of_casts():
    assert_needs(
        {"excess"}, 0.1, lambda op, x: op("convert", op("convert", x, to=f16), to=f32), single(0.1)
    )


def test_tf32_rounds_the_operands_of_a_dot():
    a, b = single([[1 + 2.0**-12]]), single([[3]])
    assert_needs({"tf32"}, 3, lambda op, a, b: op("dot", a, b, to=f32), a, b)


def test_ulps_are_one_ops_own_error_carried_through():
    found = enclose(lambda op, x: op("neg", op("sqrt", x)), single(9), ulps={"sqrt": 5})
    assert (found.lo, found.hi) == (-3 - 5 * 2.0**-22, -3 + 5 * 2.0**-22)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"allow": {"quick"}}, "unknown_freedom"),
        ({"ulps": {"tahn": 1}}, "unknown_op"),
        ({"ulps": {"tanh": -1}}, "bad_number"),
    ],
)
def test_a_bad_grant_is_refused(options, kind):
    with pytest.raises(AccyError) as error:
        evaluate(build(lambda op, x: x, single(1)), [single(1)], **options)
    assert error.value.kind == kind


def along_rows(op, name, x, init):
    reduced = op("reduce", x, op.constant(single(init)), op=name, axes=(1,))
    return op("broadcast", reduced, shape=x.shape, axes=(0,))


def full(op, like, number):
    return op("constant", value=Constant.full(Type(f32, like.shape), number))


def softmax(op, x):
    weights = op("exp", op("sub", x, along_rows(op, "maximum", x, -np.inf)))
    return op("div", weights, along_rows(op, "add", weights, 0))


def layer_norm(op, x):
    def mean(values):
        return op("div", along_rows(op, "add", values, 0), full(op, x, x.shape[1]))

    centred = op("sub", x, mean(x))
    return op(
        "mul", centred, op("rsqrt", op("add", mean(op("mul", centred, centred)), full(op, x, 1e-5)))
    )


def attention(op, x, v):
    return op("dot", op("convert", softmax(op, x), to=v.format), v, to=f32)


def as_tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(single)


def online_attention(x, v, block, narrowed=None):
    narrowed = narrowed or (lambda weights: weights.astype(v.dtype).astype(single))
    peak, total, sums = np.full((len(x), 1), -1e30, single), single(0), single(0)
    for start in range(0, len(v), block):
        part = x[:, start : start + block]
        risen = np.maximum(peak, part.max(1, keepdims=True))
        correction, weights = np.exp(peak - risen), np.exp(part - risen)
        total = total * correction + weights.sum(1, keepdims=True)
        sums = sums * correction + narrowed(weights) @ v[start : start + block].astype(single)
        peak = risen
    return sums / total


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("length", [1, 8, 128])
def test_rescale_holds_online_softmax(dtype, length):
    rng = np.random.default_rng(length)
    x = rng.standard_normal((64, length)).astype(single) * single(rng.choice([1, 10, 60], (64, 1)))
    x[::2] = np.sort(x[::2])
    x[::3, : length // 2] = -np.inf
    for v in (rng.standard_normal((length, 8)).astype(dtype), np.eye(length, dtype=dtype)):
        found = enclose(attention, x, v, math="rescale")
        assert allows(found, online_attention(x, v, 4))
        assert allows(found, online_attention(x, v, 32))
        assert is_conclusive(found).all()


def test_online_softmax_needs_rescale():
    x = np.sort(np.random.default_rng(0).standard_normal((64, 8)).astype(single))
    v = np.eye(8, dtype=np.float16)
    assert_needs({"rescale"}, online_attention(x, v, 4), attention, x, v)


def test_online_weights_are_rounded_to_tf32_before_they_are_divided():
    x = np.sort(np.random.default_rng(0).standard_normal((64, 8)).astype(single))
    v = np.eye(8, dtype=single)
    assert_needs({"rescale", "tf32"}, online_attention(x, v, 4, as_tf32), attention, x, v)
    assert is_conclusive(enclose(attention, x, v, math={"rescale", "tf32"})).all()


@pytest.mark.parametrize("math", ["strict", "fast"])
def test_the_usual_kernels_are_conclusive(math):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((8, 1024)).astype(single)
    wide = x.astype(np.float64)
    for body, expected in (
        (softmax, np.exp(wide) / np.exp(wide).sum(1, keepdims=True)),
        (
            layer_norm,
            (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5),
        ),
    ):
        found = enclose(body, x, math=math)
        assert allows(found, expected)
        assert is_conclusive(found).all()

    a, w, bias = x[:, :256], rng.standard_normal((256, 64)).astype(single), x[:, -64:]
    found = enclose(
        lambda op, a, w, b: op("tanh", op("add", op("dot", a, w, to=f32), b)), a, w, bias, math=math
    )
    assert allows(found, np.tanh(wide[:, :256] @ w + bias))
    assert is_conclusive(found).all()
