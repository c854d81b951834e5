import numpy as np
import pytest

import accy
from accy.ir import FLOATS, FORMATS, INTEGERS
from properties import values
from properties.generation import generate


def exact(array):
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
@pytest.mark.parametrize("count", [0, 1, 33])
def test_every_recipe_fills_every_format(format, count):
    for recipe in values.RECIPES:
        array = recipe(np.random.default_rng(0), format, count)
        assert (array.dtype, array.shape) == (format.dtype, (count,)), recipe.__name__
        assert format is not accy.i1 or values.to_bits(array).max(initial=0) <= 1


@pytest.mark.parametrize("format", FLOATS, ids=str)
def test_float_edges_hold_zeros_subnormals_range_ends_and_nans_of_both_signs(format):
    edges = exact(values.edges(format))
    least = 2.0 ** (format.min_exponent - format.fraction_bits)
    wanted = [least, 2.0**format.min_exponent, format.max] + [np.inf] * format.has_infinity
    assert all(value in edges and -value in edges for value in wanted)
    assert set(np.signbit(edges[edges == 0])) == {False, True}
    assert set(values.to_bits(values.edges(format)[np.isnan(edges)]) >> format.bits - 1) == {0, 1}


@pytest.mark.parametrize("format", INTEGERS, ids=str)
def test_integer_edges_hold_the_extremes_and_amounts_around_the_width(format):
    wanted = {format.min, format.max, 0, format.bits - 1, format.bits, format.bits + 1}
    assert wanted <= set(values.edges(format).tolist())


@pytest.mark.parametrize("format", FLOATS, ids=str)
def test_only_the_recipes_meant_to_give_nans_do(format):
    rng = np.random.default_rng(0)
    assert np.isnan(exact(values.nans(rng, format, 500))).all()
    for recipe in (values.ordinary, values.full_precision, values.huge, values.tiny, values.wide):
        assert np.isfinite(exact(recipe(rng, format, 500))).all()


@pytest.mark.parametrize("narrow", FLOATS[:-1], ids=str)
def test_midpoints_hold_ties_for_each_narrower_format_and_their_neighbours(narrow):
    bits = values.to_bits(values.midpoints(np.random.default_rng(0), accy.f64, 2000))
    half = 1 << (51 - narrow.fraction_bits)
    assert {half - 1, half, half + 1} <= set((bits % (2 * half)).tolist())


def test_cancelling_values_sum_to_almost_nothing():
    array = values.cancelling(np.random.default_rng(0), accy.f32, 1000).astype(float)
    assert abs(array.sum()) < 2**-20 * abs(array).sum()


def test_generation_depends_on_its_key_alone():
    def drawn(*key):
        return [x.tobytes() for x in generate(values.arrays(accy.f32, (9,)), 5, *key)]

    assert drawn("a", 1) == drawn("a", 1)
    assert set(drawn("a", 1)).isdisjoint(drawn("a", 2))
