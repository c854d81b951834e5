"""A run's result as plain data. Parts of a run add up to the whole, in any order."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from accy.ir.foreign import PtxKernel
from reports.findings import Cause, Finding

_MOST_NAMED = 8


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


class Standing(StrEnum):
    """A finding's status: how it stands to the known file and the baseline."""

    NEW = "new"
    KNOWN = "known"
    NOT_RERUN = "not_rerun"
    FIXED = "fixed"


class Entry(NamedTuple):
    """A finding with its status, and the reason for that."""

    finding: Finding
    status: Standing
    reason: str = ""


class Shard(NamedTuple):
    """Part `number` of a run in `of` parts, counted from 1."""

    number: int
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


class Tally(NamedTuple):
    """How many cases had each verdict."""

    passed: int = 0
    failed: int = 0
    inconclusive: int = 0
    skipped: int = 0


class Cell(NamedTuple):
    """A row of the coverage matrix. `op` may be qualified, as in "convert to f16"."""

    op: str
    format: str
    rounding: str = "nearest_even"

    @property
    def family(self) -> str:
        return self.op.partition(" ")[0]

    def __str__(self) -> str:
        rounding = "" if self.rounding == "nearest_even" else f" rounding {self.rounding}"
        return f"{self.format} {self.op}{rounding}"


