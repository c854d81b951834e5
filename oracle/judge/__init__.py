"""The judge: one trial on every executor, as a part of a report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import TypeAlias

from accy.host.float_mode import in_default_mode
from accy.host.memory import room_for
from accy.ir import Program
from oracle.executors.device import DeviceExecutor
from oracle.executors.interface import Executor
from oracle.executors.registry import Panel
from oracle.executors.subject import Original, Subject
from oracle.judge.diagnosis.blame import SEVERAL_OPS
from oracle.judge.diagnosis.mismatches import composed_of
from oracle.judge.identity import identify
from oracle.judge.launches import LaunchJudge
from oracle.judge.launches.recorded import RecordedLaunch
from oracle.judge.outcomes import (
    AUTHOR,
    NO_PTX,
    Fault,
    FaultError,
    Outcome,
    SkipError,
    Trial,
    back_end,
)
from oracle.judge.programs import ProgramJudge, checks, originals, transforms
from oracle.judge.sizes import require_within_limits
from properties import INPUT_KINDS, Launch
from reports import Finding, Report
from reports.evidence import Answer, Element, Mismatch
from reports.findings import Cause
from reports.model import Verdict

__all__ = ["REFERENCE", "Fault", "FaultError", "SkipError", "Trial", "judge"]

# What stands for the executor in check 5, which runs none.
REFERENCE = "reference"
_AFTER_EXACT = 2**32
_UNSETTLED = Verdict.SKIPPED, Verdict.INCONCLUSIVE

_Judge: TypeAlias = ProgramJudge | LaunchJudge


@in_default_mode
def judge(trial: Trial, panel: Panel) -> Report:
    require_within_limits(trial.function, trial.standard)
    with room_for(f"judging {trial.function.name}"):
        return _judge(trial, panel)


def _judge(trial: Trial, panel: Panel) -> Report:
    bench: _Judge
    if isinstance(function := trial.function, Program):
        bench = ProgramJudge(trial, function)
        executors = tuple(each.for_original(function) for each in panel.executors)
        panel = replace(panel, executors=executors)
    else:
        bench = LaunchJudge(trial, function, panel.executors)
    count = len(bench.output_names)
    outcomes = {name: Outcome.skipped(count, "it is unavailable") for name in panel.unavailable}
    for executor in panel.executors:
        try:
            outcomes[executor.name] = _outcome(bench, executor)
        except FaultError as error:
            outcomes[executor.name] = Outcome.failed(count, error.fault)
        except SkipError as error:
            outcomes[executor.name] = Outcome.skipped(count, str(error))
    report = Report(executor_names=panel.names)
    if isinstance(function, Launch) and function.reference is None and trial.must_decide:
        report.notes.append(
            f"{trial.group} has no reference, so no values were compared with one: "
            "a pass says only that it is safe, and that the executors agree"
        )
    for name, outcome in outcomes.items():
        _count(report, bench, name, outcome)
    found: dict[str, Finding] = {}
    for executor in panel.executors:
        for fault in outcomes[executor.name].faults:
            finding = _finding(bench, executor, fault, outcomes)
            first = found.setdefault(finding.signature, finding)
            found[finding.signature] = replace(first, also_on=first.also_on | {executor.name})
    report.add_findings([*found.values(), *_against_sources(trial, report)])
    if kind := trial.input_kind:
        # Of cases that are equally small, the one on the most ordinary inputs is kept.
        rank = (*INPUT_KINDS, kind).index(kind)
        report.findings = [replace(x, sort_key=(*x.sort_key, rank)) for x in report.findings]
    return report


def _outcome(bench: _Judge, executor: Executor) -> Outcome:
    if isinstance(executor, Original) and isinstance(bench, ProgramJudge):
        return originals.outcome(bench.trial, bench.program, executor)
    return bench.outcome(executor)


def _count(report: Report, bench: _Judge, name: str, outcome: Outcome) -> None:
    trial, verdict = bench.trial, outcome.verdict
    report.cases[trial.group, name, verdict] += 1
    if verdict in _UNSETTLED:
        report.reasons[name, f"{verdict}: {outcome.reason}"] += 1
    if outcome.by_design:
        report.by_design[name, outcome.by_design] += 1
    report.benign_races.update((name, what) for what in outcome.benign)
    if outcome.is_statistical:
        report.statistical[name, verdict] += 1
    report.notes += outcome.notes
    covered = [{cell} for cell in trial.cells] or bench.cells
    pairs = zip(covered, outcome.verdicts, strict=True)
    marks = {(cell, name, each) for cells, each in pairs for cell in cells}
    report.cells.update(marks)
    report.cell_reasons.update(
        (cell, name, f"{each}: {outcome.reason}") for cell, _, each in marks if each in _UNSETTLED
    )
    if trial.must_decide and outcome.reason != NO_PTX:
        for output, each in zip(bench.output_names, outcome.verdicts, strict=True):
            is_decided = each is Verdict.FAILED or (each is Verdict.PASSED and trial.is_informative)
            report.decided[f"{output} of {trial.group}", name] += is_decided


def _finding(
    bench: _Judge, executor: Executor, fault: Fault, outcomes: Mapping[str, Outcome]
) -> Finding:
    function, inputs, settings = bench.case()
    if (trial := bench.trial).is_users:
        subject = executor.function if isinstance(executor, Subject) else None
        identity = trial.identity or identify(trial.function, subject)
        settings["identity"] = identity._asdict()
        if fault.stage != AUTHOR:
            fault = replace(fault, instance="" if _is_placed(executor, fault) else identity.case)
    if isinstance(executor, DeviceExecutor):
        settings = {"target": executor.device.target.name, **settings}
        if fault.stage == back_end(executor.device.backend.language):
            # The emulator and a GPU share a back end, but either may itself be at fault.
            fault = replace(fault, site=f"{fault.site} on {executor.device.name.partition(':')[0]}")
    if isinstance(executor, Original):
        settings["needs_function"] = True
    if fault.stage != checks.STAGE:
        # Any other finding is reduced and replayed without them.
        settings.pop("checks", None)
    sort_key: tuple[int, ...] = ()
    if fault.cause in Cause.statistical():
        settings["seed"] = trial.seed
        # A broken exact rule says the most, then a named cause.
        sort_key = int(not fault.allowed_by), _AFTER_EXACT
    reference = None
    if isinstance(bench, LaunchJudge) and bench.needs_reference(fault):
        reference = bench.reference.saved()
        if not isinstance(bench.launch.reference, Program):
            settings["has_outside_reference"] = True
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
        sort_key=sort_key,
        memory=trial.function.memory if isinstance(trial.function, RecordedLaunch) else {},
    )


def _is_placed(executor: Executor, fault: Fault) -> bool:
    """Whether its site names a compiler's fault well enough to be the same in any program."""
    if fault.kind == "exception":
        return isinstance(executor, DeviceExecutor)
    is_named = fault.kind == "wrong_value" and fault.site not in ("", SEVERAL_OPS)
    return is_named and not (isinstance(executor, Subject) or fault.cause in Cause.statistical())


