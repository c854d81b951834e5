"""Dual numbers against differences of the enclosures, and against the contract at its kinks."""

import numpy as np
import pytest

from accy.ir import OPS, Type, f16, f64, i32
from oracle.truth import evaluate
from oracle.truth.derivatives import duals
from tests.oracle.truth.support import GRAPH_OPS, build, differentiate, gradient


def assert_matches_differences(body, *shapes):
    rng = np.random.default_rng(0)
    primals = [rng.uniform(0.2, 1.4, shape) for shape in shapes]
    tangents = [rng.standard_normal(shape) for shape in shapes]
    program, step = build(body, *primals), 1e-6
    before, at, after = (
        evaluate(program, [x + offset * t for x, t in zip(primals, tangents, strict=True)])[-1].lo
        for offset in (-step, 0, step)
    )
    values, slopes = differentiate(program, primals, tangents)
    np.testing.assert_allclose(values[-1], at, rtol=1e-12)
    np.testing.assert_allclose(slopes[-1], (after - before) / (2 * step), rtol=1e-6, atol=1e-7)


def test_every_graph_op_has_a_rule():
    assert set(duals.RULES) == {name for name, row in OPS.items() if "graph" in row.dialects}


@pytest.mark.parametrize(
    "row",
    [row for row in GRAPH_OPS if f64 in row.formats and not row.predicate],
    ids=lambda row: row.name,
)
def test_scalar_slopes(row):
    assert_matches_differences(lambda op, *xs: op(row.name, *xs), *[(20,)] * row.arity)
    if row.name not in ("sqrt", "rsqrt", "log", "log2", "log1p", "pow"):
        assert_matches_differences(
            lambda op, x, *xs: op(row.name, op("neg", x), *xs), *[(20,)] * row.arity
        )


@pytest.mark.parametrize("name", ["add", "mul", "maximum", "fmin"])
def test_reductions_and_scatters(name):
    def scatter(op, x, updates):
        return op("scatter", x, updates, op.constant(np.array([1, 1, 9, 0])), axes=(0,), op=name)

    assert_matches_differences(
        lambda op, x, init: op("reduce", x, init, op=name, axes=(0,)), (3, 4), ()
    )
    assert_matches_differences(scatter, (3, 2), (4, 2))


def test_dots_sums_and_selects():
    def body(op, a, b):
        product = op("cumsum", op("dot", a, b, to=f64), axis=0)
        return op("select", op("lt", a, b), product, op("transpose", a, order=(1, 0)))

    assert_matches_differences(body, (3, 3), (3, 3))


def test_loops():
    element = Type(f64)

    def scan(op, start, xs):
        step = op.trace.region([element] * 2, lambda c, x: [op("sin", op("mul", c, x)), c])
        return op("scan", start, xs, length=4, carries=1, sliced=1, reverse=True, regions=[step])

    def small(op, x):
        return op("lt", x, op.constant(3.0))

    def iterate(op, x):
        step = op.trace.region([element], lambda x: [op("exp", x), small(op, op("exp", x))])
        return op("iterate", x, max_steps=2, carries=1, regions=[step])

    def repeat(op, x):
        test, step = (
            op.trace.region([element], body)
            for body in (lambda x: [small(op, x)], lambda x: [op("exp", x)])
        )
        return op("if", small(op, x), op("while", x, regions=[test, step]), regions=[step, step])

    assert_matches_differences(scan, (), (4,))
    assert_matches_differences(iterate, (10,))
    assert_matches_differences(repeat, ())


def total(op, x, name="add", init=0.0):
    return op("reduce", x, op.constant(init), op=name, axes=(0,))


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        (lambda op, x: total(op, x, "maximum", -np.inf), [3, 1, 3, 3], [1 / 3, 0, 1 / 3, 1 / 3]),
        (lambda op, x: total(op, x, "maximum", -np.inf), [-np.inf] * 2, [0.5, 0.5]),
        (lambda op, x: total(op, x, "minimum", 1.0), [1, 2], [0.5, 0]),
        (
            lambda op, x: total(op, op("fmax", x, op.constant([1.0, 1, np.nan]))),
            [1, 0, 0],
            [0.5, 0, 1],
        ),
        (lambda op, x: total(op, x, "mul", 1.0), [2, 0, 3], [0, 6, 0]),
        (lambda op, x: total(op, x, "mul", 1.0), [0, 0, 3], [0, 0, 0]),
        (
            lambda op, x: total(op, op("gather", x, op.constant([-4, 0, 9]), axes=(0,))),
            [1, 2, 3],
            [2, 0, 1],
        ),
        (lambda op, x: total(op, op("mul", x, op("stop_gradient", x))), [2, 3], [2, 3]),
        (lambda op, x: total(op, op("convert", op("convert", x, to=i32), to=f64)), [2.5], [0]),
        (
            lambda op, x: total(op, op("convert", op("convert", x, to=f16, saturate=True), to=f64)),
            [1e9, 0.1],
            [0, 1],
        ),
    ],
)
def test_gradients_at_kinks(body, x, expected):
    x = np.array(x, np.float64)
    np.testing.assert_allclose(gradient(build(body, x), [x]), expected)
