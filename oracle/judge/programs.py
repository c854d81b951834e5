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

from accy.ir import Array, Program
from accy.passes.plan import Launch, Plan
from accy.runtime.executable import Capture, Executable, Record
from accy.runtime.interp import InterpreterDevice
from oracle.executors import DeviceExecutor, Executor
from oracle.judge import checks, opaque, records
from oracle.judge.blame import Suspect, place
from oracle.judge.causes import Model, explain
from oracle.judge.comparison import Comparison, any_failed, compare
from oracle.judge.interpreter import is_interpreter
from oracle.judge.mismatches import Label, Scene, composed_of, describe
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
from oracle.judge.provenance import cell, cone, part, selection
from oracle.judge.stages import unlowered
from oracle.judge.terms import Terms
from oracle.truth import Enclosure
from oracle.truth.enclosure import are_alike
from reports.model import Cell, Verdict

# Each costs experiments, and a program's wrong outputs seldom have so many different causes.
_MOST_EXPLAINED = 4

_Run: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


class ProgramJudge:
    """Executors often get the same kernel and inputs, so what is worked out for one is kept."""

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
        self._granted = Terms(program.math | trial.allow, trial.ulps)
        self._truths: dict[Hashable, list[Enclosure]] = {}
        self._interpreted: dict[Hashable, list[Array]] = {}
        self._allowed: dict[Hashable, list[Enclosure]] = {}

    @cached_property
    def cells(self) -> list[set[Cell]]:
        return [
            {cell(op) for op in cone(self.program, output)}
            for output in range(len(self.output_names))
        ]

    def case(self) -> tuple[Program, tuple[Array, ...], dict[str, Any]]:
        trial = self.trial
        settings = {
            "allow": sorted(trial.allow),
            "ulps": dict(trial.ulps),
            "checks": checks.as_settings(trial.checks),
            "strict": trial.is_strict,
        }
        return self.program, trial.inputs, {key: each for key, each in settings.items() if each}

    def outcome(self, executor: Executor) -> Outcome:
        if any(refusals := opaque.refusals(executor, self.program)):
            return self._on_the_rest(executor, refusals)
        truth = self._truth(self._terms(executor), self.program, self.trial.inputs)
        if isinstance(executor, DeviceExecutor):
            outcome = self._on_device(executor, truth)
        else:
            outcome = self._on_opaque(executor, truth)
        return checks.honour(self.trial.checks, truth, outcome, self.scene)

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

    def _on_opaque(self, executor: Executor, truth: list[Enclosure]) -> Outcome:
        trial, terms = self.trial, self._terms(executor)
        try:
            with trial.guard(executor.name, RUNNING):
                outputs = opaque.run(executor, self.program, trial.inputs)
        except FaultError as error:
            fault = replace(self._of_program(error), stage=executor.name, site=error.fault.cause)
            script = executor.reproducer(self.program, trial.inputs, None)
            return Outcome.failed(len(truth), replace(fault, reproducer=script))

        def granting(more: Terms) -> list[Comparison]:
            allowed = self._truth(self._granted | more, self.program, trial.inputs)
            return list(map(Comparison, allowed, outputs))

        whole = list(map(Comparison, truth, outputs))
        wrong = (output for output, each in enumerate(whole) if each.failed)
        faults = []
        for suspect, output in zip(self._end_to_end(executor, whole), wrong, strict=False):
            fault = opaque.place(executor, terms, suspect, whole[output], trial.guard)
            due = opaque.due(output, fault, truth[output])
            script = executor.reproducer(self.program, trial.inputs, due)
            faults.append(replace(fault, reproducer=script))
        return Outcome(
            [each.verdict for each in whole],
            faults,
            TOO_WIDE,
            outputs=self._named(outputs),
            by_design="" if faults else opaque.by_design(self._declared(executor), granting),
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
        except FaultError as error:
            outcome = Outcome.failed(len(truth))
            suspects = [Suspect(self._of_program(error), self.program)]
        if not suspects:
            return outcome
        suspects = [replace(each, launches=each.launches or launches) for each in suspects]
        is_wrong = partial(self._is_wrong, executor, unexplained)
        faults = place(executor, self.program, suspects, is_wrong, self.trial.guard)
        return replace(outcome, faults=faults)

    def _of_program(self, error: FaultError) -> Fault:
        """With no result, there is no telling which of its ops is at fault."""
        return replace(error.fault, what=self.scene.what)

    def _named(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return dict(zip(self.output_names, outputs, strict=True))

    def _by_kernel(
        self, executor: DeviceExecutor, plan: Plan, capture: Capture, whole: Sequence[Comparison]
    ) -> tuple[Outcome, list[Suspect]]:
        """Checks 2 and 3. If every kernel passes, so do the outputs that were inconclusive."""
        verdicts = [each.verdict for each in whole]
        # A lone kernel has just been judged on the inputs that it received.
        is_judged = len(capture.launches) == 1 and set(verdicts) <= {Verdict.PASSED}
        suspects, doubtful = [], []
        spoilt: set[int | None] = set()
        for record in capture.launches:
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
                        spoilt.add(output)
        if capture.launches and not doubtful:
            verdicts = [each if each is Verdict.FAILED else Verdict.PASSED for each in verdicts]
        # A wrong value that is no output may have reached any of them.
        for output in range(len(verdicts)):
            if output in spoilt or None in spoilt:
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
        inputs, terms = self.trial.inputs, self._terms(executor)
        if isinstance(value, Program):
            if unexplained is None:
                return False
            pairs = zip(self._truth(terms, value, inputs), unexplained, strict=True)
            return any(
                each.failed and not Comparison(allowed, each.observed).failed
                for allowed, each in pairs
            )
        plan = unlowered(value)
        seen = Executable(self.program, plan, InterpreterDevice(plan.target)).capture(inputs)
        if any_failed(compare(self._truth(terms, self.program, inputs), seen.outputs)):
            return True
        sources = dict(zip(plan.launches, value.launches, strict=True))
        for record in (replace(each, launch=sources[each.launch]) for each in seen.launches):
            if any_failed(self._against_graph(executor, record)):
                return True
            if record.launch.expanded:
                _, allowed = records.on_interpreter(record, record.launch.kernel, plan.target)
                if any_failed(compare(allowed, record.outputs)):
                    return True
        return False

    def _terms(self, executor: Executor) -> Terms:
        return self._granted | self._declared(executor)

    def _declared(self, executor: Executor) -> Terms:
        if self.trial.is_strict:
            return Terms()
        return Terms(executor.freedoms, executor.ulps, executor.open_cases).about(self.program)

    def _truth(self, terms: Terms, graph: Program, inputs: Sequence[Array]) -> list[Enclosure]:
        is_given = graph is self.program and inputs is self.trial.inputs
        key = None if is_given else (graph, _digest(inputs)), terms
        if key not in self._truths:
            self._truths[key] = terms.evaluate(graph, inputs)
        return self._truths[key]

    def _against_graph(self, executor: Executor, record: Record) -> list[Comparison]:
        truth = self._truth(self._terms(executor), record.launch.graph, record.inputs)
        return compare(truth, record.outputs)

    def _against_interpreter(self, executor: DeviceExecutor, record: Record) -> list[Comparison]:
        """Nothing, where the record is the interpreter's or plainly the same as it."""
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
                found = records.on_interpreter(record, launch.kernel, target)
            self._interpreted[key], self._allowed[key] = found
        return [] if is_same() else compare(self._allowed[key], record.outputs)

    def _scene(
        self, plan: Plan, capture: Capture, record: Record
    ) -> tuple[Scene, list[int | None]]:
        """A launch in the program's own names, and which of its outputs each result is, if any."""
        launch, graph = record.launch, record.launch.graph
        inputs = records.positions(launch.reads, record.inputs, plan.inputs, self.trial.inputs)
        outputs = records.positions(launch.writes, record.outputs, plan.outputs, capture.outputs)
        labels = (
            records.labels(launch.name, graph.inputs, inputs, self.scene.input_labels),
            records.labels(launch.name, graph.outputs, outputs, self.scene.output_labels),
        )
        what = composed_of(f"a {launch.schedule} kernel", graph)
        return Scene(what, graph, record.inputs, *labels), outputs

    def _end_to_end(self, executor: Executor, whole: Sequence[Comparison]) -> list[Suspect]:
        wrong = [output for output, each in enumerate(whole) if each.failed][:_MOST_EXPLAINED]
        run = partial(opaque.run, executor, self.program)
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
            return records.on_interpreter(record, kernel, executor.device.target)[1][output]

        for output, truth in enumerate(own):
            if truth.failed:
                run = partial(records.alone, record, executor.device)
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
        graph, terms = part(scene.graph, output), self._terms(executor)

        def mirrored() -> Comparison:
            inputs = [np.array(np.flip(x)) for x in scene.inputs]
            with self.trial.guard(executor.name, "probing"), blaming("", scene.what):
                observed = run(inputs)[output]
            return Comparison(terms.evaluate(graph, inputs)[0], observed)

        model = Model.of(graph, scene.inputs, terms)
        fault = describe(wrong, scene, output, explain(wrong, model, mirrored))
        return Suspect(fault, graph, scene.inputs)


def _digest(arrays: Sequence[Array]) -> bytes:
    return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).digest()


def _same(a: Array, b: Array) -> bool:
    """Where a NaN was only moved, it is the reference that holds it to its bits."""
    return a.tobytes() == b.tobytes() or bool(are_alike(a, b).all())
