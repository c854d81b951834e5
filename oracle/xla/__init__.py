"""The executor `xla`: a program as StableHLO, compiled by jaxlib's XLA for the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.interop.export import refusal, to_stablehlo
from accy.ir import Array, Op, Program, Target
from accy.ir.extras import EXTRAS, require_extra
from oracle.executors import Due, Executor
from oracle.xla import declared
from oracle.xla.reproducer import script


class Xla(Executor):
    name = "xla"
    freedoms = declared.FREEDOMS
    ulps = declared.ULPS
    open_cases = declared.OPEN_CASES

    def __init__(self, target: Target | None = None) -> None:
        require_extra("jax", "the executor xla", kind="no_device")
        self._jaxlib = f"jaxlib {(EXTRAS['jax'].installed() or {})['jaxlib']}"
        self.description = f"StableHLO on XLA for the CPU ({self._jaxlib})"

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        import jax

        executable = _compile(program)
        with jax.enable_x64(True):
            arguments = [jax.device_put(x, executable.local_devices()[0]) for x in inputs]
            return list(map(np.asarray, executable.execute(arguments)))

    def refusal(self, op: Op) -> str:
        return refusal(op)

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        return script(to_stablehlo(program), inputs, due, self._jaxlib)


# The search for a fault's site compiles the same single ops for one set of inputs after another.
@functools.lru_cache(maxsize=128)
def _compile(program: Program) -> Any:
    from jax.extend.backend import get_backend, get_compile_options

    client = get_backend("cpu")
    options = get_compile_options(num_replicas=1, num_partitions=1)
    return client.compile_and_load(to_stablehlo(program), client.devices()[:1], options)
