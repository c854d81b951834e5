"""Rewrites that change no bit: merging views, and removing ops on empty tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from accy.ir import Constant, Op, Program, Type, Var
from accy.passes.dead_code import drop_dead_code
from accy.tracing import Trace, rewrite


def simplify(program: Program) -> Program:
    return drop_dead_code(rewrite(program, _rule))


def _rule(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.results and not any(var.size for var in op.results):
        return [zeros(trace, var) for var in op.results]
    return _RULES[op.name](trace, op) if op.name in _RULES else None


def zeros(trace: Trace, like: Var) -> Var:
    (var,) = trace.emit("constant", value=Constant.from_bits(Type(like.format, like.shape), 0))
    return var


def _identity(trace: Trace, op: Op) -> Sequence[Var] | None:
    return op.operands[:1]


def _reshape(trace: Trace, op: Op) -> Sequence[Var] | None:
    inner = trace.producer(op.operands[0], "reshape")
    (x,) = (inner or op).operands
    return [x] if x.shape == op.result.shape else trace.emit("reshape", x, **op.attrs)


def _transpose(trace: Trace, op: Op) -> Sequence[Var] | None:
    (x,), order = op.operands, op.attrs["order"]
    if inner := trace.producer(x, "transpose"):
        (x,), order = inner.operands, tuple(inner.attrs["order"][axis] for axis in order)
    return [x] if order == tuple(sorted(order)) else trace.emit("transpose", x, order=order)


def _broadcast(trace: Trace, op: Op) -> Sequence[Var] | None:
    (x,), axes, shape = op.operands, op.attrs["axes"], op.result.shape
    if inner := trace.producer(x, "broadcast"):
        (x,), axes = inner.operands, tuple(axes[axis] for axis in inner.attrs["axes"])
    is_same = axes == tuple(range(len(shape)))
    return [x] if is_same else trace.emit("broadcast", x, shape=shape, axes=axes)


def _slice(trace: Trace, op: Op) -> Sequence[Var] | None:
    is_whole = op.result.shape == op.operands[0].shape and not any(op.attrs["starts"])
    return op.operands if is_whole else None


def _pad(trace: Trace, op: Op) -> Sequence[Var] | None:
    return [op.operands[0]] if op.result.shape == op.operands[0].shape else _fill(trace, op)


def _fill(trace: Trace, op: Op) -> Sequence[Var] | None:
    """Padding or reducing an empty tensor gives the second operand in every element."""
    x, value = op.operands
    return None if x.size else trace.emit("broadcast", value, shape=op.result.shape)


def _concatenate(trace: Trace, op: Op) -> Sequence[Var] | None:
    parts = [part for part in op.operands if part.size]
    return parts if len(parts) == 1 else trace.emit("concatenate", *parts, **op.attrs)


def _scatter(trace: Trace, op: Op) -> Sequence[Var] | None:
    return None if op.operands[1].size else op.operands[:1]


def _dot(trace: Trace, op: Op) -> Sequence[Var] | None:
    return None if op.operands[0].size else [zeros(trace, op.result)]


def _cumsum(trace: Trace, op: Op) -> Sequence[Var] | None:
    return op.operands if op.result.shape[op.attrs["axis"]] == 1 else None


def _scan(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.attrs["length"]:
        return None
    count = op.attrs["carries"]
    return [*op.operands[:count], *(zeros(trace, var) for var in op.results[count:])]


def _bitcast(trace: Trace, op: Op) -> Sequence[Var] | None:
    (x,) = (trace.producer(op.operands[0], "bitcast") or op).operands
    return [x] if x.format is op.result.format else trace.emit("bitcast", x, **op.attrs)


def _select(trace: Trace, op: Op) -> Sequence[Var] | None:
    predicate, if_true, if_false = op.operands
    if (constant := trace.constant(predicate)) and constant.is_uniform:
        return [if_true if constant.bits else if_false]
    return [if_true] if if_true is if_false else None


_RULES: dict[str, Callable[[Trace, Op], Sequence[Var] | None]] = {
    "stop_gradient": _identity,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "reduce": _fill,
    "concatenate": _concatenate,
    "scatter": _scatter,
    "dot": _dot,
    "cumsum": _cumsum,
    "scan": _scan,
    "bitcast": _bitcast,
    "select": _select,
}
