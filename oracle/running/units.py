"""Units of work: small descriptions from which any process makes the same trials."""

from __future__ import annotations

import functools
import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from accy.ir import AccyError, Array, Freedoms, Program
from oracle.discovery.sources import Source
from oracle.executors.registry import Panel
from oracle.judge import Trial
from oracle.judge.inputs.generated import generate, input_kinds, is_informative
from oracle.judge.inputs.given import by_name
from oracle.judge.inputs.indices import in_range
from oracle.judge.outcomes import Guard
from oracle.reducer.findings import trial_of
from properties import SUITES, Launch
from reports import Finding, Report
from reports.arrays import read_npz
from reports.model import Cell
from reports.settings import Standard

_T = TypeVar("_T")

# The kind of inputs that a StableHLO file holds.
_RECORDED = "recorded"
_STRICT: Freedoms = frozenset()

# A check that is not the judge's. It gives a part of a report, and guards its use of executors.
Probe: TypeAlias = Callable[[Panel, Guard], Report]


class Unit(Protocol):
    """Picklable work that yields the same trials each time. Errors name it by its `str`."""

    def trials(self) -> Iterator[Trial | Probe]: ...


@dataclass(frozen=True)
class SuiteUnit:
    """A batch's trials, from `first` up to `limit`, granted `math` beyond their own."""

    suite: str
    seed: int
    batch: int
    limit: int | None = None
    math: Freedoms | None = None
    first: int = 0

    def __str__(self) -> str:
        return f"{self.suite}, seed {self.seed}, batch {self.batch}"

    def trials(self) -> Iterator[Trial]:
        return itertools.islice(self._all_trials(), self.first, self.limit)

    def _all_trials(self) -> Iterator[Trial]:
        for case in SUITES[self.suite].cases(self.seed, self.batch):
            function = case.function
            if self.math:
                function = function.with_math(function.math | self.math)
            cells = tuple(Cell(*cell) for cell in case.cells)
            for inputs in case.inputs:
                origin = f"{self}: {case.name} on {inputs.kind} inputs"
                trial = Trial(
                    function, inputs.arrays, self.suite, origin, cells, devices=case.devices
                )
                yield replace(trial, derivations=case.derivations, is_strict=self.math == _STRICT)


@dataclass(frozen=True)
class FileUnit:
    """A user's program or launch on one set of inputs: those of a file, or else of a kind."""

    source: Source
    inputs: Path | str
    seed: int = 0
    math: Freedoms | None = None
    standard: Standard = Standard.DEFAULT
    allow: Freedoms = frozenset()

    def __str__(self) -> str:
        inputs = self.inputs if isinstance(self.inputs, Path) else f"{self.inputs} inputs"
        return f"{self.source} on {inputs}"

    def trials(self) -> Iterator[Trial]:
        function = function_of(self.source, self.math)
        name = str(self.source)
        origin = str(self) if function.inputs else name
        trial = Trial(function, self._arrays(function), name, origin, must_decide=True)
        trial = replace(trial, is_strict=self.math == _STRICT, allow=self.allow)
        trial = replace(trial, standard=self.standard, seed=self.seed)
        imported = self.source.imported
        # A file's recorded results hold only for its recorded inputs.
        if imported and (imported.recorded is None or self.inputs == _RECORDED):
            trial = replace(trial, checks=imported.checks)
        kind = "" if isinstance(self.inputs, Path) else self.inputs
        trial = replace(trial, input_kind=kind, is_informative=is_informative(kind))
        yield trial
        if imported and imported.unlifted and self.inputs == _RECORDED:
            unlifted = imported.unlifted.with_math(function.math)
            yield replace(trial, function=unlifted, inputs=(), origin=name)

    def _arrays(self, function: Program | Launch) -> tuple[Array, ...]:
        if isinstance(self.inputs, Path):
            return in_range(function, by_name(function, read_npz(self.inputs)))
        if self.inputs == _RECORDED and (imported := self.source.imported):
            return tuple(map(np.array, imported.recorded or ()))
        return generate(function, self.inputs, self.seed)


@dataclass(frozen=True)
class CaseUnit:
    """A saved case, whose `origin` is its folder."""

    saved: Finding

    def __str__(self) -> str:
        return self.saved.origin

    def trials(self) -> Iterator[Trial]:
        yield trial_of(self.saved)


