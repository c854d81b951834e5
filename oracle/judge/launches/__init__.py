"""Judging an authored kernel: by the sanitizer, the interpreter, and any reference it has."""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Kernel, Program, Target, require
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Plan
from accy.ptx_kernel import PtxKernel
from accy.runtime.device import Device
from accy.runtime.interp import InterpreterDevice, SanitizedDevice
from fakegpu import EmulatedDevice
from oracle.executors.device import DeviceExecutor
from oracle.executors.interface import Executor
from oracle.judge.comparison import Comparison, any_failed
from oracle.judge.diagnosis.blame import Suspect, place
from oracle.judge.diagnosis.causes import Model, explain
from oracle.judge.diagnosis.mismatches import Label, Scene, describe
from oracle.judge.diagnosis.stages import latest, lowered
from oracle.judge.interpreter import interpret, is_interpreter
from oracle.judge.launches import effects
from oracle.judge.launches.kernel_faults import KernelFaults, Results, Run
from oracle.judge.launches.references import Reference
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
from oracle.judge.tolerance import Tolerance
from oracle.truth import Enclosure
from properties import Launch
from properties.launches import as_arrays, settings_of
from reports.findings import Cause
from reports.model import REJECTED, Cell, Verdict
from reports.settings import Standard

_NOT_FIXED = "it has no reference, and some of its bits may differ from one executor to the next"
_NOT_COMPARED = "it has no reference, and a GPU need not give the emulator's bits"
_MAY_FOLLOW = "The sanitizer also rejects this launch, which may be the reason."
_OVERWRITTEN = (
    "It changes {0}, which is not among its outputs. "
    "If it is meant to, add {1} to outputs=, or to scratch= if the values do not matter."
)
_NEVER_WRITTEN = "It does not write to {}, on these inputs or on any that were generated."
# A target may lack what an author asks of it, and that is nobody's fault.
_LACKS = ("unsupported", "out_of_memory")