def _answer(executor: str, outcome: Outcome, fault: Fault) -> Answer:
    element = _element(outcome, fault.mismatch) if fault.mismatch else None
    remarks = dict.fromkeys(each.cause for each in outcome.faults) or [outcome.reason]
    remark = "" if outcome.verdict is Verdict.PASSED else "; ".join(remarks)
    return Answer(executor, outcome.verdict.value, element, remark)


def _element(outcome: Outcome, wrong: Mismatch) -> Element | None:
    """What an executor has in the place of a wrong element, which may be inside a kernel."""
    for own in (each.mismatch for each in reversed(outcome.faults)):
        if own and (own.output, own.index) == (wrong.output, wrong.index):
            return own.observed
    output = outcome.outputs.get(wrong.output)
    return None if output is None else Element.at(output, wrong.index)


def _against_sources(trial: Trial, report: Report) -> Iterator[Finding]:
    """Check 5, up to the first transform that fails it."""
    for derivation in trial.derivations:
        inputs = derivation.source_inputs(trial.inputs)
        outcome = transforms.check(derivation, inputs)
        report.transforms[outcome.verdict] += 1
        for fault in outcome.faults:
            what = composed_of(f"the {derivation.transform.name}", derivation.source)
            yield Finding(
                **vars(replace(fault, what=what, site=fault.cause)),
                executor=REFERENCE,
                program=derivation.source,
                inputs=inputs,
                origin=trial.origin,
                settings={"transform": asdict(derivation.transform)},
                is_generated=not trial.must_decide,
            )
            return
