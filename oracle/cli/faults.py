"""`accy faults`: a line for each hunt as it ends, then the totals."""

from __future__ import annotations

import fnmatch
import statistics
from collections.abc import Iterator, Sequence

from accy.ir import require
from oracle.cli.options import Status
from oracle.cli.screen import say
from oracle.hunting import Hunt, hunt_all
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
    hunts = []
    for hunt in hunt_all(faults, seed=seed, budget=budget, jobs=jobs):
        say(_row(hunt.fault.name, hunt.fault.stage, _result(hunt)))
        hunts.append(hunt)
    if len(hunts) < len(faults):
        say(f"interrupted, with {len(faults) - len(hunts)} faults left")
    for line in ("", *_totals(hunts, seed)):
        say(line)
    if any(hunt.error for hunt in hunts):
        return Status.INTERNAL_ERROR
    if not all(hunt.catch for hunt in hunts):
        return Status.FINDINGS
    return Status.OK if len(hunts) == len(faults) else Status.INCOMPLETE


def _row(name: str, stage: str, rest: str) -> str:
    return f"{name:{_NAME_WIDTH}}  {stage:8}  {rest}"


def _result(hunt: Hunt) -> str:
    if hunt.error:
        return f"ERROR   {hunt.error}"
    effort = f"{hunt.cases:7,}{hunt.seconds:9.1f}"
    if not (catch := hunt.catch):
        return f"ESCAPED {effort}{'':5}  it changed {hunt.changed:,} of those cases"
    blamed = catch.finding.stage + ("" if catch.is_blamed_rightly else " (WRONG)")
    return f"{'late' if catch.is_late else 'caught':8}{effort}{catch.ops:5}  {blamed}"


def _totals(hunts: Sequence[Hunt], seed: int) -> Iterator[str]:
    catches = [hunt.catch for hunt in hunts if hunt.catch]
    late = sum(catch.is_late for catch in catches)
    yield f"{len(catches)} of {len(hunts)} caught with seed {seed}, {late} of them late"
    if catches:
        right = sum(catch.is_blamed_rightly for catch in catches)
        yield f"{right} of {len(catches)} blamed on the right stage ({right / len(catches):.0%})"
        ops = [catch.ops for catch in catches]
        yield f"ops in a reduced case: median {statistics.median(ops):g}, most {max(ops)}"
        times = [hunt.seconds for hunt in hunts if hunt.catch]
        yield f"seconds to detection: median {statistics.median(times):.1f}, most {max(times):.1f}"
    if escaped := [hunt.fault.name for hunt in hunts if not (hunt.catch or hunt.error)]:
        yield f"escaped: {', '.join(escaped)}"
    if failed := [hunt.fault.name for hunt in hunts if hunt.error]:
        yield f"could not be hunted: {', '.join(failed)}"
