"""The jobs that workers do: judging a unit, reducing a finding, and saying what can run there."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from accy.ir import AccyError, Target, as_target
from oracle.executors.device import DeviceExecutor, isolated
from oracle.executors.registry import Panel
from oracle.judge import REFERENCE, Fault, FaultError, SkipError, Trial, judge
from oracle.judge.outcomes import stopped
from oracle.reducer import Budget
from oracle.reducer.findings import shrink
from oracle.running.environment import new_report
from oracle.running.panels import narrowed, retargeted
from oracle.running.pool import Death, Mark, UnusableWorkerError
from oracle.running.units import Unit
from reports import Finding, Report

_MOST_DEATHS = 3
_CANDIDATE_SECONDS = 10
_LAST_ATTEMPT_SECONDS = 60


class Step(NamedTuple):
    """An executor's work on one of a unit's trials."""

    trial: int
    executor: str
    phase: str


@dataclass(frozen=True)
class Task:
    """A unit from its trial `first` on, which gives a part of a report for each trial.

    `deaths` are the steps that killed earlier workers: those are reported, and not run again.
    """

    unit: Unit
    on: tuple[str, ...]
    target: Target | None = None
    timeout: float = math.inf
    first: int = 0
    deaths: tuple[tuple[Step, Fault], ...] = ()

    def results(self, mark: Mark) -> Iterator[Report]:
        panel = _panel(self.on, self.target)
        for number, trial in itertools.islice(enumerate(self.unit.trials()), self.first, None):
            guard = functools.partial(self._guard, mark, number)
            if isinstance(trial, Trial):
                part = judge(replace(trial, guard=guard), narrowed(panel, trial.devices))
            else:
                part = trial(panel, guard)
            part.unavailable.update(panel.unavailable)
            yield part
            if part.findings and _is_poisoned(panel):
                raise UnusableWorkerError

    def resumed(self, done: int, death: Death | None) -> Task | None:
        rest = replace(self, first=self.first + done)
        if death is None:
            return rest
        if death.step is None:
            return None
        fault = stopped(death.kind, "", "a case", death.detail)
        return replace(rest, deaths=(*self.deaths, (death.step, fault)))

    @contextmanager
    def _guard(self, mark: Mark, trial: int, executor: str, phase: str) -> Iterator[None]:
        step = Step(trial, executor, phase)
        if fault := dict(self.deaths).get(step):
            raise FaultError(fault)
        died = {each.trial for each, _ in self.deaths if each.executor == executor}
        if len(died) >= _MOST_DEATHS and trial not in died:
            raise SkipError(f"it crashed or hung {_MOST_DEATHS} times in one batch")
        mark(step)
        try:
            yield
        finally:
            mark(None)


@dataclass(frozen=True)
class Reduction:
    """A job that yields the finding with a reduced case."""

    finding: Finding
    target: Target | None
    budget: Budget

    @property
    def on(self) -> tuple[str, ...]:
        return (self.finding.executor,)

    @property
    def timeout(self) -> float:
        return self.budget.seconds + _LAST_ATTEMPT_SECONDS

    def results(self, mark: Mark) -> Iterator[Finding]:
        mark("reducing")
        if self.finding.executor == REFERENCE:
            yield shrink(self.finding, None, self.budget)
            return
        panel = _panel(self.on, self.target)
        (executor,) = panel.executors
        if name := self.finding.settings.get("target"):  # a suite's case may have its own
            executor = retargeted(executor, as_target(name))
        patience = min(self.budget.seconds, _CANDIDATE_SECONDS)
        smaller = shrink(self.finding, isolated(executor, patience), self.budget)
        if _is_poisoned(panel):
            yield self.finding  # every candidate failed there, whatever it was
            raise UnusableWorkerError
        yield smaller

    def resumed(self, done: int, death: Death | None) -> Reduction | None:
        return None if done or death else self


@dataclass(frozen=True)
class Survey:
    """A job that yields an empty report, with the worker's executors and machine."""

    on: tuple[str, ...] | None
    target: Target | None
    seed: int
    timeout: float = math.inf

    def results(self, mark: Mark) -> Iterator[Report]:
        yield new_report(_panel(self.on, self.target), self.seed)

    def resumed(self, done: int, death: Death | None) -> Survey | None:
        return None if done or death else self


def is_gpu(executor: str) -> bool:
    return executor.partition(":")[0] == "cuda"


def _is_poisoned(panel: Panel) -> bool:
    """After an illegal address or a failed assertion, a CUDA context fails every later call."""
    try:
        for executor in panel.executors:
            if isinstance(executor, DeviceExecutor) and is_gpu(executor.device.name):
                executor.device.synchronize()
    except AccyError:
        return True
    return False


_panel = functools.cache(Panel.of)
