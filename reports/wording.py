"""The words that the terminal and the page share. They are plain text, which each form escapes."""

from __future__ import annotations

import os
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from reports.cases import REPRODUCER, SUBJECT
from reports.evidence import Element, Mismatch, Spread
from reports.findings import Cause, Finding
from reports.model import Results, Tally, Verdict

# From worst to best: where cells are shown together, the worst one's mark stands for them.
MARKS = {"F": "failed", "_": "empty", "s": "skipped", "?": "inconclusive", "+": "passed"}
# Persian and Indic words are spelled with these, though Python does not count them as printable.
_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


class ValueRow(NamedTuple):
    """An `element` of None is any NaN."""

    label: str
    place: str
    element: Element | None
    remark: str = ""


def printable(text: str) -> str:
    """`text` on one line, with its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if _is_harmless(char) else repr(char)[1:-1] for char in text)


def _is_harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"


def shell_word(path: PurePath) -> str:
    """`path` as a shell reads it back, in printable characters."""
    text = f"./{path}" if str(path).startswith("-") else str(path)
    if printable(text) == text:
        return shlex.quote(text)
    escaped = re.sub(rb"[^\w ./-]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(text))
    return f"$'{escaped.decode()}'"


def listing(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def some(names: Sequence[str]) -> str:
    """The first three, and how many more there are."""
    return listing([*names[:3], f"{len(names) - 3:,} more"] if names[3:] else names)


def many(count: int, noun: str) -> str:
    return f"{count:,} {_plural(noun, count)}"


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def verdict(report: Results) -> str:
    """FAIL for a finding that is not accepted; else PASS, or OPEN if something was not judged."""
    if any(entry.status.fails for entry in report.entries):
        return "FAIL"
    return "PASS" if report.is_complete else "OPEN"


def scope(report: Results) -> str:
    """The run's seeds and shards or its launches, and whether any verdict is statistical."""
    if report.request.get("command") == "emulate":
        ran = sum(tally.passed + tally.failed for tally in report.executors.values())
        launches = f"{ran:,} {'launch' if ran == 1 else 'launches'}"
        sampled = ", with blocks sampled" if report.is_sample else ""
        return f"{launches} ran on an emulated {report.request.get('target')}{sampled}"
    seeds = list(map(str, (report.seed, *report.other_seeds)))
    words = f"{_plural('seed', len(seeds))} {listing(seeds)}"
    if shards := report.shards:
        numbers = listing([str(shard.number) for shard in shards])
        words += f", {_plural('shard', len(shards))} {numbers} of {shards[0].of}"
    return f"{words}, statistical" if report.statistical else words


def title(finding: Finding) -> str:
    return f"{finding.what} on {listing(finding.executors)}: {finding.cause}"


def extent(wrong: Mismatch | Spread) -> str:
    return f"{wrong.count:,} of {many(wrong.total, 'element')}"


def value_rows(wrong: Mismatch, agreeing: Sequence[str]) -> Iterator[ValueRow]:
    for each in wrong.operands:
        remark = "and others" if each.among_others else ""
        yield ValueRow("input", _place(each.name, each.index), each.element, remark)
    place = _place(wrong.output, wrong.index)
    verb = "agrees" if len(agreeing) == 1 else "agree"
    agree = f"{listing(agreeing)} {verb}" if agreeing else ""
    lo, hi = wrong.expected or (None, None)
    yield ValueRow("expected", place, lo, agree)
    if hi != lo:
        yield ValueRow("", "up to", hi)
    if wrong.expected and wrong.may_be_nan:
        yield ValueRow("", "or", None)
    unit = " ULP" if wrong.observed.format.is_float else ""
    distance = "" if wrong.ulps is None else f"{wrong.ulps:,}{unit} away"
    yield ValueRow("observed", place, wrong.observed, distance)


def _place(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index) if index else ''}"


