import itertools

from oracle.judge import Fault
from oracle.units import SuiteUnit, suite_units
from oracle.worker import Step, Task, work
from properties import SUITES
from reports.model import Tally


def test_a_default_run_has_each_batch_of_each_suite_once():
    units = [(unit.suite, unit.batch) for unit in suite_units(list(SUITES), seed=5)]
    every = [(name, batch) for name, suite in SUITES.items() for batch in range(suite.batches)]
    assert sorted(units) == sorted(every)
    assert {suite for suite, _ in units[: len(SUITES)]} == set(SUITES)


def test_a_timed_run_goes_on_to_new_batches():
    count = 3 * SUITES["programs"].batches
    units = itertools.islice(suite_units(["programs"], endless=True), count)
    assert sorted(unit.batch for unit in units) == list(range(count))


def test_an_executor_that_keeps_dying_is_skipped_for_the_rest_of_its_unit(tmp_path):
    crash = Fault("crash", "compile or run", "the process died", "a case")
    deaths = tuple((Step(trial, "cpu", "running"), crash) for trial in range(3))
    unit = SuiteUnit("programs", seed=0, batch=0, limit=5)
    report = work(Task(unit, ("cpu",), None, tmp_path / "trail", deaths))
    assert report.executors == {"cpu": Tally(failed=3, skipped=2)}
    assert [finding.occurrences for finding in report.findings] == [3]
    assert "crashed or hung 3 times" in str(report)
