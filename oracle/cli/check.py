"""`accy check`: from paths and suites to units of work."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accy.ir import Freedoms, as_freedoms, require
from accy.ir.memory import free_bytes
from oracle import sources
from oracle.cli.conduct import Work, conduct
from oracle.cli.options import Options, Status, cores
from oracle.judge.sizes import bytes_needed
from oracle.units import (
    FileUnit,
    Unit,
    file_units,
    function_of,
    given_units,
    required_cells,
    share,
    suite_units,
)
from properties import SUITES
from reports import Report, wording


@dataclass(frozen=True)
class Request:
    """What to check, as the user put it."""

    paths: Sequence[str]
    suites: Sequence[str] | None
    inputs: Path | None
    math: str | None
    cases: int | None


def run(request: Request, options: Options) -> Status:
    math = None if request.math is None else as_freedoms(request.math)
    require(request.paths or not request.inputs, "bad_usage", "--inputs needs a program's PATH")
    require(request.suites != [], "bad_usage", f"--suite needs any of: {', '.join(SUITES)}")
    suites = request.suites or ([] if request.paths else list(SUITES))
    cases, is_timed = request.cases, options.budget is not None
    generated = suite_units(
        suites, seed=options.seed, cases=cases, math=math, endless=is_timed, shard=options.shard
    )
    every, notes = _file_units(request, options.seed, math)
    given = list(share(every, options.shard))
    units: Iterable[Unit] = itertools.chain(given, generated)
    is_sample = is_timed or cases is not None
    work = Work(
        # Counting out --cases generates them, which is better done while workers are busy.
        units if suites and is_sample else list(units),
        required=required_cells(suites),
        notes=notes,
        is_sample=is_sample,
        amend=lambda report: _note_unchecked(given, report),
        request={
            "programs": list(dict.fromkeys(str(unit.source) for unit in every)),
            "suites": sorted(suites),
            "inputs": request.inputs and request.inputs.name,
            "math": None if math is None else sorted(math),
            "cases": cases,
            "timed": is_timed,
        },
    )
    if options.jobs is None and options.ray is None:
        options = replace(options, jobs=_default_jobs(given))
    return conduct(work, options)


def _default_jobs(units: Sequence[FileUnit]) -> int:
    """Workers start together, so each alone would take all the memory to be free."""
    functions = (function_of(source, None) for source in {unit.source for unit in units})
    needed = max(map(bytes_needed, functions), default=0)
    return max(1, min(cores(), free_bytes() // needed)) if needed else cores()


def _file_units(
    request: Request, seed: int, math: Freedoms | None
) -> tuple[list[FileUnit], list[str]]:
    found, notes = sources.find(request.paths)
    if request.inputs is None:
        return file_units(found, seed=seed, cases=request.cases, math=math), notes
    units, unused = given_units(found, request.inputs, math=math)
    return units, notes + unused


def _note_unchecked(units: Sequence[FileUnit], report: Report) -> None:
    checked = {group for group, _, _ in report.cases}
    if names := sorted({str(unit.source) for unit in units} - checked):
        verb = "were" if names[1:] else "was"
        report.notes.append(f"{wording.some(names)} {verb} not checked")
        report.interrupted = True
