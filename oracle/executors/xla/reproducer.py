"""Write a case as a script that needs only JAX."""

from __future__ import annotations

from collections.abc import Sequence

from accy.ir import Array, Program
from oracle.executors import reproducer
from oracle.executors.interface import Due

_HEADER = """
import jax
import numpy as np
from jax.extend.backend import get_backend, get_compile_options

jax.config.update("jax_enable_x64", True)
"""
_RUN = """
client = get_backend("cpu")
device = client.devices()[0]
executable = client.compile_and_load(MODULE, [device], get_compile_options(1, 1))
results = executable.execute([jax.device_put(x, device) for x in inputs])
results = [np.asarray(result) for result in results]
"""


def script(
    module: str, program: Program, inputs: Sequence[Array], due: Due | None, jaxlib: str
) -> str:
    return reproducer.script(
        program,
        inputs,
        due,
        compiler="XLA on the CPU",
        seen_with=jaxlib,
        version='f"jax {jax.__version__}"',
        header=f'{_HEADER}\nMODULE = r"""\n{module}"""',
        run=_RUN,
        dtypes="jax.numpy",
    )
