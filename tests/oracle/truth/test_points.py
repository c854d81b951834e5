"""On point inputs, the NumPy tier gives exactly what the scalar tier does."""

import numpy as np
import pytest

from accy.ir import FLOATS, FORMATS, OPS, ROUNDINGS, SCALAR_OPS, bf16, f16, f32, f64
from oracle.truth import Enclosure, evaluation
from oracle.truth.exact import elementary, scalar
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops import elementwise
from tests.oracle.truth.support import numbers, one_op, operands, same


def assert_matches(enclosure, inputs, model):
    rows = zip(*map(numbers, inputs), strict=True)
    found = zip(numbers(enclosure.lo), numbers(enclosure.hi), enclosure.may_be_nan, strict=True)
    for row, (lo, hi, may_be_nan) in zip(rows, found, strict=True):
        ends = model(*row)
        ends = ends if isinstance(ends, tuple) else (ends,)
        finite = [end for end in ends if end == end] or ends
        assert same(lo, finite[0]), row
        assert same(hi, finite[-1]), row
        assert may_be_nan == any(end != end for end in ends), row


def test_every_graph_op_has_a_rule():
    assert set(evaluation.RULES) == {name for name, row in OPS.items() if "graph" in row.dialects}


@pytest.mark.parametrize("name", [name for name, row in SCALAR_OPS.items() if not row.elementary])
def test_exact_ops_match(name):
    row = SCALAR_OPS[name]
    for format in row.formats:
        inputs = operands(format, row.arity, 200)
        for mode in ROUNDINGS if row.rounds and format.is_float else ROUNDINGS[:1]:
            with np.errstate(all="ignore"):
                found = elementwise.apply(
                    name, {"rounding": mode}, TolerancePolicy(), *map(Enclosure.of, inputs)
                )
            assert_matches(
                found,
                inputs,
                lambda *xs, format=format, mode=mode: scalar.apply(
                    name, format, *xs, rounding=mode
                ),
            )


@pytest.mark.parametrize("name", [name for name, row in SCALAR_OPS.items() if row.elementary])
def test_elementary_functions_match(name):
    for format in FLOATS:
        inputs = operands(format, SCALAR_OPS[name].arity, 150)
        assert_matches(
            one_op(name, *inputs),
            inputs,
            lambda *xs, format=format: elementary.faithful(name, format, *xs),
        )


@pytest.mark.parametrize("source", FORMATS.values(), ids=str)
def test_conversions_match(source):
    (x,) = operands(source, 1, 60)
    for to in FORMATS.values():
        for mode in ROUNDINGS if to.is_float else ROUNDINGS[:1]:
            for saturate in (False, True) if to.is_float else (False,):
                attrs = {"to": to, "rounding": mode, "saturate": saturate}
                assert_matches(
                    one_op("convert", x, **attrs),
                    [x],
                    lambda x, attrs=attrs: scalar.convert(x, **attrs),
                )


@pytest.mark.parametrize("format", [f16, bf16, f32, f64], ids=str)
@pytest.mark.parametrize("mode", ROUNDINGS)
def test_an_fma_that_cancels_or_ties_matches(format, mode):
    rng = np.random.default_rng(1)
    epsilon = 2.0**-format.fraction_bits
    a, b = (1 + epsilon * rng.integers(-4, 5, (2, 300))) * rng.choice([1, 1.5, -3], (2, 300))
    c = rng.choice([1, -1, epsilon / 2, -(epsilon**2), 2 / epsilon, epsilon**3], 300) * a * b
    inputs = [x.astype(format.dtype) for x in (a, b, c)]
    found = one_op("fma", *inputs, rounding=mode)
    assert_matches(found, inputs, lambda *xs: scalar.apply("fma", format, *xs, rounding=mode))
