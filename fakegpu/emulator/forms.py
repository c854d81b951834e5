"""Instructions whose result depends only on their operands in the same lane."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from accy.backends.interp.rounding import Lanes
from accy.ir import Array
from fakegpu.emulator.frames import Frame, Step
from fakegpu.emulator.operands import Modifiers, Operands, extended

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
    wider, function, rule = form.may_be_wider, form.function, form.marks
    inputs = [
        operands.source(source, type, may_be_wider=wider)
        for source, type in zip(sources, form.operands, strict=True)
    ]
    result = operands.destination(to, form.result, may_be_wider=wider)

    def step(frame: Frame) -> None:
        values = [each.read(frame) for each in inputs]
        value = function(*values)
        frame[result] = extended(value, result) if wider else value
        if not frame.marks:
            return
        marks = [frame.marks.get(each.key) for each in inputs]
        if all(each is None for each in marks):
            frame.marks.pop(result, None)
        elif rule:
            frame.mark(result, rule(values, marks, len(frame.lanes)))
        else:
            frame.mark(result, frame.marks_of(*(each.key for each in inputs)))

    return step
