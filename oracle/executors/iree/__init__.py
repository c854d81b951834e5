"""The executor `iree`: a program as StableHLO, compiled by IREE's llvm-cpu for the host."""

from __future__ import annotations

import functools
import inspect
import subprocess
from collections.abc import Sequence

import numpy as np

from accy.host.extras import EXTRAS, require_extra
from accy.ir import SCALAR_OPS, AccyError, Array, Op, Program, Shape, Target, f64
from oracle.executors import reproducer
from oracle.executors.interface import Due, SkipError
from oracle.executors.iree import deviations, diagnostics, tools
from oracle.executors.samples import sample
from oracle.executors.stablehlo import StableHloExecutor, module


class Iree(StableHloExecutor):
    name = "iree"
    freedoms = deviations.FREEDOMS
    ulps = deviations.ULPS
    open_cases = deviations.OPEN_CASES

    def __init__(self, target: Target | None = None) -> None:
        require_extra("iree", "the executor iree", kind="no_device")
        self._version = f"IREE {(EXTRAS['iree'].installed() or {})['iree-base-compiler']}"
        self.description = f"StableHLO on llvm-cpu ({self._version})"

    def refusal(self, op: Op) -> str:
        return super().refusal(op) or (_unimplemented(sample(op)) if _is_doubtful(op) else "")

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        binary = _compile(module(program))
        if isinstance(binary, Exception):
            raise binary.with_traceback(None)
        try:
            return tools.run_module(binary, list(map(np.asarray, inputs)), _types(program))
        except subprocess.TimeoutExpired:
            raise AccyError("hang", f"It was stopped after {tools.SECONDS} s.") from None
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace")
            raise diagnostics.run_failure(error.returncode, said) from None

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        *_, code = inspect.getsource(tools).split('"""', 2)
        code = code.replace(
            "import numpy", "import ml_dtypes  # it names bf16 and f8\nimport numpy"
        )
        return reproducer.script(
            program,
            inputs,
            due,
            compiler="IREE's llvm-cpu",
            seen_with=self._version,
            version="f\"IREE {distribution('iree-base-compiler').version}\"",
            header=f'{code}\n\nMODULE = r"""\n{module(program)}"""',
            run=f"results = run_module(compile_module(MODULE), inputs, {_types(program)})",
        )


def _types(program: Program) -> list[tuple[str, Shape]]:
    return [(port.format.dtype.name, port.shape) for port in program.outputs]


def _is_doubtful(op: Op) -> bool:
    """Whether to ask IREE about `op` alone, which costs a compile.

    It lacks many ops on 8-bit floats, and those on f64 that would need the C library.
    """
    if op.name not in SCALAR_OPS and op.name != "convert":
        return False
    formats = {var.format for var in (*op.operands, op.result)}
    is_called = op.name == "rem" or (op.name != "convert" and SCALAR_OPS[op.name].elementary)
    return any(each.is_float and each.bits == 8 for each in formats) or (
        is_called and f64 in formats
    )


@functools.cache
def _unimplemented(program: Program) -> str:
    outcome = _compile(module(program))
    return str(outcome) if isinstance(outcome, SkipError) else ""


@functools.lru_cache(maxsize=128)
def _compile(text: str) -> bytes | Exception:
    """A failure is returned, so that it is cached for the program's other inputs."""
    from iree.compiler import CompilerToolError

    try:
        return tools.compile_module(text)
    except CompilerToolError as error:
        return diagnostics.compile_failure(str(error))
