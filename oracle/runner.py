"""Spreading units over worker processes. A crash or a hang is a finding, and the run goes on."""

from __future__ import annotations

import itertools
import math
import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from pathlib import Path

from pebble import ProcessExpired, ProcessPool

from accy.ir import AccyError, Target
from oracle import worker
from oracle.judge import Fault
from oracle.judge.outcomes import stopped
from oracle.native.endings import ending
from oracle.reducer import Budget
from oracle.shrinking import is_reducible
from oracle.units import FileUnit, Unit
from oracle.worker import Step, Task
from reports import Report

_POLL_SECONDS = 0.2
# Machine code is never unloaded, so a worker's memory grows until it is replaced.
_UNITS_PER_WORKER = 200
_MOST_REDUCED = 20
_LAST_ATTEMPT_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    """`jobs` workers, `budget` seconds in all, and `timeout` seconds for an executor on a trial."""

    jobs: int = 1
    budget: float = math.inf
    timeout: float = math.inf


def run(
    units: Iterable[Unit],
    report: Report,
    target: Target | None,
    limits: Limits,
    progress: Callable[[int], object],
) -> int:
    """Add each unit's result to `report`, on its executors. Return how many were finished."""
    pool = _pool(limits.jobs)
    dispatcher = _Dispatcher(pool, report, limits, progress)
    with tempfile.TemporaryDirectory(prefix="accy-") as trails:
        tasks = (
            Task(unit, report.executor_names, target, Path(trails, str(number)))
            for number, unit in enumerate(units)
        )
        try:
            dispatcher.drain(tasks)
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            _stop(pool)
    return dispatcher.finished


def reduce(
    report: Report,
    target: Target | None,
    jobs: int,
    budget: Budget,
    progress: Callable[[int], object] = lambda done: None,
) -> None:
    """Reduce the case of each finding within `budget`. One that cannot be stays as it was found."""
    chosen = [at for at, finding in enumerate(report.findings) if is_reducible(finding)]
    if len(chosen) > _MOST_REDUCED:
        report.notes.append(f"only {_MOST_REDUCED} cases were reduced")
    if not chosen:
        return
    pool = _pool(min(jobs, len(chosen)))
    patience = budget.seconds + _LAST_ATTEMPT_SECONDS if math.isfinite(budget.seconds) else None
    try:
        futures = {
            pool.schedule(worker.reduce, [report.findings[at], target, budget], {}, patience): at
            for at in chosen[:_MOST_REDUCED]
        }
        for done, (future, at) in enumerate(futures.items()):
            progress(done)
            try:
                report.findings[at] = future.result()
            except Exception as error:
                why = f"{type(error).__name__}: {error}"
                report.notes.append(f"{report.findings[at].signature} was not reduced: {why}")
    except KeyboardInterrupt:
        report.notes.append("reducing was interrupted")
    finally:
        _stop(pool)


def _pool(jobs: int) -> ProcessPool:
    # A forked worker could use neither CUDA nor the thread pools of its parent.
    context = multiprocessing.get_context("spawn")
    return ProcessPool(jobs, _UNITS_PER_WORKER, worker.start, context=context)


def _stop(pool: ProcessPool) -> None:
    pool.stop()  # type: ignore[no-untyped-call]
    pool.join()


class _Dispatcher:
    def __init__(
        self, pool: ProcessPool, report: Report, limits: Limits, progress: Callable[[int], object]
    ) -> None:
        self.pool = pool
        self.report = report
        self.limits = limits
        self.progress = progress
        self.finished = 0
        self.running: dict[Future[Report], Task] = {}

    def drain(self, tasks: Iterator[Task]) -> None:
        deadline = time.monotonic() + self.limits.budget
        while time.monotonic() < deadline:
            # A task in reserve for each worker saves it from waiting on this process.
            for task in itertools.islice(tasks, 2 * self.limits.jobs - len(self.running)):
                self.submit(task)
            self.progress(self.finished)
            if not self.running:
                return
            for future in wait(self.running, _POLL_SECONDS, FIRST_COMPLETED).done:
                self.collect(future, self.running.pop(future))
            self.stop_hung_workers()

    def submit(self, task: Task) -> None:
        self.running[self.pool.schedule(worker.work, [task])] = task

    def collect(self, future: Future[Report], task: Task) -> None:
        try:
            self.report.add(future.result())
        except Exception as error:
            if isinstance(error, AccyError) and isinstance(task.unit, FileUnit):
                raise AccyError(error.kind, f"{task.unit.source}: {error}") from None
            if isinstance(error, ProcessExpired) and (reached := task.step()):
                fault = stopped("crash", "", "a case", ending(error.exitcode))
                self.retry(task, reached[0], fault)
                return
            trace = getattr(error, "traceback", "".join(traceback.format_exception(error)))
            self.report.errors.append(f"{task.unit}: {type(error).__name__}: {error}\n{trace}")
        self.finished += 1

    def stop_hung_workers(self) -> None:
        for future, task in list(self.running.items()):
            reached = task.step()
            if reached and reached[1] > self.limits.timeout and future.cancel():
                del self.running[future]
                detail = f"It was stopped after {self.limits.timeout:g} s, which --timeout sets."
                self.retry(task, reached[0], stopped("hang", "", "a case", detail))

    def retry(self, task: Task, step: Step, fault: Fault) -> None:
        trail = task.trail.with_name(f"{task.trail.name}+")
        self.submit(replace(task, trail=trail, deaths=(*task.deaths, (step, fault))))
