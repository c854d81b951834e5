"""The true values and errors that a sweep reads."""

import gmpy2
import numpy as np
import pytest

from accy.ir import SCALAR_OPS, bf16, f8e4m3, f32, f64
from oracle.truth import judge, true_value, ulp_error
from oracle.truth.enclosure import from_ordinal, ordinal
from oracle.truth.scalar_ops import elementary, rounding
from oracle.truth.scalar_ops.estimates import ESTIMATES
from tests.oracle.truth.support import numbers, one_op, operands

NAMES = [name for name, row in SCALAR_OPS.items() if row.elementary]
needs_extended = pytest.mark.skipif(not rounding.HAS_EXTENDED, reason="no float is wider than f64")
WIDE = [f32, pytest.param(f64, marks=needs_extended)]


@pytest.mark.parametrize("format", WIDE, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_estimates_and_true_values_are_within_their_margins(name, format):
    inputs = operands(format, SCALAR_OPS[name].arity, 500)
    if name in ("sin", "cos", "tan"):
        # Near multiples of π/2; the last is the nearest of all f32.
        hard = [*(np.arange(1, 200) * np.pi / 2), 16367173 * 2.0**72]
        inputs = [np.concatenate([inputs[0], np.array(hard, format.dtype)])]
    function = {"rsqrt": gmpy2.rec_sqrt, "pow": pow}.get(name) or getattr(gmpy2, name)
    wide, placed = rounding.wide_dtype(format), true_value(name, *inputs)
    with np.errstate(all="ignore"):
        estimates = ESTIMATES[name](*(x.astype(wide) for x in inputs))
    # Neighbours are decided on the assumption that an estimate is within 32 epsilons.
    margins = 8 * float(np.finfo(wide).eps), 2.0**-46 if format is f32 else 2.0**-57
    with gmpy2.context(precision=200):
        for i, row in enumerate(zip(*map(numbers, inputs), strict=True)):
            truth = function(*map(gmpy2.mpfr, row))
            if rounding.least_subnormal(format) <= abs(truth) <= format.max:
                for found, margin in zip((estimates[i], placed[i]), margins, strict=True):
                    assert abs(gmpy2.mpq(*found.as_integer_ratio()) / truth - 1) < margin, row


@pytest.mark.parametrize("format", [f8e4m3, bf16, *WIDE], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_an_error_is_below_one_just_if_the_result_is_faithful(name, format):
    inputs = operands(format, SCALAR_OPS[name].arity, 500)
    allowed, truth = one_op(name, *inputs), true_value(name, *inputs)
    for end in (allowed.lo, allowed.hi):
        for step in (-1, 0, 1):
            observed = from_ordinal(ordinal(end) + step, format)
            wrong = judge(allowed, observed).failed != (ulp_error(observed, truth) >= 1)
            assert not wrong.any(), [numbers(x[wrong]) for x in (*inputs, observed)]


def test_an_error_is_a_fraction_of_the_gap():
    observed = np.array([1, 1, 1 + 2.0**-21], np.float32)
    assert ulp_error(observed, np.array([1 + 2.0**-25, 1 - 2.0**-26, 1])).tolist() == [
        0.25,
        0.25,
        4,
    ]


def test_a_host_with_no_wider_float_gets_the_same_neighbours(monkeypatch):
    (x,) = operands(f64, 1, 50)
    expected = one_op("sin", x)
    monkeypatch.setattr(elementary, "HAS_EXTENDED", False)
    found = one_op("sin", x)
    np.testing.assert_array_equal([found.lo, found.hi], [expected.lo, expected.hi])
