"""A whole run: from units of work to a saved report and an exit status, within a budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import reports
from accy.ir import AccyError, Target, as_target
from oracle.cli.baseline import carried, compare
from oracle.cli.console import progress_bar
from oracle.cli.options import TIMEOUT, Options, Status, cores
from oracle.cli.report import publish
from oracle.executors.registry import Panel
from oracle.reducer import Budget
from oracle.reducer.findings import is_reducible
from oracle.running import cluster
from oracle.running.environment import must_judge, new_report
from oracle.running.pool import LocalPool, Pool
from oracle.running.runner import Progress, Runner
from oracle.running.units import Unit
from oracle.running.worker import Survey
from reports import Finding, Report, files
from reports.checkpoints import Checkpoints
from reports.model import Cell, Entry, FindingStatus, Shard

# The most that each step after the units takes of a budget: a share, and seconds for each item.
_REPLAYING = 0.1, 3.0
_REDUCING = 0.2, 10.0
_WRITING = 0.1, 3.0
_SAVE_SECONDS = 1
_LEAST_TIMEOUT = 30
# Its attempts should run out before its seconds do, or the report depends on the machine's load.
_REDUCTION = Budget(seconds=60)


@dataclass(frozen=True)
class Work:
    """What a run does. The most valuable `units` come first; under a budget they may be endless.

    Each of the `groups` must be judged, and `unjudged` says what else was asked for and cannot be.
    `request` holds the arguments that determine the units, on which shards must agree. `required`
    are the cells to cover, unless this is a sample. `amend` edits each report before it is saved.
    """

    units: Iterable[Unit]
    required: frozenset[Cell] = frozenset()
    notes: Sequence[str] = ()
    is_sample: bool = False
    amend: Callable[[Report], None] = lambda report: None
    request: Mapping[str, Any] = field(default_factory=dict)
    groups: frozenset[str] = frozenset()
    unjudged: Mapping[str, str] = field(default_factory=dict)
    is_endless: bool = False


def run_work(work: Work, options: Options) -> Status:
    target = None if options.target is None else as_target(options.target)
    known = {} if options.known is None else reports.read_known(options.known)
    baseline = Report() if options.baseline is None else reports.read(options.baseline)
    with _pool(options) as pool, Runner.of(pool, _timeout(options)) as runner, ExitStack() as stack:
        runner.deadline = lambda: options.started + (options.budget or math.inf)
        report = _begin(runner, work, options, target)
        stack.enter_context(files.reserved(options.out))
        outstanding = carried(baseline, report)
        report.known, report.baseline = known, frozenset(outstanding)
        timekeeper = _Timekeeper(report, work, options, outstanding)

        runner.deadline = timekeeper.end_of_units
        if _can_run(report) or options.budget is None:
            _check(runner, work.units, report, target, timekeeper)
            report.interrupted |= runner.was_cut_short and not work.is_endless
        runner.deadline = timekeeper.end_of_replays
        compare(report, baseline, runner)
        runner.deadline = timekeeper.end_of_reducing
        with timekeeper.watching("reducing", len(report.findings)) as progress:
            runner.reduce(report, target, _REDUCTION, progress)
        pool.cancel()
        return publish(_amended(report, work), options.out)


def _timeout(options: Options) -> float:
    """A hang must time out well within the budget, or it would look like unfinished work."""
    return options.timeout or min(TIMEOUT, max(_LEAST_TIMEOUT, (options.budget or math.inf) / 4))


def _pool(options: Options) -> AbstractContextManager[Pool]:
    if options.ray is None:
        return nullcontext(LocalPool(options.jobs or cores()))
    return cluster.connect(options.ray, options.jobs)


def _begin(runner: Runner, work: Work, options: Options, target: Target | None) -> Report:
    if options.ray is None:
        report = new_report(Panel.of(options.on, target), options.seed)
    else:
        on = None if options.on is None else tuple(options.on)
        report = _survey(runner, Survey(on, target, options.seed))
    report.notes += work.notes
    report.named_groups, report.unjudged = work.groups, dict(work.unjudged)
    report.named_executors = must_judge(options.on or ())
    report.required, report.is_sample = work.required, work.is_sample
    report.request = {**work.request, "target": options.target}
    report.shards = (Shard(*options.shard),) if options.shard else ()
    return report


def _survey(runner: Runner, survey: Survey) -> Report:
    """Start a report with the executors of the cluster's workers, not those of this machine."""
    for _, result in filter(None, runner.events([survey])):
        if isinstance(result, Report):
            report = result
        elif isinstance(error := result.error, AccyError):
            raise error
        elif error is None:
            return report
        else:
            raise AccyError("no_cluster", f"the cluster's workers cannot run accy: {error}")
    raise AccyError("no_device", "the run ended before the cluster had a free worker")


