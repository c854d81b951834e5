from dataclasses import replace

import pytest

from accy.ir import AccyError
from accy.passes.pipeline import Context
from oracle import DeviceExecutor
from oracle.hunting import hunt, hunt_all, runs
from oracle.hunting.reach import suite_cases
from oracle.running.units import SuiteUnit
from properties import SUITES
from properties.faults import FAULTS, Edit, Kind, PlantedFault

PATIENT = 600


def only(monkeypatch, *units):
    monkeypatch.setattr(runs, "suite_units", lambda *args, **options: units)


@pytest.mark.parametrize(
    ("name", "stage"),
    [("slice-gradient-unreversed", "grad"), ("ptx-wrap-skipped", "ptx back end")],
)
@pytest.mark.extras
def test_a_fault_is_caught_blamed_and_reduced(name, stage):
    catch = hunt(FAULTS[name], 0, PATIENT).catch
    assert (catch.finding.stage, catch.is_blamed_rightly) == (stage, True)
    assert catch.ops <= catch.finding.reduced[0].ops


@pytest.mark.parametrize("name", [n for n, f in FAULTS.items() if not isinstance(f.change, Edit)])
def test_a_rule_still_changes_some_generated_program(name):
    """If this fails after a change to accy, bring the rule up to date in properties/faults."""
    fault = FAULTS[name]
    faulty = DeviceExecutor(fault.device, pipeline=fault.pipeline())
    units = (SuiteUnit("programs", 0, batch) for batch in range(SUITES["programs"].batches))
    every = (suite_case for unit in units for suite_case in suite_cases(unit))
    changed = next((each for each in every if each.is_changed(fault, faulty)), None)
    assert changed
    # A rule that only raises would count as a change too.
    context = Context(faulty.device.target, faulty.device.backend)
    stages = faulty.pipeline.through(fault.stage)
    assert stages(changed.trials[0].function, context)


def test_a_finding_that_also_comes_with_no_fault_planted_is_no_catch(monkeypatch):
    fault = FAULTS["plus-zero"]
    origin = hunt(fault, 0, PATIENT).catch.finding.origin
    units = (SuiteUnit(s, 0, batch) for s in SUITES for batch in range(SUITES[s].batches))
    only(monkeypatch, next(unit for unit in units if origin.startswith(f"{unit}:")))
    as_bad = DeviceExecutor(fault.device, pipeline=fault.pipeline())
    monkeypatch.setattr(runs, "sound_executor", lambda device: as_bad)
    result = hunt(fault, 0, PATIENT)
    assert result.changed
    assert result.catch is None


def test_a_rule_that_changes_no_case_of_a_default_run_is_an_error(monkeypatch):
    only(monkeypatch, SuiteUnit("programs", 0, SUITES["programs"].batches))
    idle = PlantedFault("idle", "simplify", Kind.OTHER, lambda trace, op: None)
    with pytest.raises(AccyError, match="changes no case"):
        hunt(idle, 0, PATIENT)


def test_a_stale_fault_or_a_lost_worker_is_an_error_and_the_run_goes_on():
    quick = FAULTS["slice-gradient-unreversed"]
    stale = replace(quick, change=replace(quick.change, old="vanished"))
    leaving = Edit("passes.simplify:simplify", "return", "return __import__('os')._exit(9) or")
    fatal = PlantedFault("fatal", "simplify", Kind.OTHER, leaving)
    results = list(hunt_all([stale, fatal, quick], seed=0, budget=PATIENT, jobs=1))
    assert [(bool(each.error), bool(each.catch)) for each in results] == [
        (True, False),
        (True, False),
        (False, True),
    ]
