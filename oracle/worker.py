"""A worker's side of a run: it judges a unit, leaving a trail in case it dies, or reduces."""

from __future__ import annotations

import functools
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from accy.ir import Target
from oracle.executors import Panel, isolated
from oracle.judge import REFERENCE, Fault, FaultError, SkipError, judge
from oracle.reducer import Budget
from oracle.shrinking import shrink
from oracle.units import Unit
from reports import Finding, Report

_MOST_DEATHS = 3
_CANDIDATE_SECONDS = 10


class Step(NamedTuple):
    """An executor's work on one of a unit's trials."""

    trial: int
    executor: str
    phase: str


@dataclass(frozen=True)
class Task:
    """A unit, and the steps that killed earlier workers: those are reported, and not run again.

    The worker keeps the step that it is at in the file `trail`.
    """

    unit: Unit
    on: tuple[str, ...]
    target: Target | None
    trail: Path
    deaths: tuple[tuple[Step, Fault], ...] = ()

    def step(self) -> tuple[Step, float] | None:
        """Where the worker is or was, and for how many seconds; None if it is in no executor."""
        try:
            trial, _, rest = self.trail.read_text(encoding="utf-8").partition("\n")
            seconds = time.time() - self.trail.stat().st_mtime
        except FileNotFoundError:
            return None
        executor, _, phase = rest.partition("\n")
        return (Step(int(trial), executor, phase), seconds) if phase else None

    @contextmanager
    def guard(self, trial: int, executor: str, phase: str) -> Iterator[None]:
        if fault := dict(self.deaths).get(Step(trial, executor, phase)):
            raise FaultError(fault)
        died = {step.trial for step, _ in self.deaths if step.executor == executor}
        if len(died) >= _MOST_DEATHS and trial not in died:
            raise SkipError(f"it crashed or hung {_MOST_DEATHS} times in one batch")
        self.trail.write_text(f"{trial}\n{executor}\n{phase}", encoding="utf-8")
        try:
            yield
        finally:
            self.trail.unlink()


def start() -> None:
    # Ctrl-C reaches every process of the run, and is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def work(task: Task) -> Report:
    panel = _panel(task.on, task.target)
    report = Report(executor_names=panel.names)
    for number, trial in enumerate(task.unit.trials()):
        report.add(judge(replace(trial, guard=functools.partial(task.guard, number)), panel))
    return report


def reduce(finding: Finding, target: Target | None, budget: Budget) -> Finding:
    if finding.executor == REFERENCE:
        return shrink(finding, None, budget)
    (executor,) = _panel((finding.executor,), target).executors
    return shrink(finding, isolated(executor, min(budget.seconds, _CANDIDATE_SECONDS)), budget)


_panel = functools.cache(Panel.of)
