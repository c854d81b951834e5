"""Judging a program: against the truth, against the interpreter, and kernel by kernel.

The fourth check, on exact inputs, is the first one given small integers.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from accy.ir import Array, Op, Program
from accy.passes.plan import Launch, Plan
from accy.runtime.executable import Capture, Executable, Record
from accy.runtime.interp import InterpreterDevice
from oracle.executors.device import DeviceExecutor
from oracle.executors.interface import Executor
from oracle.executors.subject import Subject
from oracle.judge.accuracy import AccuracyTest
from oracle.judge.comparison import Comparison, any_failed, compare
from oracle.judge.diagnosis.blame import Suspect, place
from oracle.judge.diagnosis.causes import Model, explain
from oracle.judge.diagnosis.mismatches import Label, Scene, composed_of, describe, what_computed
from oracle.judge.diagnosis.provenance import cell, cone, part, selection
from oracle.judge.diagnosis.stages import first_wrong, unlowered
from oracle.judge.interpreter import is_interpreter
from oracle.judge.outcomes import (
    AGAINST_INTERPRETER,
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
from oracle.judge.programs import black_box, checks, dataflow, recorded_launches, validation
from oracle.judge.tolerance import Tolerance
from oracle.truth import Enclosure, width
from oracle.truth.enclosure import are_alike
from reports.model import Cell, Verdict
from reports.settings import Standard

# Each costs experiments, and a program's wrong outputs seldom have so many different causes.
_MOST_EXPLAINED = 4
# In ULP. Within this, the end-to-end check is as sharp as that of a single rewrite.
_NARROW = 4
_NOT_VALIDATED = "its enclosures are too wide end to end, and {} could not be validated"

_Run: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


class ProgramJudge:
    """Judges one program. It caches results, since executors often share kernels and inputs."""

    def __init__(self, trial: Trial, program: Program) -> None:
        self.trial = trial
        self.program = program
        self.output_names = [port.name for port in program.outputs]
        self.scene = Scene(
            composed_of("a program", program),
            program,
            trial.inputs,
            [Label(port.name, port.shape) for port in program.inputs],
            [Label(port.name, port.shape) for port in program.outputs],
        )
        self._accuracy = AccuracyTest(trial, program, trial.inputs, self.scene.output_labels)
        self._granted = Tolerance(program.math | trial.allow, trial.ulps)
        self._truths: dict[Hashable, list[Enclosure]] = {}
        self._interpreted: dict[Hashable, list[Array]] = {}
        self._allowed: dict[Hashable, list[Enclosure]] = {}
        self._validated: dict[Hashable, Verdict | Fault] = {}

    @cached_property
    def cells(self) -> list[set[Cell]]:
        return [
            {cell(op) for op in cone(self.program, output)}
            for output in range(len(self.output_names))
        ]

    def case(self) -> tuple[Program, tuple[Array, ...], dict[str, Any]]:
        trial = self.trial
        settings = {
            **trial.settings(),
            "checks": checks.as_settings(trial.checks),
            "strict": trial.is_strict,
            "is_large": trial.devices.is_large,
        }
        return self.program, trial.inputs, {key: each for key, each in settings.items() if each}

    def outcome(self, executor: Executor) -> Outcome:
        if (own := executor.as_run(self.program)) != self.program:
            return ProgramJudge(self.trial, own).outcome(executor)
        if any(refusals := black_box.refusals(executor, self.program)):
            return self._on_the_rest(executor, refusals)
        if self.trial.standard is Standard.ACCURACY:
            return self._for_accuracy(executor)
        truth = self._truth(self._tolerance(executor), self.program, self.trial.inputs)
        if isinstance(executor, DeviceExecutor):
            outcome = self._on_device(executor, truth)
        else:
            outcome = self._on_black_box(executor, truth)
        outcome = checks.apply_checks(self.trial.checks, truth, outcome, self.scene)
        is_backed = self.trial.backs_enclosures and outcome.outputs
        return self._backed(executor, truth, outcome) if is_backed else outcome

    def _for_accuracy(self, executor: Executor) -> Outcome:
        """Only the outputs count, so every executor is a black box."""
        try:
            with self.trial.guard(executor.name, RUNNING):
                outputs = black_box.run(executor, self.program, self.trial.inputs)
        except FaultError as error:
            return self._without_result(executor, error)
        fault = partial(self._inaccurate, executor)
        outcome = self._accuracy.alone(self._tolerance(executor), outputs, fault)
        return replace(outcome, outputs=self._named(outputs))

    def _backed(self, executor: Executor, truth: list[Enclosure], outcome: Outcome) -> Outcome:
        """`outcome`, with the statistical test wherever the enclosures are too wide."""
        tolerance, outputs = self._tolerance(executor), list(outcome.outputs.values())
        if outcome.faults:
            advise = partial(self._accuracy.with_advice, tolerance, outputs)
            return advise(outcome) if isinstance(executor, Subject) else outcome
        if tolerance.open_cases:
            # The test does not know what the executor leaves open, so that must not matter here.
            closed = self._truth(replace(tolerance, open_cases={}), self.program, self.trial.inputs)
            if any_failed(list(map(Comparison, closed, outputs))):
                return outcome
        whole = list(map(Comparison, truth, outputs))
        fault = partial(self._inaccurate, executor)
        return self._accuracy.where_wide(tolerance, whole, outcome, fault)

    def _inaccurate(self, executor: Executor, output: int) -> Fault:
        what = what_computed(self.scene, output)
        return Fault("wrong_value", executor.name, "", what, site=what)

    def _without_result(self, executor: Executor, error: FaultError) -> Outcome:
        trial = self.trial
        site = black_box.crash_site(executor, self.program, trial.inputs, error.fault, trial.guard)
        fault = replace(self._of_program(error), stage=executor.name, site=site)
        script = executor.reproducer(self.program, trial.inputs, None)
        return Outcome.failed(len(self.output_names), replace(fault, reproducer=script))

    def _on_the_rest(self, executor: Executor, refusals: Sequence[str]) -> Outcome:
        """The case is skipped, but the outputs that the executor accepts may still fail."""
        reason = next(filter(None, refusals))
        if all(refusals):
            raise SkipError(reason)
        rest = selection(self.program, [at for at, why in enumerate(refusals) if not why])
        outcome = ProgramJudge(replace(self.trial, checks=()), rest).outcome(executor)
        judged = iter(outcome.verdicts)
        verdicts = [Verdict.SKIPPED if why else next(judged) for why in refusals]
        return replace(outcome, verdicts=verdicts, reason=reason, is_skipped=True, by_design="")

    def _on_black_box(self, executor: Executor, truth: list[Enclosure]) -> Outcome:
        trial, tolerance = self.trial, self._tolerance(executor)
        try:
            with trial.guard(executor.name, RUNNING):
                outputs = black_box.run(executor, self.program, trial.inputs)
        except FaultError as error:
            return self._without_result(executor, error)

        def granting(more: Tolerance) -> list[Comparison]:
            allowed = self._truth(self._granted | more, self.program, trial.inputs)
            return list(map(Comparison, allowed, outputs))

        whole = list(map(Comparison, truth, outputs))
        run = partial(black_box.run, executor, self.program)
        faults: list[Fault] = []
        blamed: set[Op | None] = set()
        for output in (at for at, each in enumerate(whole) if each.failed):
            # One wrong op may spoil many outputs, which must not crowd out the other faults.
            if len(faults) == _MOST_EXPLAINED or not blamed.isdisjoint(cone(self.program, output)):
                continue
            suspect = self._suspect(executor, self.scene, output, whole[output], run)
            fault, op = black_box.place(
                executor, tolerance, suspect, whole[output], trial.guard, (self.program, output)
            )
            blamed.add(op)
            due = black_box.due(output, fault, truth[output])
            script = executor.reproducer(self.program, trial.inputs, due)
            faults.append(replace(fault, reproducer=script))
        return Outcome(
            [each.verdict for each in whole],
            faults,
            TOO_WIDE,
            outputs=self._named(outputs),
            by_design="" if faults else black_box.by_design(self._declared(executor), granting),
        )

    def _on_device(self, executor: DeviceExecutor, truth: list[Enclosure]) -> Outcome:
        unexplained = None
        launches: Sequence[Launch] = ()
        try:
            with self.trial.guard(executor.name, RUNNING), blaming("", self.scene.what):
                executable = executor.compile(self.program)
                launches = executable.kernels
                with skipping("out_of_memory"):
                    capture = executable.capture(self.trial.inputs)
            whole = compare(truth, capture.outputs)
            outcome, suspects = self._by_kernel(executor, executable.plan, capture, whole)
            outcome = replace(outcome, outputs=self._named(capture.outputs))
            if not suspects and any_failed(whole):
                suspects, unexplained = self._end_to_end(executor, whole), whole
            elif not suspects and any(map(_could_hide_a_rewrite, whole)):
                return self._by_rewrite(executor, capture, whole, outcome)
        except FaultError as error:
            outcome = Outcome.failed(len(truth))
            suspects = [Suspect(self._of_program(error), self.program)]
        if not suspects:
            return outcome
        suspects = [replace(each, launches=each.launches or launches) for each in suspects]
        is_wrong = partial(self._is_wrong, executor, unexplained)
        faults = place(executor, self.program, suspects, is_wrong, self.trial.guard)
        return replace(outcome, faults=faults)

    def _by_rewrite(
        self,
        executor: DeviceExecutor,
        capture: Capture,
        whole: Sequence[Comparison],
        outcome: Outcome,
    ) -> Outcome:
        """Check 6. Right kernels settle an output only if they add up to the user's program."""
        doubts = []
        with self.trial.guard(executor.name, "validating"):
            history = validation.history(executor, self.program)
        for step in history.passes:
            found = self._validate(executor, step)
            if isinstance(found, Fault):
                failed = Outcome.failed(len(whole), replace(found, stage=step.name))
                return replace(failed, outputs=outcome.outputs)
            if found is not Verdict.PASSED:
                doubts.append(f"the pass {step.name}")
        found = self._dataflow(executor, capture)
        if isinstance(found, Fault):
            is_wrong = partial(self._has_wrong_dataflow, executor)
            stage, _ = first_wrong(executor, self.program, is_wrong, self.trial.guard)
            failed = Outcome.failed(len(whole), replace(found, stage=stage))
            return replace(failed, outputs=outcome.outputs)
        if found is not Verdict.PASSED:
            doubts.append("its plan")
        if not doubts:
            return outcome
        verdicts = [each.verdict for each in whole]
        return replace(outcome, verdicts=verdicts, reason=_NOT_VALIDATED.format(doubts[0]))

    def _validate(self, executor: DeviceExecutor, step: validation.Pass) -> Verdict | Fault:
        tolerance = self._tolerance(executor)
        changes = tuple((each.before, each.after) for own in step.rewrites.values() for each in own)
        key = step.graph, changes, tolerance
        if key not in self._validated:
            self._validated[key] = validation.validate(step, self.trial.inputs, tolerance)
        return self._validated[key]

    def _dataflow(self, executor: DeviceExecutor, capture: Capture) -> Verdict | Fault:
        fused = validation.history(executor, self.program).fused
        if fused is None:
            return Verdict.INCONCLUSIVE
        return dataflow.check(fused, self.scene, capture, self._tolerance(executor))

    def _has_wrong_dataflow(self, executor: DeviceExecutor, value: Program | Plan) -> bool:
        if isinstance(value, Program):
            return False
        return isinstance(self._dataflow(executor, self._interpret(unlowered(value))), Fault)

    def _interpret(self, plan: Plan) -> Capture:
        device = InterpreterDevice(plan.target)
        return Executable(self.program, plan, device).capture(self.trial.inputs)

    def _as_granted(self, executor: Executor, record: Record) -> Record:
        """A pass cannot excuse a kernel by giving its graph freedoms that the user did not."""
        graph, granted = record.launch.graph, self._tolerance(executor).freedoms
        if graph.math <= granted:
            return record
        launch = replace(record.launch, graph=graph.with_math(graph.math & granted))
        return replace(record, launch=launch)

    def _of_program(self, error: FaultError) -> Fault:
        """With no result, there is no telling which of its ops is at fault."""
        return replace(error.fault, what=self.scene.what)

    def _named(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return dict(zip(self.output_names, outputs, strict=True))

    def _by_kernel(
        self, executor: DeviceExecutor, plan: Plan, capture: Capture, whole: Sequence[Comparison]
    ) -> tuple[Outcome, list[Suspect]]:
        """Checks 2 and 3. If every kernel passes, so do inconclusive outputs, pending check 6."""
        verdicts = [each.verdict for each in whole]
        # A lone kernel has just been judged on the inputs that it received.
        is_judged = len(capture.launches) == 1 and set(verdicts) <= {Verdict.PASSED}
        suspects, doubtful = [], []
        wrong_outputs: set[int | None] = set()
        for record in map(partial(self._as_granted, executor), capture.launches):
            own = [] if is_judged else self._against_graph(executor, record)
            twin = self._against_interpreter(executor, record)
            if any(each.verdict is not Verdict.PASSED for each in own):
                doubtful.append(f"{TOO_WIDE} of a {record.launch.schedule} kernel")
            if any_failed(own) or any_failed(twin):
                own = own or self._against_graph(executor, record)
                scene, outputs = self._scene(plan, capture, record)
                suspects.append(self._in_kernel(executor, record, scene, own, twin))
                for at, output in enumerate(outputs):
                    if own[at].failed or (twin and twin[at].failed):
                        wrong_outputs.add(output)
        if capture.launches and not doubtful:
            verdicts = [each if each is Verdict.FAILED else Verdict.PASSED for each in verdicts]
        # A wrong value that is no output may have reached any of them.
        for output in range(len(verdicts)):
            if output in wrong_outputs or None in wrong_outputs:
                verdicts[output] = Verdict.FAILED
        explained = itertools.islice(itertools.chain(*suspects), _MOST_EXPLAINED)
        return Outcome(verdicts, reason=next(iter(doubtful), TOO_WIDE)), list(explained)

    def _is_wrong(
        self,
        executor: DeviceExecutor,
        unexplained: Sequence[Comparison] | None,
        value: Program | Plan,
    ) -> bool:
        """A graph is wrong if it allows a forbidden result that no kernel accounts for."""
        inputs, tolerance = self.trial.inputs, self._tolerance(executor)
        if isinstance(value, Program):
            if not value.math <= tolerance.freedoms:
                return True
            if unexplained is None:
                return False
            pairs = zip(self._truth(tolerance, value, inputs), unexplained, strict=True)
            return any(
                each.failed and not Comparison(allowed, each.observed).failed
                for allowed, each in pairs
            )
        plan = unlowered(value)
        seen = self._interpret(plan)
        if any_failed(compare(self._truth(tolerance, self.program, inputs), seen.outputs)):
            return True
        sources = dict(zip(plan.launches, value.launches, strict=True))
        for record in (replace(each, launch=sources[each.launch]) for each in seen.launches):
            if any_failed(self._against_graph(executor, self._as_granted(executor, record))):
                return True
            if record.launch.expanded:
                _, allowed = recorded_launches.on_interpreter(
                    record, record.launch.kernel, plan.target
                )
                if any_failed(compare(allowed, record.outputs)):
                    return True
        return False

    def _tolerance(self, executor: Executor) -> Tolerance:
        return self._granted | self._declared(executor)

    def _declared(self, executor: Executor) -> Tolerance:
        if self.trial.is_strict:
            return Tolerance()
        return Tolerance(executor.freedoms, executor.ulps, executor.open_cases).about(self.program)

    def _truth(
        self, tolerance: Tolerance, graph: Program, inputs: Sequence[Array]
    ) -> list[Enclosure]:
        is_given = graph is self.program and inputs is self.trial.inputs
        key = None if is_given else (graph, _digest(inputs)), tolerance
        if key not in self._truths:
            self._truths[key] = tolerance.evaluate(graph, inputs)
        return self._truths[key]

    def _against_graph(self, executor: Executor, record: Record) -> list[Comparison]:
        truth = self._truth(self._tolerance(executor), record.launch.graph, record.inputs)
        return compare(truth, record.outputs)

    def _against_interpreter(self, executor: DeviceExecutor, record: Record) -> list[Comparison]:
        """Nothing, where the record is the interpreter's or plainly the same as it."""
        if self.trial.devices.is_large:
            return []
        launch, target = record.launch, executor.device.target
        shape = launch.grid, launch.block, launch.scalars
        key = launch.kernel, target, shape, _digest(record.inputs)
        if is_interpreter(executor):
            self._interpreted[key] = record.outputs
            return []

        def is_same() -> bool:
            known = self._interpreted.get(key)
            return known is not None and all(map(_same, known, record.outputs))

        if key not in self._allowed and not is_same():
            with blaming("", self.scene.what):
                found = recorded_launches.on_interpreter(record, launch.kernel, target)
            self._interpreted[key], self._allowed[key] = found
        return [] if is_same() else compare(self._allowed[key], record.outputs)

    def _scene(
        self, plan: Plan, capture: Capture, record: Record
    ) -> tuple[Scene, list[int | None]]:
        """A launch in the program's own names, and which of its outputs each result is, if any."""
        launch, graph = record.launch, record.launch.graph
        inputs = recorded_launches.positions(
            launch.reads, record.inputs, plan.inputs, self.trial.inputs
        )
        outputs = recorded_launches.positions(
            launch.writes, record.outputs, plan.outputs, capture.outputs
        )
        labels = (
            recorded_launches.labels(launch.name, graph.inputs, inputs, self.scene.input_labels),
            recorded_launches.labels(launch.name, graph.outputs, outputs, self.scene.output_labels),
        )
        what = composed_of(f"a {launch.schedule} kernel", graph)
        return Scene(what, graph, record.inputs, *labels), outputs

    def _end_to_end(self, executor: Executor, whole: Sequence[Comparison]) -> list[Suspect]:
        wrong = [output for output, each in enumerate(whole) if each.failed][:_MOST_EXPLAINED]
        run = partial(black_box.run, executor, self.program)
        return [self._suspect(executor, self.scene, i, whole[i], run) for i in wrong]

    def _in_kernel(
        self,
        executor: DeviceExecutor,
        record: Record,
        scene: Scene,
        own: Sequence[Comparison],
        twin: Sequence[Comparison],
    ) -> Iterator[Suspect]:
        launch = record.launch

        def predict(output: int, kernel: Any) -> Enclosure:
            return recorded_launches.on_interpreter(record, kernel, executor.device.target)[1][
                output
            ]

        for output, truth in enumerate(own):
            if truth.failed:
                run = partial(recorded_launches.alone, record, executor.device)
                suspect = self._suspect(executor, scene, output, truth, run)
                yield replace(suspect, launches=[launch])
            elif twin and twin[output].failed:
                why = explain(twin[output], Model(launch.kernel, partial(predict, output)))
                fault = describe(twin[output], scene, output, why, AGAINST_INTERPRETER)
                yield Suspect(fault, part(launch.graph, output), record.inputs, [launch])

    def _suspect(
        self, executor: Executor, scene: Scene, output: int, wrong: Comparison, run: _Run
    ) -> Suspect:
        """For an output outside its enclosure. `run` computes the scene from other inputs."""
        assert scene.graph is not None
        graph, tolerance = part(scene.graph, output), self._tolerance(executor)

        def mirrored() -> Comparison:
            inputs = [np.array(np.flip(x)) for x in scene.inputs]
            with self.trial.guard(executor.name, "probing"), blaming("", scene.what):
                observed = run(inputs)[output]
            return Comparison(tolerance.evaluate(graph, inputs)[0], observed)

        model = Model.of(graph, scene.inputs, tolerance)
        fault = describe(wrong, scene, output, explain(wrong, model, mirrored))
        return Suspect(fault, graph, scene.inputs)


def _could_hide_a_rewrite(whole: Comparison) -> bool:
    """Even a conclusive enclosure may be far wider than the error of one wrong op."""
    return whole.verdict is Verdict.INCONCLUSIVE or bool((width(whole.expected) > _NARROW).any())


def _digest(arrays: Sequence[Array]) -> bytes:
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).digest()


def _same(a: Array, b: Array) -> bool:
    """NaNs count as equal here. The reference checks the bits of one that was only moved."""
    return a.tobytes() == b.tobytes() or bool(are_alike(a, b).all())
