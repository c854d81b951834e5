"""Spreading work over a pool until it is done, time is up, or a signal interrupts it.

A crash or a hang is a finding, and the run goes on.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from accy.ir import AccyError, Target
from oracle.reducer import Budget
from oracle.reducer.findings import is_reducible
from oracle.running.pool import Ended, Event, Job, LocalPool, Pool
from oracle.running.units import CaseUnit, FileUnit, Unit
from oracle.running.worker import Reduction, Task
from reports import Report
from reports.model import FindingStatus

_POLL_SECONDS = 0.1
_MOST_REDUCED = 20
_MOST_ERRORS = 100
# Supervisors such as timeout(1) send their signal twice, so only a much later one means "now".
_IMPATIENCE_SECONDS = 5

# Called with the number of finished jobs, after each result and while there is none.
Progress: TypeAlias = Callable[[int], object]


@dataclass
class Runner:
    """Work ends at the monotonic time that `deadline` gives, which may move as it goes on.

    An executor has `timeout` seconds for a trial. `was_cut_short` tells of the latest work.
    """

    pool: Pool
    timeout: float = math.inf
    deadline: Callable[[], float] = lambda: math.inf
    signalled_at: float | None = None
    was_cut_short: bool = False

    @staticmethod
    @contextmanager
    def of(pool: Pool, timeout: float = math.inf) -> Iterator[Runner]:
        """A runner that stops cleanly on Ctrl-C and similar signals, and ends its workers."""
        runner = Runner(pool, timeout)
        endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        heeded = [each for each in endings if signal.getsignal(each) is not signal.SIG_IGN]
        handlers = {each: signal.signal(each, runner._on_signal) for each in heeded}
        try:
            yield runner
        finally:
            pool.cancel()
            for each, handler in handlers.items():
                signal.signal(each, handler)

    @staticmethod
    @contextmanager
    def local(jobs: int, timeout: float = math.inf) -> Iterator[Runner]:
        with Runner.of(LocalPool(jobs), timeout) as runner:
            yield runner

    @property
    def is_interrupted(self) -> bool:
        return self.signalled_at is not None

    @property
    def seconds_left(self) -> float:
        return 0 if self.is_interrupted else self.deadline() - time.monotonic()

    def check(
        self, units: Iterable[Unit], report: Report, target: Target | None, progress: Progress
    ) -> int:
        """Add the units' results to `report`. Return how many were finished."""
        tasks = (Task(unit, report.executor_names, target, self.timeout) for unit in units)
        finished = 0
        for event in self.events(tasks):
            if event is not None:
                _raise_bad_input(*event)
                finished += _record(report, *event)
            progress(finished)
        report.interrupted |= self.is_interrupted and self.was_cut_short
        return finished

    def each(self, tasks: Sequence[Task]) -> list[Report | None]:
        """A report for each task, or None for one that the run did not finish."""
        parts = {id(task): Report(executor_names=task.on) for task in tasks}
        finished = set()
        for task, result in filter(None, self.events(tasks)):
            if _record(parts[id(task)], task, result):
                finished.add(id(task))
        return [parts[id(task)] if id(task) in finished else None for task in tasks]

    def reduce(
        self, report: Report, target: Target | None, budget: Budget, progress: Progress
    ) -> None:
        """Reduce each finding's case within `budget`. One that cannot be stays as it was found."""
        chosen = [finding for finding in report.findings if is_reducible(finding)]
        chosen.sort(key=lambda finding: report.status(finding) is not FindingStatus.NEW)
        if len(chosen) > _MOST_REDUCED:
            report.notes.append(f"only {_MOST_REDUCED} cases were reduced")
            del chosen[_MOST_REDUCED:]

        def jobs() -> Iterator[Reduction]:
            for position, finding in enumerate(chosen):
                # One share is kept back, since the last attempt ends after its budget does.
                shares = math.ceil((len(chosen) - position) / self.pool.size) + 1
                seconds = min(budget.seconds, self.seconds_left / shares)
                yield Reduction(finding, target, replace(budget, seconds=seconds))

        finished = 0
        for event in self.events(jobs()):
            match event:
                case Reduction(finding), Ended(error):
                    finished += 1
                    if error is not None:
                        report.notes.append(f"{finding.signature} was not reduced: {error}")
                case Reduction(finding), smaller:
                    report.findings[report.findings.index(finding)] = smaller
            progress(finished)
        if finished < len(chosen):
            why = "was interrupted" if self.is_interrupted else "ran out of time"
            report.notes.append(f"reducing {why}; run `accy reduce` on a case to continue")

    def events(self, jobs: Iterable[Job]) -> Iterator[Event | None]:
        """Submit the jobs as the pool has room, and yield their events, or None when idle."""
        waiting, running, self.was_cut_short = iter(jobs), 0, False
        while self.seconds_left > 0:
            if running < self.pool.size and (job := next(waiting, None)):
                self.pool.submit(job)
                running += 1
                continue
            if not running:
                return
            event = None
            for event in self.pool.events(_POLL_SECONDS):
                running -= isinstance(event[1], Ended)
                yield event
            if event is None:
                yield None
        self.was_cut_short = True
        if running:
            self.pool.cancel()

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signalled_at is None:
            self.signalled_at = time.monotonic()
        elif time.monotonic() - self.signalled_at > _IMPATIENCE_SECONDS:
            raise KeyboardInterrupt


def _raise_bad_input(task: Job, result: Any) -> None:
    """What accy refuses in a user's file is no fault of the harness, as it would be in a suite."""
    assert isinstance(task, Task)
    if isinstance(result, Ended) and isinstance(error := result.error, AccyError):
        match task.unit:
            case FileUnit(source=place) | (CaseUnit() as place):
                raise AccyError(error.kind, f"{place}: {error}")


def _record(report: Report, task: Job, result: Any) -> bool:
    """Add a task's result to `report`. Return whether that was the end of it."""
    assert isinstance(task, Task)
    if not isinstance(result, Ended):
        report.add(result)
        return False
    error = result.error
    if error is not None and len(report.errors) < _MOST_ERRORS:
        lines = f"{task.unit}: {error}", *getattr(error, "__notes__", ())
        report.errors = sorted([*report.errors, "\n".join(lines)])
    return True
