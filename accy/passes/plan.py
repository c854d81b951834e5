"""What compiling gives: buffers, and nested steps on them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
    shared_bytes: int = 0
    updates: bool = False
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
        return [step for step in walk(self.steps) if isinstance(step, Launch)]


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step at any depth, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from walk(step.test + step.body)
        elif isinstance(step, Branch):
            yield from walk(step.if_true + step.if_false)
