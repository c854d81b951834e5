"""One hunt: the suites' cases in their usual order, up to the first finding that a fault causes."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

from accy.ir import require
from oracle.executors import DeviceExecutor, Executor, Panel, isolated
from oracle.hunting.reach import Specimen, is_default, sound_executor, specimens
from oracle.judge import Trial, judge
from oracle.judge.outcomes import back_end
from oracle.reducer import count_ops
from oracle.shrinking import shrink
from oracle.units import SuiteUnit, suite_units
from properties import SUITES
from properties.faults import Edit, PlantedFault
from reports import Finding

_LAUNCH_SECONDS = 10


@dataclass(frozen=True)
class Catch:
    """The first finding, reduced to `ops`. It is `late` if a default run does not have its case."""

    finding: Finding
    ops: int
    is_blamed_rightly: bool
    is_late: bool


@dataclass(frozen=True)
class Hunt:
    """It went through `cases` in `seconds`, and the fault `changed` so many of them.

    With no `catch` the fault escaped, unless an `error` kept the hunt from saying.
    """

    fault: PlantedFault
    cases: int = 0
    changed: int = 0
    seconds: float = 0
    catch: Catch | None = None
    error: str = ""


def hunt(fault: PlantedFault, seed: int, budget: float) -> Hunt:
    """Go on for `budget` seconds, past the end of a default run if need be."""
    with fault.applied():  # a stale edit must be an error here, and not a finding later
        pass
    faulty = DeviceExecutor(fault.device, pipeline=fault.pipeline())
    cases = changed = 0
    start = time.monotonic()
    for unit, specimen in _in_order(seed):
        if time.monotonic() - start > budget:
            break
        cases += 1
        if not specimen.is_changed(fault, faulty):
            is_live = changed or is_default(unit) or isinstance(fault.change, Edit)
            require(is_live, "stale_fault", "its rule changes no case of the suites")
            continue
        changed += 1
        if finding := _first_finding(fault, faulty, specimen.trials):
            seconds = time.monotonic() - start
            return Hunt(fault, cases, changed, seconds, _catch(fault, faulty, finding, unit))
    return Hunt(fault, cases, changed, time.monotonic() - start)


def _in_order(seed: int) -> Iterator[tuple[SuiteUnit, Specimen]]:
    for unit in suite_units(list(SUITES), seed=seed, endless=True):
        for specimen in specimens(unit):
            yield unit, specimen


def _first_finding(
    fault: PlantedFault, faulty: DeviceExecutor, trials: Iterable[Trial]
) -> Finding | None:
    """A trial that fails without the fault too shows nothing of it."""
    with_fault, without = _panel(fault, faulty), _panel(fault, sound_executor(fault.device))
    for trial in trials:
        if fault.is_in_transform:
            with fault.applied():
                derived_again = tuple(map(replace, trial.derivations))
                found = judge(replace(trial, derivations=derived_again), with_fault).findings
        else:
            found = judge(replace(trial, derivations=()), with_fault).findings
        if found and not judge(trial, without).findings:
            return found[0]
    return None


def _panel(fault: PlantedFault, executor: Executor) -> Panel:
    return Panel(() if fault.is_in_transform else (isolated(executor, _LAUNCH_SECONDS),), {})


def _catch(fault: PlantedFault, faulty: DeviceExecutor, finding: Finding, unit: SuiteUnit) -> Catch:
    with fault.applied() if fault.is_in_transform else nullcontext():
        reduced = shrink(finding, next(iter(_panel(fault, faulty).executors), None))
    stage = back_end(faulty.device.backend.language) if fault.stage == "emit" else fault.stage
    return Catch(reduced, count_ops(reduced.program), finding.stage == stage, not is_default(unit))