def _can_run(report: Report) -> bool:
    return bool(set(report.executor_names) - set(report.unavailable))


def _check(
    runner: Runner,
    units: Iterable[Unit],
    report: Report,
    target: Target | None,
    timekeeper: _Timekeeper,
) -> None:
    total = len(units) if isinstance(units, Sized) else None
    with timekeeper.watching("checking", total) as progress:
        done = runner.check(units, report, target, progress)
    if runner.was_cut_short:
        ending = "it was interrupted" if report.interrupted else "its budget was spent"
        of_total = "" if total is None else f" of {total:,}"
        report.notes.append(f"the run finished {done:,}{of_total} units of work before {ending}")
        report.is_sample = True


def _amended(report: Report, work: Work) -> Report:
    """Apply `work.amend` to a copy, which leaves the running report unchanged."""
    parts = {
        key: value.copy() for key, value in vars(report).items() if type(value) in (list, dict)
    }
    copy = replace(report, **parts)
    work.amend(copy)
    return copy


class _Timekeeper:
    """Saves checkpoints of the report, and reserves part of the budget for the later steps."""

    def __init__(
        self, report: Report, work: Work, options: Options, baseline: Mapping[str, Finding]
    ) -> None:
        self._report, self._work, self._baseline = report, work, baseline
        self._checkpoints = Checkpoints(options.out)
        self._budget = options.budget or math.inf
        self._end = options.started + self._budget
        self._longest_write = 0.0
        self._saved_at, self._findings = 0.0, 0

    def end_of_units(self) -> float:
        return self.end_of_replays() - self._kept_for(len(self._report.baseline), *_REPLAYING)

    def end_of_replays(self) -> float:
        reducible = sum(map(is_reducible, self._report.findings))
        return self.end_of_reducing() - self._kept_for(reducible, *_REDUCING)

    def end_of_reducing(self) -> float:
        return self._end - self._kept_for(1, *_WRITING) - 2 * self._longest_write

    @contextmanager
    def watching(self, label: str, total: int | None) -> Iterator[Progress]:
        with progress_bar(label) as update:

            def progress(done: int) -> None:
                update(done, total)
                self._save()

            yield progress

    def _kept_for(self, items: int, share: float, seconds: float) -> float:
        return min(share * self._budget, items * seconds)

    def _checkpoint(self) -> Report:
        """A checkpoint may become a baseline, so it keeps the findings not yet replayed."""
        report = _amended(self._report, self._work)
        met = {finding.signature for finding in report.findings}
        report.earlier = report.earlier or [
            Entry(finding, FindingStatus.NOT_RERUN, "the run ended before its turn")
            for signature, finding in self._baseline.items()
            if signature not in met
        ]
        return report

    def _save(self) -> None:
        start, findings = time.monotonic(), len(self._report.findings)
        if findings != self._findings or start - self._saved_at > _SAVE_SECONDS:
            self._checkpoints.save(self._checkpoint())
            self._saved_at, self._findings = time.monotonic(), findings
            self._longest_write = max(self._longest_write, self._saved_at - start)
