"""Judging an authored kernel: by the sanitizer, the interpreter, and any reference it has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np

from accy.ir import (
    AccyError,
    Array,
    Format,
    Kernel,
    Port,
    Program,
    Shape,
    Target,
    Type,
    as_format,
    require,
)
from accy.ir.foreign import PtxKernel
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Plan
from accy.runtime.device import Device
from accy.runtime.interp import InterpreterDevice, SanitizedDevice
from accy.tensor import Builder
from accy.tracing import as_number
from fakegpu import EmulatedDevice
from oracle.executors import DeviceExecutor, Executor
from oracle.judge.blame import Suspect, place
from oracle.judge.causes import Model, explain
from oracle.judge.comparison import Comparison, any_failed
from oracle.judge.interpreter import interpret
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
)
from oracle.judge.provenance import part
from oracle.judge.stages import latest, lowered
from oracle.truth import Enclosure, evaluate
from oracle.truth.enclosure import is_nan
from properties import Launch
from reports.model import Cell, Verdict

_NOT_FIXED = "it has no reference, and some of its bits may differ from one executor to the next"
_NOT_COMPARED = "it has no reference, and a GPU need not give the emulator's bits"
_USAGE = ("bad_ptx", "bad_launch", "bad_arity", "format_mismatch", "no_kernel", "limit")
_MOST_SAVED = 2**16

# By position, what a buffer holds on the interpreter, and what it may hold elsewhere.
_Results: TypeAlias = Mapping[int, tuple[Array, Enclosure]]


class LaunchJudge:
    def __init__(self, trial: Trial, launch: Launch, executors: Sequence[Executor]) -> None:
        self.trial = trial
        self.launch = launch
        self.what = f"kernel {launch.name}"
        self.arguments = launch.arguments(trial.inputs)
        self.output_names = [launch.kernel.param_names[position] for position in launch.outputs]
        self._interpreted: dict[Target, _Results | FaultError] = {}
        devices = [each.device for each in executors if isinstance(each, DeviceExecutor)]
        self._has_emulator = any(isinstance(each, EmulatedDevice) for each in devices)
        self._sanitized = [each.target for each in devices if isinstance(each, SanitizedDevice)]

    def cells(self) -> list[set[Cell]]:
        return [set() for _ in self.output_names]

    def case(self) -> tuple[Kernel | PtxKernel, tuple[Array, ...], dict[str, Any]]:
        launch = self.launch
        inputs = tuple(map(_as_array, self.arguments, (type.format for type in launch.types)))
        names = "grid", "block", "shared_bytes", "outputs"
        return launch.kernel, inputs, {name: getattr(launch, name) for name in names}

    def saved_reference(self) -> Program | None:
        """The reference as data. A function becomes its results here, if they are not too many."""
        launch = self.launch
        if launch.reference is None or isinstance(launch.reference, Program):
            return launch.reference
        if sum(each.lo.size for each in self._truth) > _MOST_SAVED:
            return None
        return self._giving([each.lo for each in self._truth])

    def as_reference(self) -> tuple[Program, list[int]]:
        """A program for what the outputs must be, and the positions of the arguments that it takes.

        With no reference, that is what the interpreter gives.
        """
        launch, allowed = self.launch, self._truth
        if not allowed:
            message = f"{launch.name} needs a reference=, since the interpreter does not settle it"
            if not isinstance(launch.kernel, Kernel):
                raise AccyError("bad_reference", message)
            seen = self._interpret(launch.kernel, InterpreterDevice().target)
            allowed = [seen[position][1] for position in launch.outputs]
            is_fixed = all(((x.lo == x.hi) | is_nan(x.lo)).all() for x in allowed)
            require(is_fixed, "bad_reference", message)
        reference = launch.reference
        if not isinstance(reference, Program):
            reference = self._giving([each.lo for each in allowed])
        return reference, self._taken(reference)

    def _giving(self, arrays: Sequence[Array]) -> Program:
        builder = Builder("reference")
        for position, x in enumerate(self.case()[1]):
            if position not in self.launch.outputs:
                builder.input(as_format(x.dtype), x.shape)
        results = list(map(builder.constant, arrays))
        # A NaN that is computed may have any bits, as one from the function may.
        return builder.finish([x * 1 if x.format.is_float else x for x in results])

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
            fault = self._rejection(executor, interpreted)
            raise FaultError(replace(fault, site=f"{fault.cause} in {self.what}"))
        try:
            if type(device) is InterpreterDevice and executor.pipeline is DEFAULT:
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
            outcome = Outcome([Verdict.FAILED] * len(self.output_names), [error.fault])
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
                    raise SkipError("the sanitizer rejects the kernel") from None
                raise
        observed = self._run_text(device, executor.name)
        verdict = Verdict.PASSED if is_emulated else Verdict.INCONCLUSIVE
        outcome = self._against_reference(observed, dict.fromkeys(observed, verdict), [])
        return outcome if self._truth else replace(outcome, reason=_NOT_COMPARED)

    def _run_text(self, device: Device, name: str) -> dict[int, Array]:
        launch = self.launch
        try:
            with (
                self.trial.guard(name, RUNNING),
                blaming(AUTHOR, self.what),
                _skipping_unsupported(),
            ):
                return dict(zip(launch.outputs, launch.run(device, self.trial.inputs), strict=True))
        except FaultError as error:
            if getattr(error.__cause__, "kind", None) in _USAGE:
                raise cast(AccyError, error.__cause__) from None
            site = f"{error.fault.cause} in {self.what}"
            raise FaultError(replace(error.fault, site=site)) from None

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
                with blaming(AUTHOR, self.what), _skipping_unsupported():
                    self._interpreted[target] = self._interpret(self.launch.kernel, target)
            except FaultError as error:
                self._interpreted[target] = error
        return self._interpreted[target]

    def _rejection(self, executor: DeviceExecutor, error: FaultError) -> Fault:
        """A kernel that the interpreter rejects could corrupt a native device, or never end."""
        if not isinstance(executor.device, SanitizedDevice):
            if any(isinstance(self._sanitize(each), FaultError) for each in self._sanitized):
                raise SkipError("the sanitizer rejects the kernel")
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
            with _skipping_unsupported():
                code = _lowered(executor, launch).lowered
            assert code is not None
            shape: dict[str, Any] = {"grid": launch.grid, "block": launch.block}
            device.run(code, **shape, args=args, shared_bytes=launch.shared_bytes)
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
        for position, allowed in zip(self.launch.outputs, self._truth, strict=False):
            truth = Comparison(allowed, observed[position], self.arguments[position])
            if verdicts[position] is not Verdict.FAILED:
                verdicts[position] = truth.verdict
                if truth.failed and not faults:
                    fault = self._fault(truth, position, self._model(position))
                    faults.append(replace(fault, stage=AUTHOR, site=f"wrong value in {self.what}"))
        reason = TOO_WIDE if self._truth else _NOT_FIXED
        named = {self.launch.kernel.param_names[at]: x for at, x in observed.items()}
        return Outcome([verdicts[at] for at in self.launch.outputs], faults, reason, outputs=named)

    def _fault(
        self, wrong: Comparison, position: int, model: Model | None, remark: str = ""
    ) -> Fault:
        launch = self.launch
        _, arrays, _ = self.case()
        labels = [Label(n, x.shape) for n, x in zip(launch.kernel.param_names, arrays, strict=True)]
        read = [each for each in range(len(arrays)) if each not in launch.outputs] or [position]
        inputs, input_labels = [arrays[each] for each in read], [labels[each] for each in read]
        scene = Scene(self.what, None, inputs, input_labels, labels)
        return describe(wrong, scene, position, explain(wrong, model), remark)

    def _model(self, position: int) -> Model | None:
        """The reference of one output, unless that is a function, which cannot be varied."""
        launch = self.launch
        if not isinstance(launch.reference, Program):
            return None
        graph = part(launch.reference, launch.outputs.index(position))
        shaped = functools.partial(_reshaped, self.arguments[position].shape)
        granted = graph.with_math(graph.math | launch.math | self.trial.allow)
        return Model(granted, lambda variant: self._evaluate(variant)[0].map(shaped))

    @functools.cached_property
    def _truth(self) -> list[Enclosure]:
        """What the reference allows each output, in the output's shape; nothing without one."""
        launch, reference = self.launch, self.launch.reference
        if reference is None:
            return []
        outputs = [self.arguments[position] for position in launch.outputs]
        if isinstance(reference, Program):
            found = self._evaluate(reference)
        else:
            found = self._call(reference, outputs)
        _require_fit("gives", found, [Type(as_format(x.dtype), x.shape) for x in outputs], launch)
        pairs = zip(found, outputs, strict=True)
        return [each.map(functools.partial(_reshaped, out.shape)) for each, out in pairs]

    def _taken(self, reference: Program) -> list[int]:
        taken = [at for at in range(len(self.arguments)) if at not in self.launch.outputs]
        if len(taken) == len(reference.inputs):
            return taken
        # A program has its sizes in its shapes, so it seldom takes the kernel's scalars.
        return [at for at in taken if np.ndim(self.arguments[at])]

    def _evaluate(self, reference: Program) -> list[Enclosure]:
        launch, trial = self.launch, self.trial
        _, arrays, _ = self.case()
        given = [arrays[position] for position in self._taken(reference)]
        types = [Type(as_format(x.dtype), x.shape) for x in given]
        _require_fit("takes", reference.inputs, types, launch)
        inputs = [x.reshape(port.shape) for x, port in zip(given, reference.inputs, strict=True)]
        return evaluate(reference, inputs, allow=launch.math | trial.allow, ulps=trial.ulps)

    def _call(self, reference: Callable[..., Any], outputs: Sequence[Array]) -> list[Enclosure]:
        try:
            with np.errstate(all="ignore"):
                returned = reference(*self.launch.arguments(self.trial.inputs))
        except Exception as error:
            raise AccyError(
                "bad_reference",
                f"the reference of {self.launch.name}, which is given every argument, "
                f"raised {type(error).__name__}: {error}",
            ) from error
        is_bare = len(outputs) == 1 and not isinstance(returned, tuple)
        results = returned if isinstance(returned, tuple | list) and not is_bare else [returned]
        return [Enclosure.between(x, x, is_nan(x)) for x in map(np.asarray, results)]


_lowered = functools.lru_cache(maxsize=8)(lowered)


@contextmanager
def _skipping_unsupported() -> Iterator[None]:
    """A target may lack what an author asks of it, and that is nobody's fault."""
    try:
        yield
    except AccyError as error:
        if error.kind == "unsupported":
            raise SkipError(error.message) from None
        raise


def _as_array(arg: Any, format: Format) -> Array:
    if getattr(arg, "dtype", None) == format.dtype:
        return np.asarray(arg)
    return np.array(format.encode(as_number(arg)), format.unsigned.dtype).view(format.dtype)


def _reshaped(shape: Shape, array: Array) -> Array:
    return array.reshape(shape)


def _require_fit(
    verb: str, found: Sequence[Port | Enclosure], wanted: Sequence[Type], launch: Launch
) -> None:
    types = [Type(each.format, each.shape) for each in found]
    if [(each.format, each.size) for each in types] != [(t.format, t.size) for t in wanted]:
        raise AccyError(
            "bad_reference",
            f"the reference of {launch.name} {verb} {types}, where the launch has {list(wanted)}",
        )
