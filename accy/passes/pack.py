"""Packing a matmul's constant right operand once, in the order in which a CPU reads it.

The operand becomes a view of the packed constant, so the program still says what is computed.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from accy import limits
from accy.ir import Array, Constant, CpuTarget, Op, Program, Target, Var
from accy.passes.fold import FOLD_LIMIT, MOVES
from accy.passes.windows import find_windows
from accy.schedules.codegen.loops import ceil_div
from accy.schedules.cpu.panels import tile_shape
from accy.tracing import Trace, Value, prune, rewrite


def pack(program: Program, target: Target) -> Program:
    sizes = (op.result.size for op in program.body.walk() if op.name == "constant")
    if not isinstance(target, CpuTarget) or max(sizes, default=0) <= FOLD_LIMIT:
        return program
    packed, windows = functools.cache(_packed), find_windows(program.body)
    convolutions = {
        op.result for op in program.body.walk() if op.name == "dot" and op.operands[1] in windows
    }

    def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
        if op.name == "dot" and op.result in convolutions:
            return _with_packed_kernel(trace, op, target)
        if op.name != "dot" or op.operands[1].size <= FOLD_LIMIT:
            return None
        width, vectors, _ = tile_shape(target, op.result.format, *op.result.shape[-2:])
        b = packed(trace, op.operands[1], width * vectors)
        return None if b is None else trace.emit("dot", op.operands[0], b, **op.attrs)

    return prune(rewrite(program, rule))


def _with_packed_kernel(trace: Trace, op: Op, target: CpuTarget) -> Sequence[Var] | None:
    """A convolution packs the operand without windows, even if that is the left one."""
    (kernel, windows), (*batch, row, column) = op.operands, range(len(op.result.shape))
    if kernel.size <= FOLD_LIMIT:
        return None
    width, vectors, _ = tile_shape(target, op.result.format, *op.result.shape[:-3:-1])
    swap = functools.partial(trace.emit, "transpose", order=(*batch, column, row))
    packed = _packed(trace, swap(kernel)[0], width * vectors)
    return None if packed is None else trace.emit("dot", *swap(packed), windows, **op.attrs)


def _contents(trace: Trace, var: Var) -> Array | None:
    """The elements of a constant, or of a view of one that repeats none."""
    views = []
    while op := trace.producer(var, "reshape", "transpose", "slice"):
        views.append(op)
        (var,) = op.operands
    constant = trace.constant(var)
    if constant is None or constant.is_uniform:
        return None
    return functools.reduce(lambda x, op: MOVES[op.name](op, x), reversed(views), constant.array)


def _packed(trace: Trace, b: Var, span: int) -> Var | None:
    """`b`, as a view of a constant that holds one strip of `span` columns after another."""
    (*batch, terms, n), array = b.shape, _contents(trace, b)
    strips, rank = ceil_div(n, span), len(batch)
    if array is None or b.size // n * strips * span * b.format.nbytes > limits.CONSTANT_BYTES:
        return None
    stored = np.zeros((*batch, strips, terms, span), array.dtype)
    for strip in range(strips):
        columns = array[..., strip * span : (strip + 1) * span]
        stored[..., strip, :, : columns.shape[-1]] = columns
    x = Value(trace, trace.emit("constant", value=Constant.of(stored))[0])
    x = x.emit("transpose", x, order=(*range(rank), rank + 1, rank, rank + 2))
    x = x.emit("reshape", x, shape=(*batch, terms, strips * span))
    return x.emit("slice", x, starts=(0,) * (rank + 2), shape=b.shape, steps=(1,) * (rank + 2)).var
