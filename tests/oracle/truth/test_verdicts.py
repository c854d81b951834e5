import numpy as np
import pytest

from accy.ir import AccyError, f32, i1
from oracle.truth import Enclosure, judge, ulp_distance


def floats(*values):
    return np.array(values, np.float32)


def verdicts(lo, hi, observed):
    found = judge(Enclosure.between(floats(*lo), floats(*hi)), floats(*observed))
    assert (found.failed * 1 + found.passed + found.inconclusive == 1).all()
    return np.select([found.failed, found.passed], ["fail", "pass"], "inconclusive").tolist()


def test_outside_fails_however_wide_the_enclosure():
    assert verdicts([0, 0, 0], [1e30] * 3, [-0.0, np.nan, 1]) == ["fail", "fail", "inconclusive"]


def test_four_ulp_pass_and_five_do_not():
    tiny = 2.0**-149
    assert verdicts([0, 0], [4 * tiny, 5 * tiny], [0, 0]) == ["pass", "inconclusive"]


def test_a_width_is_measured_against_the_largest_magnitude():
    assert verdicts([-256, 0, 0], [-256, 1, 1.01], [-256, 0, 0]) == ["pass", "pass", "inconclusive"]


def test_a_wide_or_infinite_element_excuses_no_other():
    found = verdicts([0, np.inf, 0], [1e30, np.inf, 1], [0, np.inf, 0])
    assert found == ["inconclusive", "pass", "inconclusive"]


@pytest.mark.parametrize("format", [i1, f32], ids=str)
def test_what_cannot_fail_is_inconclusive(format):
    assert judge(Enclosure.unknown(format, ()), np.ones((), format.dtype)).inconclusive


def test_distances_are_steps_of_the_format():
    found = judge(Enclosure.of(floats(1, 0, np.nan, 1)), floats(1 + 2.0**-20, -0.0, 1, 1))
    assert found.distance.tolist() == [8, 1, np.inf, 0]
    assert found.failed.tolist() == [True, True, True, False]
    assert ulp_distance(np.array([-128], np.int8), np.array([127], np.int8)) == 255
    assert ulp_distance(np.array(2**63 - 1), np.array(2**63 - 2)) == 1


@pytest.mark.parametrize(
    ("observed", "kind"), [(np.ones(1), "format_mismatch"), (floats(1, 1), "shape_mismatch")]
)
def test_a_result_of_another_type_is_refused(observed, kind):
    with pytest.raises(AccyError) as error:
        judge(Enclosure.of(floats(1)), observed)
    assert error.value.kind == kind


def test_an_i1_that_is_neither_zero_nor_one_fails():
    observed = np.array([1, 0xFF], np.uint8).view(bool)
    assert judge(Enclosure.of(np.ones(2, bool)), observed).failed.tolist() == [False, True]
