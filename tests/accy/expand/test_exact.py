"""The float ops that never round."""

import math
import operator

import gmpy2
import numpy as np
import pytest

import accy
from accy.ir import FLOATS, f32, i1
from accy.tracing import apply
from properties import values
from tests.accy.expand.running import assert_all, numbers, run, same

each_float = pytest.mark.parametrize("format", FLOATS, ids=str)


def operands(format):
    rng = np.random.default_rng(0)
    crossed = values.cross([values.specials(format)] * 2)
    return [np.concatenate([x, values.mixed(rng, format, 1000)]) for x in crossed]


def order(x):
    return x, math.copysign(1, x)


def ignoring_nan(pick):
    return lambda *xs: pick([x for x in xs if x == x], key=order, default=math.nan)


def keeping_nan(pick):
    return lambda a, b: pick(a, b, key=order) if a == a and b == b else math.nan


BINARY = {
    "fmin": ignoring_nan(min),
    "fmax": ignoring_nan(max),
    "minimum": keeping_nan(min),
    "maximum": keeping_nan(max),
    "rem": lambda a, b: float(gmpy2.fmod(a, b)),
}
WHOLE = {
    "floor": gmpy2.rint_floor,
    "ceil": gmpy2.rint_ceil,
    "trunc": gmpy2.rint_trunc,
    "round": gmpy2.rint_round,
    "round_even": gmpy2.rint,
}


@pytest.mark.parametrize("lanes", [None, 3])
@each_float
@pytest.mark.parametrize("name", BINARY)
def test_extremes_and_remainders_are_exact(name, format, lanes):
    a, b = operands(format)
    observed = run(getattr(accy, name), format, a, b, lanes=lanes)
    assert_all(same(observed, list(map(BINARY[name], numbers(a), numbers(b)))), observed, a, b)


@each_float
@pytest.mark.parametrize("name", WHOLE)
def test_whole_numbers_keep_the_sign_of_zero(name, format):
    x = np.concatenate([values.edges(format), operands(format)[0]])
    observed = run(getattr(accy, name), format, x)
    assert_all(same(observed, [float(WHOLE[name](each)) for each in numbers(x)]), observed, x)


@each_float
@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_only_ne_holds_of_a_nan(name, format):
    a, b = operands(format)
    expected = list(map(getattr(operator, name), numbers(a), numbers(b)))
    assert run(getattr(accy, name), i1, a, b).tolist() == expected


@each_float
def test_isnan_knows_every_payload(format):
    x, _ = operands(format)
    assert run(accy.isnan, i1, x).tolist() == list(map(math.isnan, numbers(x)))


@each_float
def test_sign_ops_touch_only_the_sign_bit(format):
    a, b = operands(format)
    first, second, sign = values.to_bits(a), values.to_bits(b), np.uint64(1 << (format.bits - 1))
    assert (values.to_bits(run(accy.neg, format, a)) == first ^ sign).all()
    assert (values.to_bits(run(accy.abs, format, a)) == first & ~sign).all()
    assert (values.to_bits(run(accy.copysign, format, a, b)) == first & ~sign | second & sign).all()


def test_tf32_rounds_ties_away_from_zero():
    tie = 1 + 2.0**-11
    x = np.float32([tie, -tie, tie - 2.0**-23, -0.0, 2.0**-137, 2.0**-149, f32.max, -np.inf])
    expected = [1 + 2.0**-10, -1 - 2.0**-10, 1, -0.0, 2.0**-136, 0, np.inf, -np.inf]
    assert same(run(accy.tf32_round, f32, x), expected).all()


def test_tf32_keeps_a_nan_whatever_its_payload():
    x = values.from_bits(f32, [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF])
    assert np.isnan(run(accy.tf32_round, f32, x)).all()


def test_flush_zeroes_subnormal_operands_and_results():
    a = np.float32([2.0**-127, -(2.0**-127), 2.0**-100, -(2.0**-100), 2.0**-100])
    b = np.float32([2.0**60, 2.0**60, 2.0**-40, 2.0**-40, 2.0**-26])
    observed = run(lambda a, b: apply("mul", a, b, flush=True), f32, a, b)
    assert same(observed, [0.0, -0.0, 0.0, -0.0, 2.0**-126]).all()
