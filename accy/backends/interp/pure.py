"""The ops that only compute: elementwise ones, and those that rearrange vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np

from accy.backends.interp.control import Wired
from accy.backends.interp.exemptions import computed
from accy.backends.interp.machine import Machine, Step
from accy.backends.interp.marks import DECIDED, filled, merge
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.scalars import Function, scalar_function, select
from accy.ir import ELEMENTWISE, SCALAR_OPS, Array, Op


def _rows(value: Lanes, count: int) -> Array:
    """A vector with each of its `count` elements spelled out."""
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


def _marks(op: Op, function: Function, values: list[Lanes], marks: list[Lanes | None]) -> Lanes:
    """The marks of a result where some operand has them, unless the op discards that operand."""
    if op.name in _MOVERS:
        return function(*filled(marks))
    if op.name == "select":
        return merge(marks[0], select(values[0], *filled(marks[1:])))
    # One sure operand can settle an `and` or an `or`, as in `is_inside & (x > 0)`.
    settling = values[0].dtype.type(0) if op.name == "and" else ~values[0].dtype.type(0)
    a, b = ((v == settling) & (m == DECIDED) for v, m in zip(values, filled(marks), strict=True))
    return np.where(a | b, DECIDED, np.maximum(*filled(marks)))


def _prepare(wired: Wired) -> Step:
    op, operands, (result,) = wired.op, wired.operands, wired.results
    if op.name in _MOVERS:
        function = _MOVERS[op.name](op)
    else:
        function = scalar_function(op.name, op.operands[0].format, op.attrs)
    can_discard = op.name in (*_MOVERS, "select", "and", "or")
    makes_nans = op.result.format.is_float and not can_discard
    is_estimate = op.name == "estimate"

    def careful(machine: Machine, value: Lanes) -> None:
        marks = [machine.marks[each] for each in operands]
        is_free = machine.doubts and makes_nans and (is_estimate or _has_nan(value))
        if not is_free and all(each is None for each in marks):
            return machine.assign(result, value)
        values = [machine.values[each] for each in operands]
        if can_discard:
            kept = _marks(op, function, values, marks)
        else:
            kept = computed(op, values, marks, value) if machine.doubts else merge(*marks)
        return machine.assign(result, value, kept if kept is not None and kept.any() else None)

    fetch = itemgetter(*operands)
    is_unary = len(operands) == 1

    def step(machine: Machine) -> None:
        values = machine.values
        value = function(fetch(values)) if is_unary else function(*fetch(values))
        if machine.is_careful:
            careful(machine, value)
        else:
            values[result] = value

    return step


def _has_nan(value: Lanes) -> bool:
    return bool(np.count_nonzero(value != value))


ELEMENTARY = frozenset(name for name, row in SCALAR_OPS.items() if row.elementary)
STEPS = dict.fromkeys((ELEMENTWISE - ELEMENTARY) | {"estimate", *_MOVERS}, _prepare)
