"""Which of the two engines runs a launch.

A program starts on the reference engine, and is compiled once that would pay. If this happens in
the middle of a launch, the reference engine runs on meanwhile, and again if the native one gives up.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from accy.host.float_mode import in_default_mode
from accy.ir import require
from accy.ir.targets import TensorCore
from fakegpu.emulator.instructions.operands import Jump
from fakegpu.emulator.linking.decoder import Program

if TYPE_CHECKING:
    from fakegpu.emulator.native.engine import Engine

_SETTINGS = "auto", "reference", "native", "both"
# About the seconds of Python that compiling takes, for a program and for each instruction.
_FIXED_COST, _COST_EACH = 0.1, 1e-4
# A first launch is held up for that only if it is expected to take this many times as long.
_PAYOFF = 4
# Less than this says little of how long the other blocks will take.
_SAMPLE_SECONDS = 0.03


def engine_setting() -> str:
    setting = os.environ.get("ACCY_EMULATOR_ENGINE", "").strip() or "auto"
    problem = f"ACCY_EMULATOR_ENGINE is {setting!r}; it must be one of {', '.join(_SETTINGS)}"
    require(setting in _SETTINGS, "bad_setting", problem)
    return setting


class Compilation:
    """Whether and when one program is compiled. `spent` is its time on the reference engine."""

    def __init__(self, program: Program, core: TensorCore) -> None:
        self._program, self._core = program, core
        self.engine: Engine | None = None
        self.is_settled = not all(
            isinstance(action, Jump) or operands.operation for action, _, operands in program.code
        )
        self.spent, self.cost = 0.0, _FIXED_COST + _COST_EACH * len(program.code)

    @staticmethod
    def of(program: Program, core: TensorCore) -> Compilation:
        if core not in program.compilations:
            program.compilations[core] = Compilation(program, core)
        compilation: Compilation = program.compilations[core]
        return compilation

    @in_default_mode
    def finish(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        # Most programs never get here, and importing takes longer than running them.
        from fakegpu.emulator.native.engine import build

        self.engine = self.engine or build(self._program, self._core, is_wanted)
        self.is_settled = is_wanted()


class Takeover:
    """Watches a launch on the reference engine, and compiles in another thread if it is long.

    `switch` is called once there is native code. No thread outlives the `with`.
    """

    def __init__(self, compilation: Compilation, switch: Callable[[Engine], None]) -> None:
        self._compilation, self._switch = compilation, switch
        self._start = time.perf_counter()
        self._compiling: Future[None] | None = None
        self._is_wanted = True

    def __enter__(self) -> Takeover:
        return self

    def __exit__(self, *_: object) -> None:
        self._compilation.spent += time.perf_counter() - self._start
        self._is_wanted = False
        if self._compiling:
            self._compiling.result()

    def poll(self, done: float) -> None:
        """`done` is the share of the launch's blocks that have run."""
        compilation = self._compilation
        if not self._compiling:
            spent = time.perf_counter() - self._start
            left = spent / done - spent if done and spent > _SAMPLE_SECONDS else spent
            if left >= _PAYOFF * compilation.cost:
                thread = ThreadPoolExecutor(1)
                self._compiling = thread.submit(compilation.finish, lambda: self._is_wanted)
                thread.shutdown(wait=False)
        elif self._is_wanted and self._compiling.done():
            self._is_wanted = False
            if compilation.engine:
                self._switch(compilation.engine)
