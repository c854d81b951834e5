"""One mutation run: judge the suites' cases in order, until the planted fault causes a finding."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

from accy.ir import require
from oracle.executors.device import DeviceExecutor, isolated
from oracle.executors.interface import Executor
from oracle.executors.registry import Panel
from oracle.hunting.reach import SuiteCase, is_default, sound_executor, suite_cases
from oracle.judge import Trial, judge
from oracle.judge.outcomes import back_end
from oracle.reducer import count_ops
from oracle.reducer.findings import shrink
from oracle.running.units import SuiteUnit, suite_units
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
class MutationRun:
    """The run tried `cases` in `seconds`; `changed` counts those that the fault affected.

    With no `catch` the fault escaped, unless an `error` ended the run early.
    """

    fault: PlantedFault
    cases: int = 0
    changed: int = 0
    seconds: float = 0
    catch: Catch | None = None
    error: str = ""


def hunt(fault: PlantedFault, seed: int, budget: float) -> MutationRun:
    """Look for the fault for `budget` seconds, going beyond a default run's cases if needed."""
    with fault.applied():  # a stale edit must be an error here, and not a finding later
        pass
    faulty = DeviceExecutor(fault.device, pipeline=fault.pipeline())
    cases = changed = 0
    start = time.monotonic()
    for unit, suite_case in _in_order(seed):
        if time.monotonic() - start > budget:
            break
        cases += 1
        if not suite_case.is_changed(fault, faulty):
            is_live = changed or is_default(unit) or isinstance(fault.change, Edit)
            require(is_live, "stale_fault", "its rule changes no case of the suites")
            continue
        changed += 1
        if finding := _first_finding(fault, faulty, suite_case.trials):
            seconds = time.monotonic() - start
            return MutationRun(fault, cases, changed, seconds, _catch(fault, faulty, finding, unit))
    return MutationRun(fault, cases, changed, time.monotonic() - start)


def _in_order(seed: int) -> Iterator[tuple[SuiteUnit, SuiteCase]]:
    for unit in suite_units(list(SUITES), seed=seed, endless=True):
        for suite_case in suite_cases(unit):
            yield unit, suite_case


def _first_finding(
    fault: PlantedFault, faulty: DeviceExecutor, trials: Iterable[Trial]
) -> Finding | None:
    """The first finding in a trial that has none without the fault."""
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
