"""`accy replay` and `accy reduce`: a saved case judged again, and made smaller."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accy.ir import AccyError, Target, as_target
from oracle.cli.cases import is_fixed, lacks_reference, open_case, own_executor, own_target
from oracle.cli.console import say, show
from oracle.cli.options import Status
from oracle.executors.registry import Panel
from oracle.judge import REFERENCE
from oracle.reducer import Budget
from oracle.reducer.findings import is_reducible
from oracle.running.environment import must_judge, new_report
from oracle.running.runner import Runner
from oracle.running.units import CaseUnit
from reports import Finding, Report, cases, files
from reports.findings import Cause
from reports.model import Verdict
from reports.terminal import as_text
from reports.wording import commands, shell_word

_MOST_ATTEMPTS = 10_000


@dataclass(frozen=True)
class Request:
    """A saved case, with any overrides of its executor and target."""

    case: Path
    on: Sequence[str] | None
    target: str | None
    timeout: float


def replay(request: Request) -> Status:
    saved = open_case(request.case)
    if lacks_reference(saved):
        return _without_reference(saved)
    with Runner.local(1, request.timeout) as runner:
        report, _ = _judged(saved, request, runner)
    show(as_text(report, None, verbose=True))
    if not report.is_complete and is_fixed(saved, report):
        say("The saved fault no longer shows, but these inputs cannot prove the result right.")
    return Status(report.exit_status)


def reduce(request: Request, seconds: float, out: Path | None) -> Status:
    saved = open_case(request.case)
    if out is not None and os.path.lexists(out):
        raise AccyError("bad_file", f"{out} exists. Choose another --out.")
    if lacks_reference(saved):
        return _without_reference(saved)
    with Runner.local(1, request.timeout) as runner:
        report, target = _judged(saved, request, runner)
        # A case that now fails in another way is still worth reducing.
        same = [each for each in report.findings if each.signature == saved.signature]
        report.findings = (same or report.findings)[:1]
        runner.reduce(report, target, Budget(_MOST_ATTEMPTS, seconds), lambda done: None)
    show(as_text(report, None, verbose=True))
    say(_save(report.findings, Path(saved.origin), out))
    return Status(report.exit_status)


def _without_reference(saved: Finding) -> Status:
    if saved.settings.get("needs_whole_program"):
        say(f"A race between {saved.what} shows only in the whole program. Emulate that again.")
        return Status.INCOMPLETE
    inputs = shell_word(Path(saved.origin, cases.INPUTS))
    if saved.settings.get("needs_function"):
        program = shell_word(Path(saved.origin, cases.PROGRAM))
        say(
            "This failure is in a PyTorch function, which the saved case does not include. "
            f"Repeat the run that found it, with --inputs {inputs}"
        )
        say(
            "accy's own PyTorch code for the program may fail too, and can be reduced: "
            f"accy check {program} --on {shell_word(Path(saved.executor))} --inputs {inputs}"
        )
        return Status.INCOMPLETE
    say(
        f"This failure needs the reference of {saved.what}, which the saved case does not include. "
        f"Repeat the run that found it; for a launch of your own, with --inputs {inputs}"
    )
    return Status.INCOMPLETE


def _judged(saved: Finding, request: Request, runner: Runner) -> tuple[Report, Target | None]:
    target = own_target(saved) if request.target is None else as_target(request.target)
    panel = _panel(saved, request, target)
    if panel.unavailable and target is not None and request.target is None:
        native = _panel(saved, request, None)
        if len(native.unavailable) < len(panel.unavailable):
            note = f"the case was saved for {target.name}, which this machine cannot run"
            panel, target = replace(native, notes=(note,)), None
    report = new_report(panel, seed=0)
    report.named_executors = must_judge(panel.names)
    runner.check([CaseUnit(saved)], report, target, lambda done: None)
    if report.findings:
        if saved.signature not in (each.signature for each in report.findings):
            report.notes.append(f"the case was saved with another signature, {saved.signature}")
    elif saved.executor == REFERENCE and not report.transforms[Verdict.PASSED]:
        report.unjudged["its transform"] = "the check was not conclusive"
    return report, target


def _panel(saved: Finding, request: Request, target: Target | None) -> Panel:
    if request.on is not None:
        return Panel.of(request.on, target)
    try:
        return Panel.of([own_executor(saved)], target)
    except AccyError as error:
        message = f"{Path(saved.origin, cases.CASE)}: {error}. Choose an executor with --on."
        raise AccyError(error.kind, message) from None


def _save(findings: Sequence[Finding], case: Path, out: Path | None) -> str:
    """Write the reduced case, if there is one, to a new folder. Say what was done."""
    if not findings:
        return "There is no finding to reduce."
    (finding,) = findings
    if not is_reducible(finding):
        if finding.cause in Cause.statistical():
            return "A statistical finding is not reduced, since a smaller case is weaker evidence."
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
