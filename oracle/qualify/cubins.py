"""Tile kernels on a GPU: compare the cubin from NVIDIA's assembler with our own lowering."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from accy.ir import AccyError, Array
from accy.runtime.cuda import CudaDevice
from accy.tile import assembler
from accy.tile.definition import is_tile
from oracle.executors.device import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.judge.outcomes import RUNNING, Fault, FaultError, Guard, SkipError, blaming
from oracle.qualify.comparison import on_each_gpu
from oracle.running.units import Probe
from oracle.truth.enclosure import are_alike
from properties import Launch
from properties.cases import Case
from properties.kernels import repeatable_tile_cases
from properties.launches import as_arrays, settings_of
from reports import Finding
from reports.findings import Cause

GROUP = "tile cubins"
_STAGE = "tileiras against our lowering"


@dataclass(frozen=True)
class CubinsUnit:
    seed: int
    count: int = 16

    def __str__(self) -> str:
        return f"{GROUP}, seed {self.seed}"

    def trials(self) -> Iterator[Probe]:
        for case in itertools.islice(repeatable_tile_cases(self.seed), self.count):
            yield functools.partial(on_each_gpu, GROUP, functools.partial(self._check, case))

    def _check(self, case: Case, gpu: DeviceExecutor, panel: Panel, guard: Guard) -> Finding | None:
        launch, inputs = case.function, case.inputs[0].arrays
        assert isinstance(launch, Launch)
        assert isinstance(gpu.device, CudaDevice)
        try:
            with guard(gpu.name, RUNNING), blaming(_STAGE, launch.name):
                _compare(launch, gpu.device, inputs)
        except FaultError as error:
            return Finding(
                **vars(error.fault),
                executor=gpu.name,
                program=launch.kernel,
                inputs=as_arrays(launch, launch.arguments(inputs)),
                origin=str(self),
                # A case does not hold the cubin, so a replay must not be taken for a pass.
                settings={**settings_of(launch), "has_outside_reference": True},
            )
        return None


def _compare(launch: Launch, gpu: CudaDevice, inputs: Sequence[Array]) -> None:
    kernel, args = launch.kernel, launch.arguments(inputs)
    assert is_tile(kernel)
    try:
        module = gpu.load_binary(assembler.assemble(kernel, gpu.gpu.sm), kernel.name)
    except AccyError as error:
        if error.kind != "unsupported":
            raise
        raise SkipError(error.message.splitlines()[-1]) from None
    passed = assembler.cubin_arguments(kernel, args)
    gpu.run(module, grid=launch.grid, block=assembler.CUBIN_BLOCK, args=passed)
    for position, ours in zip(launch.outputs, launch.run(gpu, inputs), strict=True):
        theirs = args[position]
        if (differs := ~are_alike(ours, theirs)).any():
            at = int(differs.argmax())
            detail = (
                f"{kernel.param_names[position]}[{at}] is {theirs.flat[at]} from the cubin, "
                f"and {ours.flat[at]} from our lowering."
            )
            raise FaultError(Fault("wrong_value", _STAGE, Cause.UNKNOWN.value, kernel.name, detail))
