"""Which of the suites' cases a planted fault changes. Only those need to be judged.

A worker keeps the cases of a default run, and what each sound stage makes of them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accy.ir import Program
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Plan
from oracle.executors.device import DeviceExecutor
from oracle.judge import Trial
from oracle.judge.diagnosis.stages import FIRST_FOR_KERNELS, context_of, lowered
from oracle.running.units import SuiteUnit
from properties import SUITES, Launch
from properties.faults import Edit, PlantedFault

_STAGES = list(DEFAULT)
_KERNEL_STAGES = _STAGES[_STAGES.index(FIRST_FOR_KERNELS) :]

sound_executor = functools.cache(DeviceExecutor)


class SuiteCase:
    """A program or launch, with a trial for each of its sets of inputs."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = trials
        self._sound: dict[tuple[str, int], Any] = {}

    def is_changed(self, fault: PlantedFault, faulty: DeviceExecutor) -> bool:
        function, devices = self.trials[0].function, self.trials[0].devices
        if devices.leaves_out(fault.device) or devices.target:
            return False
        try:
            if fault.is_in_transform:
                return self._is_derived_otherwise(fault)
            if isinstance(function, Launch):
                return self._is_lowered_otherwise(function, fault, faulty)
            position = _STAGES.index(fault.stage)
            before, after = (self._after(fault.device, n) for n in (position, position + 1))
            if isinstance(fault.change, Edit):
                given = faulty.pipeline[fault.stage](before, context_of(faulty))
            else:
                given = fault.rewritten(after)
            return outline(given) != outline(after)
        except Exception:
            # The judge will meet it again, and say whose it is.
            return True

    def _is_derived_otherwise(self, fault: PlantedFault) -> bool:
        sound = [(each, each.program) for each in self.trials[0].derivations]
        with fault.applied():
            return any(replace(each).program != program for each, program in sound)

    def _is_lowered_otherwise(
        self, launch: Launch, fault: PlantedFault, faulty: DeviceExecutor
    ) -> bool:
        if fault.stage not in _KERNEL_STAGES:
            return False
        key = fault.device, len(_STAGES)
        if key not in self._sound:
            self._sound[key] = lowered(sound_executor(fault.device), launch).code
        return bool(lowered(faulty, launch).code != self._sound[key])

    def _after(self, device: str, count: int) -> Any:
        """What the first `count` sound stages give."""
        if count and (device, count) not in self._sound:
            stage, before = DEFAULT[_STAGES[count - 1]], self._after(device, count - 1)
            self._sound[device, count] = stage(before, context_of(sound_executor(device)))
        return self._sound[device, count] if count else self.trials[0].function


def suite_cases(unit: SuiteUnit) -> list[SuiteCase]:
    return _kept(unit) if is_default(unit) else _made(unit)


def is_default(unit: SuiteUnit) -> bool:
    return unit.batch < SUITES[unit.suite].batches


def _made(unit: SuiteUnit) -> list[SuiteCase]:
    runs = itertools.groupby(unit.trials(), lambda trial: id(trial.function))
    return [SuiteCase(list(trials)) for _, trials in runs]


_kept = functools.cache(_made)


def outline(value: Any) -> object:
    """Equal for two results of a stage only if the later stages treat them alike."""
    if isinstance(value, Plan):
        return str(value), [
            (step.code if step.lowered else step.expanded or step.kernel, step.scalars)
            for step in value.launches
        ]
    return value if isinstance(value, Program) else str(value)
