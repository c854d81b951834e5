"""The generated suites, a test for each unit of work: all of `ops`, and the start of the others."""

import pytest

from oracle.environment import new_report
from oracle.executors import Panel
from oracle.judge import judge
from oracle.units import suite_units
from properties import SUITES

BATCHES_OF_OTHER_SUITES = 3
UNITS = [
    unit
    for unit in sorted(suite_units(list(SUITES)), key=lambda unit: (unit.suite, unit.batch))
    if unit.suite == "ops" or unit.batch < BATCHES_OF_OTHER_SUITES
]


@pytest.fixture(scope="module")
def panel():
    return Panel.of(None)


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: f"{unit.suite}-{unit.batch}")
def test_a_unit_has_no_finding_and_no_empty_cell(unit, panel):
    report = new_report(panel, unit.seed)
    for trial in unit.trials():
        report.add(judge(trial, panel))
        report.required |= set(trial.cells)
    if not report.ok or report.empty_cells:
        pytest.fail(str(report), pytrace=False)
