"""A run's result as plain data. Parts of a run add up to the whole, in any order."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from accy.ptx_kernel import PtxKernel
from reports.cases import case_folder
from reports.findings import Cause, Finding

_MOST_NAMED = 8
# Why a native device skips a kernel in which the sanitizer found a fault.
REJECTED = "the sanitizer rejects the kernel"


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


class FindingStatus(StrEnum):
    """A finding's status, according to the known file and the baseline."""

    NEW = "new"
    STILL_FAILING = "still_failing"
    KNOWN = "known"
    NOT_RERUN = "not_rerun"
    FIXED = "fixed"

    @property
    def fails(self) -> bool:
        return self in (FindingStatus.NEW, FindingStatus.STILL_FAILING)


class Entry(NamedTuple):
    """A finding with its status, and the reason for that."""

    finding: Finding
    status: FindingStatus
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
class Results:
    """What ran where, and what was found. A case is one program or launch on one set of inputs.

    - `cases` counts by (group, executor, verdict); a group is a user's program, or a suite.
    - `cells` counts by (cell, executor, verdict), and `required` are the cells to be reached.
    - `reasons` counts by (executor, why) the cases that were skipped or inconclusive, and
      `cell_reasons` does so by (cell, executor, why).
    - `decided` counts by (output of a user's program, executor) the cases that were conclusive.
    - `transforms` counts by verdict the transformed programs that were compared with their source.
    - `unavailable` says why an executor that was asked for did not run.
    - `errors` are faults of the harness itself, each of which cost the rest of a unit of work.
    - A run that `is_sample` was not meant to reach every cell.
    - `by_design` counts by (executor, why) the cases that passed only by a freedom it declares.
    - `benign_races` counts by (executor, what) the cases with a race that cannot change a result.
    - `statistical` counts by (executor, verdict) the cases that the test of accuracy decided.
    - `tables` are further facts to show, by title and label.
    - `request` is what decides the cases of the whole run, and `shards` the parts of it that these
      are, if not all. A merged run may have `missing_shards` and `other_seeds`.
    - `known` has the reason for each accepted signature, and `baseline` the signatures of an
      earlier run. `earlier` are those of its findings that this run did not meet.
    - `named_groups` and `named_executors` are those that the user asked for, each of which must
      have a conclusive case. `unjudged` says, by name, why something else that was asked for was
      left out.
    - `case_names` has, by signature, the cases that were not saved under that name.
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
    benign_races: Counter[tuple[str, str]] = field(default_factory=Counter)
    statistical: Counter[tuple[str, Verdict]] = field(default_factory=Counter)
    tables: dict[str, dict[str, str]] = field(default_factory=dict)
    request: Mapping[str, Any] = field(default_factory=dict)
    shards: tuple[Shard, ...] = ()
    missing_shards: tuple[Shard, ...] = ()
    other_seeds: tuple[int, ...] = ()
    known: Mapping[str, str] = field(default_factory=dict)
    baseline: frozenset[str] = frozenset()
    earlier: list[Entry] = field(default_factory=list)
    named_groups: frozenset[str] = frozenset()
    named_executors: frozenset[str] = frozenset()
    unjudged: dict[str, str] = field(default_factory=dict)
    case_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether all that was asked for was judged, with no finding, not even a known one."""
        return not self.findings and self.exit_status == 0

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Report: {self.summary}>"

    @property
    def is_complete(self) -> bool:
        return not self.gaps

    @property
    def gaps(self) -> list[str]:
        """Each way in which something that the user asked for was not judged.

        This is the one rule behind the exit status, the verdict, `ok` and junit.xml.
        """
        gaps = [*self._gaps_in_run(), *self._gaps_in_cases(), *self._gaps_in_baseline()]
        if not (gaps or any(map(_is_conclusive, self.executors.values()))):
            return ["no case was conclusive"]
        return gaps

    def _gaps_in_run(self) -> Iterator[str]:
        if self.errors:
            yield "an internal error"
        if missing := self.missing_shards:
            named = ", ".join(map(str, missing[:_MOST_NAMED]))
            if len(missing) > _MOST_NAMED:
                named += ", ..."
            yield f"shards {named} are missing" if missing[1:] else f"shard {named} is missing"
        if self.interrupted:
            yield "the run was cut short"
        if self.unavailable:
            yield f"{' and '.join(self.unavailable)} did not run"
        for name, why in sorted(self.unjudged.items()):
            yield f"{name} was not judged: {why}"

    def _gaps_in_cases(self) -> Iterator[str]:
        groups, idle = self.groups, []
        for group in sorted(self.named_groups):
            tallies = groups.get(group, {}).values()
            is_skipped = not any(tally.inconclusive for tally in tallies)
            # A shard may be dealt no case of a group, or only inputs that settle nothing.
            is_deferred = self.shards and not (is_skipped and tallies)
            if not (is_deferred or any(map(_is_conclusive, tallies))):
                idle.append(f" of {group}")
                yield f"{group} {'ran on no executor' if is_skipped else 'was never conclusive'}"
        if self.shards:
            return
        yield from (f"{name} judged nothing" for name in self.idle_executors)
        for output, names in self._undecided.items():
            if not output.endswith(tuple(idle)):
                yield f"{output} was never conclusive on {', '.join(names)}"

    def _gaps_in_baseline(self) -> Iterator[str]:
        if self.is_qualification and not self.shards:
            for finding, status, why in self.earlier:
                if status is FindingStatus.NOT_RERUN and finding.signature not in self.known:
                    yield f"the baseline's {finding.signature} was not rerun: {why}"

    @property
    def idle_executors(self) -> list[str]:
        """The available executors that the user named, but that had no conclusive case."""
        spared = {executor for _, executor in self._spared}
        return [
            name
            for name, tally in self.executors.items()
            if name in self.named_executors - spared - self.unavailable.keys()
            and not _is_conclusive(tally)
        ]

    @property
    def _spared(self) -> set[tuple[str, str]]:
        """Each user's program and executor where a skip is explained by a finding elsewhere.

        A kernel that the sanitizer rejects is kept from native devices, yet it has been judged.
        """
        return {
            (group, executor)
            for group, row in self.groups.items()
            if any(tally.failed for tally in row.values())
            and any(output.endswith(f" of {group}") for output, _ in self.decided)
            for executor, tally in row.items()
            if tally.skipped and self.reasons[executor, f"{Verdict.SKIPPED}: {REJECTED}"]
        }

    @property
    def is_qualification(self) -> bool:
        """Whether `accy qualify` made it. Then only the known file accepts a finding."""
        return self.request.get("command") == "qualify"

    @property
    def is_exhaustive(self) -> bool:
        """Whether it was meant to reach every required cell."""
        return not (self.is_sample or self.shards)

    @property
    def exit_status(self) -> int:
        if self.errors:
            return 4
        if any(entry.status.fails for entry in self.entries):
            return 1
        return 0 if self.is_complete else 3

    def status(self, finding: Finding) -> FindingStatus:
        if finding.signature in self.known:
            return FindingStatus.KNOWN
        return self._from_baseline if finding.signature in self.baseline else FindingStatus.NEW

    @property
    def _from_baseline(self) -> FindingStatus:
        return FindingStatus.STILL_FAILING if self.is_qualification else FindingStatus.KNOWN

    def case_folder(self, finding: Finding) -> PurePosixPath:
        """Where its case is, within the report's folder."""
        usual = case_folder(finding)
        return usual.with_name(self.case_names.get(finding.signature, usual.name))

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if self.status(finding) is FindingStatus.NEW]

    @property
    def entries(self) -> list[Entry]:
        """This run's findings and the baseline's others, the new ones first."""
        entries = [
            entry._replace(status=self._from_baseline)
            if entry.status is FindingStatus.KNOWN and entry.finding.signature not in self.known
            else entry
            for entry in self.earlier
        ]
        for finding in self.findings:
            reason = "it is in the baseline" if finding.signature in self.baseline else ""
            reason = self.known.get(finding.signature, reason)
            entries.append(Entry(finding, self.status(finding), reason))
        order = list(FindingStatus).index
        return sorted(entries, key=lambda entry: (order(entry.status), entry.finding.signature))

    @property
    def outstanding(self) -> dict[str, Finding]:
        """By signature, what this run leaves open as a baseline. A fixed finding would be new."""
        entries = (entry for entry in self.entries if entry.status is not FindingStatus.FIXED)
        return {entry.finding.signature: entry.finding for entry in entries}

    @property
    def summary(self) -> str:
        counts = Counter(entry.status for entry in self.entries)
        new = counts.pop(FindingStatus.NEW, 0)
        noun = "finding" if new == 1 else "findings"
        number = f"{new:,}" if new else "no"
        findings = f"{number} new {noun}" if counts else f"{number} {noun}"
        others = [f"{count:,} {status.replace('_', ' ')}" for status, count in counts.items()]
        parts = [", ".join([findings, *others])] if new or counts or self.is_complete else []
        if not self.is_complete:
            parts.append(f"incomplete: {self.shortfall}")
        return "; ".join(parts)

    @property
    def shortfall(self) -> str:
        """Why a run is not complete, in a few words."""
        first, *others = self.gaps
        return f"{first}, and {len(others):,} more" if others else first

    @property
    def undecided(self) -> list[str]:
        """The outputs that no input settled, on the executors that ran."""
        return [f"{each} on {name}" for each, names in self._undecided.items() for name in names]

    @property
    def _undecided(self) -> dict[str, list[str]]:
        spared, outputs = self._spared, defaultdict(list)
        for output, name in sorted(key for key, count in self.decided.items() if not count):
            is_spared = any(output.endswith(f" of {group}") for group, on in spared if on == name)
            if not (is_spared or name in self.unavailable):
                outputs[output].append(name)
        return outputs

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
    def reasons_by_cell(self) -> dict[Cell, Counter[tuple[str, str]]]:
        cells: dict[Cell, Counter[tuple[str, str]]] = defaultdict(Counter)
        for (cell, executor, why), count in self.cell_reasons.items():
            cells[cell][executor, why] = count
        return cells

    @property
    def transform_tally(self) -> Tally:
        return Tally(*(self.transforms[verdict] for verdict in Verdict))

    def shown(self, row: Mapping[str, Tally]) -> dict[str, Tally]:
        """The executors in `row` that have a case, or were asked for and have none in the run."""
        asked = self.named_executors.union(self.unavailable)
        unused = [name for name in asked if all(name != on for _, on, _ in self.cases)]
        return {name: each for name, each in row.items() if any(each) or name in unused} or {**row}

    def described(self, executor: str) -> str:
        """What an executor ran on."""
        descriptions = self.environment.get("executors")
        return str(descriptions.get(executor, "")) if isinstance(descriptions, Mapping) else ""

    def add(self, part: Results) -> None:
        """Add the counts and findings of `part`. `reports.merge` also merges seeds and shards."""
        self.executor_names = tuple(dict.fromkeys((*self.executor_names, *part.executor_names)))
        self.notes += [note for note in dict.fromkeys(part.notes) if note not in self.notes]
        self.errors += part.errors
        self.unavailable = {**part.unavailable, **self.unavailable}
        self.unjudged.update(part.unjudged)
        self.named_executors |= part.named_executors
        if part.named_groups:
            self.named_groups |= part.named_groups
        if part.required:  # a union would copy the set for every case
            self.required |= part.required
        for name in COUNTERS:
            getattr(self, name).update(getattr(part, name))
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


COUNTERS = [each.name for each in fields(Results) if each.default_factory is Counter]


def _is_conclusive(tally: Tally) -> bool:
    return bool(tally.passed or tally.failed)


def _sort_key(finding: Finding) -> tuple[int, ...]:
    function = finding.program
    length = len(function.text) if isinstance(function, PtxKernel) else len(function.body.ops)
    elements = sum(array.size for array in finding.inputs)
    return int(finding.cause in Cause.incidental()), length, elements
