"""Judging an authored kernel: by the sanitizer, the interpreter, and any reference it has."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from accy.ir import AccyError, Array, Kernel, Program, Target, require
from accy.ir.foreign import PtxKernel
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Plan
from accy.runtime.device import Device
from accy.runtime.interp import InterpreterDevice, SanitizedDevice
from fakegpu import EmulatedDevice
from oracle.executors import DeviceExecutor, Executor
from oracle.judge.blame import Suspect, place
from oracle.judge.causes import Model, explain
from oracle.judge.comparison import Comparison, any_failed
from oracle.judge.interpreter import interpret, is_interpreter
from oracle.judge.mismatches import Label, Scene, describe
from oracle.judge.outcomes import (
    AGAINST_INTERPRETER,
    AUTHOR,
    NO_PTX,
    RUNNING,
    TOO_WIDE,
    Fault,
    FaultError,
    Outcome,
    SkipError,
    Trial,
    blaming,
    skipping,
)
from oracle.judge.references import Reference
from oracle.judge.stages import latest, lowered
from oracle.truth import Enclosure
from properties import Launch
from properties.launches import as_arrays, settings_of
from reports.model import Cell, Verdict

_NOT_FIXED = "it has no reference, and some of its bits may differ from one executor to the next"
_NOT_COMPARED = "it has no reference, and a GPU need not give the emulator's bits"
_REJECTED = "the sanitizer rejects the kernel"
# The kinds of error that mean a wrong call, and no fault of the kernel.
_USAGE = ("bad_ptx", "bad_launch", "bad_arity", "format_mismatch", "no_kernel", "limit")
# A target may lack what an author asks of it, and that is nobody's fault.
_LACKS = ("unsupported", "out_of_memory")

# By position, what a buffer holds on the interpreter, and what it may hold elsewhere.
_Results: TypeAlias = Mapping[int, tuple[Array, Enclosure]]


class LaunchJudge:
    def __init__(self, trial: Trial, launch: Launch, executors: Sequence[Executor]) -> None:
        self.trial = trial
        self.launch = launch
        self.what = f"kernel {launch.name}"
        self.arguments = launch.arguments(trial.inputs)
        self.arrays = as_arrays(launch, self.arguments)
        self.reference = Reference(trial, launch, self.arrays)
        self.output_names = [launch.kernel.param_names[position] for position in launch.outputs]
        self.cells: list[set[Cell]] = [set() for _ in launch.outputs]
        self._interpreted: dict[Target, _Results | FaultError] = {}
        devices = [each.device for each in executors if isinstance(each, DeviceExecutor)]
        self._has_emulator = any(isinstance(each, EmulatedDevice) for each in devices)
        self._sanitized = [each.target for each in devices if isinstance(each, SanitizedDevice)]

    def case(self) -> tuple[Kernel | PtxKernel, tuple[Array, ...], dict[str, Any]]:
        return self.launch.kernel, self.arrays, settings_of(self.launch)

    def as_reference(self) -> tuple[Program, list[int]]:
        """A program for what the outputs must be, and the positions of the arguments that it takes.

        With no reference, that is what the interpreter gives.
        """
        program, allowed = self.launch.reference, self.reference.allowed or self._settled()
        if not isinstance(program, Program):
            program = self.reference.giving(allowed)
        return program, self.reference.taken_by(program)

    def _settled(self) -> list[Enclosure]:
        launch = self.launch
        message = f"{launch.name} needs a reference=, since the interpreter does not settle it"
        if not isinstance(launch.kernel, Kernel):
            raise AccyError("bad_reference", message)
        seen = self._interpret(launch.kernel, InterpreterDevice().target)
        allowed = [seen[position][1] for position in launch.outputs]
        is_fixed = all(((x.lo == x.hi) | x.is_nan).all() for x in allowed)
        require(is_fixed, "bad_reference", message)
        return allowed

    def needs_reference(self, fault: Fault) -> bool:
        """Whether the fault would not show without the reference."""
        is_compared = fault.kind == "wrong_value" and self.launch.reference is not None
        return is_compared and AGAINST_INTERPRETER not in fault.detail

    def outcome(self, executor: Executor) -> Outcome:
        if not isinstance(executor, DeviceExecutor):
            raise SkipError("it runs programs, not kernels")
        device, kernel = executor.device, self.launch.kernel
        if isinstance(kernel, PtxKernel):
            return self._foreign(executor)
        interpreted = self._sanitize(device.target)
        if isinstance(interpreted, FaultError):
            raise self._in_kernel(self._rejection(executor, interpreted))
        try:
            if is_interpreter(executor):
                observed = {position: values for position, (values, _) in interpreted.items()}
            else:
                observed = self._run(executor)
            if kernel.math and executor.pipeline is not DEFAULT:
                # Another pipeline may spend the freedoms in another way.
                kernel = _lowered(executor, self.launch).kernel
                with blaming("", self.what):
                    interpreted = self._interpret(kernel, device.target)
            outcome = self._compare(kernel, device.target, observed, interpreted)
        except FaultError as error:
            outcome = Outcome.failed(len(self.output_names), replace(error.fault, what=self.what))
        if not outcome.faults:
            return outcome
        suspects = [Suspect(fault, self.launch) for fault in outcome.faults]
        is_wrong = functools.partial(self._is_wrong, interpreted)
        faults = place(executor, self.launch, suspects, is_wrong, self.trial.guard)
        return replace(outcome, faults=faults)

    def _foreign(self, executor: DeviceExecutor) -> Outcome:
        """There is no kernel IR to interpret, so the emulator is the sanitizer."""
        device = executor.device
        if device.backend.language != "ptx":
            raise SkipError(NO_PTX)
        is_emulated = isinstance(device, SanitizedDevice)
        if not is_emulated:
            try:
                with suppress(SkipError):
                    self._run_text(EmulatedDevice(device.target), executor.name)
            except FaultError:
                if self._has_emulator:
                    raise SkipError(_REJECTED) from None
                raise
        observed = self._run_text(device, executor.name)
        verdict = Verdict.PASSED if is_emulated else Verdict.INCONCLUSIVE
        outcome = self._against_reference(observed, dict.fromkeys(observed, verdict), [])
        return outcome if self.reference.allowed else replace(outcome, reason=_NOT_COMPARED)

    def _run_text(self, device: Device, name: str) -> dict[int, Array]:
        launch = self.launch
        try:
            with self.trial.guard(name, RUNNING), blaming(AUTHOR, self.what), skipping(*_LACKS):
                return dict(zip(launch.outputs, launch.run(device, self.trial.inputs), strict=True))
        except FaultError as error:
            if isinstance(cause := error.__cause__, AccyError) and cause.kind in _USAGE:
                raise cause from None
            raise self._in_kernel(error.fault) from None

    def _in_kernel(self, fault: Fault) -> FaultError:
        return FaultError(replace(fault, what=self.what, site=f"{fault.cause} in {self.what}"))

    def _is_wrong(self, interpreted: _Results, plan: Program | Plan) -> bool:
        assert isinstance(plan, Plan)
        (step,) = plan.launches
        if self.launch.math and not step.expanded:
            return False
        seen = self._interpret(latest(step), plan.target)
        return any_failed([Comparison(interpreted[at][1], x) for at, (x, _) in seen.items()])

    def _interpret(self, kernel: Kernel, target: Target) -> _Results:
        launch = self.launch
        return interpret(
            kernel,
            target,
            grid=launch.grid,
            block=launch.block,
            args=self.arguments,
            shared_bytes=launch.shared_bytes,
        )

    def _sanitize(self, target: Target) -> _Results | FaultError:
        assert isinstance(self.launch.kernel, Kernel)
        if target not in self._interpreted:
            try:
                with blaming(AUTHOR, self.what), skipping(*_LACKS):
                    self._interpreted[target] = self._interpret(self.launch.kernel, target)
            except FaultError as error:
                self._interpreted[target] = error
        return self._interpreted[target]

    def _rejection(self, executor: DeviceExecutor, error: FaultError) -> Fault:
        """A kernel that the interpreter rejects could corrupt a native device, or never end."""
        if not isinstance(executor.device, SanitizedDevice):
            if any(isinstance(self._sanitize(each), FaultError) for each in self._sanitized):
                raise SkipError(_REJECTED)
        elif type(executor.device) is not InterpreterDevice:
            try:
                self._run(executor)
            except FaultError as own:
                return replace(own.fault, stage=AUTHOR)
        return error.fault

    def _run(self, executor: DeviceExecutor) -> dict[int, Array]:
        launch, device = self.launch, executor.device
        args = launch.arguments(self.trial.inputs)
        with self.trial.guard(executor.name, RUNNING), blaming("", self.what):
            with skipping(*_LACKS):
                code = _lowered(executor, launch).lowered
            assert code is not None
            device.run(
                code,
                grid=launch.grid,
                block=launch.block,
                args=args,
                shared_bytes=launch.shared_bytes,
            )
        return {position: arg for position, arg in enumerate(args) if isinstance(arg, np.ndarray)}

    def _compare(
        self, kernel: Kernel, target: Target, observed: dict[int, Array], interpreted: _Results
    ) -> Outcome:
        """Every buffer must be the interpreter's, and the outputs what the reference says."""

        def predict(position: int, variant: Kernel) -> Enclosure:
            return self._interpret(variant, target)[position][1]

        faults: list[Fault] = []
        verdicts = {}
        for position, (_, allowed) in interpreted.items():
            twin = Comparison(allowed, observed[position], self.arguments[position])
            verdicts[position] = twin.verdict
            if twin.failed and not faults:
                model = Model(kernel, functools.partial(predict, position))
                faults.append(self._fault(twin, position, model, AGAINST_INTERPRETER))
        return self._against_reference(observed, verdicts, faults)

    def _against_reference(
        self, observed: dict[int, Array], verdicts: dict[int, Verdict], faults: list[Fault]
    ) -> Outcome:
        for position, allowed in zip(self.launch.outputs, self.reference.allowed, strict=False):
            truth = Comparison(allowed, observed[position], self.arguments[position])
            if verdicts[position] is not Verdict.FAILED:
                verdicts[position] = truth.verdict
                if truth.failed and not faults:
                    fault = self._fault(truth, position, self.reference.model(position))
                    faults.append(replace(fault, stage=AUTHOR, site=f"wrong value in {self.what}"))
        reason = TOO_WIDE if self.reference.allowed else _NOT_FIXED
        named = {self.launch.kernel.param_names[at]: x for at, x in observed.items()}
        return Outcome([verdicts[at] for at in self.launch.outputs], faults, reason, outputs=named)

    def _fault(
        self, wrong: Comparison, position: int, model: Model | None, remark: str = ""
    ) -> Fault:
        launch, arrays = self.launch, self.arrays
        labels = list(map(Label, launch.kernel.param_names, (x.shape for x in arrays)))
        reference = launch.reference
        taken = self.reference.taken_by(reference) if isinstance(reference, Program) else []
        read = [at for at in range(len(arrays)) if at in taken or at not in launch.outputs]
        read = read or [position]
        inputs, input_labels = [arrays[each] for each in read], [labels[each] for each in read]
        scene = Scene(self.what, None, inputs, input_labels, labels)
        return describe(wrong, scene, position, explain(wrong, model), remark)


_lowered = functools.lru_cache(maxsize=8)(lowered)
