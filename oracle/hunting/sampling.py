"""Running a default run's cases on a random mutant, until one has a finding."""

from __future__ import annotations

import functools
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from accy.ir import Program
from accy.passes.pipeline import DEFAULT
from oracle.executors.device import DeviceExecutor, isolated
from oracle.executors.registry import DEFAULT_EXECUTORS, Panel
from oracle.hunting.mutants import Mutant, watching
from oracle.hunting.reach import outline, sound_executor, suite_cases
from oracle.judge import Trial, judge
from oracle.judge.diagnosis.stages import context_of
from oracle.judge.outcomes import RUNNING
from oracle.running.panels import narrowed
from oracle.running.units import suite_units

# The other suites have one flat kernel to a program, or no program at all.
_SUITES = "thresholds", "programs"
_THROUGH_SPEND = DEFAULT.through("spend")


class Fate(StrEnum):
    RAISED = "raised"  # a finding, in a case that the mutant cannot compile
    CAUGHT = "caught"  # any other finding
    SURVIVED = "survived"
    UNCHANGED = "unchanged"  # every case has the plan and the kernels that it had


@dataclass(frozen=True)
class MutantRun:
    """`reached` cases evaluate its expression; `tried` were compiled, and `changed` of them judged.

    Fewer are tried than reached after a finding, and if the budget ran out.
    """

    mutant: Mutant
    fate: Fate
    reached: int
    tried: int
    changed: int

    @property
    def is_cut_short(self) -> bool:
        return self.fate in (Fate.SURVIVED, Fate.UNCHANGED) and self.tried < self.reached


@dataclass(frozen=True)
class _Compiled:
    """A case for one target: what the sound compiler makes of it, and the mutants that it meets."""

    trials: Sequence[Trial]
    executor: DeviceExecutor
    outline: object
    reached: frozenset[tuple[Path, int]]


class _OutOfTime(BaseException):
    """The judge would take an `Exception` for the compiler's."""


class _Found(BaseException):
    """The judge has a fault, and has started to look for its stage."""


def run_mutant(
    mutant: Mutant, sample: tuple[Mutant, ...], seed: int, budget: float, patience: float
) -> MutantRun:
    """`budget` is in seconds of CPU time. A process indexes the cases once for the `sample`.

    A launch has hung after `patience` seconds. If that were less than `accy check` allows, a
    mutant that is only slow would count as caught.
    """
    cases = [
        each for each in _index(sample, seed) if (mutant.path, mutant.position) in each.reached
    ]
    mutated, fate, tried, changed = mutant.applied(), Fate.UNCHANGED, 0, 0
    # Time may run out halfway through a swap of code, so the last swap back comes after that.
    with ExitStack() as stack, suppress(_OutOfTime), _limited(budget):
        stack.push(mutated)
        for case in cases:
            compiled = None
            with mutated, suppress(Exception):
                compiled = _outline(case.trials[0], case.executor)
            if compiled != case.outline:
                fate, changed = Fate.SURVIVED, changed + 1
                with mutated:
                    is_found = _has_finding(case, patience)
                if is_found and not _has_finding(case, patience):
                    fate = Fate.RAISED if compiled is None else Fate.CAUGHT
                    return MutantRun(mutant, fate, len(cases), tried + 1, changed)
            tried += 1
    return MutantRun(mutant, fate, len(cases), tried, changed)


def _outline(trial: Trial, executor: DeviceExecutor) -> object:
    assert isinstance(trial.function, Program)
    return outline(_THROUGH_SPEND(trial.function, context_of(executor)))


@functools.lru_cache(maxsize=1)
def _index(sample: tuple[Mutant, ...], seed: int) -> list[_Compiled]:
    panel = Panel(tuple(map(sound_executor, DEFAULT_EXECUTORS)), {})
    units = (unit for suite in _SUITES for unit in suite_units([suite], seed=seed))
    cases = [case.trials for unit in units for case in suite_cases(unit)]
    index = []
    with watching(sample) as reached:
        for trials in cases:
            executors = narrowed(panel, trials[0].devices).executors
            # Of two with one target, the later is also compared with the interpreter.
            by_target = {x.device.target: x for x in executors if isinstance(x, DeviceExecutor)}
            for executor in by_target.values():
                reached.clear()
                sound = _outline(trials[0], executor)
                index.append(_Compiled(trials, executor, sound, frozenset(reached)))
    return index


def _has_finding(case: _Compiled, patience: float) -> bool:
    def guard(executor: str, phase: str) -> AbstractContextManager[None]:
        if phase not in (RUNNING, "validating"):
            raise _Found
        return nullcontext()

    # An executor remembers what it compiled last, so this is a new one.
    panel = Panel((isolated(DeviceExecutor(case.executor.device), patience),), {})
    trials = (replace(trial, derivations=(), guard=guard) for trial in case.trials)
    try:
        return any(judge(trial, panel).findings for trial in trials)
    except _Found:
        return True


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)  # again, if a finalizer swallowed it
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
