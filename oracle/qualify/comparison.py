"""Compare the emulator with a GPU, one instruction form at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import accy
from accy.ir import WARP, Array, Program
from accy.runtime.device import Device
from fakegpu import EmulatedDevice
from oracle.executors.device import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.judge.outcomes import RUNNING, Fault, FaultError, Guard, SkipError, blaming
from oracle.qualify.answers import KEPT_LANES
from oracle.qualify.form import Form
from oracle.qualify.forms import all_forms, element_format, elements, operands_for
from oracle.qualify.tolerance import differences, is_decidable
from oracle.running.units import Probe
from oracle.running.worker import is_gpu
from reports import Finding, Report
from reports.evidence import Element, Mismatch, Operand
from reports.findings import Cause
from reports.model import Verdict

GROUP = "instruction forms"
_STAGE = "emulator against GPU"
_FORMS_PER_UNIT = 64


@dataclass(frozen=True)
class FormsUnit:
    """Each answer of the first GPU is left in the folder `answers`, as OPCODE.npy."""

    opcodes: tuple[str, ...]
    seed: int
    answers: Path | None

    def __str__(self) -> str:
        return f"{GROUP} from {self.opcodes[0]}, seed {self.seed}"

    def trials(self) -> Iterator[Probe]:
        for form in map(all_forms().__getitem__, self.opcodes):
            yield functools.partial(on_each_gpu, GROUP, functools.partial(self._compare, form))

    def _compare(
        self, form: Form, gpu: DeviceExecutor, panel: Panel, guard: Guard
    ) -> Finding | None:
        operands = operands_for(form, self.seed)
        try:
            with guard(gpu.name, RUNNING), blaming(_STAGE, form.opcode):
                observed = _answer(form, gpu.device, operands)
            if self.answers and gpu is gpus(panel)[0]:
                np.save(self.answers / f"{form.opcode}.npy", observed[:KEPT_LANES])
            with blaming(_STAGE, form.opcode):
                emulated = form.run(EmulatedDevice(gpu.device.target), operands)
        except FaultError as error:
            return self._finding(form, gpu, error.fault, operands)
        if not (found := _disagreement(form, operands, emulated, observed)):
            return None
        fault, lanes = found
        finding = self._finding(form, gpu, fault, operands[lanes])
        return replace(finding, reference=_constant(operands[lanes], emulated[lanes]))

    def _finding(self, form: Form, gpu: DeviceExecutor, fault: Fault, operands: Array) -> Finding:
        target, out = gpu.device.target, np.zeros((len(operands), len(form.results)), np.uint64)
        shape = {**form.shape(len(out)), "shared_bytes": 0}
        return Finding(
            **vars(replace(fault, stage=_STAGE, what=form.opcode, site=form.opcode)),
            executor=gpu.name,
            program=form.kernel(target),
            inputs=(out, operands),
            origin=f"{GROUP}, seed {self.seed}",
            settings={"target": target.name, **shape, "outputs": (0,)},
        )


def gpus(panel: Panel) -> list[DeviceExecutor]:
    return [x for x in panel.executors if isinstance(x, DeviceExecutor) and is_gpu(x.name)]


def on_each_gpu(
    group: str,
    check: Callable[[DeviceExecutor, Panel, Guard], Finding | None],
    panel: Panel,
    guard: Guard,
) -> Report:
    """One case of `group` for each GPU, which passes unless `check` finds something or skips it."""
    report = Report(executor_names=panel.names)
    for gpu in gpus(panel):
        verdict = Verdict.PASSED
        try:
            if finding := check(gpu, panel, guard):
                verdict = Verdict.FAILED
                report.add_findings([finding])
        except SkipError as error:
            verdict = Verdict.SKIPPED
            report.reasons[gpu.name, f"{verdict}: {error}"] += 1
        report.cases[group, gpu.name, verdict] += 1
    return report


def form_units(seed: int, answers: Path | None) -> list[FormsUnit]:
    """Each has some of every instruction, so a run that is cut short has sampled them all."""
    opcodes = list(all_forms())
    count = -(-len(opcodes) // _FORMS_PER_UNIT)
    return [FormsUnit(tuple(opcodes[i::count]), seed, answers) for i in range(count)]


def saved_answers(folder: Path, seed: int) -> dict[str, tuple[Array, Array]]:
    """What units left there, with the operands. A worker that was stopped may leave half a file."""
    answers = {}
    for path in folder.iterdir():
        try:
            answers[path.stem] = operands_for(all_forms()[path.stem], seed), np.load(path)
        except (ValueError, EOFError):
            continue
    return answers


def _answer(form: Form, gpu: Device, operands: Array) -> Array:
    if not is_decidable(form):
        raise SkipError("the ISA gives no bound for the approximation")
    if not form.exists_on(gpu.target):
        raise SkipError(f"{gpu.target.name} has no such form")
    return form.run(gpu, operands)


def _disagreement(
    form: Form, operands: Array, emulated: Array, observed: Array
) -> tuple[Fault, Array] | None:
    """The first disagreement, with a warp's worth of lanes that show it."""
    differs = differences(form, operands, emulated, observed)
    if not differs.any():
        return None
    lane, result = map(int, np.argwhere(differs)[0])
    expected = _element(form.results[result], emulated[lane, result])
    mismatch = Mismatch(
        output=f"result {result}",
        index=(),
        operands=tuple(
            Operand(f"operand {i}", (), _element(type, operands[lane, i]), form.spans_warp)
            for i, type in enumerate(form.operands)
        ),
        expected=(expected, expected),
        may_be_nan=False,
        observed=_element(form.results[result], observed[lane, result]),
        ulps=None,
        count=int(differs.sum()),
        total=differs.size,
    )
    detail = (
        "The expected value is the emulator's. A GPU may depart from the PTX ISA's text, so "
        "change the emulator to follow the GPU, unless another GPU or driver gives other bits."
    )
    fault = Fault("wrong_value", _STAGE, Cause.UNKNOWN.value, form.opcode, detail, mismatch)
    first = lane - lane % WARP
    return fault, first + np.arange(WARP) if form.spans_warp else np.full(WARP, lane)


def _constant(operands: Array, results: Array) -> Program:
    """A reference for a case, without which its replay could not fail."""
    spec = accy.spec(accy.u64, lane=WARP, operand=operands.shape[1])
    return accy.trace(lambda x: accy.constant(results, "lane", "result"), spec)


def _element(type: str, bits: np.uint64) -> Element:
    """A pair is shown as its bits."""
    numbers = elements(type, np.array([bits]))[0]
    if len(numbers) == 1:
        return Element.at(numbers, (0,))
    return Element(element_format(f"b{8 * numbers.nbytes}"), int(bits))
