"""The judge: one trial on every executor, as a part of a report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

from accy.ir import Program
from oracle.executors import DeviceExecutor, Executor, Panel
from oracle.judge import checks, transforms
from oracle.judge.launches import LaunchJudge
from oracle.judge.outcomes import NO_PTX, Fault, FaultError, Outcome, SkipError, Trial, back_end
from oracle.judge.programs import ProgramJudge
from reports import Finding, Report
from reports.evidence import Answer, Element
from reports.model import Verdict

__all__ = ["REFERENCE", "Fault", "FaultError", "SkipError", "Trial", "judge"]

# What stands for the executor in check 5, which runs none.
REFERENCE = "reference"
_UNSETTLED = Verdict.SKIPPED, Verdict.INCONCLUSIVE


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
    found: dict[str, Finding] = {}
    for executor in panel.executors:
        for fault in outcomes[executor.name].faults:
            finding = _finding(bench, executor, fault, outcomes)
            first = found.setdefault(finding.signature, finding)
            found[finding.signature] = replace(first, also_on=first.also_on | {executor.name})
    report.add_findings([*found.values(), *_against_sources(trial, report)])
    return report


def _skipped(outputs: int, reason: str) -> Outcome:
    return Outcome([Verdict.SKIPPED] * outputs, reason=reason, is_skipped=True)


def _count(
    report: Report, trial: Trial, bench: ProgramJudge | LaunchJudge, name: str, outcome: Outcome
) -> None:
    verdict = outcome.verdict
    report.cases[trial.group, name, verdict] += 1
    if verdict in _UNSETTLED:
        report.reasons[name, f"{verdict}: {outcome.reason}"] += 1
    if outcome.by_design:
        report.by_design[name, outcome.by_design] += 1
    covered = [{cell} for cell in trial.cells] or bench.cells()
    pairs = zip(covered, outcome.verdicts, strict=True)
    marks = {(cell, name, each) for cells, each in pairs for cell in cells}
    report.cells.update(marks)
    report.cell_reasons.update(
        (cell, name, f"{each}: {outcome.reason}") for cell, _, each in marks if each in _UNSETTLED
    )
    if trial.must_decide and outcome.reason != NO_PTX:
        for output, each in zip(bench.output_names, outcome.verdicts, strict=True):
            is_decided = each is Verdict.FAILED or (each is Verdict.PASSED and trial.is_telling)
            report.decided[f"{output} of {trial.group}", name] += is_decided


def _finding(
    bench: ProgramJudge | LaunchJudge,
    executor: Executor,
    fault: Fault,
    outcomes: Mapping[str, Outcome],
) -> Finding:
    function, inputs, settings = bench.case()
    if isinstance(executor, DeviceExecutor):
        settings = {"target": executor.device.target.name, **settings}
        if fault.stage == back_end(executor.device.backend.language):
            # The emulator and a GPU share a back end, but either may itself be at fault.
            fault = replace(fault, site=f"{fault.site} on {executor.device.name.partition(':')[0]}")
    if fault.stage != checks.STAGE:
        # Any other finding is reduced and replayed without them.
        settings.pop("checks", None)
    reference = None
    if isinstance(bench, LaunchJudge) and bench.needs_reference(fault):
        reference = bench.saved_reference()
        if not isinstance(bench.launch.reference, Program):
            settings["has_reference"] = True
    return Finding(
        **vars(fault),
        executor=executor.name,
        program=function,
        inputs=inputs,
        origin=bench.trial.origin,
        settings=settings,
        agreeing=tuple(name for name, each in outcomes.items() if each.verdict is Verdict.PASSED),
        is_generated=not bench.trial.must_decide,
        answers=tuple(_answer(name, each, fault) for name, each in outcomes.items()),
        reference=reference,
    )


def _answer(executor: str, outcome: Outcome, fault: Fault) -> Answer:
    wrong, element = fault.mismatch, None
    if wrong and wrong.output in outcome.outputs:
        element = Element.at(outcome.outputs[wrong.output], wrong.index)
    for own in (each.mismatch for each in outcome.faults):
        if wrong and own and (own.output, own.index) == (wrong.output, wrong.index):
            element = own.observed
    remarks = dict.fromkeys(each.cause for each in outcome.faults) or [outcome.reason]
    remark = "" if outcome.verdict is Verdict.PASSED else "; ".join(remarks)
    return Answer(executor, outcome.verdict.value, element, remark)


def _against_sources(trial: Trial, report: Report) -> Iterator[Finding]:
    """Check 5, up to the first transform that fails it."""
    for derivation in trial.derivations:
        inputs = derivation.source_inputs(trial.inputs)
        outcome = transforms.check(derivation, inputs)
        report.transforms[outcome.verdict] += 1
        for fault in outcome.faults:
            yield Finding(
                **{**vars(fault), "site": fault.cause},
                executor=REFERENCE,
                program=derivation.source,
                inputs=inputs,
                origin=trial.origin,
                settings={"transform": asdict(derivation.transform)},
                is_generated=not trial.must_decide,
            )
            return
