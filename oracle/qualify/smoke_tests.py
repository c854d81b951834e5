"""Smoke tests, which run first: a few cases that cover every op, construct and schedule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import accy
from accy import kernel as k
from accy.backends.ptx import BACKEND
from accy.ir import ELEMENTWISE, OPS, TARGETS, Kernel, Program, Target
from accy.passes.lowering import lower
from oracle.executors.registry import Panel
from oracle.judge import Trial, judge
from oracle.judge.outcomes import Guard
from oracle.qualify.comparison import gpus
from oracle.running.units import Probe, SuiteUnit
from properties import SUITES, Launch
from properties.ops import cells_of
from properties.programs.coverage import SCHEDULES, schedules
from reports import Report
from reports.model import Cell, Verdict

# Cases are chosen for this target on any machine, so that they depend on the seed alone.
_CHOSEN_FOR = TARGETS["sm_90"]
_MOST_PASSES = 4
# No user can write these kernel ops. Only schedules use them: on a CPU, and on a GPU.
_IN_CPU_SCHEDULES = frozenset({"fma_pairs", "prefetch"})
_IN_GPU_MATMULS = frozenset({"load_matrix"})


class _Goal(NamedTuple):
    """The names that a suite must cover, and which of them a trial covers on a target."""

    suite: str
    kind: str
    names: frozenset[str]
    reached_by: Callable[[Trial, Target], set[str]]

    def cell(self, name: str) -> Cell:
        return Cell(f"{self.kind.split()[0]} {name}", "any")


def _of_dialect(dialect: str) -> frozenset[str]:
    return frozenset(name for name, row in OPS.items() if dialect in row.dialects) - ELEMENTWISE


def _scalar_ops(trial: Trial, target: Target) -> set[str]:
    return {cell.family for cell in trial.cells}


def _ops(trial: Trial, target: Target) -> set[str]:
    function = trial.function if isinstance(trial.function, Program) else trial.function.kernel
    functions = [function] if isinstance(function, Program | Kernel) else []
    if isinstance(function, Kernel) and "approx" in function.math:  # only lowering writes estimates
        functions.append(lower(function, target, BACKEND).kernel)
    return {op.name for each in functions for op in each.body.walk()}


def _matmul_ops(trial: Trial, target: Target) -> set[str]:
    program = trial.function
    assert isinstance(program, Program)
    if not any(op.name == "dot" and op.operands[0].format.is_narrow for op in program.body.walk()):
        return set()
    kernels = accy.compile(program, target=target).kernels
    return {op.name for each in kernels for op in each.kernel.body.walk()}


def _schedules(trial: Trial, target: Target) -> set[str]:
    assert isinstance(trial.function, Program)
    return set(_planned(trial.function, target))


@functools.lru_cache(maxsize=2)
def _planned(program: Program, target: Target) -> list[str]:
    return [name.removeprefix("gpu ") for name in schedules(program, target)]


_ON_GPU = frozenset(name.removeprefix("gpu ") for name in SCHEDULES if name.startswith("gpu "))
_WRITABLE = _of_dialect("kernel") - _IN_CPU_SCHEDULES - _IN_GPU_MATMULS
_GOALS = (
    _Goal("kernels", "kernel construct", _WRITABLE, _ops),
    _Goal("programs", "tensor op", _of_dialect("graph"), _ops),
    _Goal("programs", "schedule", _ON_GPU, _schedules),
    _Goal("programs", "product op", _IN_GPU_MATMULS, _matmul_ops),
    _Goal("ops", "scalar op", ELEMENTWISE, _scalar_ops),
)


@dataclass(frozen=True)
class SmokeTest:
    """Each case of a suite that reaches something which no earlier one did."""

    suite: str
    seed: int

    def __str__(self) -> str:
        return f"the smoke test of {self.suite}, seed {self.seed}"

    def trials(self) -> Iterator[Probe]:
        wanted = {goal: set(goal.names) for goal in _goals([self.suite])}
        for trial in self._candidates(wanted.values()):
            found = {
                goal: names & goal.reached_by(trial, _CHOSEN_FOR)
                for goal, names in wanted.items()
                if names
            }
            if any(found.values()):
                yield functools.partial(_visit, trial, list(wanted))
            for goal, names in found.items():
                wanted[goal] -= names
            if not any(wanted.values()):
                return

    def _candidates(self, wanted: Collection[set[str]]) -> Iterator[Trial]:
        if self.suite == "kernels":
            yield _never_generated()
        for batch in range(_MOST_PASSES * SUITES[self.suite].batches):
            # Most batches of ops repeat earlier ones in other formats, and need not be generated.
            if self.suite != "ops" or any(names & _families(batch) for names in wanted):
                yield from SuiteUnit(self.suite, self.seed, batch).trials()


def _families(batch: int) -> set[str]:
    return {Cell(*cell).family for cell in cells_of(batch)}


def _never_generated() -> Trial:
    @k.define(k.buffer(accy.f32, 1), grid=1, block=1, math="approx")
    def greet(x: k.Buffer) -> None:
        k.print("accy qualify: thread {} is testing that a kernel can print", k.thread_id("x"))
        x[0] = accy.exp2(x[0])

    launch = Launch(greet, args=[np.array([1.5], np.float32)])
    return Trial(launch, (), "kernels", "a kernel that prints and estimates")


def _visit(trial: Trial, goals: Sequence[_Goal], panel: Panel, guard: Guard) -> Report:
    report = judge(replace(trial, guard=guard), panel)
    for gpu in gpus(panel):
        verdict = next(v for (_, name, v) in report.cases if name == gpu.name)
        for goal in goals:
            for name in goal.names & goal.reached_by(trial, gpu.device.target):
                report.cells[goal.cell(name), gpu.name, verdict] += 1
    return report


def _goals(suites: Sequence[str]) -> list[_Goal]:
    return [goal for goal in _GOALS if goal.suite in suites]


def smoke_test_units(suites: Sequence[str], seed: int) -> list[SmokeTest]:
    return [
        SmokeTest(suite, seed) for suite in dict.fromkeys(goal.suite for goal in _goals(suites))
    ]


def required(suites: Sequence[str]) -> frozenset[Cell]:
    return frozenset(goal.cell(name) for goal in _goals(suites) for name in goal.names)


def reach(report: Report, suites: Sequence[str], gpu: str) -> dict[str, str]:
    """For each kind of thing, how many the GPU has run, and which it has not."""
    ran = {cell for cell, name, v in report.cells if name == gpu and v is not Verdict.SKIPPED}
    rows = {}
    for goal in _goals(suites):
        missed = sorted(name for name in goal.names if goal.cell(name) not in ran)
        count = f"{len(goal.names) - len(missed)} of {len(goal.names)}"
        rows[f"{goal.kind}s"] = f"{count}; not reached: {', '.join(missed)}" if missed else count
    return rows
