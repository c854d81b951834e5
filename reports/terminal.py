"""A report as lines for a terminal. Nothing in them is markup, and no user's text is a control."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath

from rich.text import Text

from accy.host.float_mode import in_default_mode
from accy.ir import FORMATS
from reports import wording
from reports.findings import Finding
from reports.model import Cell, Entry, FindingStatus, Results, Tally
from reports.wording import MARKS, ValueRow, printable

_MOST_FINDINGS = 20
_MOST_LISTED = 10
_MOST_NOTES = 30
_INDENT = " " * 6
_COLOURS = {"PASS": "green", "OPEN": "yellow", "FAIL": "red"}
_LABELS = {
    FindingStatus.NEW: ("FAIL  ", "bold red"),
    FindingStatus.STILL_FAILING: ("STILL ", "bold red"),
    FindingStatus.KNOWN: ("KNOWN ", "bold yellow"),
    FindingStatus.NOT_RERUN: ("STALE ", "bold"),
    FindingStatus.FIXED: ("FIXED ", "bold green"),
}


def render(report: Results, folder: PurePath | None = None) -> Text:
    """The whole report. `folder` is where it was saved; without one, every finding is named."""
    return as_text(report, folder, verbose=False)


@in_default_mode
def as_text(report: Results, folder: PurePath | None, *, verbose: bool) -> Text:
    """Unless `verbose`, one line stands for all the reasons why cases were inconclusive."""
    entries = report.entries
    full = [entry for entry in entries[:_MOST_FINDINGS] if entry.status.fails]
    rest = entries[len(full) :]
    brief = rest if folder is None else rest[:_MOST_FINDINGS]
    blocks: list[Iterable[Text]] = [
        describe(finding, folder and folder / report.case_folder(finding), status)
        for finding, status, _ in full
    ]
    blocks.append([*map(_brief, brief), *_more(len(rest) - len(brief))])
    blocks += [_groups(report), _coverage(report), _tables(report), _remarks(report, verbose)]
    blocks.append([_verdict(report, folder)])
    texts = [Text("\n").join(block) for block in blocks]
    return Text("\n\n").join(text for text in texts if text)


def describe(
    finding: Finding, case: PurePath | None, status: FindingStatus = FindingStatus.NEW
) -> Iterator[Text]:
    wrong = finding.mismatch
    extent = f"    {wording.extent(wrong)}" if wrong else ""
    yield _line(wording.title(finding) + extent, *_LABELS[status])
    fields = _values(list(wording.value_rows(wrong, finding.agreeing))) if wrong else []
    for position, line in enumerate(finding.detail.splitlines()):
        fields.append(("" if position else "detail", line))
    fields += wording.facts(finding)
    if case is not None:
        commands = wording.commands(finding, case)
        fields += [(command.label, str(command)) for command in commands]
    for label, text in fields:
        yield _line(text, f"{_INDENT}{label:10}", "dim")


def _brief(entry: Entry) -> Text:
    finding, status, reason = entry
    remark = f"not rerun: {reason}" if status is FindingStatus.NOT_RERUN else reason
    words = filter(None, (wording.title(finding), f"[{finding.signature}]", remark))
    return _line("  ".join(words), *_LABELS[status])


def _line(text: str, label: str = "", style: str = "") -> Text:
    return Text.assemble((label, style), printable(text).rstrip())


def _aligned(rows: Sequence[Sequence[str]], gap: int = 2) -> list[str]:
    rows = [[printable(entry) for entry in row] for row in rows]
    widths = [max(map(len, column)) + gap for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)) for row in rows]


def _values(rows: Sequence[ValueRow]) -> list[tuple[str, str]]:
    def columns(row: ValueRow) -> list[str]:
        if (element := row.element) is None:
            return [row.place, "nan", "", "any bits", row.remark]
        decimal = f"({element.decimal})" if element.decimal != element.value else ""
        return [row.place, element.value, decimal, element.hex, row.remark]

    return list(zip((row.label for row in rows), _aligned([*map(columns, rows)]), strict=True))


def _table(title: str, rows: Sequence[Sequence[str]]) -> Iterator[Text]:
    yield Text(printable(title), "bold")
    yield from (_line(f"  {line}") for line in _aligned(rows))


def _groups(report: Results) -> Iterator[Text]:
    """A table for each group; or for many groups, their total and those that did not pass."""
    groups = report.groups
    is_many = len(groups) > _MOST_LISTED
    noun = "kernels" if report.request.get("command") == "emulate" else "programs and suites"
    total = {f"{len(groups):,} {noun}": report.executors}
    for group, row in (total if is_many else groups).items():
        shown = report.shown(row).items()
        yield from _table(group, [[on, wording.counts(n), report.described(on)] for on, n in shown])
    if is_many:
        yield from _listed(_unpassed(groups, report))
    if report.transforms:
        counts = wording.counts(report.transform_tally)
        yield from _table("transforms against their source", [[counts]])


def _unpassed(groups: Mapping[str, Mapping[str, Tally]], report: Results) -> Iterator[str]:
    for mark in "F?s":
        for group, row in groups.items():
            ran = (name for name in row if name not in report.unavailable)
            if names := [name for name in ran if wording.mark(row[name]) == mark]:
                yield f"  {MARKS[mark]} on {wording.listing(names)}: {group}"


def _tables(report: Results) -> Iterator[Text]:
    for title, rows in report.tables.items():
        yield from _table(title, list(rows.items()))


def _coverage(report: Results) -> Iterator[Text]:
    """The count of each mark, and the matrix's rows for the ops that did not pass everywhere."""
    if not report.required:
        return
    marks = {
        cell: "".join(map(wording.mark, row.values()))
        for cell, row in report.coverage.items()
        if cell in report.required
    }
    every = "".join(marks.values())
    counts = ", ".join(f"{every.count(mark):,} {name}" for mark, name in reversed(MARKS.items()))
    yield from _table("coverage: op × format × rounding mode × executor", [[counts]])
    troubled = [cell for cell, row in marks.items() if set(row) != {"+"}]
    troubled = [cell for cell in troubled if "F" in marks[cell] or report.is_exhaustive]
    if troubled:
        ops = dict.fromkeys(cell.family for cell in troubled if cell.format in FORMATS)
        rows = [["", *FORMATS]] if ops else []
        rows += [[op, *(_worst(marks, op, format) for format in FORMATS)] for op in ops]
        yield from (_line(f"  {line}") for line in _aligned(rows, gap=1))
        legend = "  ".join(f"{mark} {name}" for mark, name in MARKS.items())
        yield _line(f"  a mark for each of {', '.join(report.executor_names)}:  {legend}")
        yield from _listed(f"  {marks[cell]}  {cell}" for cell in troubled)