@dataclass(eq=False)
class Report:
    """What ran where, and what was found. A case is one program or launch on one set of inputs.

    - `cases` counts by (group, executor, verdict); a group is a user's program, or a suite.
    - `cells` counts by (cell, executor, verdict), and `required` are the cells to be reached.
    - `reasons` counts by (executor, why) the cases that were skipped or inconclusive, and
      `cell_reasons` does so by (cell, executor, why).
    - `decided` counts by (output of a user's program, executor) the cases that were conclusive.
    - `transforms` counts by verdict the transformed programs that were held against their source.
    - `unavailable` says why an executor that was asked for did not run.
    - `errors` are faults of the harness itself, each of which cost the rest of a unit of work.
    - A run that `is_sample` was not meant to reach every cell.
    - `by_design` counts by (executor, why) the cases that passed only by a freedom it declares.
    - `tables` are further facts to show, by title and label.
    - `request` is what decides the cases of the whole run, and `shards` the parts of it that these
      are, if not all. A merged run may have `missing_shards` and `other_seeds`.
    - `known` has the reason for each accepted signature, and `baseline` the signatures of an
      earlier run. `earlier` are those of its findings that this run did not meet.
    """

    seed: int = 0
    environment: Mapping[str, Any] = field(default_factory=dict)
    executor_names: tuple[str, ...] = ()
    cases: Counter[tuple[str, str, Verdict]] = field(default_factory=Counter)
    cells: Counter[tuple[Cell, str, Verdict]] = field(default_factory=Counter)
    required: frozenset[Cell] = frozenset()
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    decided: Counter[tuple[str, str]] = field(default_factory=Counter)
    transforms: Counter[Verdict] = field(default_factory=Counter)
    unavailable: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    interrupted: bool = False
    is_sample: bool = False
    cell_reasons: Counter[tuple[Cell, str, str]] = field(default_factory=Counter)
    by_design: Counter[tuple[str, str]] = field(default_factory=Counter)
    tables: dict[str, dict[str, str]] = field(default_factory=dict)
    request: Mapping[str, Any] = field(default_factory=dict)
    shards: tuple[Shard, ...] = ()
    missing_shards: tuple[Shard, ...] = ()
    other_seeds: tuple[int, ...] = ()
    known: Mapping[str, str] = field(default_factory=dict)
    baseline: frozenset[str] = frozenset()
    earlier: list[Entry] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """No finding, and something conclusive for every output on every executor asked for."""
        return not self.findings and not self.undecided and self.is_complete

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Report: {self.summary}>"

    def __str__(self) -> str:
        from reports.terminal import render  # which needs this module

        return render(self).plain

    @property
    def is_complete(self) -> bool:
        """Whether all that was asked for could run, and something was conclusive."""
        is_conclusive = any(tally.passed or tally.failed for tally in self.executors.values())
        # A shard may have been dealt only inputs that settle nothing; the merged run decides.
        is_seen = bool(self.shards) or not self.decided or any(self.decided.values())
        is_short = self.unavailable or self.errors or self.interrupted or self.missing_shards
        return is_conclusive and is_seen and not is_short

    @property
    def is_exhaustive(self) -> bool:
        """Whether it was meant to reach every required cell."""
        return not (self.is_sample or self.shards)

    @property
    def exit_status(self) -> int:
        if self.errors:
            return 4
        if self.new_findings:
            return 1
        return 0 if self.is_complete else 3

    def status(self, finding: Finding) -> Standing:
        is_known = finding.signature in self.known or finding.signature in self.baseline
        return Standing.KNOWN if is_known else Standing.NEW

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if self.status(finding) is Standing.NEW]

    @property
    def entries(self) -> list[Entry]:
        """This run's findings and the baseline's others, the new ones first."""
        entries = list(self.earlier)
        for finding in self.findings:
            reason = "it is in the baseline" if finding.signature in self.baseline else ""
            reason = self.known.get(finding.signature, reason)
            entries.append(Entry(finding, self.status(finding), reason))
        order = list(Standing).index
        return sorted(entries, key=lambda entry: (order(entry.status), entry.finding.signature))

    @property
    def outstanding(self) -> dict[str, Finding]:
        """By signature, what this run leaves open as a baseline. A fixed finding would be new."""
        entries = (entry for entry in self.entries if entry.status is not Standing.FIXED)
        return {entry.finding.signature: entry.finding for entry in entries}

    @property
    def summary(self) -> str:
        counts = Counter(entry.status for entry in self.entries)
        new = counts.pop(Standing.NEW, 0)
        noun = "finding" if new == 1 else "findings"
        number = f"{new:,}" if new else "no"
        findings = f"{number} new {noun}" if counts else f"{number} {noun}"
        others = [f"{count:,} {status.replace('_', ' ')}" for status, count in counts.items()]
        parts = [", ".join([findings, *others])] if new or counts or self.is_complete else []
        if not self.is_complete:
            parts.append(f"incomplete: {self.shortfall}")
        elif self.undecided and not new:
            parts[0] += ", but some outputs are inconclusive"
        return "; ".join(parts)

    @property
    def shortfall(self) -> str:
        """Why a run is not complete."""
        if self.errors:
            return "an internal error"
        if missing := self.missing_shards:
            named = ", ".join(map(str, missing[:_MOST_NAMED]))
            if len(missing) > _MOST_NAMED:
                named += ", ..."
            return f"shards {named} are missing" if missing[1:] else f"shard {named} is missing"
        if self.interrupted:
            return "the run was cut short"
        if self.unavailable:
            return f"{' and '.join(self.unavailable)} did not run"
        return "no case was conclusive"

    @property
    def undecided(self) -> list[str]:
        """The outputs that no input settled, on the executors that ran."""
        unsettled = sorted(key for key, count in self.decided.items() if not count)
        return [f"{output} on {name}" for output, name in unsettled if name not in self.unavailable]

    @property
    def executors(self) -> dict[str, Tally]:
        totals: Counter[tuple[str, Verdict]] = Counter()
        for (_, executor, verdict), count in self.cases.items():
            totals[executor, verdict] += count
        return {
            name: Tally(*(totals[name, verdict] for verdict in Verdict))
            for name in self.executor_names
        }

    @property
    def groups(self) -> dict[str, dict[str, Tally]]:
        groups = sorted({group for group, _, _ in self.cases})
        return {group: self._row(self.cases, group) for group in groups}

    @property
    def coverage(self) -> dict[Cell, dict[str, Tally]]:
        """Every cell that was required or reached, so an empty one shows as zeros."""
        cells = sorted(self.required.union(cell for cell, _, _ in self.cells))
        return {cell: self._row(self.cells, cell) for cell in cells}

    @property
    def empty_cells(self) -> list[tuple[Cell, str]]:
        """Each cell and executor where nothing ran."""
        return [
            (cell, executor)
            for cell, row in self.coverage.items()
            for executor, tally in row.items()
            if sum(tally) == tally.skipped
        ]

    @property
    def reasons_by_cell(self) -> dict[Cell, Counter[tuple[str, str]]]:
        cells: dict[Cell, Counter[tuple[str, str]]] = defaultdict(Counter)
        for (cell, executor, why), count in self.cell_reasons.items():
            cells[cell][executor, why] = count
        return cells

    @property
    def transform_tally(self) -> Tally:
        return Tally(*(self.transforms[verdict] for verdict in Verdict))

    def described(self, executor: str) -> str:
        """What an executor ran on."""
        descriptions = self.environment.get("executors")
        return str(descriptions.get(executor, "")) if isinstance(descriptions, Mapping) else ""

    def add(self, part: Report) -> None:
        """Take in what `part` ran and found. `reports.merge` also says which runs a sum is of."""
        self.executor_names = tuple(dict.fromkeys((*self.executor_names, *part.executor_names)))
        self.notes += [note for note in dict.fromkeys(part.notes) if note not in self.notes]
        self.errors += part.errors
        self.unavailable = {**part.unavailable, **self.unavailable}
        if part.required:  # a union would copy the set for every case
            self.required |= part.required
        self.cell_reasons.update(part.cell_reasons)
        self.cases.update(part.cases)
        self.cells.update(part.cells)
        self.reasons.update(part.reasons)
        self.by_design.update(part.by_design)
        self.decided.update(part.decided)
        self.transforms.update(part.transforms)
        self.add_findings(part.findings)

    def add_findings(self, findings: list[Finding]) -> None:
        """Keep one finding for each signature: the smallest case whose cause is no accident."""
        if not findings:
            return
        kept = {finding.signature: finding for finding in self.findings}
        for finding in findings:
            if not finding.sort_key:
                finding = replace(finding, sort_key=_sort_key(finding))
            if twin := kept.get(finding.signature):
                occurrences = twin.occurrences + finding.occurrences
                also_on = frozenset((*twin.executors, *finding.executors))
                best = min(twin, finding, key=lambda each: each.preference)
                finding = replace(best, occurrences=occurrences, also_on=also_on)
            kept[finding.signature] = finding
        self.findings = [kept[signature] for signature in sorted(kept)]

    def _row(self, counts: Counter[tuple[Any, str, Verdict]], key: object) -> dict[str, Tally]:
        return {
            name: Tally(*(counts[key, name, verdict] for verdict in Verdict))
            for name in self.executor_names
        }


def _sort_key(finding: Finding) -> tuple[int, ...]:
    function = finding.program
    length = len(function.text) if isinstance(function, PtxKernel) else len(function.body.ops)
    elements = sum(array.size for array in finding.inputs)
    return int(finding.cause in Cause.incidental()), length, elements
