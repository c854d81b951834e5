"""The executor `xla`: a program as StableHLO, compiled by jaxlib's XLA for the CPU.

An imported program runs as it was imported, since accy's rewrite of it may avoid XLA's fault.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from accy.host.extras import EXTRAS, require_extra
from accy.interop.stablehlo.reading import unwidened
from accy.interop.stablehlo.writing import refusal, to_stablehlo
from accy.ir import Array, Op, Program, Target
from oracle.executors.interface import Due, Executor
from oracle.executors.xla import deviations
from oracle.executors.xla.reproducer import script


class Xla(Executor):
    name = "xla"
    freedoms = deviations.FREEDOMS
    ulps = deviations.ULPS
    open_cases = deviations.OPEN_CASES

    def __init__(self, target: Target | None = None) -> None:
        require_extra("jax", "the executor xla", kind="no_device")
        self._jaxlib = f"jaxlib {(EXTRAS['jax'].installed() or {})['jaxlib']}"
        self.description = f"StableHLO on XLA for the CPU ({self._jaxlib})"

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        import jax

        executable = _compile(_module(program))
        with jax.enable_x64(True):
            arguments = [jax.device_put(x, executable.local_devices()[0]) for x in inputs]
            return list(map(np.asarray, executable.execute(arguments)))

    def as_run(self, program: Program) -> Program:
        return _unwidened(program, program.original) if program.original else program

    def refusal(self, op: Op) -> str:
        return refusal(op)

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        return script(_module(program), inputs, due, self._jaxlib)


def _module(program: Program) -> str:
    return program.original or _written(program)


# The search for a fault's site compiles the same single ops for one set of inputs after another.
@functools.lru_cache(maxsize=128)
def _written(program: Program) -> str:
    return to_stablehlo(program)


@functools.lru_cache(maxsize=2)
def _unwidened(program: Program, original: str) -> Program:
    """Importing makes long sums of narrow floats accumulate in f32, which XLA need not do."""
    if not any(op.name == "convert" for op in program.body.walk()):
        return program
    return replace(program, body=unwidened(original)).with_original(original)


@functools.lru_cache(maxsize=128)
def _compile(module: str) -> Any:
    from jax.extend.backend import get_backend, get_compile_options

    client = get_backend("cpu")
    options = get_compile_options(num_replicas=1, num_partitions=1)
    return client.compile_and_load(module, client.devices()[:1], options)
