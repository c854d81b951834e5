"""Reductions and matrix products: every legal order is inside, and a wrong one is outside."""

import math
from fractions import Fraction

import numpy as np
import pytest

from accy.ir import FLOATS, bf16, f8e4m3, f16, f32, f64, i8, i32, i64
from oracle.truth.exact import scalar
from tests.oracle.truth.support import (
    allows,
    edges,
    enclose,
    intervals,
    is_exactly,
    numbers,
    one_op,
    random_values,
)

CASES = 60


def terms(format, count, rng):
    """One of the kinds of input that the contract lists."""
    normal = rng.standard_normal(count)
    values = [
        normal,
        np.abs(normal),
        rng.choice([-3, -2, -1, 1, 2, 3], count),
        np.where(rng.random(count) < 0.3, normal, 0),
        rng.choice([-0.0, -0.0, -0.0, 0.0], count),
        np.clip(normal / 3, -1, 1) * format.max,
        normal * 2.0**format.min_exponent,
        normal * 2.0 ** (format.min_exponent // 2 - 2),
        np.where(rng.random(count) < 0.3, numbers(rng.choice(edges(format), count)), normal),
        np.array(numbers(random_values(format, count, rng))),
    ]
    with np.errstate(all="ignore"):
        return values[rng.integers(len(values))].astype(np.float64).astype(format.dtype)


def flushed(x, format, rng):
    return math.copysign(0, x) if abs(x) < 2.0**format.min_exponent and rng.random() < 0.7 else x


def in_some_order(name, values, format, rng, *, flush=False):
    """A random tree. A pair among the values is a product, which may be fused."""
    values, partial = list(values), format
    if format is f32 and rng.random() < 0.3:
        partial = f64

    def settle(x):
        x = scalar.apply("mul", partial, *x) if isinstance(x, tuple) else x
        return flushed(x, format, rng) if flush else x

    while len(values) > 1:
        a, b = values.pop(), values.pop(rng.integers(len(values)))
        if isinstance(b, tuple) and format in (f32, f64) and rng.random() < 0.5:
            result = scalar.apply("fma", partial, *b, settle(a))
        else:
            result = scalar.apply(name, partial, settle(a), settle(b))
        result = scalar.convert(result, format) if rng.random() < 0.2 else result
        values.insert(len(values) if rng.random() < 0.6 else 0, result)
    return settle(scalar.convert(settle(values[0]), format))


def reduce(name, x, init, **options):
    return one_op("reduce", x, np.asarray(init).astype(x.dtype), op=name, axes=(0,), **options)


@pytest.mark.parametrize("name", ["add", "mul", "maximum", "fmin"])
@pytest.mark.parametrize("format", FLOATS, ids=str)
def test_a_reduction_in_any_order_is_inside(name, format):
    rng = np.random.default_rng(format.bits)
    for case in range(CASES):
        values, flush = terms(format, rng.choice([1, 2, 3, 4, 7, 20]), rng), case % 4 == 0
        found = reduce(name, values[1:], values[0], math="flush" if flush else ())
        for _ in range(4):
            result = in_some_order(
                name, rng.permutation(numbers(values)).tolist(), format, rng, flush=flush
            )
            assert allows(found, result), (numbers(values), flush, result, found)


@pytest.mark.parametrize(
    ("format", "to"),
    [(f32, f32), (f64, f64), (f16, f16), (f8e4m3, f8e4m3), (bf16, f32), (f32, f64)],
    ids=str,
)
def test_a_dot_in_any_order_is_inside(format, to):
    rng = np.random.default_rng(format.bits)
    for case in range(CASES):
        length, flush = rng.choice([0, 1, 2, 3, 7, 20]), case % 4 == 0
        a, b = terms(format, length, rng), terms(format, length, rng)
        found = one_op("dot", a[None], b[:, None], to=to, math="flush" if flush else ())
        for _ in range(4):
            products = [0.0, *zip(numbers(a), numbers(b), strict=True)]
            result = in_some_order("add", products, to, rng, flush=flush)
            assert allows(found, result), (numbers(a), numbers(b), flush, result, found)


def on_a_tensor_core(a, b, format, block):
    total = 0.0
    for start in range(0, len(a), block):
        pairs = [(x, y) for x, y in zip(a[start:][:block], b[start:][:block], strict=True) if x * y]
        exponents = [
            sum(max(math.frexp(x)[1] - 1, format.min_exponent) for x in pair) for pair in pairs
        ]
        unit = Fraction(2) ** (max([*exponents, math.frexp(total)[1] - 1 if total else -999]) - 24)
        aligned = [
            math.trunc(Fraction(x) / unit) * unit for x in (total, *(x * y for x, y in pairs))
        ]
        total = scalar.round_to(sum(aligned), f32, "toward_zero")
    return total


@pytest.mark.parametrize("block", [4, 8, 16])
def test_a_truncating_tensor_core_is_inside(block):
    rng = np.random.default_rng(block)
    worst = [np.array([1, *[2.0**-12 - 2.0**-23] * 31], np.float16)] * 2
    for a, b in [worst, *([np.nan_to_num(terms(f16, 32, rng)) for _ in "ab"] for _ in range(60))]:
        found = one_op("dot", a[None], b[:, None], to=f32)
        assert allows(found, on_a_tensor_core(numbers(a), numbers(b), f16, block))


def test_a_tensor_core_must_overflow_to_the_infinity_of_its_sign():
    a = np.full((1, 2), 2.0**100, bf16.dtype)
    found = one_op("dot", a, a.T, to=f32)
    allowed = [x for x in (math.inf, f32.max, 0.0, -math.inf, math.nan) if allows(found, x)]
    assert allowed == [math.inf]


@pytest.mark.parametrize("format", [f8e4m3, f16, f32, f64, i8, i64], ids=str)
def test_intervals_hold_their_members_in_any_order(format):
    rng = np.random.default_rng(format.bits)
    (x, draw_x), (y, draw_y) = intervals(format, 300, rng), intervals(format, 300, rng)
    rows, columns = draw_x().reshape(-1, 3), draw_y().reshape(-1, 3)
    for name in ("add", "mul", "minimum", "fmax"):
        found = one_op(
            "reduce",
            x.map(lambda a: a.reshape(-1, 3)),
            np.ones((), format.dtype),
            op=name,
            axes=(1,),
        )
        for i, row in enumerate(numbers(rows)):
            result = in_some_order(name, [*row, 1.0 if format.is_float else 1], format, rng)
            assert allows(found.map(lambda a, i=i: a[i]), result), (name, row, result)
    found = one_op(
        "dot", x.map(lambda a: a.reshape(-1, 1, 3)), y.map(lambda a: a.reshape(-1, 3, 1)), to=format
    )
    for i, pair in enumerate(zip(numbers(rows), numbers(columns), strict=True)):
        result = in_some_order(
            "add", [0.0 if format.is_float else 0, *zip(*pair, strict=True)], format, rng
        )
        assert allows(found.map(lambda a, i=i: a[i]), result), (pair, result)


@pytest.mark.parametrize("format", [f32, f64], ids=str)
def test_exact_inputs_give_one_point_so_a_dropped_term_is_outside(format):
    x, y = np.random.default_rng(0).choice([-3, -2, -1, 1, 2, 3], (2, 65_536))
    a, b = x.astype(format.dtype), y.astype(format.dtype)
    assert is_exactly(reduce("add", a, 5), x.sum() + 5)
    assert not allows(reduce("add", a, 5), x[1:].sum() + 5)
    assert is_exactly(one_op("cumsum", a, axis=0), x.cumsum())
    assert is_exactly(one_op("dot", a[None], b[:, None], to=format), x @ y)
    assert is_exactly(reduce("mul", a[:12], 1), x[:12].prod())
    assert is_exactly(
        enclose(lambda op, a, b: op("cumsum", op("mul", a, b), axis=0), a, b, math="fast"),
        (x * y).cumsum(),
    )


def test_a_narrow_sum_is_exact_only_while_it_fits():
    assert is_exactly(reduce("add", np.ones(2048, np.float16), 0), 2048)
    assert allows(reduce("add", np.ones(2050, np.float16), 0), 2048)


@pytest.mark.parametrize(
    ("name", "values", "init", "expected"),
    [
        ("add", [-0.0, -0.0], -0.0, -0.0),
        ("add", [-0.0, -0.0], 0.0, 0.0),
        ("add", [1, -1], -0.0, 0.0),
        ("add", [], 7, 7),
        ("add", [1, 0, 2.0**-24], 0, 1),
        ("add", [0.1, 0.7], 0, np.float32(0.1) + np.float32(0.7)),
        ("add", [np.inf, 1], 0, np.inf),
        ("add", [np.inf, -np.inf], 0, np.nan),
        ("mul", [0.1, -0.7], 1, np.float32(0.1) * np.float32(-0.7)),
        ("mul", [np.inf, 0], 1, np.nan),
        ("minimum", [0.0, -0.0], np.inf, -0.0),
        ("maximum", [1, np.nan], -np.inf, np.nan),
        ("fmax", [1, np.nan], np.nan, 1),
    ],
)
def test_a_reduction_with_no_choice_is_one_point(name, values, init, expected):
    assert is_exactly(reduce(name, np.array(values, np.float32), init), expected)


def test_an_overflow_in_some_order_is_allowed():
    one_way = reduce("add", np.array([3e38, 3e38, -3e38], np.float32), 0)
    assert allows(one_way, np.inf)
    assert not one_way.may_be_nan
    assert reduce("add", np.array([3e38, 3e38, -3e38, -3e38], np.float32), 0).may_be_nan


def test_a_product_with_the_identity_is_one_point():
    x = np.array([[0.1, -0.0, 1e-44], [np.inf, 1, 2], [np.nan, 1, 2]], np.float32)
    expected = [[0.1, 0.0, 1e-44], [np.inf, np.nan, np.nan], [np.nan] * 3]
    assert is_exactly(one_op("dot", x, np.eye(3, dtype=np.float32), to=f32), expected)


def test_integer_sums_wrap():
    x = np.full(3, -100, np.int8)
    assert is_exactly(reduce("add", x, 0), -44)
    assert is_exactly(one_op("dot", x[None], x[:, None], to=i32), 30_000)
    assert is_exactly(one_op("dot", x[None], x[:, None], to=i8), 48)


@pytest.mark.parametrize("format", [f16, f32], ids=str)
def test_the_worst_order_is_inside_and_nearly_reaches_the_bound(format):
    # Added to 1 in turn, each small term is lost whole; the last term then cancels the rest.
    small = 2.0 ** -(format.fraction_bits + 1)
    x = np.array([1, *[small] * 100, -1], format.dtype)
    for found in (reduce("add", x, 0), one_op("dot", x[None], np.ones_like(x)[:, None], to=format)):
        assert allows(found, 0)
        assert not allows(found, -20 * small)
