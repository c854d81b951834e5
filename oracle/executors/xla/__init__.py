"""The executor `xla`: a program as StableHLO, compiled by jaxlib's XLA for the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.host.extras import EXTRAS, require_extra
from accy.ir import Array, Program, Target
from oracle.executors.interface import Due
from oracle.executors.stablehlo import StableHloExecutor, module
from oracle.executors.xla import deviations
from oracle.executors.xla.reproducer import script


class Xla(StableHloExecutor):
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

        executable = _compile(module(program))
        with jax.enable_x64(True):
            arguments = [jax.device_put(x, executable.local_devices()[0]) for x in inputs]
            return list(map(np.asarray, executable.execute(arguments)))

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        return script(module(program), program, inputs, due, self._jaxlib)


@functools.lru_cache(maxsize=128)
def _compile(text: str) -> Any:
    from jax.extend.backend import get_backend, get_compile_options

    client = get_backend("cpu")
    options = get_compile_options(num_replicas=1, num_partitions=1)
    return client.compile_and_load(text, client.devices()[:1], options)
