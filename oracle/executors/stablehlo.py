"""What the executors that compile StableHLO share.

An imported program runs as it was imported, since accy's rewrite of it may avoid the fault.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from accy.interop.stablehlo.reading import unwidened
from accy.interop.stablehlo.writing import refusal, to_stablehlo
from accy.ir import Op, Program
from oracle.executors.interface import Executor


class StableHloExecutor(Executor):
    """A compiler that is given `module(program)`."""

    def as_run(self, program: Program) -> Program:
        return _unwidened(program, program.original) if program.original else program

    def refusal(self, op: Op) -> str:
        return refusal(op)


def module(program: Program) -> str:
    return program.original or _written(program)


# The search for a fault's site compiles the same single ops for one set of inputs after another.
@functools.lru_cache(maxsize=128)
def _written(program: Program) -> str:
    return to_stablehlo(program)


@functools.lru_cache(maxsize=2)
def _unwidened(program: Program, original: str) -> Program:
    """Importing makes long sums of narrow floats accumulate in f32, which StableHLO does not."""
    if not any(op.name == "convert" for op in program.body.walk()):
        return program
    return replace(program, body=unwidened(original)).with_original(original)
