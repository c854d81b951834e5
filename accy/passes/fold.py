"""Constant folding. It runs an op's own expansion on the interpreter, so no bit can differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from accy.backends.interp import evaluate
from accy.ir import ELEMENTWISE, Array, Constant, Op, Program, Target, Type, Var
from accy.schedules.indexing.access import VIEWS
from accy.tracing import Trace, prune, rewrite

FOLD_LIMIT = 16_384


def fold(program: Program, target: Target) -> Program:
    """Fold ops on constants. Sums and matmuls are kept, since their bits depend on the schedule."""

    def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
        if op.name not in ELEMENTWISE and op.name not in MOVES:
            return None
        constants = list(filter(None, map(trace.constant, op.operands)))
        value = _folded(op, constants, target) if len(constants) == len(op.operands) else None
        return None if value is None else trace.emit("constant", value=value)

    return prune(rewrite(program, rule))


def _folded(op: Op, constants: Sequence[Constant], target: Target) -> Constant | None:
    type = Type(op.result.format, op.result.shape)
    is_uniform = all(constant.is_uniform for constant in constants)
    if is_uniform and op.name in VIEWS:
        return Constant(type, constants[0].data)
    if is_uniform and op.name in ELEMENTWISE:
        operands = [np.frombuffer(c.data, c.type.format.dtype) for c in constants]
        return Constant(type, evaluate(op.name, operands, op.attrs, target).tobytes())
    if not 0 < type.size <= FOLD_LIMIT:
        return None
    arrays = [constant.array for constant in constants]
    if op.name in ELEMENTWISE:
        return Constant.of(evaluate(op.name, arrays, op.attrs, target))
    return Constant.of(MOVES[op.name](op, *arrays))


def _broadcast(op: Op, x: Array) -> Array:
    axes, shape = op.attrs["axes"], op.result.shape
    stretched = [extent if axis in axes else 1 for axis, extent in enumerate(shape)]
    return np.broadcast_to(x.transpose(np.argsort(axes).astype(int)).reshape(stretched), shape)


def _spaced(starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> tuple[Array, ...]:
    """The NumPy index of a box of evenly spaced elements."""
    runs = zip(starts, steps, shape, strict=True)
    return np.ix_(*(start + step * np.arange(count) for start, step, count in runs))


def _pad(op: Op, x: Array, fill: Array) -> Array:
    result = np.broadcast_to(fill, op.result.shape).copy()
    result[_spaced(op.attrs["low"], [gap + 1 for gap in op.attrs["interior"]], x.shape)] = x
    return result


MOVES: dict[str, Callable[..., Array]] = {
    "broadcast": _broadcast,
    "reshape": lambda op, x: x.reshape(op.result.shape),
    "transpose": lambda op, x: x.transpose(op.attrs["order"]),
    "slice": lambda op, x: x[_spaced(op.attrs["starts"], op.attrs["steps"], op.result.shape)],
    "pad": _pad,
    "concatenate": lambda op, *parts: np.concatenate(parts, op.attrs["axis"]),
}
