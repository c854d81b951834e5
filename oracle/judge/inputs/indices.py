"""Indices that must be in range, because PyTorch raises where a program would clamp."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from accy.ir import AccyError, Array, Program
from oracle.accuracy.evaluation import true_values
from oracle.judge.inputs.reads import reference_inputs
from properties import Launch


def stray_index(function: Program | Launch, inputs: Sequence[Array]) -> AccyError | None:
    """The error for the first index of an `in_range` op that is not."""
    program = function if isinstance(function, Program) else function.reference
    if not isinstance(program, Program):
        return None
    uses = [
        (op, ids, op.operands[0].shape[axis])
        for op in program.body.ops
        if op.attrs.get("in_range")
        for ids, axis in zip(op.operands[::-1], op.attrs["axes"][::-1], strict=False)
    ]
    if not uses:
        return None
    if isinstance(function, Launch):
        inputs = reference_inputs(function, program, inputs)
    found = true_values(program, [ids for _, ids, _ in uses], inputs)
    for (op, _, extent), ids in zip(uses, found, strict=True):
        if (outside := ids[(ids < 0) | (ids >= extent)]).size:
            problem = f"the index {outside[0]} is out of range for an axis of {extent}"
            return AccyError("bad_operand", f"{problem}, so PyTorch gives no result", op.source)
    return None


def in_range(function: Program | Launch, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """`inputs`, unless they give a stray index."""
    if error := stray_index(function, inputs):
        raise error
    return tuple(inputs)


def brought_in_range(function: Program | Launch, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """Generated `inputs`, with their integers made smaller until no index is stray."""
    while error := stray_index(function, inputs):
        if not any(x.dtype.kind in "iu" and x.any() for x in inputs):
            advice = "accy cannot generate inputs that avoid this, so give your own."
            raise AccyError(error.kind, f"{error.message}. {advice}", error.source)
        inputs = [np.asarray(np.maximum(x, 0) // 2) if x.dtype.kind in "iu" else x for x in inputs]
    return tuple(inputs)