@functools.cache
def function_of(source: Source, math: Freedoms | None) -> Program | Launch:
    function = source.load()
    assert isinstance(function, Program | Launch)
    return function if math is None else function.with_math(math)


def file_units(
    sources: Sequence[Source],
    *,
    seed: int,
    cases: int | None,
    math: Freedoms | None,
    standard: Standard = Standard.DEFAULT,
) -> list[FileUnit]:
    """For each source, a unit of every kind of input; or `cases` of them, going round the kinds.

    Inputs that a file has recorded come first, and without `cases` alone.
    """
    units = []
    for source in sources:
        kinds = input_kinds(function_of(source, None), standard)
        is_recorded = source.imported is not None and source.imported.recorded is not None
        count = cases or (1 if is_recorded else len(kinds))
        if not function_of(source, None).inputs:
            count = 1
        if is_recorded:
            units.append(FileUnit(source, _RECORDED, seed, math, standard))
            count -= 1
        for index in range(count):
            lap, kind = divmod(index, len(kinds))
            units.append(FileUnit(source, kinds[kind], seed + lap, math, standard))
    return units


def given_units(
    sources: Sequence[Source], path: Path, *, math: Freedoms | None
) -> tuple[list[FileUnit], list[str]]:
    """A unit for each source on the inputs in `path`, and notes on the arrays that none takes."""
    arrays = read_npz(path)
    functions = [function_of(source, None) for source in sources]
    for function in functions:
        try:
            by_name(function, arrays)
        except AccyError as error:
            raise AccyError(error.kind, f"{path}: {error}") from None
    taken = {port.name for function in functions for port in function.inputs}
    notes = [f"nothing takes {name!r} from {path}" for name in arrays if name not in taken]
    return [FileUnit(source, path, math=math) for source in sources], notes


def required_cells(suites: Iterable[str]) -> frozenset[Cell]:
    """What a whole run of these suites must reach."""
    return frozenset(Cell(*cell) for name in suites for cell in SUITES[name].cells)


def suite_units(
    suites: Sequence[str],
    *,
    seed: int = 0,
    cases: int | None = None,
    math: Freedoms | None = None,
    endless: bool = False,
    is_timed: bool = False,
    shard: tuple[int, int] | None = None,
) -> Iterator[SuiteUnit]:
    """The suites' default batches; or enough for `cases` trials of each; or batches without end.

    The suites advance together, each in an order that the seed shuffles, so that a run which is
    cut short has still sampled all of them. A `shard` has its share of each suite. If the run
    `is_timed`, a suite advances by its `timed_batches`.
    """

    def units(suite: str) -> Iterator[tuple[float, SuiteUnit]]:
        count = SUITES[suite].batches
        lap = (is_timed and SUITES[suite].timed_batches) or count
        order = np.random.default_rng(seed).permutation(count).tolist()
        starts = itertools.count(0, count) if endless or cases else [0]
        batches = (start + batch for start in starts for batch in order)
        every: Iterator[SuiteUnit]
        every = (SuiteUnit(suite, seed, batch, math=math) for batch in batches)
        if cases is not None:
            every = _enough(every, cases, most=max(1, cases // (shard[1] if shard else 1)))
        for position, unit in enumerate(share(every, shard, list(SUITES).index(suite))):
            yield position / lap, unit

    for suite in suites:
        if suite not in SUITES:
            known = ", ".join(SUITES)
            raise AccyError("no_suite", f"{suite!r} is not a suite. Use any of: {known}.")
    return (unit for _, unit in heapq.merge(*map(units, suites), key=operator.itemgetter(0)))


def _enough(batches: Iterator[SuiteUnit], cases: int, most: int) -> Iterator[SuiteUnit]:
    """Units of `most` trials at most, so that a few cases are still dealt to every shard."""
    while cases > 0:
        batch = replace(next(batches), limit=cases)
        count = sum(1 for _ in batch.trials())
        cases -= count
        for first in range(0, count, most):
            yield replace(batch, first=first, limit=min(first + most, count))


def share(units: Iterable[_T], shard: tuple[int, int] | None, turn: int = 0) -> Iterator[_T]:
    """The units of shard I of N, assigned round-robin as if `turn` units had come before."""
    number, count = shard or (1, 1)
    return itertools.islice(units, (number - 1 - turn) % count, None, count)
