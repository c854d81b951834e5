"""`accy check`: from paths and suites to units of work."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accy.host.memory import free_bytes
from accy.ir import as_freedoms, require
from oracle.cli.options import Options, Status, cores
from oracle.cli.run import Work, run_work
from oracle.discovery import sources
from oracle.judge.sizes import bytes_needed
from oracle.judge.tolerance import allowances
from oracle.running.units import (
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
from reports.checkpoints import supersede
from reports.settings import Standard


@dataclass(frozen=True)
class Request:
    """The arguments of `accy check` that choose what is checked, and by which rules."""

    paths: Sequence[str]
    suites: Sequence[str] | None
    inputs: Path | None
    math: str | None
    cases: int | None
    standard: str = Standard.DEFAULT
    allow: Sequence[str] = ()


def run(request: Request, options: Options) -> Status:
    math = None if request.math is None else as_freedoms(request.math)
    require(request.paths or not request.inputs, "bad_usage", "--inputs needs a program's PATH")
    require(request.suites != [], "bad_usage", f"--suite needs any of: {', '.join(SUITES)}")
    suites = request.suites or ([] if request.paths else list(SUITES))
    standard = Standard.of(request.standard)
    allow = allowances(request.allow, standard)
    rules = {"standard": standard.value} if standard is Standard.ACCURACY else {}
    rules |= {"allow": ",".join(sorted(allow))} if allow else {}
    message = "--standard accuracy and --allow are for a program's PATH, and not for the suites"
    require(not (rules and suites), "bad_usage", message)
    seed, cases, is_timed = options.seed, request.cases, options.budget is not None
    generated = suite_units(
        suites,
        seed=seed,
        cases=cases,
        math=math,
        endless=is_timed,
        is_timed=is_timed,
        shard=options.shard,
    )
    supersede(options.out)
    found = sources.find(request.paths, standard)
    if request.inputs is None:
        every = file_units(found.sources, seed=seed, cases=cases, math=math, standard=standard)
    else:
        every, notes = given_units(found.sources, request.inputs, math=math)
        every = [replace(unit, seed=seed, standard=standard) for unit in every]
        found.notes += notes
    every = [replace(unit, allow=allow) for unit in every]
    given = list(share(every, options.shard))
    units: Iterable[Unit] = itertools.chain(given, generated)
    is_sample = is_timed or cases is not None
    programs = list(dict.fromkeys(str(unit.source) for unit in every))

    def amend(report: Report) -> None:
        _note_unfinished(given, report)
        if not request.suites:
            _excuse_inapplicable(suites, report)

    work = Work(
        # Counting out --cases generates them, which is better done while workers are busy.
        units if suites and is_sample else list(units),
        required=required_cells(suites),
        notes=found.notes,
        unjudged=found.unjudged,
        is_sample=is_sample,
        amend=amend,
        groups=frozenset((*programs, *suites)),
        is_endless=bool(suites) and is_timed and cases is None,
        request={
            "programs": programs,
            "suites": sorted(suites),
            "inputs": request.inputs and request.inputs.name,
            "math": None if math is None else sorted(math),
            "cases": cases,
            "timed": is_timed,
            **rules,
        },
    )
    if options.jobs is None and options.ray is None:
        options = replace(options, jobs=_default_jobs(given, standard))
    return run_work(work, options)


def _default_jobs(units: Sequence[FileUnit], standard: Standard) -> int:
    """As many workers as fit in memory. Each checks for room, but cannot see the others' needs."""
    functions = (function_of(source, None) for source in {unit.source for unit in units})
    needed = max((bytes_needed(each, standard) for each in functions), default=0)
    return max(1, min(cores(), free_bytes() // needed)) if needed else cores()


def _note_unfinished(units: Sequence[FileUnit], report: Report) -> None:
    """Mark the run as cut short if a program missed some inputs, which may hide a fault."""
    groups, planned = report.groups, Counter(str(unit.source) for unit in units)
    done = {name: max(map(sum, row.values())) for name, row in groups.items()}
    unstarted = sorted(planned.keys() - done.keys())
    unfinished = sorted(name for name in planned.keys() & done.keys() if done[name] < planned[name])
    for names, how in ((unstarted, "not checked"), (unfinished, "checked on only some inputs")):
        if names:
            report.notes.append(f"{wording.some(names)} {'were' if names[1:] else 'was'} {how}")
            report.interrupted = True


def _excuse_inapplicable(suites: Sequence[str], report: Report) -> None:
    """Do not require a default suite that every executor skipped, as XLA skips `kernels`."""
    report.named_groups -= {
        group
        for group, row in report.groups.items()
        if group in suites and all(tally.skipped == sum(tally) for tally in row.values())
    }
