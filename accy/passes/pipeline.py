"""The pipeline: named stages that lead from a program to a plan with code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from accy.backends import Backend
from accy.expand import expand
from accy.host.float_mode import in_default_mode
from accy.ir import AccyError, Target
from accy.passes.fold import fold
from accy.passes.freedoms import spend, widen
from accy.passes.fuse import fuse
from accy.passes.lowering import emit
from accy.passes.plan import Launch, Plan, map_steps
from accy.passes.planner import make_plan
from accy.passes.reuse import reuse
from accy.passes.simplify import simplify
from accy.passes.split import split
from accy.tracing import share


@dataclass(frozen=True)
class Context:
    target: Target
    backend: Backend


# A stage takes what the one before it gave. Every such value can be printed.
Stage: TypeAlias = Callable[[Any, Context], Any]


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[tuple[str, Stage], ...]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.stages)

    def __str__(self) -> str:
        return " > ".join(self)

    def __getitem__(self, name: str) -> Stage:
        return self.stages[self._position(name)][1]

    def replace(self, name: str, stage: Stage) -> Pipeline:
        at = self._position(name)
        return Pipeline((*self.stages[:at], (name, stage), *self.stages[at + 1 :]))

    def through(self, name: str) -> Pipeline:
        """The stages up to and including `name`."""
        return Pipeline(self.stages[: self._position(name) + 1])

    @in_default_mode
    def __call__(self, value: Any, context: Context) -> Any:
        for _, stage in self.stages:
            value = stage(value, context)
        return value

    def _position(self, name: str) -> int:
        if name not in self:
            raise AccyError("unknown_stage", f"{name!r} is not a stage of: {self}")
        return list(self).index(name)


def _on_launches(change: Callable[[Launch, Context], Launch]) -> Stage:
    def stage(plan: Plan, context: Context) -> Plan:
        steps = map_steps(plan.steps, lambda s: change(s, context) if isinstance(s, Launch) else s)
        return replace(plan, steps=steps)

    return stage


def _spend(launch: Launch, context: Context) -> Launch:
    return replace(launch, kernel=spend(launch.kernel, context.target))


def _expand(launch: Launch, context: Context) -> Launch:
    expanded = expand(launch.kernel, context.target, context.backend.is_native)
    return replace(launch, expanded=expanded)


def _emit(launch: Launch, context: Context) -> Launch:
    assert launch.expanded, "the plan has not been through the expand stage"
    # The judge runs an authored kernel through these stages, and must get the code that users do.
    block = launch.kernel.required_block if launch.schedule == "authored" else launch.block
    return replace(launch, lowered=emit(launch.expanded, context.target, context.backend, block))


DEFAULT = Pipeline(
    (
        ("simplify", lambda program, context: simplify(program)),
        ("fold", lambda program, context: fold(program, context.target)),
        ("share", lambda program, context: share(program)),
        ("widen", lambda program, context: widen(program)),
        ("split", lambda program, context: split(program, context.target)),
        ("fuse", lambda program, context: fuse(program, context.target)),
        ("schedule", lambda fused, context: make_plan(fused, context.target)),
        ("reuse", lambda plan, context: reuse(plan)),
        ("spend", _on_launches(_spend)),
        ("expand", _on_launches(_expand)),
        ("emit", _on_launches(_emit)),
    )
)
