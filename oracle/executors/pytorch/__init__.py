"""The executors `torch` and `inductor`: a program as PyTorch code, run eagerly or compiled.

A program's largest input decides how it is written, so that reducing a case seldom changes that.
"""

from __future__ import annotations

import functools
import math
import os
import shutil
import sys
import zlib
from collections.abc import Sequence
from dataclasses import replace

from accy.host.extras import EXTRAS, require_extra
from accy.interop.pytorch.writing import refusal, sorts, to_torch
from accy.interop.pytorch.writing.code import Style, dtype
from accy.ir import AccyError, Array, Op, Program, Target
from oracle.executors.interface import Due, Executor
from oracle.executors.pytorch import calls, deviations, originals
from oracle.executors.pytorch.reproducer import script

# torch.compile unrolls a Python loop, and each copy of the body may cost a run of the C++ compiler.
_MOST_UNROLLED = 16
# A call at other sizes may make a tensor twice as large, or give it this many elements.
_SMALL = 1 << 16


class Torch(Executor):
    name = "torch"
    compiler = "Eager PyTorch"
    freedoms = deviations.FREEDOMS
    ulps = deviations.ULPS
    open_cases = deviations.OPEN_CASES

    def __init__(self, target: Target | None = None) -> None:
        require_extra("torch", f"the executor {self.name}", kind="no_device")
        self._version = f"torch {(EXTRAS['torch'].installed() or {})['torch']}"
        self.description = f"{self.compiler} on the CPU ({self._version})"

    def source(self, program: Program) -> str:
        """Code that leaves in `f` the function to call."""
        return _eager_source(program)

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        from accy.interop.pytorch.dtypes import to_array, to_tensor

        tensors = map(to_tensor, inputs, (port.format for port in program.inputs))
        return list(map(to_array, calls.written(self.source(program))(*tensors)))

    def for_original(self, program: Program) -> Executor:
        return originals.eager(self, program) if program.torch_function else self

    def refusal(self, op: Op) -> str:
        return refusal(op)

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        return script(self.source(program), program, inputs, due, self.compiler, self._version)


class Inductor(Torch):
    name = "inductor"
    compiler = "torch.compile"
    freedoms = deviations.COMPILED_FREEDOMS

    def __init__(self, target: Target | None = None) -> None:
        super().__init__(target)
        # Inductor's own choice. Without it, every case would be reported as a crash.
        cxx = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if not shutil.which(cxx):
            advice = f"the executor inductor needs the C++ compiler {cxx}. Install it, or set CXX."
            raise AccyError("no_device", advice)

    def source(self, program: Program) -> str:
        return _compiled_source(program)

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        calls.require_compiling()
        return super().run(program, inputs)

    def for_original(self, program: Program) -> Executor:
        return originals.compiled(self, program) if program.torch_function else self

    def refusal(self, op: Op) -> str:
        if op.name == "scan" and op.attrs["length"] > _MOST_UNROLLED and not sorts.network(op):
            return f"torch.compile would unroll a scan of more than {_MOST_UNROLLED} steps"
        return refusal(op)


def _choice(program: Program) -> int:
    largest = max(program.body.params, key=lambda var: var.size, default=None)
    return zlib.crc32(str(largest and largest.type).encode())


@functools.lru_cache(maxsize=128)
def _eager_source(program: Program) -> str:
    return to_torch(program, Style(in_place=_choice(program) % 3 == 0))


@functools.lru_cache(maxsize=128)
def _compiled_source(program: Program) -> str:
    """With `fullgraph`, no part can fall back to eager PyTorch and pass unseen."""
    choice = _choice(program)
    style = Style(in_place=choice % 3 == 0, traced=True)
    resized = _resized(program, style, is_smaller=choice & 4 > 0) if choice % 4 == 0 else {}
    text = to_torch(program, replace(style, dynamic=tuple(resized)))
    text += f"\n\nf = torch.compile(f, fullgraph=True, dynamic={bool(resized)})\n"
    if resized:
        text += f"f({_zeros(program, resized)})  # compiles it at other sizes\n"
    return text


def _resized(program: Program, style: Style, *, is_smaller: bool) -> dict[int, int]:
    """Other values for those extents of the inputs that the written function does not fix."""
    resized: dict[int, int] = {}
    if any(op.name in ("if", "iterate", "while") for op in program.body.walk()):
        return resized  # Zeros might never end a loop, and would try only one branch.
    values = [*program.body.params, *(var for op in program.body.walk() for var in op.results)]
    for extent in sorted({n for port in program.inputs for n in port.shape if n > 1}):
        wider = resized | {extent: extent // 2 + 1 if is_smaller and extent > 4 else extent + 19}
        if any(math.prod(wider.get(n, n) for n in x.shape) > 2 * x.size + _SMALL for x in values):
            continue
        text = to_torch(program, replace(style, dynamic=tuple(wider)))
        try:
            exec(f"{text}\nf({_zeros(program, wider)})", {})
        except (RuntimeError, IndexError, ValueError):
            continue
        resized = wider
    return resized


def _zeros(program: Program, resized: dict[int, int]) -> str:
    return ", ".join(
        f"torch.zeros({[resized.get(n, n) for n in port.shape]}, dtype={dtype(port.format)})"
        for port in program.inputs
    )