class LaunchJudge:
    def __init__(self, trial: Trial, launch: Launch, executors: Sequence[Executor]) -> None:
        self.trial = trial
        self.launch = launch
        self.what = f"kernel {launch.name}"
        self.faults = KernelFaults(trial, launch, self.what)
        self.arguments = launch.arguments(trial.inputs)
        self.arrays = as_arrays(launch, self.arguments)
        self.reference = Reference(trial, launch, self.arrays)
        self.output_names = [launch.kernel.param_names[position] for position in launch.outputs]
        self.cells: list[set[Cell]] = [set() for _ in launch.outputs]
        self._interpreted: dict[Target, Run] = {}
        devices = [each.device for each in executors if isinstance(each, DeviceExecutor)]
        self._has_emulator = any(isinstance(each, EmulatedDevice) for each in devices)
        self._sanitized = [each.target for each in devices if isinstance(each, SanitizedDevice)]

    def case(self) -> tuple[Kernel | PtxKernel, tuple[Array, ...], dict[str, Any]]:
        return self.launch.kernel, self.arrays, settings_of(self.launch) | self.trial.settings()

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
        is_compared &= fault.cause not in (Cause.OVERWRITTEN, Cause.NEVER_WRITTEN)
        return is_compared and AGAINST_INTERPRETER not in fault.detail

    def outcome(self, executor: Executor) -> Outcome:
        if not isinstance(executor, DeviceExecutor):
            raise SkipError("it runs programs, not kernels")
        kernel = self.launch.kernel
        if isinstance(kernel, PtxKernel):
            outcome = self._foreign(executor)
        elif (run := self._sanitize(executor.device.target)).faults:
            outcome = self._rejected(executor, run)
        else:
            outcome = self._accepted(executor, kernel, run.interpreted)
        return self._with_effects(executor, outcome) if self.trial.is_users else outcome

    def _accepted(self, executor: DeviceExecutor, kernel: Kernel, interpreted: Results) -> Outcome:
        """For a kernel in which the sanitizer finds nothing."""
        device = executor.device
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
            emulated = Run()
            with suppress(SkipError):
                emulated = self._run_text(EmulatedDevice(device.target), executor.name)
            if emulated.faults:
                if self._has_emulator:
                    raise SkipError(REJECTED)
                return self._behind_faults(emulated, device.target)
        run = self._run_text(device, executor.name)
        if run.faults:
            return self._behind_faults(run, device.target)
        verdict = Verdict.PASSED if is_emulated else Verdict.INCONCLUSIVE
        verdicts = dict.fromkeys(run.observed, verdict)
        outcome = self._against_reference(run.observed, verdicts, [], device.target)
        outcome = replace(outcome, benign=run.benign)
        return replace(outcome, reason=_NOT_COMPARED) if self.launch.reference is None else outcome

    def _run_text(self, device: Device, name: str) -> Run:
        run = Run()
        with (
            self.faults.stopping(run),
            self.trial.guard(name, RUNNING),
            blaming(AUTHOR, self.what),
            skipping(*_LACKS),
            self.faults.collecting(run, device),
        ):
            run.observed = self.launch.buffers_after(device, self.trial.inputs)
        return run

    def _behind_faults(self, run: Run, target: Target) -> Outcome:
        """The sanitizer's faults, and any wrong values, which accepting those must not hide."""
        outcome = Outcome.failed(len(self.output_names))
        if run.observed and self.trial.is_users:
            verdicts = dict.fromkeys(run.observed, Verdict.PASSED)
            found = self._against_reference(run.observed, verdicts, [], target, _MAY_FOLLOW)
            is_statistical = found.is_statistical and bool(found.faults)
            outcome = replace(found, verdicts=outcome.verdicts, is_statistical=is_statistical)
        return replace(outcome, faults=[*run.faults, *outcome.faults], benign=run.benign)

    def _with_effects(self, executor: DeviceExecutor, outcome: Outcome) -> Outcome:
        """A launch must write its outputs, and leave the other buffers as they were."""
        launch, names = self.launch, self.launch.kernel.param_names
        if not outcome.outputs or any(fault.stage != AUTHOR for fault in outcome.faults):
            return outcome
        after = {
            at: outcome.outputs[name] for at, name in enumerate(names) if name in outcome.outputs
        }
        after = launch.without_writes_to_outputs(self.arrays, after)
        kept = [at for at, x in after.items() if x.tobytes() == self.arrays[at].tobytes()]
        faults = []
        for position in sorted(after.keys() - {*kept, *launch.outputs, *launch.scratch}):
            wrong = Comparison(Enclosure.of(self.arrays[position]), after[position])
            remark = _OVERWRITTEN.format(names[position], position)
            fault = replace(self._fault(wrong, position, None), cause=Cause.OVERWRITTEN.value)
            faults.append(
                self.faults.in_buffer(replace(fault, detail=remark), fault.cause, position)
            )
        if self.trial.must_decide or self.trial.must_write:
            wrong_already = {fault.mismatch.output for fault in outcome.faults if fault.mismatch}
            for position in self._never_written(executor, kept, wrong_already):
                name = names[position] if launch.lists_outputs else "any buffer"
                cause = Cause.NEVER_WRITTEN.value
                fault = Fault("wrong_value", AUTHOR, cause, self.what, _NEVER_WRITTEN.format(name))
                faults.append(self.faults.in_buffer(fault, cause, position))
        if not faults:
            return outcome
        verdicts = [Verdict.FAILED] * len(launch.outputs)
        return replace(outcome, verdicts=verdicts, faults=[*outcome.faults, *faults])

    def _never_written(
        self, executor: DeviceExecutor, kept: Sequence[int], wrong_already: Set[str]
    ) -> list[int]:
        """If the launch lists no outputs, its inputs are among them, and one write is enough."""
        launch, device = (
            self.launch,
            _sanitizer(isinstance(self.launch.kernel, PtxKernel), executor.device.target),
        )
        outputs = [at for at in launch.outputs if self.arrays[at].size]

        def is_idle(position: int) -> bool:
            if launch.kernel.param_names[position] in wrong_already:
                return False
            with self.trial.guard(executor.name, "probing"):
                return effects.is_never_written(self.trial, launch, position, device)

        if launch.lists_outputs:
            return [at for at in outputs if at in kept and is_idle(at)]
        return outputs[:1] if set(outputs) <= set(kept) and all(map(is_idle, outputs)) else []

    def _is_wrong(self, interpreted: Results, plan: Program | Plan) -> bool:
        assert isinstance(plan, Plan)
        (step,) = plan.launches
        if self.launch.math and not step.expanded:
            return False
        seen = self._interpret(latest(step), plan.target)
        return any_failed([Comparison(interpreted[at][1], x) for at, (x, _) in seen.items()])

    def _interpret(self, kernel: Kernel, target: Target, **options: Any) -> Results:
        launch = self.launch
        return interpret(
            kernel,
            target,
            grid=launch.grid,
            block=launch.block,
            args=self.arguments,
            shared_bytes=launch.shared_bytes,
            **options,
        )

    def _sanitize(self, target: Target) -> Run:
        assert isinstance(self.launch.kernel, Kernel)
        if target not in self._interpreted:
            run = Run()
            with self.faults.stopping(run), blaming(AUTHOR, self.what), skipping(*_LACKS):
                watch = functools.partial(self.faults.collecting, run)
                run.interpreted = self._interpret(self.launch.kernel, target, watch=watch)
                run.observed = {at: values for at, (values, _) in run.interpreted.items()}
            self._interpreted[target] = run
        return self._interpreted[target]

    def _rejected(self, executor: DeviceExecutor, run: Run) -> Outcome:
        """A kernel that the interpreter rejects could corrupt a native device, or never end."""
        device = executor.device
        if not isinstance(device, SanitizedDevice):
            if any(self._sanitize(each).faults for each in self._sanitized):
                raise SkipError(REJECTED)
        elif type(device) is not InterpreterDevice:
            own = Run()
            with self.faults.stopping(own), self.faults.collecting(own, device):
                own.observed = self._run(executor)
            run = own if own.faults else run
        return self._behind_faults(run, device.target)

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
        self, kernel: Kernel, target: Target, observed: dict[int, Array], interpreted: Results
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
        return self._against_reference(observed, verdicts, faults, target)

    def _against_reference(
        self,
        observed: dict[int, Array],
        verdicts: dict[int, Verdict],
        faults: list[Fault],
        target: Target,
        remark: str = "",
    ) -> Outcome:
        """`faults` are a back end's, which the kernel's author need not answer for."""
        launch, trial, is_faithful = self.launch, self.trial, not faults
        named = {launch.kernel.param_names[at]: x for at, x in observed.items()}
        outputs = [observed[at] for at in launch.outputs]
        tolerance = Tolerance(launch.math | trial.allow, trial.ulps)

        def inaccurate(output: int) -> Fault:
            fault = Fault("wrong_value", AUTHOR, "", self.what, remark)
            return self.faults.in_buffer(fault, "wrong value", launch.outputs[output])

        if trial.standard is Standard.ACCURACY and launch.reference is not None:
            test = self.reference.accuracy
            if not is_faithful:
                return replace(Outcome.failed(len(outputs), *faults), outputs=named)
            return replace(test.alone(tolerance, outputs, inaccurate), outputs=named)
        whole = []
        for position, allowed in zip(launch.outputs, self.reference.allowed, strict=False):
            truth = Comparison(allowed, observed[position], self.arguments[position])
            whole.append(truth)
            if verdicts[position] is not Verdict.FAILED:
                verdicts[position] = truth.verdict
                if truth.failed and is_faithful:
                    fault = self._wrong_output(truth, position, target, remark)
                    faults.append(self.faults.in_buffer(fault, "wrong value", position))
        reason = TOO_WIDE if self.reference.allowed else _NOT_FIXED
        outcome = Outcome([verdicts[at] for at in launch.outputs], faults, reason, outputs=named)
        if not (is_faithful and trial.backs_enclosures and isinstance(launch.reference, Program)):
            return outcome
        if faults:
            return self.reference.accuracy.with_advice(tolerance, outputs, outcome)
        return self.reference.accuracy.where_wide(tolerance, whole, outcome, inaccurate)

    def _wrong_output(self, wrong: Comparison, position: int, target: Target, remark: str) -> Fault:
        model = self.reference.model(position)
        fault = self._fault(wrong, position, model, remark)
        if fault.cause == Cause.UNWRITTEN:
            # The kernel may have stored the very value that was there, as a zero on a zero.
            device = _sanitizer(isinstance(self.launch.kernel, PtxKernel), target)
            written = effects.was_written(self.launch, self.trial.inputs, position, device)
            if written is not None and written[wrong.judgement.failed].any():
                return self._fault(replace(wrong, before=None), position, model, remark)
        return fault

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


@functools.cache
def _sanitizer(is_ptx: bool, target: Target) -> SanitizedDevice:
    """A device on which such a kernel can safely be tried on other values."""
    return EmulatedDevice(target) if is_ptx else InterpreterDevice(target)
