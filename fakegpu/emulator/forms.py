"""Instructions whose result depends only on their operands in the same lane."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from accy.backends.interp.rounding import Lanes
from accy.ir import Array
from fakegpu.emulator.frames import Frame, Step
from fakegpu.emulator.operands import Input, Modifiers, Operands, extended
from fakegpu.emulator.syntax import TYPE_BITS, Register

Function: TypeAlias = Callable[..., Lanes]
# From the operands' values and marks, and the number of lanes, to the result's marks.
MarkRule: TypeAlias = Callable[[list[Lanes], list[Array | None], int], Array | None]


class Form(NamedTuple):
    """An opcode's types and meaning. Without `marks`, any marked operand spoils all the result."""

    result: str
    operands: tuple[str, ...]
    function: Function
    marks: MarkRule | None = None
    may_be_wider: bool = False
    is_comparison: bool = False


FormRow: TypeAlias = Callable[[Modifiers], Form]


def uniform(type: str, arity: int, function: Function) -> Form:
    return Form(type, (type,) * arity, function)


@functools.lru_cache(maxsize=4096)
def read_form(row: FormRow, opcode: str) -> Form:
    modifiers = Modifiers(opcode)
    form = row(modifiers)
    modifiers.finish()
    return form


def apply_form(form: Form, operands: Operands) -> Step:
    to, *sources = operands.exactly(1 + len(form.operands))
    wider, rule = form.may_be_wider, form.marks
    inputs = [
        operands.source(source, type, may_be_wider=wider)
        for source, type in zip(sources, form.operands, strict=True)
    ]
    result = operands.destination(to, form.result, may_be_wider=wider)
    if form.is_comparison:
        operands.compared = tuple(inputs[:2])
    function, keys = form.function, [each.key for each in inputs]
    if result.bits > TYPE_BITS[form.result]:

        def function(*values: Lanes) -> Lanes:
            return extended(form.function(*values), result)

    def careful(frame: Frame) -> None:
        values = [each.read(frame) for each in inputs]
        frame[result] = function(*values)
        marks = [frame.marks.get(key) for key in keys]
        if all(each is None for each in marks):
            frame.marks.pop(result, None)
        else:
            frame.mark(
                result, rule(values, marks, len(frame.lanes)) if rule else frame.marks_of(*keys)
            )

    if any(each.is_negated for each in inputs):
        return careful
    return _quick(function, inputs, result, careful)


def _quick(function: Function, inputs: list[Input], result: Register, careful: Step) -> Step:
    """Most of a small launch's time goes here, so each arity has its own few lines.

    An operand is fetched before `marks` is looked at, since fetching it may bring marks along.
    """
    first, second = inputs[0], inputs[-1]
    (a, a_dtype, _), (b, b_dtype, _) = first, second

    def unary(frame: Frame) -> None:
        x = frame[a]
        if frame.marks:
            careful(frame)
        else:
            frame[result] = function(x if x.dtype is a_dtype else first.read(frame))

    def binary(frame: Frame) -> None:
        x, y = frame[a], frame[b]
        if frame.marks:
            careful(frame)
        else:
            x = x if x.dtype is a_dtype else first.read(frame)
            frame[result] = function(x, y if y.dtype is b_dtype else second.read(frame))

    def any_arity(frame: Frame) -> None:
        values = [each.read(frame) for each in inputs]
        if frame.marks:
            careful(frame)
        else:
            frame[result] = function(*values)

    return {1: unary, 2: binary}.get(len(inputs), any_arity)
