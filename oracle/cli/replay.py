"""`accy replay` and `accy reduce`: a saved case judged again, and made smaller."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text

from accy.ir import AccyError, Target, as_target
from oracle import runner
from oracle.cli.cases import read_case
from oracle.cli.check import status
from oracle.cli.options import Status
from oracle.cli.screen import show
from oracle.environment import new_report
from oracle.executors import Panel
from oracle.judge import REFERENCE, Trial
from oracle.reducer import Budget
from oracle.shrinking import is_reducible, trial_of
from reports import Finding, Report, files, render
from reports.model import Verdict
from reports.terminal import printable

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
    saved = read_case(request.case)
    if saved.settings.get("has_reference"):
        return _without_reference(saved)
    report = _judged(saved, request)
    show(render(report))
    return status(report)


def reduce(request: Request, seconds: float, out: Path | None) -> Status:
    saved = read_case(request.case)
    if out is not None and os.path.lexists(out):
        raise AccyError("bad_file", f"{out} exists. Choose another --out.")
    if saved.settings.get("has_reference"):
        return _without_reference(saved)
    report = _judged(saved, request)
    # A case that now fails in another way is still worth reducing.
    same = [each for each in report.findings if each.signature == saved.signature]
    report.findings = (same or report.findings)[:1]
    runner.reduce(report, _target(saved, request), 1, Budget(_MOST_ATTEMPTS, seconds))
    show(render(report))
    show(Text(printable(_save(report.findings, Path(saved.origin), out))))
    return status(report)


def _without_reference(saved: Finding) -> Status:
    inputs = shlex.quote(str(Path(saved.origin, files.INPUTS)))
    message = (
        f"Only the reference of {saved.what} shows this failure, and a case does not hold it. "
        f"Check the launch's own file with --inputs {inputs}"
    )
    show(Text(printable(message)))
    return Status.INCOMPLETE


def _target(saved: Finding, request: Request) -> Target | None:
    name = request.target or saved.settings.get("target")
    return None if name is None else as_target(name)


def _judged(saved: Finding, request: Request) -> Report:
    target = _target(saved, request)
    panel = _panel(saved, request, target)
    report = new_report(panel, seed=0)
    limits = runner.Limits(timeout=request.timeout)
    runner.run([_CaseUnit(saved)], report, target, limits, lambda done: None)
    if report.findings:
        if saved.signature not in (each.signature for each in report.findings):
            report.notes.append(f"the case was saved with another signature, {saved.signature}")
    elif saved.executor == REFERENCE and not report.transforms[Verdict.PASSED]:
        report.notes.append("the check of its transform was not conclusive")
        report.interrupted = True
    return report


def _panel(saved: Finding, request: Request, target: Target | None) -> Panel:
    if request.on is not None:
        return Panel.of(request.on, target)
    try:
        return Panel.of(["interp" if saved.executor == REFERENCE else saved.executor], target)
    except AccyError as error:
        message = f"{Path(saved.origin, files.CASE)}: {error}. Choose an executor with --on."
        raise AccyError(error.kind, message) from None


def _save(findings: Sequence[Finding], case: Path, out: Path | None) -> str:
    """Write the reduced case, if there is one, to a new folder. Say what was done."""
    if not findings:
        return "There is no finding to reduce."
    (finding,) = findings
    if not is_reducible(finding):
        return "A hang is not reduced, since each step would take the whole timeout."
    if finding.reduced is None:
        return "No smaller case was found."
    folder = out or _beside(case)
    try:
        folder.mkdir(parents=True)
        files.write_case(finding, folder)
    except OSError as error:
        raise AccyError("bad_file", f"cannot write {folder}: {error.strerror}") from None
    return f"The reduced case is in {folder}: {shlex.join(['accy', 'replay', str(folder)])}"


def _beside(case: Path) -> Path:
    case = case.resolve() if case.name in ("", "..") else case
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    folders = (case.with_name(f"{case.name}-reduced{ending}") for ending in endings)
    return next(itertools.filterfalse(os.path.lexists, folders))
