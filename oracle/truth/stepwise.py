"""Evaluating a graph op by op with the reference, since the compiler is what is under test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from accy.ir import AccyError, Array, Op, Program, Region, Var
from oracle.truth.evaluation import evaluate


def alone(op: Op) -> Program:
    """The program of that op, with an input for each operand."""
    params = tuple(Var(var.type) for var in op.operands)
    return Program.of(op.name, Region(params, (replace(op, operands=params),), op.results))


def apply(op: Op, operands: Sequence[Array]) -> list[Array]:
    """Results that the contract allows."""
    return [np.array(x.lo, order="C") for x in evaluate(alone(op), operands)]


def values_in(graph: Program, inputs: Sequence[Array]) -> dict[Var, Array]:
    """The outermost values of one legal execution."""
    values = dict(zip(graph.body.params, inputs, strict=True))
    for op in graph.body.ops:
        try:
            results = apply(op, [values[var] for var in op.operands])
        except AccyError:  # as for a custom call that has no reference
            results = [np.ones(var.shape, var.format.dtype) for var in op.results]
        values.update(zip(op.results, results, strict=True))
    return values
