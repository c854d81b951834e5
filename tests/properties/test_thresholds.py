"""A default `accy check` takes each side of every decision in accy/passes and accy/schedules.

If a test here finds a gap, add a row that closes it to a table in properties/thresholds.
"""

import importlib.util
import re
from fnmatch import fnmatchcase

import pytest

import accy
from accy.ir.targets import TARGETS, CpuTarget
from accy.passes.pipeline import DEFAULT, Context
from oracle.executors.registry import DEFAULT_EXECUTORS, Panel
from oracle.hunting import sources
from oracle.judge import judge
from oracle.running.panels import narrowed
from oracle.running.units import SuiteUnit, suite_units
from oracle.running.worker import Task
from properties import SUITES
from properties.thresholds import BATCHES, ROWS, cases
from reports.model import Verdict
from tests.properties.decisions import measuring

# What no default run can reach: a pattern for the function, part of the gap's text, and why.
EXCLUDED = [
    ("*.__str__", "", "printing"),
    ("*.__repr__", "", "printing"),
    ("passes.plan:_lines", "", "printing"),
    ("passes.plan:Launch.name", "", "only a finding and `accy show` use it"),
    ("passes.plan:Launch.code", "", "only a finding and `accy show` use it"),
    ("passes.pipeline:Pipeline.__getitem__", "", "for those who change the pipeline"),
    ("passes.pipeline:Pipeline.replace", "", "for those who change the pipeline"),
    ("passes.pipeline:_on_launches", "", "it runs as the module is imported"),
    ("passes.pipeline:Pipeline._position", "raise AccyError", "an error"),
    *(("passes.planner:_custom_call", line, "errors") for line in ("except", "raise", "wanted")),
    ("*", "raise AssertionError", "it cannot happen"),
    ("passes.reuse:_moved", "never leads to the end", "there is no other kind of step"),
    ("passes.fold:_folded", "`0 < type.size` is never False", "`simplify` removes empty results"),
    ("passes.pack:_packed", "CONSTANT_BYTES` is never True", "it needs a constant of 1 GiB"),
    (
        "schedules.cpu.matmul:_strip_by_strip",
        "`1` never decides",
        "there is a strip for each block",
    ),
    (
        "schedules.cpu.prefetching:outputs",
        "`group.domain` is never False",
        "`split` makes that a sum",
    ),
    ("schedules.gpu.multipliers:_each", "`lane` is never False", "no tile has runs of one row"),
]


def default_trials(seed):
    units = (unit for unit in suite_units(list(SUITES), seed=seed) if unit.suite == "thresholds")
    return [trial for unit in sorted(units, key=lambda unit: unit.batch) for trial in unit.trials()]


def gaps_of(trials, host, folder):
    """Compiles each program for the targets that run it. The last two stages have no thresholds,
    so for those it is enough to judge one program and any kernel.
    """
    panel = Panel.of(DEFAULT_EXECUTORS)
    programs = dict.fromkeys((each.function, each.devices) for each in trials)
    with measuring(folder) as gaps:
        judge(next(each for each in trials if each.function.name == "loops"), panel)
        judge(next(SuiteUnit("kernels", 0, 0).trials()), panel)
        for program, devices in programs:
            executors = narrowed(panel, devices).executors
            for target in {host if x.name == "cpu" else x.device.target for x in executors}:
                DEFAULT.through("spend")(program, Context(target, None))
    return gaps


def matches(gap, exclusion):
    return fnmatchcase(gap.function, exclusion[0]) and exclusion[1] in gap.what


def hosts():
    """This machine's own target is an extra, and each other that a machine may have is slow."""
    own = accy.device("cpu").target
    return [
        pytest.param(
            target, id=name, marks=pytest.mark.extras if target == own else pytest.mark.slow
        )
        for name, target in TARGETS.items()
        if isinstance(target, CpuTarget)
    ]


@pytest.mark.parametrize("host", hosts())
def test_a_default_run_takes_each_side_of_every_decision(host, tmp_path):
    gaps = gaps_of(default_trials(0), host, tmp_path)
    unexcused = [str(gap) for gap in gaps if not any(matches(gap, each) for each in EXCLUDED)]
    assert not unexcused, "\n".join(unexcused)
    assert [each for each in EXCLUDED if not any(matches(gap, each) for gap in gaps)] == []
    print(f"{len(gaps)} gaps are excluded")


def test_each_kind_of_gap_is_found(tmp_path, monkeypatch):
    path = tmp_path / "made_up.py"
    path.write_text(
        "def tile(n):\n"
        "    if n % 2:\n"
        "        n += 1\n"
        "    wide = n > 100\n"
        "    return min(n, 64) if n else wide\n"
    )
    spec = importlib.util.spec_from_file_location("made_up", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    monkeypatch.setattr(sources, "FILES", (path,))
    monkeypatch.setattr(sources, "functions", sources.functions.__wrapped__)

    def gaps_after(*arguments):
        with measuring(tmp_path) as gaps:
            results = list(map(module.tile, arguments))
        assert results == list(map(module.tile, arguments))
        return {gap.what for gap in gaps}

    assert gaps_after(3) == {
        "`if n % 2:` never leads to `wide = n > 100`",
        "`n > 100` is never True",
        "`n` is never False",
        "`64` never decides its min",
    }
    assert gaps_after(0, 3, 200) == set()


def test_every_seed_has_the_same_programs_on_other_inputs():
    batches = {
        unit.batch for unit in suite_units(list(SUITES), seed=7) if unit.suite == "thresholds"
    }
    assert batches == set(range(BATCHES))
    first, second = (list(cases(seed, 0)) for seed in (0, 7))
    assert [case.name for case in first] == list(map(str, ROWS[::BATCHES]))
    assert [case.function for case in first] == [case.function for case in second]
    assert first[1].inputs[0].arrays[0].tobytes() != second[1].inputs[0].arrays[0].tobytes()


def test_later_batches_move_the_extents():
    names = [[case.name for case in cases(0, batch)] for batch in (1, 1 + BATCHES)]
    assert names[0] != names[1]
    assert len({re.sub("[0-9]+", "N", str(each)) for each in names}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_case_is_run_and_decided_on_each_of_its_devices(batch):
    unit = SuiteUnit("thresholds", 1, batch)
    parts = Task(unit, DEFAULT_EXECUTORS).results(lambda step: None)
    for trial, part in zip(unit.trials(), parts, strict=True):
        assert {name for _, name, _ in part.cases} == set(trial.devices.names)
        allowed = {Verdict.PASSED} | (
            {Verdict.INCONCLUSIVE} if "special" in trial.origin else set()
        )
        assert {verdict for *_, verdict in part.cases} <= allowed, trial.origin
