"""Write a case as a script that needs only PyTorch and NumPy."""

from __future__ import annotations

from collections.abc import Sequence

from accy.interop.pytorch.writing.code import dtype
from accy.ir import Array, Program
from oracle.executors import reproducer
from oracle.executors.interface import Due

_RUN = """
dtypes = [{}]
results = f(*(torch.tensor(x).view(dtype) for x, dtype in zip(inputs, dtypes)))
"""
_OBSERVE = """
element = element[INDEX]
as_bytes = torch.empty(1, dtype=element.dtype).copy_(element).view(torch.uint8)
observed, bits = element.item(), int.from_bytes(as_bytes.tolist(), "little")
"""


def script(
    source: str,
    program: Program,
    inputs: Sequence[Array],
    due: Due | None,
    compiler: str,
    version: str,
) -> str:
    run = _RUN.format(", ".join(dtype(port.format) for port in program.inputs))
    return reproducer.script(
        program,
        inputs,
        due,
        compiler=f"{compiler} on the CPU",
        seen_with=version,
        version='f"torch {torch.__version__}"',
        header=f"import numpy as np\n{source}",
        run=run,
        dtypes=None,
        observe=_OBSERVE,
    )
