"""Python's operators on traced values mean what they mean in Python."""

import itertools
import math
import operator

import numpy as np
import pytest

import accy
from tests.accy.kernel.running import per_thread, refused

INTERP = accy.device("interp")


def columns(dtype, *lists):
    return np.array(list(itertools.product(*lists)), dtype).T.copy()


def test_integer_operators_agree_with_python():
    names = ("add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lt", "ge")
    ops = [getattr(operator, name) for name in names]
    a, b = columns("i4", [-7, -4, 0, 1, 7], [-4, -1, 2, 7])

    def results(a, b):
        return [op(*pair) for op in ops for pair in ((a, b), (-9, b), (a, 3))] + [a**5, a**0, ~a]

    expected = [results(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert per_thread(INTERP, results, a, b) == np.transpose(expected).tolist()


def test_float_floor_division_and_modulo_agree_with_python_to_the_sign_of_zero():
    magnitudes = [0.1, 1, 2.5, 6, 1e9 + 0.5]
    signed = [*magnitudes, *(-x for x in magnitudes)]
    a, b = columns("f8", [0.0, -0.0, *signed], [*signed, math.inf, -math.inf])
    expected = np.transpose(list(map(divmod, a.tolist(), b.tolist())))
    assert np.array(per_thread(INTERP, divmod, a, b)).tobytes() == expected.tobytes()


def test_floor_division_by_zero_and_of_the_least_integer_follow_div_and_rem():
    a, b = np.array([-5, 5, -128], "i1"), np.array([0, 0, -1], "i1")
    assert per_thread(INTERP, divmod, a, b) == [[-1, -1, -128], [-5, 5, 0]]


def test_a_number_takes_the_other_operands_format():
    x = accy.Builder().input(accy.f16)
    assert {y.format for y in (x + 1, 2.5 * x, np.float64(2) - x, 2**x)} == {accy.f16}
    assert accy.select(x > 0, 1, 2).format is accy.i32
    assert accy.select(x > 0, 1, 2.0).format is accy.f32


def test_a_traced_value_is_neither_a_bool_nor_a_key():
    x = accy.Builder().input(accy.f32)
    with refused("traced_bool"):
        bool(x == x)
    with pytest.raises(TypeError, match="unhashable"):
        hash(x)


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        (lambda x: x + x.astype(accy.i8), "format_mismatch", "astype"),
        (lambda x: x / x, "bad_format", "//"),
        (lambda x: x**-1, "bad_format", "exponent"),
        (lambda x: x + 2**31, "bad_number", "i32"),
        (lambda x: x + np.ones(2), "bad_operand", "accy.constant"),
        (lambda x: accy.add(1, 2), "bad_operand", "traced value"),
    ],
)
def test_a_mistake_names_its_line_and_the_cure(mistake, kind, advice):
    with refused(kind, advice) as caught:
        mistake(accy.Builder().input(accy.i32))
    assert caught.value.source == (__file__, mistake.__code__.co_firstlineno)
