"""Arithmetic and conversions round once, in every format and mode, as MPFR does."""

import functools
import operator

import gmpy2
import numpy as np
import pytest

import accy
from accy.ir import FLOATS, FORMATS, INTEGERS, ROUNDINGS, Constant, f64, i1
from properties import values
from tests.accy.expand.running import assert_all, numbers, rounded, run, same

COUNT = 400
ARITHMETIC = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "div": (2, operator.truediv),
    "sqrt": (1, gmpy2.sqrt),
    "fma": (3, gmpy2.fma),
}


def troublesome(format, arity):
    rng = np.random.default_rng(arity)
    recipes = [(recipe,) * 3 for recipe in (values.mixed, values.short, values.full_precision)]
    recipes += [(end, values.short, end) for end in (values.tiny, values.huge)]
    groups = [[recipe(rng, format, COUNT) for recipe in each[:arity]] for each in recipes]
    groups.append(values.cross([values.specials(format)] * arity))
    if arity == 3:
        a, b = values.mixed(rng, format, COUNT), values.full_precision(rng, format, COUNT)
        with np.errstate(all="ignore"):
            groups.append([a, b, values.nudged(format, -(a * b), rng.integers(-1, 2, COUNT))])
    return [np.concatenate(column) for column in zip(*groups, strict=True)]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("format", FLOATS, ids=str)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_rounds_once(name, format, rounding):
    arity, exact = ARITHMETIC[name]
    operands = troublesome(format, arity)
    observed = run(lambda *xs: getattr(accy, name)(*xs, rounding=rounding), format, *operands)
    assert_all(same(observed, rounded(exact, format, rounding, *operands)), observed, *operands)


def sources(format):
    if format.bits <= 8:
        return values.every_value(format)
    rng = np.random.default_rng(0)
    drawn = [recipe(rng, format, COUNT) for recipe in (values.mixed, values.midpoints)]
    return np.concatenate([values.edges(format), *drawn])


@pytest.mark.parametrize("to", FLOATS, ids=str)
@pytest.mark.parametrize("source", FORMATS.values(), ids=str)
def test_a_conversion_to_a_float_rounds_once(source, to):
    x = sources(source)
    for rounding in ROUNDINGS:
        for saturate in (False, True):
            options = {"rounding": rounding, "saturate": saturate}
            observed = run(lambda x, options=options: x.astype(to, **options), to, x)
            expected = rounded(lambda x: x * 1, to, rounding, x, saturate=saturate)
            assert_all(same(observed, expected), observed, x)


@pytest.mark.parametrize("to", [i1, *INTEGERS], ids=str)
@pytest.mark.parametrize("source", [each for each in FLOATS if each.is_narrow], ids=str)
def test_a_narrow_float_truncates_and_saturates_to_an_integer(source, to):
    def expected(x):
        if to is i1:
            return x != 0
        return 0 if x != x else int(max(to.min, min(to.max, x)))

    x = sources(source)
    assert run(lambda x: x.astype(to), to, x).tolist() == list(map(expected, numbers(x)))


@pytest.mark.parametrize("format", [accy.f16, accy.bf16], ids=str)
def test_every_16_bit_float_widens_exactly_and_comes_back(format):
    x = values.every_value(format)
    wide = run(lambda x: x.astype(f64), f64, x)
    assert_all(same(wide, x), wide, x)
    assert_all(same(run(lambda x: x.astype(format), format, wide), x), wide, x)


@pytest.mark.parametrize("format", [each for each in FLOATS if each.is_narrow], ids=str)
def test_a_narrow_constant_widens_as_an_input_does(format):
    x = values.specials(format)
    x = np.concatenate([x, values.nudged(format, x, 1)])

    def constants(place):
        narrow = [place.emit("constant", value=Constant.of(each)) for each in x]
        return functools.reduce(
            lambda chosen, at: accy.select(place == at, narrow[at].astype(f64), chosen),
            range(x.size),
            place.full(0, f64),
        )

    assert same(run(constants, f64, np.arange(x.size)), x).all()
