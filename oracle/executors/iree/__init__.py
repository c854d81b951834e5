"""The executor `iree`: a program as StableHLO, compiled by IREE's llvm-cpu for the host."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.host.extras import EXTRAS, require_extra
from accy.ir import Array, Program, Target
from oracle.executors.interface import Due
from oracle.executors.iree import deviations, diagnostics
from oracle.executors.stablehlo import StableHloExecutor, module

FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
)
# It runs on the caller's thread. The run's own workers already fill the cores.
DRIVER = "local-sync"


class Iree(StableHloExecutor):
    name = "iree"
    freedoms = deviations.FREEDOMS
    ulps = deviations.ULPS
    open_cases = deviations.OPEN_CASES

    def __init__(self, target: Target | None = None) -> None:
        require_extra("iree", "the executor iree", kind="no_device")
        self._version = f"IREE {(EXTRAS['iree'].installed() or {})['iree-base-compiler']}"
        self.description = f"StableHLO on llvm-cpu ({self._version})"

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
