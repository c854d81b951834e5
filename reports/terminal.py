"""A report as lines for a terminal. Nothing in them is markup, and no user's text is a control."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.text import Text

from accy.ir import FORMATS, Program
from reports.files import INPUTS, PROGRAM, case_folder
from reports.findings import Element, Finding, Mismatch
from reports.model import Cell, Report, Tally, Verdict

_MOST_FINDINGS = 20
_MOST_LISTED = 10
_INDENT = " " * 6

# From worst to best: where cells are shown together, the worst one's mark stands for them.
_MARKS = {"F": "failed", "_": "empty", "s": "skipped", "?": "inconclusive", "+": "passed"}


def render(report: Report, folder: Path | None = None) -> Text:
    """The whole report. `folder` is where its cases were saved, if they were."""
    blocks: list[Iterable[Text]] = [
        _finding(finding, folder) for finding in report.findings[:_MOST_FINDINGS]
    ]
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        blocks.append([_line(f"... and {more:,} more findings")])
    blocks += [_groups(report), _coverage(report), _remarks(report), _verdict(report, folder)]
    texts = [Text("\n").join(block) for block in blocks]
    return Text("\n\n").join(text for text in texts if text)


def printable(text: str) -> str:
    """`text` on one line, with its control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _line(text: str, label: str = "", style: str = "") -> Text:
    return Text.assemble((label, style), printable(text).rstrip())


def _aligned(rows: Sequence[Sequence[str]], gap: int = 2) -> list[str]:
    rows = [[printable(entry) for entry in row] for row in rows]
    widths = [max(map(len, column)) + gap for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)) for row in rows]


def _finding(finding: Finding, folder: Path | None) -> Iterator[Text]:
    title = f"{finding.what} on {_and(finding.executors)}: {finding.cause}"
    if wrong := finding.mismatch:
        title += f"    {wrong.count:,} of {wrong.total:,} elements"
    yield _line(title, "FAIL  ", "bold red")
    fields = _values(wrong, finding.agreeing) if wrong else []
    for position, line in enumerate(finding.detail.splitlines()):
        fields.append(("" if position else "detail", line))
    repeats = f", and {finding.occurrences - 1:,} more" if finding.occurrences > 1 else ""
    if finding.agreeing and not wrong:
        fields.append(("right on", _and(finding.agreeing)))
    fields.append(("stage", _stage(finding)))
    if finding.allowed_by:
        freedoms = f"freedom{'s' * (len(finding.allowed_by) > 1)} {_and(finding.allowed_by)}"
        fields.append(("allowed", f"by the {freedoms}, which it was not granted"))
    fields.append(("found in", finding.origin + repeats))
    if finding.reduced:
        before, after = finding.reduced
        sizes = f"{_many(after.ops, 'op')} and {_many(after.elements, 'input element')}"
        fields.append(("reduced", f"to {sizes}, from {before.ops:,} and {before.elements:,}"))
    if folder is not None:
        fields.append(_replay(finding, folder))
    for label, text in fields:
        yield _line(text, f"{_INDENT}{label:10}", "dim")


def _and(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _stage(finding: Finding) -> str:
    is_native = finding.stage.endswith("back end") and not finding.stage.startswith("interp")
    is_vouched = is_native and finding.mismatch is not None
    return finding.stage + " (the kernel is right on the interpreter)" * is_vouched


def _values(wrong: Mismatch, agreeing: Sequence[str]) -> list[tuple[str, str]]:
    def row(label: str, place: str, element: Element, remark: str) -> list[str]:
        decimal = f"({element.decimal})" if element.decimal != element.value else ""
        return [label, place, element.value, decimal, element.hex, remark]

    rows = [
        row("input", _place(each.name, each.index), each.element, "and others" * each.among_others)
        for each in wrong.operands
    ]
    place = _place(wrong.output, wrong.index)
    agree = f"{_and(agreeing)} agree{'s' * (len(agreeing) == 1)}" if agreeing else ""
    if wrong.expected is None:
        rows.append(["expected", place, "nan", "", "any bits", agree])
    else:
        lo, hi = wrong.expected
        rows.append(row("expected", place, lo, agree))
        if hi != lo:
            rows.append(row("", "up to", hi, ""))
        if wrong.may_be_nan:
            rows.append(["", "or", "nan", "", "", ""])
    unit = " ULP" * wrong.observed.format.is_float
    distance = "" if wrong.ulps is None else f"{wrong.ulps:,}{unit} away"
    rows.append(row("observed", place, wrong.observed, distance))
    return list(zip((row[0] for row in rows), _aligned([row[1:] for row in rows]), strict=True))


def _place(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index) if index else ''}"


