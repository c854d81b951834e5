"""Judging a program: against the truth, against the interpreter, and kernel by kernel.

The fourth check, on exact inputs, is the first one given small integers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from accy.ir import Array, Port, Program, Target, Type, as_format
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Plan, Slot
from accy.runtime.executable import POISON, Capture, Executable, Record
from accy.runtime.interp import InterpreterDevice
from accy.tensor import dlpack
from oracle.executors import DeviceExecutor, Executor
from oracle.judge.interpreter import interpret
from oracle.judge.mismatches import Comparison, Label, Scene
from oracle.judge.outcomes import (
    AGAINST_INTERPRETER,
    RUNNING,
    TOO_WIDE,
    Fault,
    FaultError,
    Outcome,
    Trial,
    back_end,
    blaming,
)
from oracle.judge.provenance import cell, cone
from oracle.judge.stages import first_wrong, unlowered
from oracle.truth import Enclosure, evaluate
from oracle.truth.enclosure import bits_of, is_nan
from reports.model import Cell, Verdict


class ProgramJudge:
    """Executors often get the same kernel and inputs, so what is worked out for one is kept."""

    def __init__(self, trial: Trial, program: Program) -> None:
        self.trial = trial
        self.program = program
        self.output_names = [port.name for port in program.outputs]
        self.scene = Scene(
            "the program",
            program,
            trial.inputs,
            [Label(port.name, port.shape) for port in program.inputs],
            [Label(port.name, port.shape) for port in program.outputs],
        )
        self._truths: dict[Hashable, list[Enclosure]] = {}
        self._interpreted: dict[Hashable, list[Array]] = {}
        self._allowed: dict[Hashable, list[Enclosure]] = {}

    def cells(self) -> list[set[Cell]]:
        return [
            {cell(op) for op in cone(self.program, output)}
            for output in range(len(self.output_names))
        ]

    def case(self) -> tuple[Program, tuple[Array, ...], dict[str, Any]]:
        granted = {"allow": sorted(self.trial.allow), "ulps": dict(self.trial.ulps)}
        return self.program, self.trial.inputs, {key: v for key, v in granted.items() if v}

    def outcome(self, executor: Executor) -> Outcome:
        truth = self._truth(executor, self.program, self.trial.inputs)
        if isinstance(executor, DeviceExecutor):
            return self._on_device(executor, truth)
        with self.trial.guard(executor.name, RUNNING), blaming(executor.name, self.scene.what):
            returned = executor.run(self.program, self.trial.inputs)
            outputs = [_as_array(x) for x, _ in zip(returned, truth, strict=True)]
        self._require_types(executor, outputs)
        whole = list(map(Comparison, truth, outputs))
        return Outcome(
            [each.verdict for each in whole], _faults(whole, self.scene, executor.name), TOO_WIDE
        )

    def _on_device(self, executor: DeviceExecutor, truth: list[Enclosure]) -> Outcome:
        executable = None
        try:
            with self.trial.guard(executor.name, RUNNING), blaming("", "running"):
                executable = executor.compile(self.program)
                capture = executable.capture(self.trial.inputs)
            outcome = self._checked(executor, truth, executable, capture)
        except FaultError as error:
            outcome = Outcome([Verdict.FAILED] * len(truth), [error.fault])
            capture = None
        if not outcome.faults:
            return outcome
        is_whole = all(fault.stage == "whole" for fault in outcome.faults)

        def is_wrong(value: Program | Plan) -> bool:
            if isinstance(value, Program):
                if not (is_whole and capture):
                    return False
                allowed = self._truth(executor, value, self.trial.inputs)
                return not any(each.failed for each in _comparisons(allowed, capture.outputs))
            device = InterpreterDevice(executor.device.target)
            seen = Executable(self.program, unlowered(value), device).capture(self.trial.inputs)
            found = _comparisons(truth, seen.outputs)
            for record in seen.launches:
                found += self._against_graph(executor, record)
            return any(each.failed for each in found)

        stage = first_wrong(executor, self.program, is_wrong, self.trial.guard)
        return replace(outcome, faults=[replace(each, stage=stage) for each in outcome.faults])

    def _checked(
        self,
        executor: DeviceExecutor,
        truth: list[Enclosure],
        executable: Executable,
        capture: Capture,
    ) -> Outcome:
        whole = _comparisons(truth, capture.outputs)
        verdicts = [each.verdict for each in whole]
        # A lone kernel has just been judged on the inputs that it received.
        is_judged = len(capture.launches) == 1 and set(verdicts) <= {Verdict.PASSED}
        faults: list[Fault] = []
        doubtful = []
        for record in capture.launches:
            own = [] if is_judged else self._against_graph(executor, record)
            twin = self._against_interpreter(executor, record)
            if any(each.verdict is not Verdict.PASSED for each in own):
                doubtful.append(f"{TOO_WIDE} of a {record.launch.schedule} kernel")
            if any(each.failed for each in (*own, *twin)):
                found = self._kernel_faults(executor, executable.plan, capture, record, own, twin)
                faults += [fault for fault, _ in found]
                for _, output in found:
                    for position in range(len(verdicts)) if output is None else [output]:
                        verdicts[position] = Verdict.FAILED
        if capture.launches and not doubtful:
            verdicts = [v if v is Verdict.FAILED else Verdict.PASSED for v in verdicts]
        faults = faults or _faults(whole, self.scene, "whole")
        return Outcome(verdicts, faults, next(iter(doubtful), TOO_WIDE))

    def _truth(
        self, executor: Executor, graph: Program, inputs: Sequence[Array]
    ) -> list[Enclosure]:
        allow = self.program.math | self.trial.allow | executor.freedoms
        ulps = {**self.trial.ulps, **executor.ulps}
        what = None if graph is self.program else (graph, _digest(inputs))
        key = what, allow, tuple(ulps.items())
        if key not in self._truths:
            self._truths[key] = evaluate(graph, inputs, allow=allow, ulps=ulps)
        return self._truths[key]

    def _against_graph(self, executor: Executor, record: Record) -> list[Comparison]:
        truth = self._truth(executor, record.launch.graph, record.inputs)
        return _comparisons(truth, record.outputs)

    def _against_interpreter(self, executor: DeviceExecutor, record: Record) -> list[Comparison]:
        """Nothing, where the record is the interpreter's or plainly the same as it."""
        launch, target = record.launch, executor.device.target
        key = (
            launch.kernel,
            target,
            launch.grid,
            launch.block,
            launch.scalars,
            _digest(record.inputs),
        )
        if type(executor.device) is InterpreterDevice and executor.pipeline is DEFAULT:
            self._interpreted[key] = record.outputs
        if key in self._interpreted and all(map(_same, self._interpreted[key], record.outputs)):
            return []
        if key not in self._allowed:
            with blaming("schedule", "running"):
                self._interpreted[key], self._allowed[key] = _interpret(record, target)
            return self._against_interpreter(executor, record)
        return _comparisons(self._allowed[key], record.outputs)

    def _kernel_faults(
        self,
        executor: DeviceExecutor,
        plan: Plan,
        capture: Capture,
        record: Record,
        own: Sequence[Comparison],
        twin: Sequence[Comparison],
    ) -> list[tuple[Fault, int | None]]:
        """Each wrong output's fault, and which of the program's outputs it is, if any."""
        launch, graph = record.launch, record.launch.graph
        inputs = _positions(launch.reads, record.inputs, plan.inputs, self.trial.inputs)
        outputs = _positions(launch.writes, record.outputs, plan.outputs, capture.outputs)
        scene = Scene(
            f"a {launch.schedule} kernel",
            graph,
            record.inputs,
            _labels(launch.name, graph.inputs, inputs, self.scene.input_labels),
            _labels(launch.name, graph.outputs, outputs, self.scene.output_labels),
        )
        own = own or self._against_graph(executor, record)
        faults = []
        for position, truth in enumerate(own):
            if twin and twin[position].failed:
                stage = back_end(executor.device.backend.language)
                shown, detail = (
                    (truth, "") if truth.failed else (twin[position], AGAINST_INTERPRETER)
                )
                faults.append((shown.fault(scene, position, stage, detail), outputs[position]))
            elif truth.failed:
                faults.append((truth.fault(scene, position, "kernel"), outputs[position]))
        return faults

    def _require_types(self, executor: Executor, outputs: Sequence[Array]) -> None:
        for port, x in zip(self.program.outputs, outputs, strict=True):
            if (x.dtype, x.shape) != (port.format.dtype, port.shape):
                cause = "wrong shape" if x.dtype == port.format.dtype else "wrong format"
                detail = f"The result is {x.dtype}{list(x.shape)}, but must be {port}."
                raise FaultError(Fault("wrong_type", executor.name, cause, self.scene.what, detail))


