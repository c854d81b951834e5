"""Tile kernels on a GPU: the cubin that NVIDIA's assembler makes, against our own lowering."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from accy.ir import AccyError, Array
from accy.runtime.cuda import CudaDevice
from accy.tile import assembler, is_tile
from oracle.executors import Panel
from oracle.judge.outcomes import RUNNING, Fault, FaultError, Guard, SkipError, blaming
from oracle.qualify.comparison import gpus
from oracle.truth.enclosure import is_nan
from oracle.units import Probe
from properties import Launch
from properties.cases import Case
from properties.kernels import repeatable_tile_cases
from reports import Finding, Report
from reports.findings import Cause
from reports.model import Verdict

GROUP = "tile cubins"
_STAGE = "tileiras against our lowering"


@dataclass(frozen=True)
class CubinsUnit:
    seed: int
    count: int = 16

    def __str__(self) -> str:
        return f"{GROUP}, seed {self.seed}"

    def trials(self) -> Iterator[Probe]:
        cases = itertools.islice(repeatable_tile_cases(self.seed), self.count)
        return (functools.partial(self._probe, case) for case in cases)

    def _probe(self, case: Case, panel: Panel, guard: Guard) -> Report:
        report, launch, inputs = Report(executor_names=panel.names), case.function, case.inputs[0]
        assert isinstance(launch, Launch)
        for gpu in gpus(panel):
            assert isinstance(gpu.device, CudaDevice)
            verdict = Verdict.PASSED
            try:
                with guard(gpu.name, RUNNING), blaming(_STAGE, launch.name):
                    _compare(launch, gpu.device, inputs.arrays)
            except FaultError as error:
                verdict, names = Verdict.FAILED, ("grid", "block", "shared_bytes", "outputs")
                finding = Finding(
                    **vars(error.fault),
                    executor=gpu.name,
                    program=launch.kernel,
                    inputs=tuple(map(np.asarray, launch.arguments(inputs.arrays))),
                    origin=str(self),
                    settings={name: getattr(launch, name) for name in names},
                )
                report.add_findings([finding])
            except SkipError as error:
                verdict = Verdict.SKIPPED
                report.reasons[gpu.name, f"{verdict}: {error}"] += 1
            report.cases[GROUP, gpu.name, verdict] += 1
        return report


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
        theirs, bits = args[position], f"u{ours.itemsize}"
        differs = (ours.view(bits) != theirs.view(bits)) & ~(is_nan(ours) & is_nan(theirs))
        if differs.any():
            at = int(differs.argmax())
            detail = (
                f"{kernel.param_names[position]}[{at}] is {theirs.flat[at]} from the cubin, "
                f"and {ours.flat[at]} from our lowering."
            )
            raise FaultError(Fault("wrong_value", _STAGE, Cause.UNKNOWN.value, kernel.name, detail))