def _replay(finding: Finding, folder: Path) -> tuple[str, str]:
    case = folder / case_folder(finding)
    if not isinstance(finding.program, Program):
        return "case", str(case)
    options = ["--inputs", case / INPUTS, "--on", finding.executor, "--out", folder / "replay"]
    if "target" in finding.settings:
        options += ["--target", finding.settings["target"]]
    return "replay", shlex.join(["accy", "check", *map(str, [case / PROGRAM, *options])])


def _groups(report: Report) -> Iterator[Text]:
    for group, row in report.groups.items():
        yield Text(printable(group), "bold")
        described = report.environment.get("executors", {})
        rows = [[name, _counts(tally), described.get(name, "")] for name, tally in row.items()]
        for line in _aligned(rows):
            yield _line(f"  {line}")
    if report.transforms:
        yield Text("transforms against their source", "bold")
        yield _line(f"  {_counts(Tally(*(report.transforms[verdict] for verdict in Verdict)))}")


def _counts(tally: Tally) -> str:
    counts = [f"{n:,} {verdict}" for verdict, n in zip(Verdict, tally, strict=True) if n]
    return ", ".join(counts) or "nothing ran"


def _mark(tally: Tally) -> str:
    marks = zip(
        "F+?s", (tally.failed, tally.passed, tally.inconclusive, tally.skipped), strict=True
    )
    return next((mark for mark, count in marks if count), "_")


def _coverage(report: Report) -> Iterator[Text]:
    """The count of each mark, and the matrix's rows for the ops that did not pass everywhere."""
    if not report.required:
        return
    marks = {
        cell: "".join(map(_mark, row.values()))
        for cell, row in report.coverage.items()
        if cell in report.required
    }
    every = "".join(marks.values())
    counts = ", ".join(f"{every.count(mark):,} {name}" for mark, name in reversed(_MARKS.items()))
    yield Text("coverage: op × format × rounding mode × executor", "bold")
    yield _line(f"  {counts}")
    troubled = [cell for cell, row in marks.items() if set(row) != {"+"}]
    troubled = [cell for cell in troubled if "F" in marks[cell] or not report.is_sample]
    if troubled:
        rows = [["", *FORMATS]]
        for op in dict.fromkeys(cell.family for cell in troubled):
            rows.append([op, *(_worst(marks, op, format) for format in FORMATS)])
        yield from (_line(f"  {line}") for line in _aligned(rows, gap=1))
        legend = "  ".join(f"{mark} {name}" for mark, name in _MARKS.items())
        yield _line(f"  a mark for each of {', '.join(report.executor_names)}:  {legend}")
        yield from _listed(f"  {marks[cell]}  {cell}" for cell in troubled)


def _worst(marks: Mapping[Cell, str], op: str, format: str) -> str:
    rows = [row for cell, row in marks.items() if (cell.family, cell.format) == (op, format)]
    return "".join(min(column, key=list(_MARKS).index) for column in zip(*rows, strict=True))


def _listed(lines: Iterable[str]) -> Iterator[Text]:
    listed = list(lines)
    yield from map(_line, listed[:_MOST_LISTED])
    if len(listed) > _MOST_LISTED:
        yield _line(f"  ... and {len(listed) - _MOST_LISTED:,} more")


def _remarks(report: Report) -> Iterator[Text]:
    executors: dict[tuple[str, int], list[str]] = {}
    for (executor, why), count in sorted(report.reasons.items()):
        executors.setdefault((why, count), []).append(executor)
    yield from _listed(
        f"{count:,} on {', '.join(names)} {why}" for (why, count), names in executors.items()
    )
    if not report.findings:
        yield from _listed(f"never conclusive: {output}" for output in report.undecided)
    yield from (_line(f"{name} did not run: {why}") for name, why in report.unavailable.items())
    yield from (_line(f"note: {note}") for note in report.notes)
    yield from _listed(f"internal error in {error.splitlines()[0]}" for error in report.errors)


def _verdict(report: Report, folder: Path | None) -> Iterator[Text]:
    label, style = ("PASS", "green") if report.ok else ("OPEN", "yellow")
    if report.findings:
        label, style = "FAIL", "red"
    saved = "" if folder is None else f"; the report is in {folder}"
    yield _line(f"{report.summary} (seed {report.seed}){saved}", f"{label}  ", f"bold {style}")
