from contextlib import nullcontext

import pytest

from accy.schedules.codegen import loops
from oracle.cli import faults
from oracle.cli.options import TIMEOUT
from oracle.hunting import mutants, sampling, sources
from oracle.hunting.sampling import Fate, run_mutant
from oracle.running.units import SuiteUnit
from properties.thresholds import BATCHES, ROWS

LOOPS = sources.ROOT / "schedules/codegen/loops.py"


def mutant(old, new):
    return next(each for each in mutants._mutants(LOOPS) if (each.old, each.new) == (old, new))


def test_a_sample_depends_on_its_seed_alone_and_has_valid_mutants():
    sample = mutants.sample(20, seed=3)
    assert sample[:5] == mutants.sample(5, seed=3) != mutants.sample(5, seed=4)
    for each in sample:
        assert each.applied().codes, each


def test_a_mutant_holds_only_inside_its_block():
    with mutant("ceil_div(a, multiple)", "a // multiple").applied():
        assert loops.round_up(5, 4) == 4
    assert loops.round_up(5, 4) == 8


def test_watching_notes_what_is_evaluated_and_changes_no_result():
    called, other = mutant("ceil_div(a, multiple)", "a // multiple"), mutant("count == 1", "True")
    with mutants.watching([called, other]) as reached:
        assert loops.round_up(5, 4) == 8
    assert reached == {(LOOPS, called.position)}


@pytest.fixture
def one_case(monkeypatch):
    """The minimum of rows of 37, which end inside a vector."""
    at = list(map(str, ROWS)).index("reduce(19, 37, format=u8, op=minimum)")
    first = sum(1 if row.devices.is_large else 2 for row in ROWS[at % BATCHES : at : BATCHES])
    unit = SuiteUnit("thresholds", 0, at % BATCHES, first=first, limit=first + 2)
    monkeypatch.setattr(sampling, "_SUITES", ["thresholds"])
    monkeypatch.setattr(sampling, "suite_units", lambda suites, seed: [unit])
    yield
    sampling._index.cache_clear()


@pytest.mark.parametrize(
    ("old", "new", "fate"),
    [
        ("not tail", "True", Fate.CAUGHT),
        ("value.type.size // 2", "value.type.size % 2", Fate.RAISED),
        ("count <= unroll", "False", Fate.SURVIVED),
        ("not tail", "False", Fate.UNCHANGED),
    ],
)
def test_each_fate(one_case, old, new, fate):
    chosen = mutant(old, new)
    run = run_mutant(chosen, (chosen,), seed=0, budget=600, patience=300)
    assert (run.fate, run.is_cut_short) == (fate, False)


def test_a_run_that_passes_its_budget_is_cut_short_and_leaves_the_compiler_sound(one_case):
    chosen = mutant("not tail", "True")
    run = run_mutant(chosen, (chosen,), seed=0, budget=1e-6, patience=300)
    assert run.is_cut_short
    assert all(x.__code__ is old for x, old, _ in chosen.applied().codes)


def test_a_mutants_launch_has_as_long_as_in_a_default_check(one_case, monkeypatch):
    limits = set()

    def isolated(executor, seconds):
        limits.add(seconds)
        return executor

    class InThisProcess:
        def events(self, jobs):
            return ((job, next(job.results(None))) for job in jobs)

    monkeypatch.setattr(sampling, "isolated", isolated)
    monkeypatch.setattr(faults, "sample", lambda count, seed: [mutant("count <= unroll", "False")])
    monkeypatch.setattr("oracle.hunting.pool.Runner.local", lambda _: nullcontext(InThisProcess()))
    faults.run_sample(1, seed=0, budget=600, jobs=1)
    assert limits == {TIMEOUT}
