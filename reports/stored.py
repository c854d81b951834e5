"""report.json, and reading a run's folder back into the report that was written there."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from accy.host.float_mode import in_default_mode
from accy.ir import require
from reports import records
from reports.cases import CASE, CASES, as_record, from_record, read_case
from reports.model import COUNTERS, Cell, Entry, FindingStatus, Tally, Verdict
from reports.reading import errors_in
from reports.records import decode
from reports.report import Report

REPORT = "report.json"

_Key = TypeVar("_Key")

# The fields of a report that are stored in another shape than they are held in.
_RESHAPED = (*COUNTERS, "executor_names", "required", "findings", "earlier", "case_names")
# The fields of a finding that only its case holds. They are bulky, or of no use to a reader.
_OF_CASE = ("settings", "code", "is_generated", "sort_key")


class _Reason(NamedTuple):
    executor: str
    reason: str
    cases: int


class _Statistical(NamedTuple):
    executor: str
    verdict: Verdict
    cases: int


class _Decided(NamedTuple):
    output: str
    executor: str
    cases: int


class _Row(NamedTuple):
    op: str
    format: str
    rounding: str
    required: bool
    executors: dict[str, Tally]
    reasons: list[_Reason]


class _Counts(NamedTuple):
    executors: dict[str, Tally]
    groups: dict[str, dict[str, Tally]]
    transforms: Tally
    reasons: list[_Reason]
    by_design: list[_Reason]
    decided: list[_Decided]
    coverage: list[_Row]
    benign_races: tuple[_Reason, ...] = ()
    statistical: tuple[_Statistical, ...] = ()


class _FindingInRun(NamedTuple):
    """A finding's fields that are not in its case. `met` is whether this run found it."""

    status: FindingStatus
    case: str
    reason: str = ""
    met: bool = True
    executors: tuple[str, ...] = ()


def as_json(report: Report, moved: Mapping[str, PurePosixPath] = {}) -> bytes:
    """`moved` has the cases that are not in their usual folders, by signature."""
    met = {finding.signature for finding in report.findings}
    findings = []
    for finding, status, reason in report.entries:
        case = str(moved.get(finding.signature, report.case_folder(finding)))
        standing = _FindingInRun(status, case, reason, finding.signature in met, finding.executors)
        head = {"signature": finding.signature, **standing._asdict()}
        findings.append(head | as_record(finding, but=_OF_CASE))
    return records.as_file(
        {
            "ok": report.ok,
            "summary": report.summary,
            "exit_status": report.exit_status,
            **{name: value for name, value in vars(report).items() if name not in _RESHAPED},
            "errors": sorted(report.errors),
            "unjudged": dict(sorted(report.unjudged.items())),
            "gaps": report.gaps,
            "undecided": report.undecided,
            "findings": findings,
            **_counts(report)._asdict(),
        }
    )


def _counts(report: Report) -> _Counts:
    def reasons(counts: Counter[tuple[str, str]]) -> list[_Reason]:
        return [_Reason(*key, count) for key, count in sorted(counts.items())]

    why = report.reasons_by_cell
    return _Counts(
        report.executors,
        report.groups,
        report.transform_tally,
        reasons(report.reasons),
        reasons(report.by_design),
        [_Decided(*key, count) for key, count in sorted(report.decided.items())],
        [
            _Row(*cell, cell in report.required, row, reasons(why[cell]))
            for cell, row in report.coverage.items()
        ],
        tuple(reasons(report.benign_races)),
        tuple(_Statistical(*key, count) for key, count in sorted(report.statistical.items())),
    )


@in_default_mode
def read(folder: str | Path) -> Report:
    """The report in a run's folder, with every case's program and inputs."""
    require(os.path.exists(folder), "bad_file", f"{folder} does not exist. Name a run's folder.")
    file = Path(folder) if os.path.isfile(folder) else Path(folder, REPORT)
    record = records.read_file(file)
    with errors_in(file):
        report = _without_findings(record)
        listed = decode(list[dict], record.get("findings"), "findings")  # type: ignore[type-arg]
    findings = []
    for position, each in enumerate(listed):
        place = f"findings[{position}]"
        with errors_in(file):
            standing = decode(_FindingInRun, each, place)
            found = from_record(each, place, but=_OF_CASE)
            case = _inside(file.parent, standing.case, f"{place}.case")
        finding = replace(read_case(case), **found, also_on=frozenset(standing.executors))
        if standing.met:
            findings.append(finding)
        else:
            # Whether a case that still fails is accepted follows from the known file in force.
            status = FindingStatus.KNOWN if standing.status.fails else standing.status
            report.earlier.append(Entry(finding, status, standing.reason))
    report.add_findings(findings)
    return report


def _without_findings(record: Mapping[str, Any]) -> Report:
    report = _counted(decode(_Counts, record, ""))
    require("seed" in record, "bad_file", "seed must be a whole number")
    report = replace(report, **records.decode_fields(Report, record, "", but=_RESHAPED))
    if "named_groups" not in record and isinstance(
        programs := report.request.get("programs"), list
    ):
        report.named_groups = frozenset(map(str, programs))  # the first release stored only these
    for shard in report.shards:
        require(1 <= shard.number <= shard.of, "bad_file", f"there is no shard {shard}")
    return report


def _inside(folder: Path, case: str, place: str) -> Path:
    parts = PurePosixPath(case).parts
    is_plain = len(parts) == 2 and parts[0] == CASES and parts[1] != ".." and "\\" not in case
    require(is_plain, "bad_file", f"{place} is {case!r}, which is not a folder in {CASES}/")
    for path in (folder / CASES, folder / case):
        message = f"{path} is a link. Put the folder itself there."
        require(not path.is_symlink(), "bad_file", message)
    is_there = os.path.lexists(folder / case / CASE)
    require(is_there, "bad_file", f"{place}: {case}/{CASE} is missing")
    return folder / case


def _counted(counts: _Counts) -> Report:
    rows = {Cell(row.op, row.format, row.rounding): row for row in counts.coverage}
    report = Report(
        executor_names=tuple(counts.executors),
        cases=_flat(counts.groups),
        cells=_flat({cell: row.executors for cell, row in rows.items()}),
        required=frozenset(cell for cell, row in rows.items() if row.required),
        reasons=_keyed(counts.reasons),
        cell_reasons=_keyed([(cell, *each) for cell, row in rows.items() for each in row.reasons]),
        by_design=_keyed(counts.by_design),
        benign_races=_keyed(counts.benign_races),
        statistical=_keyed(counts.statistical),
        decided=_keyed(counts.decided),
        transforms=+Counter(dict(zip(Verdict, counts.transforms, strict=True))),
    )
    message = "the counts in executors are not the sums of those in groups"
    require(report.executors == counts.executors, "bad_file", message)
    return report


def _flat(table: Mapping[_Key, Mapping[str, Tally]]) -> Counter[tuple[_Key, str, Verdict]]:
    return Counter(
        {
            (key, executor, verdict): count
            for key, row in table.items()
            for executor, tally in row.items()
            for verdict, count in zip(Verdict, tally, strict=True)
            if count
        }
    )


def _keyed(rows: Sequence[Any]) -> Counter[Any]:
    return Counter({tuple(row[:-1]): row[-1] for row in rows})
