"""`accy check`: from paths and options to units of work, and from their report to a status."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accy.ir import AccyError, Target, as_freedoms, as_target, require
from oracle import runner, sources
from oracle.cli.options import Status
from oracle.cli.screen import progress_bar, show
from oracle.environment import new_report
from oracle.executors import Panel
from oracle.reducer import Budget
from oracle.runner import Limits
from oracle.units import FileUnit, Unit, file_units, given_units, suite_units
from properties import SUITES
from reports import Report, files, render
from reports.model import Cell


@dataclass(frozen=True)
class Request:
    """What to check, as the user put it."""

    paths: Sequence[str]
    suites: Sequence[str] | None
    inputs: Path | None
    math: str | None
    seed: int
    cases: int | None


def run(
    request: Request, on: Sequence[str] | None, target_name: str | None, limits: Limits, out: Path
) -> Status:
    target = None if target_name is None else as_target(target_name)
    freedoms = None if request.math is None else as_freedoms(request.math)
    require(request.paths or not request.inputs, "bad_usage", "--inputs needs a program's PATH")
    require(request.suites != [], "bad_usage", f"--suite needs any of: {', '.join(SUITES)}")
    suites = request.suites or ([] if request.paths else list(SUITES))
    is_timed = math.isfinite(limits.budget)
    generated = suite_units(
        suites, seed=request.seed, cases=request.cases, math=freedoms, endless=is_timed
    )
    panel = Panel.of(on, target)
    report = new_report(panel, request.seed)
    report.required = frozenset(Cell(*cell) for name in suites for cell in SUITES[name].cells)

    found, notes = sources.find(request.paths)
    if request.inputs is None:
        given = file_units(found, seed=request.seed, cases=request.cases, math=freedoms)
    else:
        given, unused = given_units(found, request.inputs, math=freedoms)
        notes += unused
    report.notes += notes
    files.claim(out)

    units: Iterable[Unit] = itertools.chain(given, generated)
    if not (suites and is_timed):
        units = list(units)
    _work(units, report, target, limits)
    report.is_sample = is_timed or request.cases is not None or report.interrupted
    if report.findings and not report.interrupted:
        with progress_bar("reducing") as update:
            total = len(report.findings)
            runner.reduce(report, target, limits.jobs, Budget(), lambda done: update(done, total))
    _note_unchecked(given, report)
    try:
        files.write(report, out)
    except AccyError:
        show(render(report))
        raise
    show(render(report, out))
    return status(report)


def _work(units: Iterable[Unit], report: Report, target: Target | None, limits: Limits) -> None:
    total = len(units) if isinstance(units, list) else None
    limits = replace(limits, jobs=min(limits.jobs, total or limits.jobs))
    with progress_bar("checking") as update:
        done = runner.run(units, report, target, limits, lambda done: update(done, total))
    if done != total:
        ending = "it was interrupted" if report.interrupted else "its budget was spent"
        of_total = "" if total is None else f" of {total:,}"
        report.notes.append(f"the run finished {done:,}{of_total} units of work before {ending}")


def _note_unchecked(units: Sequence[FileUnit], report: Report) -> None:
    for name in sorted({str(unit.source) for unit in units}.difference(report.groups)):
        report.notes.append(f"{name} was not checked")
        report.interrupted = True


def status(report: Report) -> Status:
    if report.errors:
        return Status.INTERNAL_ERROR
    if report.findings:
        return Status.FINDINGS
    return Status.OK if report.is_complete else Status.INCOMPLETE
