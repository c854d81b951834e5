import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import accy
from reports import Report, merge, read, write
from reports.model import Entry, FindingStatus, Shard, Tally
from reports.stored import as_json
from tests.reports.samples import flushed, report

COMMON = {"seed": 3, "request": {"cases": 9}, "notes": ["no GPU"], "environment": {"os": "one"}}


def sized(elements, **changes):
    program = accy.trace(lambda x: -x, accy.spec(accy.f32, n=elements))
    return flushed(program=program, inputs=(np.ones(elements, np.float32),), **changes)


def shard(number, *findings, of=3, **changes):
    return report(*findings, shards=(Shard(number, of),), **COMMON | changes)


def test_shards_in_any_order_and_grouping_equal_the_whole_run(tmp_path):
    found = [sized(9, origin="a")], [sized(5, origin="b", executor="emu"), sized(2, site="x")], []
    whole = Report(**COMMON)
    for findings in found:
        whole.add(report(*findings))
    shards = []
    for number, findings in enumerate(found, 1):
        write(shard(number, *findings), tmp_path / str(number))
        shards.append(read(tmp_path / str(number)))
    for first, *others in itertools.permutations(shards):
        assert as_json(merge([first, *others])) == as_json(whole)
        assert as_json(merge([first, merge(others)])) == as_json(whole)


def test_the_case_that_is_kept_does_not_depend_on_how_far_each_shard_reduced_its_own():
    large, small = shard(1, sized(9, origin="large")), shard(2, sized(5, origin="small"))
    large.findings = [replace(large.findings[0], program=sized(1).program, inputs=sized(1).inputs)]
    assert merge([large, small]).findings[0].origin == "small"


def test_a_missing_shard_makes_the_run_incomplete():
    assert shard(1).exit_status == 0
    merged = merge([shard(3), shard(1)])
    assert (merged.exit_status, merged.summary) == (3, "incomplete: shard 2/3 is missing")
    assert merge([shard(1, flushed())]).exit_status == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (shard(1), "shard 1/3 is given twice, in a and in b"),
        (shard(2, seed=4), "differ in seed, which is 3 and 4"),
        (shard(2, of=2), "differ in the number of shards"),
        (shard(2, request={"cases": 10}), "differ in cases"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(other, message):
    with pytest.raises(accy.AccyError, match=message):
        merge({"a": shard(1), "b": other})


def test_whole_runs_of_any_seed_and_machine_add_up():
    runs = [
        report(seed=2, environment={"os": "two"}, interrupted=True),
        report(seed=1, environment={"os": "one"}),
        Report(1, {"os": "one"}, ("cuda",), unavailable={"cuda": "no driver"}),
    ]
    assert len({as_json(merge(order)) for order in itertools.permutations(runs)}) == 1
    merged = merge(runs)
    assert (merged.seed, merged.other_seeds, merged.environment) == (1, (2,), {"os": "one | two"})
    assert (merged.executors["cpu"], merged.interrupted) == (Tally(passed=4), True)


def test_an_output_is_decided_if_any_shard_decided_it():
    idle, busy = (shard(n + 1, of=2, decided=Counter({("y", "cpu"): n})) for n in range(2))
    assert (idle.exit_status, merge([idle, busy]).ok) == (0, True)
    assert merge([idle, replace(busy, decided=idle.decided)]).exit_status == 3


def test_a_finding_is_not_fixed_if_any_shard_met_it_or_saw_its_case_fail():
    def having(number, status):
        return shard(number, earlier=[Entry(flushed(), status)])

    def statuses(*runs):
        return [entry.status for entry in merge(runs).entries]

    fixed, met = having(1, FindingStatus.FIXED), shard(2, flushed(), baseline={flushed().signature})
    assert statuses(fixed, having(2, FindingStatus.NOT_RERUN)) == ["fixed"]
    assert statuses(fixed, having(2, FindingStatus.KNOWN)) == statuses(fixed, met) == ["known"]
