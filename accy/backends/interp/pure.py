"""The ops that only compute: elementwise ones, and those that rearrange vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np

from accy.arithmetic import Function, Lanes, scalar_function, select
from accy.backends.interp.control import Decoded
from accy.backends.interp.machine import Machine, Step
from accy.backends.interp.nondeterminism import computed
from accy.ir import ELEMENTWISE, SCALAR_OPS, Array, Op
from accy.sanitizer import DECIDED, filled, merge


def _rows(value: Lanes, count: int) -> Array:
    """A vector with each of its `count` elements in its own row."""
    if value.ndim == 2 and len(value) == count:
        return value  # type: ignore[no-any-return]
    return np.broadcast_to(value, (count, value.shape[-1] if value.ndim else 1))


def _pack(*elements: Lanes) -> Array:
    packed = np.empty((len(elements), max(each.size for each in elements)), elements[0].dtype)
    for row, element in enumerate(elements):
        packed[row] = element
    return packed


def _extract(vector: Lanes, lane: int) -> Lanes:
    element = vector[lane % len(vector)] if vector.ndim == 2 else vector
    return element[0] if element.shape == (1,) else element


def _insert(vector: Lanes, element: Lanes, lane: int, count: int) -> Lanes:
    return np.where(np.arange(count)[:, None] == lane, element, vector)


def _permute(a: Lanes, b: Lanes, lanes: Array, count: int) -> Array:
    if a is b:
        return _rows(a, count).take(lanes, axis=0, mode="wrap")
    return np.concatenate(np.broadcast_arrays(_rows(a, count), _rows(b, count))).take(lanes, axis=0)


_MOVERS: dict[str, Callable[[Op], Function]] = {
    "pack": lambda op: _pack,
    "extract": lambda op: partial(_extract, lane=op.attrs["lane"]),
    "insert": lambda op: partial(_insert, lane=op.attrs["lane"], count=op.result.shape[0]),
    "permute": lambda op: partial(
        _permute, lanes=np.array(op.attrs["lanes"]), count=op.operands[0].shape[0]
    ),
}


def _taint(op: Op, function: Function, values: list[Lanes], taint: list[Lanes | None]) -> Lanes:
    """The taint of the result of an op that may discard a tainted operand."""
    if op.name in _MOVERS:
        return function(*filled(taint))
    if op.name == "select":
        return merge(taint[0], select(values[0], *filled(taint[1:])))
    # One untainted operand can decide an `and` or an `or`, as in `is_inside & (x > 0)`.
    absorbing = values[0].dtype.type(0) if op.name == "and" else ~values[0].dtype.type(0)
    a, b = ((v == absorbing) & (m == DECIDED) for v, m in zip(values, filled(taint), strict=True))
    return np.where(a | b, DECIDED, np.maximum(*filled(taint)))


def _prepare(decoded: Decoded) -> Step:
    op, operands, (result,) = decoded.op, decoded.operands, decoded.results
    if op.name in _MOVERS:
        function = _MOVERS[op.name](op)
    else:
        function = scalar_function(op.name, op.operands[0].format, op.attrs)
    can_discard = op.name in (*_MOVERS, "select", "and", "or")
    makes_nans = op.result.format.is_float and not can_discard
    is_estimate = op.name == "estimate"

    def slow_path(machine: Machine, value: Lanes) -> None:
        taint = [machine.taint[each] for each in operands]
        is_free = machine.nondeterminism and makes_nans and (is_estimate or _has_nan(value))
        if not is_free and all(each is None for each in taint):
            return machine.assign(result, value)
        values = [machine.values[each] for each in operands]
        if can_discard:
            kept = _taint(op, function, values, taint)
        else:
            kept = computed(op, values, taint, value) if machine.nondeterminism else merge(*taint)
        return machine.assign(result, value, kept if kept is not None and kept.any() else None)

    fetch = itemgetter(*operands)
    is_unary = len(operands) == 1

    def step(machine: Machine) -> None:
        values = machine.values
        value = function(fetch(values)) if is_unary else function(*fetch(values))
        if machine.is_slow:
            slow_path(machine, value)
        else:
            values[result] = value

    return step


def _has_nan(value: Lanes) -> bool:
    return bool(np.count_nonzero(value != value))


ELEMENTARY = frozenset(name for name, row in SCALAR_OPS.items() if row.elementary)
STEPS = dict.fromkeys((ELEMENTWISE - ELEMENTARY) | {"estimate", *_MOVERS}, _prepare)
