"""Short programs side by side."""

import itertools
from collections import Counter

import pytest

from accy.ir import FORMATS
from oracle.executors.registry import Panel
from oracle.judge import judge
from oracle.running.units import SuiteUnit, suite_units
from properties import INPUT_KINDS, SUITES
from properties.programs.chains import bundle


def test_a_program_starts_from_every_format_and_gets_every_kind_of_input():
    first, second, _ = SUITES["chains"].cases(3, 0)
    assert first.function is second.function
    assert {port.format for port in first.function.inputs} == set(FORMATS.values())
    assert sorted(each.kind for each in first.inputs + second.inputs) == sorted(INPUT_KINDS)


@pytest.mark.parametrize("seed", range(3))
def test_a_default_batch_has_a_conclusive_case_on_any_one_device(seed):
    *_, exact = SuiteUnit("chains", seed, 0).trials()
    assert not exact.devices.leaves_out("emu")
    assert judge(exact, Panel.of("interp")).ok


def test_every_format_has_a_reduction_of_an_op_along_a_row_that_ends_inside_a_vector():
    reached = set()
    for body in (bundle(seed).body for seed in range(20)):
        for op in body.ops:
            x = op.name == "reduce" and op.operands[0]
            if x and x not in body.params and x.shape[op.attrs["axes"][-1]] % 4:
                reached.add(x.format)
    assert reached == set(FORMATS.values())


def test_only_a_timed_run_takes_more_of_them():
    def taken(**options):
        units = itertools.islice(suite_units(["programs", "chains"], **options), 50)
        return Counter(unit.suite for unit in units)["chains"]

    assert taken() == taken(endless=True) == SUITES["chains"].batches
    assert taken(endless=True, is_timed=True) > 40
