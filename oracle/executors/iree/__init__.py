"""The executor `iree`: a program as StableHLO, compiled by IREE's llvm-cpu for the host."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.host.extras import EXTRAS, require_extra
from accy.ir import SCALAR_OPS, Array, Op, Program, Target, f64
from oracle.executors import reproducer
from oracle.executors.interface import Due, SkipError
from oracle.executors.iree import deviations, diagnostics
from oracle.executors.samples import sample
from oracle.executors.stablehlo import StableHloExecutor, module

FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
)
# It runs on the caller's thread. The run's own workers already fill the cores.
DRIVER = "local-sync"

_LISTED_FLAGS = json.dumps(FLAGS, indent=4)
_HEADER = """
from importlib.metadata import version

import iree.compiler
import iree.runtime
import numpy as np
"""
_RUN = f"""
binary = iree.compiler.compile_str(MODULE, input_type="stablehlo", extra_args=FLAGS)
config = iree.runtime.Config("{DRIVER}")
loaded = iree.runtime.VmModule.copy_buffer(config.vm_instance, binary)
results = iree.runtime.load_vm_module(loaded, config).main(*inputs)
results = [results] if isinstance(results, iree.runtime.DeviceArray) else results or []
results = [np.array(x.to_host()) for x in results]
"""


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

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        return reproducer.script(
            inputs,
            due,
            compiler="IREE's llvm-cpu",
            seen_with=self._version,
            version="f\"IREE {version('iree-base-compiler')}\"",
            header=f'{_HEADER}\nMODULE = r"""\n{module(program)}"""\nFLAGS = {_LISTED_FLAGS}',
            run=_RUN,
        )

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        import iree.runtime

        binary = _compile(module(program))
        if isinstance(binary, Exception):
            raise binary.with_traceback(None)
        config = _config()
        loaded = iree.runtime.VmModule.copy_buffer(config.vm_instance, binary)
        results = iree.runtime.load_vm_module(loaded, config).main(*map(np.asarray, inputs))
        results = [results] if len(program.outputs) == 1 else results or []
        return [np.array(x.to_host()) for x in results]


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


@functools.cache
def _config() -> Any:
    import iree.runtime

    return iree.runtime.Config(DRIVER)


@functools.lru_cache(maxsize=128)
def _compile(text: str) -> bytes | Exception:
    """A failure is returned, so that it is cached for the program's other inputs."""
    from iree.compiler import CompilerToolError, compile_str

    try:
        return bytes(compile_str(text, input_type="stablehlo", extra_args=FLAGS))
    except CompilerToolError as error:
        return diagnostics.failure(str(error))
