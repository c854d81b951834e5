"""A result that lies in an input's memory shows that the input has been overwritten."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.ir import AccyError, Program
from accy.tensor.dlpack import is_torch_tensor
from oracle.truth.tensor_ops.movement import MOVES


def require_unchanged(program: Program, result: Any, arguments: Sequence[Any]) -> None:
    """Only an output that the reference merely copies from its inputs may be a view of one."""
    try:
        is_bare = len(program.outputs) == 1 and not isinstance(result, tuple | list | dict)
        outputs = [result] if is_bare else program.results.leaves(result)
        inputs = program.arguments.leaves(arguments)
    except AccyError:
        return  # The judge reports a wrong structure.
    copies = set(program.body.params)
    for op in program.body.ops:
        if op.name in (*MOVES, "gather", "bitcast") and op.operands[0] in copies:
            copies.add(op.result)
    for port, var, output in zip(program.outputs, program.body.yields, outputs, strict=True):
        for source, x in zip(program.inputs, inputs, strict=True):
            if var not in copies and _overlap(output, x):
                raise AccyError(
                    "bad_operand",
                    f"{port.name} shares memory with the input {source.name}, so that input has "
                    "been overwritten. Pass a copy of it that was made before the call.",
                )


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.shares_memory(a, b)
    (start, end), (other_start, other_end) = _addresses(a), _addresses(b)
    return max(start, other_start) < min(end, other_end)


def _addresses(x: Any) -> tuple[int, int]:
    """Of the first byte, and past the last. JAX's arrays are never written."""
    if isinstance(x, np.ndarray) and x.size:
        return np.lib.array_utils.byte_bounds(x)
    if not (is_torch_tensor(x) and x.numel()) or x.is_sparse:
        return 0, 0
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