def facts(finding: Finding) -> Iterator[tuple[str, str]]:
    """Labelled lines on where the fault lies, and where its case came from."""
    if finding.agreeing and not finding.mismatch:
        yield "right on", listing(finding.agreeing)
    if finding.stage in ("cpu back end", "ptx back end") and finding.mismatch:
        yield "stage", f"{finding.stage} (the kernel is right on the interpreter)"
    else:
        yield "stage", finding.stage
    if finding.cause in Cause.statistical():
        yield "verdict", f"statistical, with seed {finding.settings.get('seed', 0)}"
    elif freedoms := finding.allowed_by:
        allowance = f"{listing(freedoms)} would have allowed this result, whatever its cause"
        yield _plural("freedom", len(freedoms)), allowance
    repeats = f", and {finding.occurrences - 1:,} more" if finding.occurrences > 1 else ""
    yield "found in", finding.origin + repeats
    if finding.reduced and finding.reduced[0] != finding.reduced[1]:
        before, after = finding.reduced
        sizes = f"{many(after.ops, 'op')} and {many(after.elements, 'input element')}"
        yield "reduced", f"to {sizes}, from {before.ops:,} and {before.elements:,}"


class Command(NamedTuple):
    label: str
    program: str
    path: PurePath

    def __str__(self) -> str:
        return f"{self.program} {shell_word(self.path)}"


def commands(finding: Finding, case: PurePath) -> Iterator[Command]:
    """Commands that reproduce the fault. A subject is not saved, so a test must supply it."""
    if not any(map(finding.settings.get, ("needs_whole_program", "needs_function"))):
        yield Command("replay", "pytest" if finding.executor == SUBJECT else "accy replay", case)
    if finding.reproducer:
        yield Command("script", "python", case / REPRODUCER)


def counts(tally: Tally) -> str:
    words = [f"{count:,} {name}" for name, count in zip(Verdict, tally, strict=True) if count]
    return ", ".join(words) or "nothing ran"


def mark(tally: Tally) -> str:
    order = tally.failed, tally.passed, tally.inconclusive, tally.skipped
    return next((mark for mark, count in zip("F+?s", order, strict=True) if count), "_")


def reasons(report: Results, *, inconclusive: bool | None = None) -> list[str]:
    """Why cases were skipped or inconclusive, which differ by design, and which race benignly.

    `inconclusive` selects only the lines on inconclusive cases if true, and the others if false.
    """
    counts = report.reasons.copy()
    kinds = {"differs by design": report.by_design, "had a benign race": report.benign_races}
    for kind, more in kinds.items():
        counts.update({(name, f"{kind}: {why}"): count for (name, why), count in more.items()})
    executors: dict[tuple[str, int], list[str]] = {}
    for (name, why), count in sorted((+counts).items()):
        if inconclusive in (None, why.startswith(Verdict.INCONCLUSIVE)):
            executors.setdefault((why, count), []).append(name)
    return [f"{count:,} on {', '.join(names)} {why}" for (why, count), names in executors.items()]


def inconclusive_summary(report: Results) -> str:
    """One line for all inconclusive cases, with the commonest reason; empty if there are none."""
    if len(lines := reasons(report, inconclusive=True)) < 2:
        return "".join(lines)
    totals: Counter[str] = Counter()
    for (_, why), count in sorted(report.reasons.items()):
        if why.startswith(Verdict.INCONCLUSIVE):
            totals[why.partition(": ")[2]] += count
    (commonest, _), *rest = totals.most_common()
    others = f" (and {many(len(rest), 'other reason')})" if rest else ""
    return f"{totals.total():,} inconclusive in all: {commonest}{others}"


def notes(report: Results) -> Iterator[str]:
    yield from (f"{name} did not run: {why}" for name, why in report.unavailable.items())
    yield from (f"note: {note}" for note in report.notes)
    met = {finding.signature for finding in report.findings}
    unmet = sorted(report.known.keys() - met)
    for place, listed in ("known file", unmet), ("baseline", sorted(report.baseline - met)):
        for old in listed:
            if new := [each.signature for each in report.new_findings if each.may_replace(old)]:
                yield (
                    f"note: {old} in the {place} no longer matches. "
                    f"If it is the same fault, it is replaced by {' or '.join(new)}"
                )
    if unmet and not report.shards:
        yield f"note: the known file also lists {some(unmet)}, which this run did not meet"
