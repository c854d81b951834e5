import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from accy.schedules.indexing.access import reshaped
from accy.schedules.indexing.addressing import adjacent
from accy.schedules.indexing.index import Axis, Index, Quotient, Remainder, lanes, ravel, unravel

AXES = Axis(0, 3), Axis(1, 8)
STEPS = st.one_of(
    st.tuples(st.sampled_from(["__add__", "__mul__"]), st.integers(-9, 17)),
    st.tuples(st.sampled_from(["__floordiv__", "__mod__"]), st.integers(1, 24)),
    st.tuples(st.sampled_from(["__add__", "__sub__"]), st.sampled_from(AXES)),
)


def value(index, place):
    def of(atom):
        if isinstance(atom, Quotient | Remainder):
            inner = value(atom.index, place)
            assert inner >= 0, "a kernel divides as unsigned"
            return inner // atom.divisor if isinstance(atom, Quotient) else inner % atom.extent
        return place[atom]

    return index.constant + sum(n * of(atom) for atom, n in index.terms.items())


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(STEPS, max_size=7))
def test_an_index_agrees_with_integers_and_stays_in_its_range(steps):
    index = Index.of(AXES[0])
    for name, operand in steps:
        index = getattr(index, name)(Index.of(operand) if operand in AXES else operand)
    for values in itertools.product(range(3), range(8)):
        place, expected = dict(zip(AXES, values, strict=True)), values[0]
        for name, operand in steps:
            expected = getattr(expected, name)(place.get(operand, operand))
        assert index.low <= value(index, place) == expected <= index.high
        assert not any(index.is_multiple(factor) and expected % factor for factor in range(2, 9))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 6), max_size=4), st.randoms())
def test_a_reshape_keeps_the_offset(shape, random):
    other = random.sample([*shape, 1], len(shape) + 1)
    offset = Index.of(Axis(0, math.prod(shape)))
    moved = ravel(reshaped(unravel(offset, tuple(shape)), tuple(shape), tuple(other)), other)
    assert all(value(moved, {Axis(0, math.prod(shape)): i}) == i for i in range(math.prod(shape)))


def test_lanes_stay_adjacent_across_rows_that_they_divide():
    offset = Index.of(Axis(0, 100)) * 16 + lanes(16)
    assert adjacent(offset % 64) is not None
    assert adjacent(offset % 63) is None
    assert ravel(unravel(offset, (26, 63)), (26, 63)) == offset


def test_an_odd_row_is_aligned_from_its_head_on():
    start = Index.of(Axis(0, 100)) * 1021
    aligned = start + start * -1 % 8
    assert [aligned.is_multiple(factor) for factor in (4, 8, 16)] == [True, True, False]
    assert not (aligned + start).is_multiple(4)
