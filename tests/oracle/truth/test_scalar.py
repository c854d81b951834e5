"""The scalar tier against MPFR, and against the contract's own examples."""

import math
import operator

import gmpy2
import pytest

from accy.ir import (
    FLOATS,
    ROUNDINGS,
    SCALAR_OPS,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    f64,
    i1,
    i8,
    i32,
    i64,
    u8,
    u64,
)
from oracle.truth.exact import scalar
from oracle.truth.exact.elementary import faithful
from tests.oracle.truth.support import numbers, operands, same

MODES = dict(
    zip(
        ROUNDINGS,
        (gmpy2.RoundToNearest, gmpy2.RoundToZero, gmpy2.RoundDown, gmpy2.RoundUp),
        strict=True,
    )
)
MPFR_NAMES = {
    "rsqrt": "rec_sqrt",
    "rem": "fmod",
    "fmin": "minnum",
    "fmax": "maxnum",
    "round": "rint_round",
    "round_even": "rint",
    **{name: f"rint_{name}" for name in ("floor", "ceil", "trunc")},
}
hexa = float.fromhex


def mpfr(name, format, mode, *values):
    exact = [gmpy2.mpfr(x, 64) for x in values]
    with gmpy2.context(
        precision=format.fraction_bits + 1,
        emin=format.min_exponent - format.fraction_bits + 1,
        emax=math.frexp(format.max)[1],
        subnormalize=True,
        round=MODES[mode],
    ):
        result = float(
            (operator.pow if name == "pow" else getattr(gmpy2, MPFR_NAMES.get(name, name)))(*exact)
        )
    if name == "rsqrt" and values[0] == 0:
        result = math.copysign(result, values[0])  # MPFR departs from IEEE 754 at −0.
    if format is f8e4m3 and abs(result) > format.max:
        inward = mode in ("toward_zero", "down" if result > 0 else "up")
        return math.copysign(format.max, result) if inward and math.isfinite(result) else math.nan
    return result


def rows(format, arity, count):
    return zip(*map(numbers, operands(format, arity, count, seed=5)), strict=True)


@pytest.mark.parametrize("name", sorted({*scalar.ROUNDED, *MPFR_NAMES} - {"rsqrt"}))
def test_exact_ops_agree_with_mpfr(name):
    for format in FLOATS:
        for mode in ROUNDINGS if SCALAR_OPS[name].rounds else ROUNDINGS[:1]:
            for row in rows(format, SCALAR_OPS[name].arity, 100):
                found = scalar.apply(name, format, *row, rounding=mode)
                assert same(found, mpfr(name, format, mode, *row)), (format, mode, row)


def is_past_the_next_value(name, format, *values):
    """Whether the result reaches what would follow the largest value in a wider range."""
    function = operator.pow if name == "pow" else getattr(gmpy2, MPFR_NAMES.get(name, name))
    exact = [gmpy2.mpfr(x, 64) for x in values]
    with gmpy2.context(precision=format.fraction_bits + 1, round=gmpy2.RoundToZero):
        return abs(function(*exact)) > format.max


@pytest.mark.parametrize("name", [name for name, row in SCALAR_OPS.items() if row.elementary])
def test_neighbours_agree_with_mpfr(name):
    for format in FLOATS:
        for row in rows(format, SCALAR_OPS[name].arity, 100):
            modes = ("down", "up")
            if is_past_the_next_value(name, format, *row):
                modes = ("nearest_even", "nearest_even")
            for found, mode in zip(faithful(name, format, *row), modes, strict=True):
                assert same(found, mpfr(name, format, mode, *row)), (format, mode, row)


@pytest.mark.parametrize("source", [f64, f32, i64, u64], ids=str)
def test_conversions_agree_with_mpfr(source):
    for to in FLOATS:
        for mode in ROUNDINGS:
            for (x,) in rows(source, 1, 100):
                assert same(scalar.convert(x, to, mode), mpfr("mul", to, mode, x, 1)), (to, mode, x)


@pytest.mark.parametrize(
    ("name", "format", "values", "expected"),
    [
        ("maximum", f32, (math.nan, 1.0), math.nan),
        ("minimum", f32, (0.0, -0.0), -0.0),
        ("add", f32, (-0.0, 0.0), 0.0),
        ("fma", f16, (3.0, hexa("0x1.004p+0"), -(2.0**-24)), hexa("0x1.804p+1")),
        ("round", f32, (hexa("0x1.fffffep-2"),), 0.0),
        ("mul", f32, (2.0**-100, 2.0**-40), 2.0**-140),
        ("rem", f32, (2.0**30, 3.0), 1.0),
        ("tf32_round", f32, (-1 - 2.0**-11,), -1 - 2.0**-10),
        ("tf32_round", f32, (f32.max,), math.inf),
        ("div", i32, (i32.min, -1), i32.min),
        ("div", i32, (-7, 2), -3),
        ("div", u8, (7, 0), 255),
        ("rem", i32, (i32.min, -1), 0),
        ("rem", i32, (-7, 0), -7),
        ("shr", i64, (5, 64), 0),
        ("shr", i8, (-5, -1), -1),
        ("ushr", i8, (-1, 1), 127),
        ("mul", i8, (16, 9), -112),
        ("umulhi", i8, (-1, -1), -2),
        ("clz", i32, (0,), 32),
        ("not", i1, (True,), False),
    ],
)
def test_the_contracts_examples(name, format, values, expected):
    assert same(scalar.apply(name, format, *values), expected)


@pytest.mark.parametrize(
    ("x", "to", "saturate", "expected"),
    [
        (hexa("0x1.00200004p+0"), f16, False, hexa("0x1.004p+0")),
        (1.125, f8e5m2, False, 1.0),
        (464.0, f8e4m3, False, 448.0),
        (465.0, f8e4m3, False, math.nan),
        (-math.inf, f8e4m3, True, -448.0),
        (math.nan, f16, True, math.nan),
        (math.nan, i32, False, 0),
        (2.0**31, i32, False, i32.max),
        (-1, u8, False, 255),
        (256, i1, False, True),
    ],
)
def test_the_contracts_conversions(x, to, saturate, expected):
    assert same(scalar.convert(x, to, saturate=saturate), expected)
