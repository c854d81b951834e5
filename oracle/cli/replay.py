"""Saved cases judged again: by `accy replay`, by `accy reduce`, and for a baseline."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich.text import Text

from accy.ir import AccyError, Target, as_target
from oracle.cli.cases import open_case, require_runnable
from oracle.cli.options import Status
from oracle.cli.screen import show
from oracle.environment import new_report
from oracle.executors import Panel, executor_names, require_known
from oracle.judge import REFERENCE, Trial
from oracle.judge.outcomes import AUTHOR
from oracle.reducer import Budget
from oracle.runner import Runner
from oracle.shrinking import is_reducible, trial_of
from oracle.worker import Task
from reports import Finding, Report, cases, files, render
from reports.model import Entry, Standing, Verdict
from reports.terminal import printable
from reports.wording import commands

_MOST_ATTEMPTS = 10_000


@dataclass(frozen=True)
class Request:
    """A case, and what to use in place of its own executor and target."""

    case: Path
    on: Sequence[str] | None
    target: str | None
    timeout: float


@dataclass(frozen=True)
class _CaseUnit:
    saved: Finding

    def __str__(self) -> str:
        return self.saved.origin

    def trials(self) -> Iterator[Trial]:
        yield trial_of(self.saved)


def replay(request: Request) -> Status:
    saved = open_case(request.case)
    if _lacks_reference(saved):
        return _without_reference(saved)
    with Runner.local(1, request.timeout) as runner:
        report, _ = _judged(saved, request, runner)
    show(render(report))
    if not report.is_complete and _is_fixed(saved, report):
        show(Text("The saved fault no longer shows, which is all that this case can tell."))
        return Status.OK
    return Status(report.exit_status)


def reduce(request: Request, seconds: float, out: Path | None) -> Status:
    saved = open_case(request.case)
    if out is not None and os.path.lexists(out):
        raise AccyError("bad_file", f"{out} exists. Choose another --out.")
    if _lacks_reference(saved):
        return _without_reference(saved)
    with Runner.local(1, request.timeout) as runner:
        report, target = _judged(saved, request, runner)
        # A case that now fails in another way is still worth reducing.
        same = [each for each in report.findings if each.signature == saved.signature]
        report.findings = (same or report.findings)[:1]
        runner.reduce(report, target, Budget(_MOST_ATTEMPTS, seconds), lambda done: None)
    show(render(report))
    show(Text(printable(_save(report.findings, Path(saved.origin), out))))
    return Status(report.exit_status)


def compare(report: Report, baseline: Report, runner: Runner) -> None:
    """Mark the findings that `baseline` has too as known, and replay the cases of its others."""
    outstanding = baseline.outstanding
    for finding, status, _ in baseline.earlier:
        # A case keeps its author's kernel as it was, so it would fail for ever, and hide a relapse.
        if status is Standing.KNOWN and finding.stage == AUTHOR:
            outstanding.pop(finding.signature, None)
    report.baseline = frozenset(outstanding)
    # A run that is being merged may have replayed some, on a machine that could.
    entries = [
        entry
        for entry in report.earlier
        if entry.status is not Standing.NOT_RERUN and entry.finding.signature in outstanding
    ]
    settled = {each.signature for each in (*report.findings, *(e.finding for e in entries))}
    tasks = {}
    for saved in (each for each in outstanding.values() if each.signature not in settled):
        if obstacle := _obstacle(saved, report):
            entries.append(Entry(saved, Standing.NOT_RERUN, obstacle))
        else:
            tasks[saved] = Task(_CaseUnit(saved), (_own(saved),), _target(saved), runner.timeout)
    report.earlier = [*entries, *map(_replayed, tasks, runner.each(list(tasks.values())))]


def _obstacle(saved: Finding, report: Report) -> str:
    if _lacks_reference(saved):
        return "its case does not hold the launch's reference"
    available = {REFERENCE, *report.executor_names} - report.unavailable.keys()
    if saved.executor not in available:
        return f"this run did not use {saved.executor}"
    try:
        require_known(_own(saved), executor_names())
        require_runnable(saved)
    except AccyError as error:
        return f"its case cannot run here: {error}"
    return ""


def _replayed(saved: Finding, part: Report | None) -> Entry:
    if part is None:
        return Entry(saved, Standing.NOT_RERUN, "the run ended before its turn")
    if part.findings:
        signatures = [each.signature for each in part.findings]
        now = "" if saved.signature in signatures else f", now as {signatures[0]}"
        return Entry(saved, Standing.KNOWN, f"its case in the baseline still fails{now}")
    if _is_fixed(saved, part):
        return Entry(saved, Standing.FIXED, "its case was replayed, and passed")
    whys = *part.errors, *part.unavailable.values(), *(why for _, why in part.reasons)
    why = next(iter(whys), "its replay was not conclusive").partition("\n")[0]
    return Entry(saved, Standing.NOT_RERUN, why)


def _is_fixed(saved: Finding, replayed: Report) -> bool:
    """The checks that failed now hold. The case may be inconclusive even so, as it always was."""
    if replayed.findings or replayed.errors or replayed.interrupted or replayed.unavailable:
        return False
    if saved.executor == REFERENCE:
        return replayed.transforms[Verdict.PASSED] > 0
    tally = replayed.executors.get(saved.executor)
    return tally is not None and tally.passed + tally.inconclusive > 0


def _lacks_reference(saved: Finding) -> bool:
    return bool(saved.settings.get("has_reference")) and saved.reference is None


def _without_reference(saved: Finding) -> Status:
    inputs = shlex.quote(str(Path(saved.origin, cases.INPUTS)))
    message = (
        f"Only the reference of {saved.what} shows this failure, and its case does not hold it. "
        f"Check the launch's own file with --inputs {inputs}"
    )
    show(Text(printable(message)))
    return Status.INCOMPLETE


def _own(saved: Finding) -> str:
    return "interp" if saved.executor == REFERENCE else saved.executor


def _target(saved: Finding, chosen: str | None = None) -> Target | None:
    name = chosen or saved.settings.get("target")
    return None if name is None else as_target(name)


def _judged(saved: Finding, request: Request, runner: Runner) -> tuple[Report, Target | None]:
    target = _target(saved, request.target)
    panel = _panel(saved, request, target)
    if panel.unavailable and target is not None and request.target is None:
        native = _panel(saved, request, None)
        if len(native.unavailable) < len(panel.unavailable):
            note = f"the case was saved for {target.name}, which this machine cannot run"
            panel, target = replace(native, notes=(note,)), None
    report = new_report(panel, seed=0)
    runner.check([_CaseUnit(saved)], report, target, lambda done: None)
    if report.findings:
        if saved.signature not in (each.signature for each in report.findings):
            report.notes.append(f"the case was saved with another signature, {saved.signature}")
    elif saved.executor == REFERENCE and not report.transforms[Verdict.PASSED]:
        report.notes.append("the check of its transform was not conclusive")
        report.interrupted = True
    return report, target


def _panel(saved: Finding, request: Request, target: Target | None) -> Panel:
    if request.on is not None:
        return Panel.of(request.on, target)
    try:
        return Panel.of([_own(saved)], target)
    except AccyError as error:
        message = f"{Path(saved.origin, cases.CASE)}: {error}. Choose an executor with --on."
        raise AccyError(error.kind, message) from None


def _save(findings: Sequence[Finding], case: Path, out: Path | None) -> str:
    """Write the reduced case, if there is one, to a new folder. Say what was done."""
    if not findings:
        return "There is no finding to reduce."
    (finding,) = findings
    if not is_reducible(finding):
        if finding.kind == "hang":
            return "A hang is not reduced, since each step would take the whole timeout."
        return (
            "It is not reduced: it is PTX text, or its expected values hold for these inputs only."
        )
    if finding.reduced is None:
        return "No smaller case was found."
    folder = out or _beside(case)
    files.write_case(finding, folder)
    return f"The reduced case is in {folder}: {next(commands(finding, folder))}"


def _beside(case: Path) -> Path:
    case = case.resolve() if case.name in ("", "..") else case
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    folders = (case.with_name(f"{case.name}-reduced{ending}") for ending in endings)
    return next(itertools.filterfalse(os.path.lexists, folders))
