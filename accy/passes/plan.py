"""The result of compiling: buffers, and the nested steps that run on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from accy.backends import Code
from accy.ir import Constant, Dim3, Format, Kernel, Program, Target


@dataclass(frozen=True, eq=False)
class Slot:
    """A buffer of the plan. One with `contents` is filled once and never written."""

    format: Format
    count: int
    contents: Constant | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel that computes `graph`, whose inputs are in `reads` and outputs in `writes`.

    Its arguments are `reads`, `writes`, `workspace` and `scalars`, in that order. The workspace
    is zero when it starts. If it `updates`, its first output starts as a copy of its first input.
    """

    kernel: Kernel
    schedule: str
    grid: Dim3
    block: Dim3
    graph: Program
    reads: tuple[Slot, ...]
    writes: tuple[Slot, ...]
    workspace: tuple[Slot, ...] = ()
    scalars: tuple[int, ...] = ()
    updates: bool = False
    expanded: Kernel | None = field(default=None, repr=False)
    lowered: Code | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def code(self) -> str:
        """The kernel's LLVM IR, PTX or expanded kernel IR."""
        assert self.lowered is not None, "the plan has not been through the emit stage"
        return self.lowered.text


@dataclass(frozen=True)
class Copy:
    """Copies `source` to `to`. In a `Loop`, one that is `stacked` has a slice for each trip."""

    to: Slot
    source: Slot
    stacked: Slot | None = None


@dataclass(frozen=True)
class Loop:
    """Runs `body` for `trips` trips, or, with a `flag`, for as long as `test` leaves it true."""

    body: tuple[Step, ...]
    trips: int = 0
    reverse: bool = False
    test: tuple[Step, ...] = ()
    flag: Slot | None = None


@dataclass(frozen=True)
class Branch:
    flag: Slot
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


Step: TypeAlias = Launch | Copy | Loop | Branch


@dataclass(frozen=True)
class Plan:
    program: Program
    target: Target
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    steps: tuple[Step, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in _walk(self.steps) if isinstance(step, Launch)]

    @property
    def buffers(self) -> list[Slot]:
        """Every slot: the inputs, the outputs, and then constants and temporaries."""
        used = (slot for step in _walk(self.steps) for slot in slots_of(step))
        return list(dict.fromkeys((*self.inputs, *self.outputs, *used)))

    def __str__(self) -> str:
        names = {slot: f"b{number}" for number, slot in enumerate(self.buffers)}
        ports = (*self.program.inputs, *self.program.outputs)
        roles = dict(zip((*self.inputs, *self.outputs), (port.name for port in ports), strict=True))
        lines = [f"plan {self.program.name!r} for {self.target.name}"]
        for slot, name in names.items():
            role = repr(roles[slot]) if slot in roles else "constant" if slot.contents else ""
            lines.append(f"  {name}: {slot.format}[{slot.count}] {role}".rstrip())
        return "\n".join([*lines, *_lines(self.steps, names, "  ")]) + "\n"


def _lines(steps: Sequence[Step], names: dict[Slot, str], indent: str) -> Iterator[str]:
    deeper = indent + "  "
    for step in steps:
        match step:
            case Launch():
                writes = ", ".join(names[slot] for slot in step.writes)
                reads = ", ".join(names[slot] for slot in step.reads)
                shape = f"{step.schedule}, grid {step.grid}, block {step.block}"
                yield f"{indent}{writes} = {step.name}({reads})  # {shape}"
            case Copy(to, source, stacked):
                ends = (names[slot] + "[trip]" * (slot is stacked) for slot in (to, source))
                yield indent + " = ".join(ends)
            case Loop(body, trips, reverse, flag=None):
                yield f"{indent}repeat {trips} times{', backwards' * reverse}:"
                yield from _lines(body, names, deeper)
            case Loop(body, test=test, flag=Slot() as flag):
                yield f"{indent}repeat:"
                yield from _lines(test, names, deeper)
                yield f"{deeper}stop unless {names[flag]}"
                yield from _lines(body, names, deeper)
            case Branch(flag, if_true, if_false):
                yield f"{indent}if {names[flag]}:"
                yield from _lines(if_true, names, deeper)
                yield f"{indent}else:"
                yield from _lines(if_false, names, deeper)


def _walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step at any depth, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from _walk(step.test + step.body)
        elif isinstance(step, Branch):
            yield from _walk(step.if_true + step.if_false)


def map_steps(steps: Sequence[Step], change: Callable[[Step], Step]) -> tuple[Step, ...]:
    """`steps` with `change` applied to each, at any depth."""

    def visit(step: Step) -> Step:
        if isinstance(step, Loop):
            step = replace(
                step, test=map_steps(step.test, change), body=map_steps(step.body, change)
            )
        elif isinstance(step, Branch):
            step = Branch(
                step.flag, map_steps(step.if_true, change), map_steps(step.if_false, change)
            )
        return change(step)

    return tuple(map(visit, steps))


def slots_of(step: Step) -> tuple[Slot, ...]:
    """The slots that `step` itself touches; those of a launch are its arguments, in order."""
    if isinstance(step, Launch):
        return (*step.reads, *step.writes, *step.workspace)
    if isinstance(step, Copy):
        return step.to, step.source
    return (step.flag,) if step.flag else ()
