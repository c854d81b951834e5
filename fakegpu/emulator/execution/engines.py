"""Which of the two engines runs a launch.

A program starts on the reference engine, and is compiled step by step as that pays. Its first
launch spends only a little of its time on that, unless the rest would surely take longer.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from accy.ir import AccyError
from accy.ir.targets import TensorCore
from accy.sanitizer import Batch
from fakegpu.emulator.instructions.operands import Jump
from fakegpu.emulator.linking.decoder import Program

if TYPE_CHECKING:
    from fakegpu.emulator.native.engine import Engine

_ENGINE = "fakegpu.emulator.native.engine"
_SETTINGS = "auto", "reference", "native", "both"
# The share of a launch's time that may go to compiling, though it may end before that is done.
_SPECULATION = 0.05
# Less than this says little of how long the rest of a launch will take.
_SAMPLE_SECONDS = 0.02
# The time that is left may have been overestimated by this factor.
_MARGIN = 2
_FEW_THREADS, _FEW_INSTRUCTIONS = 256, 40


class Estimate(NamedTuple):
    """The seconds that the next step of compiling takes, and at most about those of all steps."""

    step: float
    total: float


def engine_setting() -> str:
    setting = os.environ.get("ACCY_EMULATOR_ENGINE", "").strip() or "auto"
    if setting not in _SETTINGS:
        problem = f"ACCY_EMULATOR_ENGINE is {setting!r}; it must be one of {', '.join(_SETTINGS)}"
        raise AccyError("bad_setting", problem)
    return setting


def _steps(program: Program, core: TensorCore) -> Generator[Estimate, None, Engine | None]:
    if not all(isinstance(x.action, Jump) or x.operands.operation for x in program.code):
        return None
    lowering = 2e-5 * len(program.code) + (0.002 if _ENGINE in sys.modules else 0.06)
    yield Estimate(lowering, lowering + 0.2 + 0.02 * len({x.operands.opcode for x in program.code}))
    # Most programs never get here, and importing takes longer than running them.
    from fakegpu.emulator.native.engine import build

    return (yield from build(program, core))


class Compilation:
    """One program's. Once it `is_over`, there is an `engine` if there can be one."""

    def __init__(self, program: Program, core: TensorCore) -> None:
        self.engine: Engine | None = None
        self.is_over = False
        self._is_short = len(program.code) <= _FEW_INSTRUCTIONS and not program.loops
        # The seconds of its launches on the reference engine, and those spent on compiling.
        self.interpreted = self._paid = 0.0
        self._start = partial(_steps, program, core)
        self._steps, self._next = self._start(), Estimate(0, 0)
        self.advance(0)

    @staticmethod
    def of(program: Program, core: TensorCore) -> Compilation:
        if core not in program.compilations:
            program.compilations[core] = Compilation(program, core)
        compilation: Compilation = program.compilations[core]
        return compilation

    def is_quicker_without(self, threads: int) -> bool:
        """Whether the reference engine would end a launch before the native one had started."""
        return self._is_short and threads <= _FEW_THREADS

    def advance(self, allowance: float, saving: float = 0) -> None:
        """Go on until `allowance` seconds are spent in all, or to the end if that saves more."""
        while not self.is_over and (
            self._paid + self._next.step <= allowance or self._next.total < saving
        ):
            start, steps = time.perf_counter(), self._steps
            # A generator that is interrupted cannot go on, and two threads cannot share one.
            self._steps = self._start()
            try:
                self._next, self._steps = next(steps), steps
            except StopIteration as end:
                self.engine, self.is_over = end.value, True
            self._paid += time.perf_counter() - start


class Forecast:
    """Follows one launch on the reference engine, and compiles as far as what is left of it pays.

    The time that is left is judged from the pace of its batches, and of its outermost loops.
    """

    def __init__(self, compilation: Compilation, on_engine: Callable[[], None]) -> None:
        self._compilation, self._on_engine = compilation, on_engine
        self._earlier, self._latest = compilation.interpreted, time.perf_counter()
        self._spent = self._batches_left = 0.0
        # When each measure of the work that is left was first taken, and its values then.
        self._first: dict[Hashable, tuple[float, Sequence[float]]] = {}

    def start_batch(self, batch: Batch) -> None:
        blocks_left = batch.grid.block_count - batch.first_block
        self._batches_left = blocks_left / batch.block_count
        # The first batch also pays for the memory that the launch maps and copies.
        if batch.first_block:
            self._first = {None: self._first[None]} if None in self._first else {}
            self._consider(self._seconds_left(None, [blocks_left]))

    def trip(self, loop: Hashable, gaps: Callable[[], Sequence[float]] | None) -> None:
        """`gaps` are those of the comparisons that may end an outermost loop."""
        if self.tally() > _SAMPLE_SECONDS and not self._compilation.is_over:
            self._consider(self._seconds_left(loop, gaps()) * self._batches_left if gaps else 0)

    def tally(self) -> float:
        """The seconds of this launch so far, less those of compiling."""
        now = time.perf_counter()
        self._spent, self._latest = self._spent + now - self._latest, now
        self._compilation.interpreted = self._earlier + self._spent
        return self._spent

    def _seconds_left(self, key: Hashable, now: Sequence[float]) -> float:
        then, before = self._first.setdefault(key, (self.tally(), now))
        ratios = (new / (old - new) for old, new in zip(before, now, strict=True) if new < old)
        return (
            (self._spent - then) * min(ratios, default=0) * (self._spent - then > _SAMPLE_SECONDS)
        )

    def _consider(self, left: float) -> None:
        allowance = self._earlier + _SPECULATION * (self.tally() + left)
        self._compilation.advance(allowance, left / _MARGIN)
        self._latest = time.perf_counter()
        if self._compilation.engine:
            self._on_engine()
