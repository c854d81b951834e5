"""The executors of a run that take a suite's case."""

from __future__ import annotations

import functools
from dataclasses import replace

import accy
from accy.ir import Target
from oracle.executors.device import DeviceExecutor
from oracle.executors.interface import Executor
from oracle.executors.registry import Panel
from properties.cases import Devices


def narrowed(panel: Panel, devices: Devices) -> Panel:
    kept = (each for each in panel.executors if not devices.leaves_out(each.name))
    executors = (
        retargeted(each, devices.target) if each.name in devices.names else each for each in kept
    )
    return replace(panel, executors=tuple(executors))


@functools.lru_cache(maxsize=8)
def retargeted(executor: Executor, target: Target | None) -> Executor:
    if not isinstance(executor, DeviceExecutor) or target in (None, executor.device.target):
        return executor
    device = accy.device(executor.device.name, target=target)
    return DeviceExecutor(device, pipeline=executor.pipeline, name=executor.name)
