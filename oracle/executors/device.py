"""accy's own devices as executors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import accy
from accy.ir import Array, Program
from accy.passes.pipeline import DEFAULT, Pipeline
from accy.runtime.cuda import CudaDevice
from accy.runtime.device import Device
from accy.runtime.executable import Executable
from oracle.executors.interface import Executor

_DEVICES = {
    "interp": "kernel IR on the interpreter, sanitized",
    "cpu": "machine code",
    "emu": "PTX on the emulator, sanitized; no GPU",
    "cuda": "PTX through the CUDA driver",
}


class DeviceExecutor(Executor):
    """A device with the pipeline that compiles for it. It is judged kernel by kernel too."""

    def __init__(
        self, device: Device | str, *, pipeline: Pipeline = DEFAULT, name: str | None = None
    ) -> None:
        self.device = _guarded(accy.device(device) if isinstance(device, str) else device)
        self.pipeline = pipeline
        self.name = name or self.device.name
        runs = _DEVICES.get(self.device.name.partition(":")[0], self.device.name)
        self.description = f"{runs} ({self.device.target.name})"
        if isinstance(self.device, CudaDevice):
            self.description += f" on {self.device.gpu}"
        # A program's sets of inputs come one after another, so one entry is enough.
        self.compile = functools.lru_cache(maxsize=1)(self._compile)

    def _compile(self, program: Program) -> Executable:
        return accy.compile(program, self.device, pipeline=self.pipeline)

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Any]:
        return self.compile(program).capture(inputs).outputs


def _guarded(device: Device) -> Device:
    if device.name != "cpu":
        return device
    from oracle.executors.native.guard_zones import GuardedCpu  # which loads LLVM

    return GuardedCpu.of(device)


def isolated(executor: Executor, timeout: float) -> Executor:
    """`executor`, with any machine code that it makes run in another process."""
    if type(executor) is not DeviceExecutor or executor.device.name != "cpu":
        return executor
    from oracle.executors.native.isolated import IsolatedCpu  # which loads LLVM

    device = IsolatedCpu.of(executor.device, timeout)
    return DeviceExecutor(device, pipeline=executor.pipeline, name=executor.name)