def _worst(marks: Mapping[Cell, str], op: str, format: str) -> str:
    rows = [row for cell, row in marks.items() if (cell.family, cell.format) == (op, format)]
    return "".join(min(column, key=list(MARKS).index) for column in zip(*rows, strict=True))


def _listed(lines: Iterable[str]) -> list[Text]:
    listed = list(lines)
    return [*map(_line, listed[:_MOST_LISTED]), *_more(len(listed) - _MOST_LISTED)]


def _more(count: int) -> list[Text]:
    return [_line(f"  ... and {count:,} more")] if count > 0 else []


def _remarks(report: Results, verbose: bool) -> Iterator[Text]:
    folded = [wording.inconclusive_summary(report), *wording.reasons(report, inconclusive=False)]
    yield from map(_line, wording.reasons(report)) if verbose else _listed(filter(None, folded))
    if (gaps := report.gaps)[1:]:  # the verdict's line has the first
        yield from _listed(f"incomplete: {gap}" for gap in gaps)
    notes = list(wording.notes(report))
    # The first are about single files, and the last about the whole run.
    head, tail = notes[: _MOST_NOTES - _MOST_LISTED], notes[_MOST_NOTES - _MOST_LISTED :]
    yield from map(_line, head)
    yield from _more(len(tail) - _MOST_LISTED)
    yield from map(_line, tail[-_MOST_LISTED:])
    firsts = (error.partition("\n")[0] for error in report.errors)
    yield from _listed(f"internal error in {first}" for first in firsts)


def _verdict(report: Results, folder: PurePath | None) -> Text:
    label = wording.verdict(report)
    saved = "" if folder is None else f"; the report is in {folder}"
    words = f"{report.summary} ({wording.scope(report)}){saved}"
    return _line(words, f"{label}  ", f"bold {_COLOURS[label]}")
