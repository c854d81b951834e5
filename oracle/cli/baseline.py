"""A run against an earlier one. A finding that it did not meet is fixed only if its case passes."""

from __future__ import annotations

from accy.ir import AccyError
from oracle.cli.cases import is_fixed, lacks_reference, own_executor, own_target, require_runnable
from oracle.executors import executor_names, require_known
from oracle.judge import REFERENCE
from oracle.judge.outcomes import AUTHOR
from oracle.runner import Runner
from oracle.units import CaseUnit
from oracle.worker import Task
from reports import Finding, Report
from reports.model import Entry, Standing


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
    settled = {finding.signature for finding in report.findings}
    settled |= {entry.finding.signature for entry in entries}
    tasks = {}
    for saved in (each for each in outstanding.values() if each.signature not in settled):
        if obstacle := _obstacle(saved, report):
            entries.append(Entry(saved, Standing.NOT_RERUN, obstacle))
        else:
            on = (own_executor(saved),)
            tasks[saved] = Task(CaseUnit(saved), on, own_target(saved), runner.timeout)
    report.earlier = [*entries, *map(_replayed, tasks, runner.each(list(tasks.values())))]


def _obstacle(saved: Finding, report: Report) -> str:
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
        return Entry(saved, Standing.NOT_RERUN, "the run ended before its turn")
    if part.findings:
        signatures = [each.signature for each in part.findings]
        now = "" if saved.signature in signatures else f", now as {signatures[0]}"
        return Entry(saved, Standing.KNOWN, f"its case in the baseline still fails{now}")
    if is_fixed(saved, part):
        return Entry(saved, Standing.FIXED, "its case was replayed, and passed")
    whys = *part.errors, *part.unavailable.values(), *(why for _, why in part.reasons)
    why = next(iter(whys), "its replay was not conclusive").partition("\n")[0]
    return Entry(saved, Standing.NOT_RERUN, why)
