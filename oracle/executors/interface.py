"""What an executor must provide: outputs for a program, and the freedoms that it takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from accy.ir import Array, Freedoms, Op, Program
from oracle.truth import Enclosure
from oracle.truth.latitude import OpenCases


class SkipError(Exception):
    """An executor was not run, for the reason given."""


@dataclass(frozen=True)
class Due:
    """The expected value of the element at `index` in the program's output number `output`."""

    output: int
    index: tuple[int, ...]
    allowed: Enclosure


class Executor(ABC):
    """`freedoms` and `ulps` are what it takes beyond the program's own `math`.

    A key of `ulps` is an op, or an op and a format, as in "tanh f32". `open_cases` finds, for an
    op, the elements that its own specification leaves open. An explicit `strict` grants none.
    An entry point of the group `accy.executors` names a function from a target, or None, to one.
    """

    name: str
    description: str = ""
    freedoms: Freedoms = frozenset()
    ulps: Mapping[str, float] = MappingProxyType({})
    open_cases: OpenCases = MappingProxyType({})

    @abstractmethod
    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Any]:
        """One array for each of the program's outputs, from one for each of its inputs."""

    def as_run(self, program: Program) -> Program:
        """The program that its results are held to, if it runs another form of it."""
        return program

    def for_original(self, program: Program) -> Executor:
        """What runs in its place, if it takes the user's function that `program` came from."""
        return self

    def refusal(self, op: Op) -> str:
        """Why it cannot run `op`, if it cannot. The outputs that need that op are skipped."""
        return ""

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        """A script for a bug report. `due` is None if the executor gave no result at all."""
        return ""
