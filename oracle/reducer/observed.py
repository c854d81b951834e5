"""A case's actual intermediate values, which replace the ops that the reducer removes."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace

import numpy as np

from accy.ir import AccyError, Array, Format, Op, Program, Region, Target, Type, Var, i1, u32
from accy.ir.types import BufferType
from accy.runtime.interp import InterpreterDevice
from oracle.reducer.candidates import Candidate, working_ops
from oracle.reducer.edits import constant, make, map_ops
from oracle.truth.stepwise import values_in


def observe(case: Candidate) -> dict[Var, Array]:
    """A graph's outermost values, or the last that a kernel's first thread has, as far as known."""
    if isinstance(case.function, Program):
        return values_in(case.function, case.inputs)
    return _kernel_values(case)


def interpret(case: Candidate, body: Region, target: Target | None, extra: Sequence[Array]) -> None:
    """Run a launch with another body, which may have `extra` buffers, and drop what it prints."""
    launch = case.launch
    names = (*launch.kernel.param_names, *(f"probe{i}" for i in range(len(extra))))
    with redirect_stdout(io.StringIO()):
        InterpreterDevice(target).run(
            replace(case.kernel, body=body, param_names=names),
            grid=launch.grid,
            block=launch.block,
            args=[*launch.arguments(case.inputs), *extra],
            shared_bytes=launch.shared_bytes,
        )


def _kernel_values(case: Candidate) -> dict[Var, Array]:
    """Each value is stored to a cell of its own, in a buffer for its format."""
    cells: dict[Var, int] = {}
    sizes: dict[Format, int] = {}
    for op in working_ops(case.body.walk()):
        for var in op.results:
            if isinstance(var.type, Type):
                cells[var] = sizes.get(var.format, 0)
                sizes[var.format] = cells[var] + var.type.size
    probes = {format: Var(BufferType(format)) for format in sizes}
    prologue, is_first = _is_first_thread()

    def probed(op: Op) -> list[Op]:
        ops = [op]
        for var in filter(cells.__contains__, op.results):
            index = Var(Type(u32))
            ops += (
                constant(index, cells[var]),
                make("store", [], probes[var.format], index, var, is_first),
            )
        return ops

    ops = (*prologue, *map_ops(case.body, probed).ops)
    held = {format: np.ones(size, format.dtype) for format, size in sizes.items()}
    with suppress(AccyError):  # what the sanitizer stops has no values, and ones will do
        body = Region((*case.body.params, *probes.values()), ops, ())
        interpret(case, body, None, list(held.values()))
    return {
        var: held[var.format][cell:][: Type(var.format, var.shape).size].reshape(var.shape)
        for var, cell in cells.items()
    }


def _is_first_thread() -> tuple[list[Op], Var]:
    ops = [constant(Var(Type(u32)), 0)]
    for name in ("thread_id", "block_id"):
        for axis in "xyz":
            id = make(name, [Var(Type(u32))], axis=axis)
            ops += id, make("or", [Var(Type(u32))], ops[-1].result, id.result)
    ops.append(make("eq", [Var(Type(i1))], ops[-1].result, ops[0].result))
    return ops, ops[-1].result
