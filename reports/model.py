"""A run's result as plain data. Parts of a run add up to the whole, in any order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from reports.findings import Cause, Finding


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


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
        return self.op.split()[0]

    def __str__(self) -> str:
        rounding = "" if self.rounding == "nearest_even" else f" rounding {self.rounding}"
        return f"{self.format} {self.op}{rounding}"


@dataclass(eq=False)
class Report:
    """What ran where, and what was found. A case is one program or launch on one set of inputs.

    - `cases` counts by (group, executor, verdict); a group is a user's program, or a suite.
    - `cells` counts by (cell, executor, verdict), and `required` are the cells to be reached.
    - `reasons` counts by (executor, why) the cases that were skipped or inconclusive.
    - `decided` counts by (output of a user's program, executor) the cases that were conclusive.
    - `transforms` counts by verdict the transformed programs that were held against their source.
    - `unavailable` says why an executor that was asked for did not run.
    - `errors` are faults of the harness itself, each of which cost the rest of a unit of work.
    - A run that `is_sample` was not meant to reach every cell.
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
        passed = any(tally.passed for tally in self.executors.values())
        is_seen = not self.decided or any(self.decided.values())
        return passed and is_seen and not (self.unavailable or self.errors or self.interrupted)

    @property
    def summary(self) -> str:
        if self.findings:
            return f"{len(self.findings):,} finding{'s' * (len(self.findings) > 1)}"
        if self.errors:
            return "incomplete: an internal error"
        if self.interrupted:
            return "incomplete: the run was cut short"
        if self.unavailable:
            return f"incomplete: {' and '.join(self.unavailable)} did not run"
        if not self.is_complete:
            return "incomplete: no case was conclusive"
        return "no findings, but some outputs are inconclusive" if self.undecided else "no findings"

    @property
    def undecided(self) -> list[str]:
        """The outputs that no input settled."""
        return [
            f"{output} on {name}" for (output, name), n in sorted(self.decided.items()) if not n
        ]

    @property
    def executors(self) -> dict[str, Tally]:
        totals: Counter[tuple[str, Verdict]] = Counter()
        for (_, executor, verdict), count in self.cases.items():
            totals[executor, verdict] += count
        return {name: Tally(*(totals[name, v] for v in Verdict)) for name in self.executor_names}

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

    def add(self, part: Report) -> None:
        self.cases.update(part.cases)
        self.cells.update(part.cells)
        self.reasons.update(part.reasons)
        self.decided.update(part.decided)
        self.transforms.update(part.transforms)
        self.add_findings(part.findings)

    def add_findings(self, findings: list[Finding]) -> None:
        """Keep one finding for each signature: the smallest case whose cause is no accident."""
        if not findings:
            return
        kept = {finding.signature: finding for finding in self.findings}
        for finding in findings:
            if twin := kept.get(finding.signature):
                occurrences = twin.occurrences + finding.occurrences
                also_on = frozenset((*twin.executors, *finding.executors))
                best = min(twin, finding, key=_rank)
                finding = replace(best, occurrences=occurrences, also_on=also_on)
            kept[finding.signature] = finding
        self.findings = [kept[signature] for signature in sorted(kept)]

    def _row(self, counts: Counter[tuple[Any, str, Verdict]], key: object) -> dict[str, Tally]:
        return {
            name: Tally(*(counts[key, name, verdict] for verdict in Verdict))
            for name in self.executor_names
        }


def _rank(finding: Finding) -> tuple[bool, int, int, str]:
    elements = sum(array.size for array in finding.inputs)
    return (
        finding.cause in Cause.incidental(),
        len(finding.program.body.ops),
        elements,
        finding.origin,
    )
