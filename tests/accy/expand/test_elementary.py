"""The elementary functions are faithful, by MPFR's true values and special cases."""

import math
from pathlib import Path

import gmpy2
import numpy as np
import pytest

import accy
from accy.expand import coefficients, derive
from accy.ir import FLOATS, SCALAR_OPS, f32, f64
from oracle.sweep import troublesome
from properties import values
from tests.accy.expand.running import assert_all, rounded, run, same

NAMES = [name for name, row in SCALAR_OPS.items() if row.elementary]
TRUTHS = {
    "pow": lambda x, y: x**y,
    "rsqrt": lambda x: gmpy2.rec_sqrt(x) if x else 1 / x,  # IEEE 754 keeps the sign; MPFR does not
}
wide_floats = pytest.mark.parametrize("format", [f32, f64], ids=str)


def assert_faithful(name, format, *operands, **options):
    observed = run(getattr(accy, name), format, *operands, **options)
    truth = TRUTHS.get(name) or getattr(gmpy2, name)
    below, above = (rounded(truth, format, way, *operands) for way in ("down", "up"))
    if name in ("log", "log2"):
        below = np.where(above == 0, above, below)
    assert_all(same(observed, below) | same(observed, above), observed, *operands)


@pytest.mark.parametrize("format", FLOATS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_every_function_is_faithful(name, format):
    arity = SCALAR_OPS[name].arity
    small = values.cast(format, [0.5, -0.5, 2, -2, 3, -3])
    ends = values.edges(format) if arity == 1 else np.concatenate([values.specials(format), small])
    drawn = troublesome(name, format, np.random.default_rng(0), 500 if format.is_narrow else 3000)
    columns = zip(values.cross([ends] * arity), drawn, strict=True)
    assert_faithful(name, format, *map(np.concatenate, columns))


@wide_floats
def test_results_that_the_format_holds_are_exact(format):
    exponents = np.arange(format.min_exponent - format.fraction_bits, format.bias + 1)
    powers = np.ldexp(1.0, exponents).astype(format.dtype)
    assert (run(accy.exp2, format, exponents.astype(format.dtype)) == powers).all()
    assert (run(accy.log2, format, powers) == exponents).all()
    even = exponents % 2 == 0
    assert (run(accy.rsqrt, format, powers[even]) == np.ldexp(1.0, -exponents[even] // 2)).all()
    whole = [(x, y) for x in range(-30, 31) for y in range(40) if abs(x) ** y < 2**24]
    bases, degrees = np.array(whole, format.dtype).T.copy()
    assert run(accy.pow, format, bases, degrees).tolist() == [x**y for x, y in whole]
    roots = np.arange(1, 4096, dtype=format.dtype)
    assert (run(lambda x: accy.pow(x, 0.5), format, roots * roots) == roots).all()


def nearest_to_quarter_turns(format):
    """For each exponent, the float nearest a multiple of π/2, from a continued fraction."""
    with gmpy2.context(precision=1500):
        for exponent in range(-format.fraction_bits, format.bias - format.fraction_bits + 1):
            rest, before, best = gmpy2.frac(gmpy2.exp2(exponent + 1) / gmpy2.const_pi()), 0, 1
            while (following := int(1 / rest) * best + before) < 2 << format.fraction_bits:
                rest, before, best = gmpy2.frac(1 / rest), best, following
            yield math.ldexp(best, exponent)


@wide_floats
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_the_hardest_angle_of_every_binade_is_reduced(name, format):
    assert_faithful(name, format, np.array(list(nearest_to_quarter_turns(format)), format.dtype))


@wide_floats
@pytest.mark.parametrize("name", NAMES)
def test_a_lane_does_not_depend_on_its_neighbours_or_the_target(name, format):
    operands = troublesome(name, format, np.random.default_rng(1), 500)
    alone = run(getattr(accy, name), format, *operands)
    together = run(getattr(accy, name), format, *operands, lanes=5, target=accy.ir.TARGETS["neon"])
    assert_all(same(alone, together), together, *operands)


@pytest.mark.extras
def test_the_coefficients_are_those_that_the_script_derives():
    assert Path(coefficients.__file__).read_text(encoding="utf-8") == derive.source()
