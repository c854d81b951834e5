"""Compare a run with its baseline. An old finding is fixed only if its saved case now passes."""

from __future__ import annotations

from accy.ir import AccyError
from oracle.cli.cases import is_fixed, lacks_reference, own_executor, own_target, require_runnable
from oracle.executors.registry import executor_names, require_known
from oracle.judge import REFERENCE
from oracle.judge.outcomes import AUTHOR
from oracle.running.runner import Runner
from oracle.running.units import CaseUnit
from oracle.running.worker import Task
from reports import Finding, Report
from reports.model import Entry, FindingStatus


def carried(baseline: Report, report: Report) -> dict[str, Finding]:
    """By signature, the findings of `baseline` that `report` must account for."""
    outstanding = baseline.outstanding
    if not report.is_qualification:
        for finding, status, _ in baseline.earlier:
            # A case keeps its author's kernel as it was, so it can never be shown fixed. Carried
            # on for ever, it would make a relapse pass as known.
            if finding.stage == AUTHOR and (
                status is FindingStatus.KNOWN or lacks_reference(finding)
            ):
                outstanding.pop(finding.signature, None)
    return outstanding


def compare(report: Report, baseline: Report, runner: Runner) -> None:
    """Mark the findings that `baseline` has too, and replay the cases of its others."""
    outstanding = carried(baseline, report)
    report.baseline = frozenset(outstanding)
    # A run that is being merged may have replayed some, on a machine that could.
    entries = [
        entry
        for entry in report.earlier
        if entry.status is not FindingStatus.NOT_RERUN and entry.finding.signature in outstanding
    ]
    settled = {finding.signature for finding in report.findings}
    settled |= {entry.finding.signature for entry in entries}
    tasks = {}
    for saved in (each for each in outstanding.values() if each.signature not in settled):
        if obstacle := _obstacle(saved, report):
            entries.append(Entry(saved, FindingStatus.NOT_RERUN, obstacle))
        else:
            on = (own_executor(saved),)
            tasks[saved] = Task(CaseUnit(saved), on, own_target(saved), runner.timeout)
    for saved, part in zip(tasks, runner.each(list(tasks.values())), strict=True):
        entry = _replayed(saved, part)
        signatures = {each.signature for each in part.findings} if part else set()
        if part and report.is_qualification and signatures - {saved.signature}:
            # An entry that accepts the old fault must not accept what the case shows now.
            others = [each for each in part.findings if each.signature not in settled]
            entries += [entry._replace(finding=each) for each in others]
        else:
            entries.append(entry)
        if report.is_qualification:
            settled |= signatures
    report.earlier = list({entry.finding.signature: entry for entry in entries}.values())


def _obstacle(saved: Finding, report: Report) -> str:
    if saved.settings.get("needs_function"):
        return "its case does not hold the PyTorch function"
    if lacks_reference(saved):
        return "its case does not hold the launch's reference"
    available = {REFERENCE, *report.executor_names} - report.unavailable.keys()
    if saved.executor not in available:
        return f"this run did not use {saved.executor}"
    try:
        require_known(own_executor(saved), executor_names())
        require_runnable(saved)
    except AccyError as error:
        return f"its case cannot run here: {error}"
    return ""


def _replayed(saved: Finding, part: Report | None) -> Entry:
    if part is None:
        return Entry(saved, FindingStatus.NOT_RERUN, "the run ended before its turn")
    if part.findings:
        signatures = [each.signature for each in part.findings]
        now = "" if saved.signature in signatures else f", now as {signatures[0]}"
        return Entry(saved, FindingStatus.KNOWN, f"its case in the baseline still fails{now}")
    if is_fixed(saved, part):
        return Entry(saved, FindingStatus.FIXED, "its case was replayed, and passed")
    whys = *part.errors, *part.unavailable.values(), *(why for _, why in part.reasons)
    why = next(iter(whys), "its replay was not conclusive").partition("\n")[0]
    return Entry(saved, FindingStatus.NOT_RERUN, why)
