"""A run's journal as a report. A case there is one launch."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace

from accy.ptx_kernel import PtxKernel
from fakegpu.session.journal import Case, Ended, Fault, Journal, Note, Raced, Refused, Started
from oracle.judge.identity import identify, identify_lines
from oracle.judge.launches.kernel_faults import AT_ONE_LINE, in_kernel
from oracle.judge.launches.recorded import RecordedLaunch
from oracle.judge.outcomes import AUTHOR, stopped
from properties.launches import Launch, as_arrays, settings_of
from reports import Finding, Report
from reports.model import Verdict

EXECUTOR = "emu"
_NO_CODE = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry none() { ret; }\n"
_SAMPLED = (
    "Some launches ran only a sample of their blocks. If the rest would have written what this "
    "one reads, that may be the cause."
)


def add_events(report: Report, journal: Journal) -> None:
    unfinished, repeats = Counter[str](), Counter[str]()
    findings: dict[str, Finding] = {}
    sampled: dict[str, list[tuple[int, int]]] = {}
    for event, _ in journal.events():
        match event:
            case Note(text) if text not in report.notes:
                report.notes.append(text)
            case Started(kernel):
                unfinished[kernel] += 1
            case Refused(what, why, kernel):
                unfinished[kernel] -= 1
                if kernel:
                    report.cases[what, EXECUTOR, Verdict.SKIPPED] += 1
                if event.is_internal_error:
                    report.errors.append(f"{what}\n{why}")
                else:
                    report.unjudged.setdefault(what, why)
            case Raced():
                finding = finding_of(journal, event, event.faults[0])
                findings.setdefault(finding.signature, finding)
                repeats[finding.signature] += 1
            case Ended(kernel):
                unfinished[kernel] -= 1
                verdict = Verdict.FAILED if event.faults else Verdict.PASSED
                report.cases[f"kernel {kernel}", EXECUTOR, verdict] += 1
                report.benign_races.update((EXECUTOR, each) for each in event.benign)
                for fault in event.faults:
                    finding = finding_of(journal, event, fault)
                    if sampled:
                        finding = replace(finding, detail=f"{finding.detail}\n{_SAMPLED}")
                    findings.setdefault(finding.signature, finding)
                    repeats[finding.signature] += 1
                if event.sampled:
                    sampled.setdefault(kernel, []).append(event.sampled)
    report.add_findings([replace(x, occurrences=repeats[key]) for key, x in findings.items()])
    for kernel in +unfinished:
        report.unjudged.setdefault(f"kernel {kernel}", "a launch of it was interrupted")
    for kernel, counts in sorted(sampled.items()):
        ran, whole = map(sum, zip(*counts, strict=True))
        report.notes.append(f"{kernel} was sampled: {ran:,} of {whole:,} blocks ran")
    report.is_sample = bool(sampled)


def finding_of(journal: Journal, event: Ended | Raced, fault: Fault) -> Finding:
    """Where the source can be read, the signature is of the faulty lines and not of the PTX.

    So every configuration and data type of a kernel gives the same one.
    """
    origin = f"{event.test}, at {event.caller}" if event.test else event.caller
    if isinstance(event, Raced):
        return _between(event.parties, fault, origin)
    saved = _case(journal, fault.case)
    launch, what = saved.launch, f"kernel {event.kernel}"
    places = fault.places if fault.buffer or fault.kind in AT_ONE_LINE else ()
    identity = saved.identity
    if fault.line_texts:
        identity = identify_lines(event.kernel, fault.line_texts, places)
    plain = stopped(fault.kind, AUTHOR, what, f"{fault.message}\nlaunched as {saved.arguments}")
    target = journal.settings.machine.target.name
    return Finding(
        **vars(in_kernel(plain, identity, launch.kernel, places, fault.buffer)),
        executor=EXECUTOR,
        program=launch.kernel,
        inputs=as_arrays(launch, launch.args),
        origin=origin,
        settings={"target": target, **settings_of(launch), "identity": identity._asdict()},
        memory=launch.memory,
    )


def _between(parties: str, fault: Fault, origin: str) -> Finding:
    """No one launch shows such a race, so its case has no code, and says that it cannot replay."""
    kernel = PtxKernel("none", _NO_CODE, "none", ())
    texts = fault.line_texts or tuple(map(str, fault.places))
    identity = identify_lines(parties, [*texts, fault.buffer], ())
    plain = stopped(fault.kind, AUTHOR, parties, fault.message)
    return Finding(
        **vars(in_kernel(plain, identity, kernel, (), fault.buffer)),
        executor=EXECUTOR,
        program=kernel,
        inputs=(),
        origin=origin,
        settings={**settings_of(Launch(kernel, grid=1, block=1)), "needs_whole_program": True},
    )


class _Saved:
    def __init__(self, case: Case) -> None:
        self.launch = RecordedLaunch.of(case.call, case.snapshot)
        self.identity, self.arguments = identify(self.launch), case.arguments


@functools.cache
def _case(journal: Journal, name: str) -> _Saved:
    return _Saved(journal.load(name))