def _as_array(x: Any) -> Array:
    is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)
    return dlpack.view(x) if is_foreign else np.asarray(x)


def _comparisons(expected: Sequence[Enclosure], outputs: Sequence[Array]) -> list[Comparison]:
    return [
        Comparison(each, x, np.full(x.itemsize, POISON, np.uint8).view(x.dtype).reshape(()))
        for each, x in zip(expected, outputs, strict=True)
    ]


def _faults(comparisons: Sequence[Comparison], scene: Scene, stage: str) -> list[Fault]:
    return [each.fault(scene, i, stage) for i, each in enumerate(comparisons) if each.failed]


def _digest(arrays: Sequence[Array]) -> bytes:
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).digest()


def _same(a: Array, b: Array) -> bool:
    """Equal, but for NaNs' bits. Where a NaN was only moved, the reference holds it to them."""
    if a.tobytes() == b.tobytes():
        return True
    return bool(((bits_of(a) == bits_of(b)) | (is_nan(a) & is_nan(b))).all())


def _interpret(record: Record, target: Target) -> tuple[list[Array], list[Enclosure]]:
    launch = record.launch
    outputs: list[Array | Type] = [Type(as_format(x.dtype), x.shape) for x in record.outputs]
    if launch.updates:
        outputs[0] = record.inputs[0].reshape(outputs[0].shape)
    workspace = [np.zeros(slot.count, slot.format.dtype) for slot in launch.workspace]
    args = [*record.inputs, *outputs, *workspace, *launch.scalars]
    results = interpret(launch.kernel, target, grid=launch.grid, block=launch.block, args=args)
    written = [results[len(record.inputs) + position] for position in range(len(outputs))]
    return [values for values, _ in written], [allowed for _, allowed in written]


def _positions(
    slots: Sequence[Slot], held: Sequence[Array], ports: Sequence[Slot], ends: Sequence[Array]
) -> list[int | None]:
    """Which port each slot is. A port's buffer may serve for other values too, hence the bytes."""
    return [
        ports.index(slot)
        if slot in ports and x.tobytes() == ends[ports.index(slot)].tobytes()
        else None
        for slot, x in zip(slots, held, strict=True)
    ]


def _labels(
    kernel: str, ports: Sequence[Port], positions: Sequence[int | None], known: Sequence[Label]
) -> list[Label]:
    return [
        Label(f"{kernel}.{port.name}", port.shape) if position is None else known[position]
        for port, position in zip(ports, positions, strict=True)
    ]
