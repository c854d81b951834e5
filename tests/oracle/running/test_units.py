import itertools
from collections import Counter

import pytest

from oracle.judge import Fault
from oracle.running.units import SuiteUnit, suite_units
from oracle.running.worker import Step, Task
from properties import SUITES
from reports import Report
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


def test_an_executor_that_keeps_dying_is_skipped_for_the_rest_of_its_unit():
    crash = Fault("crash", "compile or run", "the process died", "a case")
    deaths = tuple((Step(trial, "cpu", "running"), crash) for trial in range(3))
    unit = SuiteUnit("programs", seed=0, batch=0, limit=5)
    report = Report(executor_names=("cpu",))
    for part in Task(unit, ("cpu",), deaths=deaths).results(lambda step: None):
        report.add(part)
    assert report.executors == {"cpu": Tally(failed=3, skipped=2)}
    assert sum(finding.occurrences for finding in report.findings) == 3
    assert "crashed or hung 3 times" in str(report)


@pytest.mark.parametrize("count", [1, 3, 7, 1000])
def test_shards_have_every_batch_once(count):
    shards = [list(suite_units(list(SUITES), shard=(i + 1, count))) for i in range(count)]
    assert Counter(itertools.chain(*shards)) == Counter(suite_units(list(SUITES)))
    assert max(map(len, shards)) - min(map(len, shards)) <= len(SUITES)


@pytest.mark.parametrize(("cases", "count"), [(1, 2), (3, 3), (11, 3)])
def test_shards_have_every_case_once_however_few_there_are(cases, count):
    def origins(shard):
        units = suite_units(["ops", "kernels"], seed=2, cases=cases, shard=shard)
        return [trial.origin for unit in units for trial in unit.trials()]

    shards = [origins((i + 1, count)) for i in range(count)]
    assert all(shards)
    assert sorted(itertools.chain(*shards)) == sorted(origins(None))
    assert sum(map(len, shards)) == 2 * cases


def test_timed_shards_that_get_equally_far_leave_no_gap():
    def start(shard, length):
        return itertools.islice(suite_units(["programs"], endless=True, shard=shard), length)

    length = SUITES["programs"].batches + 1
    shards = [start((number, 3), length) for number in (1, 2, 3)]
    assert Counter(itertools.chain(*shards)) == Counter(start(None, 3 * length))
