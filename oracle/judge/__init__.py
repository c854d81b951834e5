"""The judge: one trial on every executor, as a part of a report."""

from __future__ import annotations

from collections.abc import Sequence

from accy.ir import Program
from oracle.executors import DeviceExecutor, Executor, Panel
from oracle.judge.launches import LaunchJudge
from oracle.judge.outcomes import Fault, FaultError, Outcome, SkipError, Trial
from oracle.judge.programs import ProgramJudge
from reports import Finding, Report
from reports.model import Verdict

__all__ = ["Fault", "FaultError", "SkipError", "Trial", "judge"]


def judge(trial: Trial, panel: Panel) -> Report:
    function = trial.function
    bench = (
        ProgramJudge(trial, function)
        if isinstance(function, Program)
        else LaunchJudge(trial, function, panel.executors)
    )
    count = len(bench.output_names)
    outcomes = {name: _skipped(count, "it is unavailable") for name in panel.unavailable}
    for executor in panel.executors:
        try:
            outcomes[executor.name] = bench.outcome(executor)
        except FaultError as error:
            outcomes[executor.name] = Outcome([Verdict.FAILED] * count, [error.fault])
        except SkipError as error:
            outcomes[executor.name] = _skipped(count, str(error))
    report = Report(executor_names=panel.names)
    for name, outcome in outcomes.items():
        _count(report, trial, bench, name, outcome)
    agreeing = [name for name, outcome in outcomes.items() if outcome.verdict is Verdict.PASSED]
    for executor in panel.executors:
        faults = outcomes[executor.name].faults
        report.add_findings([_finding(bench, executor, fault, agreeing) for fault in faults])
    return report


def _skipped(outputs: int, reason: str) -> Outcome:
    return Outcome([Verdict.SKIPPED] * outputs, reason=reason, is_skipped=True)


def _count(
    report: Report, trial: Trial, bench: ProgramJudge | LaunchJudge, name: str, outcome: Outcome
) -> None:
    verdict = outcome.verdict
    report.cases[trial.group, name, verdict] += 1
    if verdict in (Verdict.SKIPPED, Verdict.INCONCLUSIVE):
        report.reasons[name, f"{verdict}: {outcome.reason}"] += 1
    covered = [{cell} for cell in trial.cells] or bench.cells()
    report.cells.update(
        {
            (cell, name, v)
            for cells, v in zip(covered, outcome.verdicts, strict=True)
            for cell in cells
        }
    )
    if trial.must_decide:
        for output, each in zip(bench.output_names, outcome.verdicts, strict=True):
            is_decided = each in (Verdict.PASSED, Verdict.FAILED)
            report.decided[f"{output} of {trial.group}", name] += is_decided


def _finding(
    bench: ProgramJudge | LaunchJudge, executor: Executor, fault: Fault, agreeing: Sequence[str]
) -> Finding:
    function, inputs, settings = bench.case()
    if isinstance(executor, DeviceExecutor):
        settings = {"target": executor.device.target.name, **settings}
    return Finding(
        **vars(fault),
        executor=executor.name,
        program=function,
        inputs=inputs,
        origin=bench.trial.origin,
        settings=settings,
        agreeing=tuple(agreeing),
    )
