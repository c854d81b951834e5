"""`accy faults`: a line for each fault or mutant as its run ends, then the totals."""

from __future__ import annotations

import fnmatch
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from accy.ir import require
from oracle.cli.console import say
from oracle.cli.options import TIMEOUT, Status
from oracle.hunting import MutationRun, hunt_all
from oracle.hunting.mutants import sample
from oracle.hunting.pool import run_mutants
from oracle.hunting.sampling import Fate, MutantRun
from properties.faults import FAULTS, PlantedFault

_NAME_WIDTH = max(map(len, FAULTS))


def choose(patterns: Sequence[str] | None) -> list[PlantedFault]:
    """The faults whose name or stage matches any of `patterns`; with None, all of them."""
    require(patterns != [], "bad_usage", "name a fault or a stage; `accy faults --list` has them")
    chosen: dict[str, PlantedFault] = {}
    for pattern in patterns or ["*"]:
        matches = {
            name: fault
            for name, fault in FAULTS.items()
            if fnmatch.filter([name, fault.stage], pattern)
        }
        message = f"{pattern!r} matches no fault or stage; `accy faults --list` has them"
        require(matches, "bad_usage", message)
        chosen |= matches
    return list(chosen.values())


def describe(faults: Sequence[PlantedFault]) -> Status:
    for fault in faults:
        say(_row(fault.name, fault.stage, fault.kind))
    return Status.OK


def run(faults: Sequence[PlantedFault], seed: int, budget: float, jobs: int) -> Status:
    say(_row("fault", "stage", f"{'':8}{'case':>7}{'seconds':>9}{'ops':>5}  blamed on"))
    runs = []
    for each in hunt_all(faults, seed=seed, budget=budget, jobs=jobs):
        say(_row(each.fault.name, each.fault.stage, _result(each)))
        runs.append(each)
    if len(runs) < len(faults):
        say(f"interrupted, with {len(faults) - len(runs)} faults left")
    for line in ("", *_totals(runs, seed)):
        say(line)
    if any(each.error for each in runs):
        return Status.INTERNAL_ERROR
    if not all(each.catch for each in runs):
        return Status.FINDINGS
    return Status.OK if len(runs) == len(faults) else Status.INCOMPLETE


def _row(name: str, stage: str, rest: str) -> str:
    return f"{name:{_NAME_WIDTH}}  {stage:8}  {rest}"


def _result(result: MutationRun) -> str:
    if result.error:
        return f"ERROR   {result.error}"
    effort = f"{result.cases:7,}{result.seconds:9.1f}"
    if not (catch := result.catch):
        return f"ESCAPED {effort}{'':5}  it changed {result.changed:,} of those cases"
    blamed = catch.finding.stage + ("" if catch.is_blamed_rightly else " (WRONG)")
    return f"{'late' if catch.is_late else 'caught':8}{effort}{catch.ops:5}  {blamed}"


def _totals(runs: Sequence[MutationRun], seed: int) -> Iterator[str]:
    catches = [each.catch for each in runs if each.catch]
    late = sum(catch.is_late for catch in catches)
    yield f"{len(catches)} of {len(runs)} caught with seed {seed}, {late} of them late"
    if catches:
        right = sum(catch.is_blamed_rightly for catch in catches)
        yield f"{right} of {len(catches)} blamed on the right stage ({right / len(catches):.0%})"
        ops = [catch.ops for catch in catches]
        yield f"ops in a reduced case: median {statistics.median(ops):g}, most {max(ops)}"
        times = [each.seconds for each in runs if each.catch]
        yield f"seconds to detection: median {statistics.median(times):.1f}, most {max(times):.1f}"
    if escaped := [each.fault.name for each in runs if not (each.catch or each.error)]:
        yield f"escaped: {', '.join(escaped)}"
    if failed := [each.fault.name for each in runs if each.error]:
        yield f"could not be run: {', '.join(failed)}"


def run_sample(count: int, seed: int, budget: float, jobs: int) -> Status:
    """A survivor is no failure, since it may change only the speed of the code."""
    chosen, runs, errors = sample(count, seed), [], 0
    say(f"{'':10}{'reached':>8}{'tried':>7}{'changed':>8}  mutant")
    for mutant, each in run_mutants(chosen, seed=seed, budget=budget, patience=TIMEOUT, jobs=jobs):
        if isinstance(each, Exception):
            errors += 1
            say(f"{'ERROR':33}  {mutant}: {each}")
        else:
            runs.append(each)
            say(f"{each.fate:10}{each.reached:8}{each.tried:7}{each.changed:8}  {mutant}")
    for line in ("", *_sample_totals(runs, seed)):
        say(line)
    if errors:
        return Status.INTERNAL_ERROR
    return Status.OK if len(runs) == len(chosen) else Status.INCOMPLETE


def _sample_totals(runs: Sequence[MutantRun], seed: int) -> Iterator[str]:
    fates = Counter(each.fate for each in runs)
    short = Counter(each.fate for each in runs if each.is_cut_short)
    found, changing = fates[Fate.RAISED] + fates[Fate.CAUGHT], len(runs) - fates[Fate.UNCHANGED]
    yield f"{len(runs)} mutants with seed {seed}"
    yield f"{fates[Fate.UNCHANGED]} changed no code; time ran out for {short[Fate.UNCHANGED]}"
    if changing:
        share = f"{found} of the other {changing} had a finding ({found / changing:.0%})"
        yield f"{share}: {fates[Fate.RAISED]} raised, and {fates[Fate.CAUGHT]} gave wrong code"
    yield f"{fates[Fate.SURVIVED]} survived; time ran out for {short[Fate.SURVIVED]}"
    yield from (f"  {each.mutant}" for each in runs if each.fate is Fate.SURVIVED)
