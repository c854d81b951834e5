"""Judging an authored kernel: by the sanitizer, the interpreter, and any reference it has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Format, Kernel, Port, Program, Shape, Target, Type, as_format
from accy.passes.pipeline import DEFAULT
from accy.runtime.device import Device
from accy.runtime.interp import InterpreterDevice, SanitizedDevice
from accy.tracing import as_number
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
    SkipError,
    Trial,
    back_end,
    blaming,
)
from oracle.judge.stages import first_wrong, latest, lowered
from oracle.truth import Enclosure, evaluate
from oracle.truth.enclosure import is_nan
from properties import Launch
from reports.model import Cell, Verdict

_AUTHOR = "the kernel itself"
_NOT_FIXED = "it has no reference, and some of its bits may differ from one executor to the next"


class LaunchJudge:
    def __init__(self, trial: Trial, launch: Launch, executors: Sequence[Executor]) -> None:
        self.trial = trial
        self.launch = launch
        self.what = f"kernel {launch.name}"
        self.arguments = launch.arguments(trial.inputs)
        self.output_names = [launch.kernel.param_names[position] for position in launch.outputs]
        self._interpreted: dict[Target, dict[int, tuple[Array, Enclosure]] | FaultError] = {}
        devices = (each.device for each in executors if isinstance(each, DeviceExecutor))
        self._sanitized = [each.target for each in devices if isinstance(each, SanitizedDevice)]

    def cells(self) -> list[set[Cell]]:
        return [set() for _ in self.output_names]

    def case(self) -> tuple[Kernel, tuple[Array, ...], dict[str, Any]]:
        launch = self.launch
        params = launch.kernel.body.params
        inputs = tuple(map(_as_array, self.arguments, (param.format for param in params)))
        names = "grid", "block", "shared_bytes", "outputs"
        return launch.kernel, inputs, {name: getattr(launch, name) for name in names}

    def outcome(self, executor: Executor) -> Outcome:
        if not isinstance(executor, DeviceExecutor):
            raise SkipError("it runs programs, not kernels")
        device = executor.device
        interpreted = self._interpret(device.target)
        if isinstance(interpreted, FaultError):
            raise self._rejection(executor, interpreted)
        try:
            if type(device) is InterpreterDevice and executor.pipeline is DEFAULT:
                observed = {position: values for position, (values, _) in interpreted.items()}
            else:
                observed = self._run(executor, "")
            outcome = self._compare(device, observed, interpreted)
        except FaultError as error:
            outcome = Outcome([Verdict.FAILED] * len(self.output_names), [error.fault])
        if all(fault.stage == _AUTHOR for fault in outcome.faults):
            return outcome
        launch = self.launch

        def is_wrong(plan: Any) -> bool:
            seen = interpret(
                latest(plan.launches[0]),
                device.target,
                grid=launch.grid,
                block=launch.block,
                args=self.arguments,
                shared_bytes=launch.shared_bytes,
            )
            return any(Comparison(interpreted[at][1], x).failed for at, (x, _) in seen.items())

        stage = first_wrong(executor, launch, is_wrong, self.trial.guard)
        return replace(outcome, faults=[replace(each, stage=stage) for each in outcome.faults])

    def _interpret(self, target: Target) -> dict[int, tuple[Array, Enclosure]] | FaultError:
        launch = self.launch
        if target not in self._interpreted:
            try:
                with blaming(_AUTHOR, self.what), _skipping_unsupported():
                    self._interpreted[target] = interpret(
                        launch.kernel,
                        target,
                        grid=launch.grid,
                        block=launch.block,
                        args=self.arguments,
                        shared_bytes=launch.shared_bytes,
                    )
            except FaultError as error:
                self._interpreted[target] = error
        return self._interpreted[target]

    def _rejection(self, executor: DeviceExecutor, error: FaultError) -> Exception:
        """A kernel that the interpreter rejects could corrupt a native device, or never end."""
        if type(executor.device) is InterpreterDevice:
            return error
        if isinstance(executor.device, SanitizedDevice):
            self._run(executor, _AUTHOR)
            return error
        is_reported = any(isinstance(self._interpret(each), FaultError) for each in self._sanitized)
        return SkipError("the sanitizer rejects the kernel") if is_reported else error

    def _run(self, executor: DeviceExecutor, stage: str) -> dict[int, Array]:
        launch, device = self.launch, executor.device
        args = launch.arguments(self.trial.inputs)
        with self.trial.guard(executor.name, RUNNING), blaming(stage, self.what):
            with _skipping_unsupported():
                code = _lowered(executor, launch).lowered
            assert code is not None
            shape: dict[str, Any] = {"grid": launch.grid, "block": launch.block}
            device.run(code, **shape, args=args, shared_bytes=launch.shared_bytes)
        return {position: arg for position, arg in enumerate(args) if isinstance(arg, np.ndarray)}

    def _compare(
        self,
        device: Device,
        observed: dict[int, Array],
        interpreted: dict[int, tuple[Array, Enclosure]],
    ) -> Outcome:
        """Every buffer must be the interpreter's, and the outputs what the reference says."""
        faults, verdicts = [], {}
        for position, (_, allowed) in interpreted.items():
            twin = Comparison(allowed, observed[position], self.arguments[position])
            verdicts[position] = twin.verdict
            if twin.failed:
                stage = back_end(device.backend.language)
                faults.append(self._fault(twin, position, stage, AGAINST_INTERPRETER))
        for position, allowed in zip(self.launch.outputs, self._truth, strict=False):
            truth = Comparison(allowed, observed[position], self.arguments[position])
            if verdicts[position] is not Verdict.FAILED:
                verdicts[position] = truth.verdict
                faults += [self._fault(truth, position, _AUTHOR)] if truth.failed else []
        reason = TOO_WIDE if self._truth else _NOT_FIXED
        return Outcome([verdicts[position] for position in self.launch.outputs], faults, reason)

    def _fault(self, comparison: Comparison, position: int, stage: str, detail: str = "") -> Fault:
        launch = self.launch
        _, arrays, _ = self.case()
        labels = [Label(n, x.shape) for n, x in zip(launch.kernel.param_names, arrays, strict=True)]
        read = [each for each in range(len(arrays)) if each not in launch.outputs] or [position]
        inputs, input_labels = [arrays[each] for each in read], [labels[each] for each in read]
        scene = Scene(self.what, None, inputs, input_labels, labels)
        return comparison.fault(scene, position, stage, detail)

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

    def _evaluate(self, reference: Program) -> list[Enclosure]:
        launch, trial = self.launch, self.trial
        _, arrays, _ = self.case()
        given = [x for position, x in enumerate(arrays) if position not in launch.outputs]
        if len(given) != len(reference.inputs):
            # A program has its sizes in its shapes, so it seldom takes the kernel's scalars.
            given = [x for x in given if x.shape]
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
