"""Moving, comparing and choosing values, and branching."""

from __future__ import annotations

import operator

import numpy as np

from accy.backends.interp.marks import merge
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.scalars import scalar_function, select
from accy.ir import Array
from fakegpu.emulator.floats import flushing
from fakegpu.emulator.forms import Form, FormRow, Function, apply_form, uniform
from fakegpu.emulator.frames import Frame, Step, by_byte
from fakegpu.emulator.operands import (
    BITS,
    FLOATS,
    INTEGERS,
    Jump,
    Modifiers,
    Operands,
    Row,
    format_of,
    is_group,
)
from fakegpu.emulator.spaces import WINDOWS
from fakegpu.emulator.syntax import TYPE_BITS, Group, Name, malformed

_MOVABLE = (*BITS, *INTEGERS, "f32", "f64")
_ORDERINGS = ("lt", "le", "gt", "ge")
_UNSIGNED = dict(zip(("lo", "ls", "hi", "hs"), _ORDERINGS, strict=True))
_ON_FLOATS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", *_ORDERINGS)},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def _copy(type: str) -> Form:
    return Form(type, (type,), lambda x: x, lambda values, marks, lanes: marks[0])


def _move(modifiers: Modifiers, operands: Operands) -> Step:
    to, source = operands.exactly(2)
    vector = next((each for each in (to, source) if isinstance(each, Group)), None)
    if vector is None:
        return apply_form(_copy(modifiers.need("pred", *_MOVABLE)), operands)
    type, count = modifiers.need(*BITS), len(vector.items)
    if count not in (2, 4) or TYPE_BITS[type] < 8 * count:
        raise malformed(f"a .{type} cannot be cut into {count} parts")
    return (_unpack if vector is to else _pack)(operands, type, count)


def _pack(operands: Operands, type: str, count: int) -> Step:
    width, dtype = TYPE_BITS[type] // count, format_of(type).dtype
    parts = [operands.source(each, f"b{width}") for each in operands.vector(operands.all[1], count)]
    result = operands.destination(operands.all[0], type)

    def step(frame: Frame) -> None:
        value = parts[0].read(frame).astype(dtype)
        for i, part in enumerate(parts[1:], 1):
            value = value | part.read(frame).astype(dtype) << (i * width)
        marks = None
        if frame.marks:
            each = (frame.marks.get(part.key) for part in parts)
            marks = np.concatenate([by_byte(x, width // 8, len(frame.lanes)) for x in each])
        frame.write(result, value, marks)

    return step


def _unpack(operands: Operands, type: str, count: int) -> Step:
    width = TYPE_BITS[type] // count
    source = operands.source(operands.all[1], type)
    parts = [operands.destination(x, f"b{width}") for x in operands.vector(operands.all[0], count)]

    def step(frame: Frame) -> None:
        value, marks = source.read(frame), frame.marks.get(source.key)
        for i, part in enumerate(parts):
            own = marks if marks is None or len(marks) == 1 else np.split(marks, count)[i]
            frame.write(part, (value >> (i * width)).astype(f"u{width // 8}"), own)

    return step


def _comparison(modifiers: Modifiers, type: str) -> Function:
    if type in FLOATS:
        compare = flushing(modifiers, (type,), _ON_FLOATS[modifiers.need(*_ON_FLOATS)])
        if format_of(type).is_narrow:
            return lambda a, b: compare(a.astype(np.float32), b.astype(np.float32))
        return compare
    orderings = {"b": (), "s": _ORDERINGS, "u": (*_ORDERINGS, *_UNSIGNED)}[type[0]]
    name = modifiers.need("eq", "ne", *orderings)
    return scalar_function(_UNSIGNED.get(name, name), format_of(type))


def _test(modifiers: Modifiers, is_complement: bool) -> Form:
    type = modifiers.need(*BITS, *INTEGERS, *FLOATS)
    compare = _comparison(modifiers, type)
    holds: Function = (lambda a, b: ~compare(a, b)) if is_complement else compare
    if logic := modifiers.take("and", "or", "xor"):
        combine = scalar_function(logic, format_of("pred"))
        form = Form("pred", (type, type, "pred"), lambda a, b, c: combine(holds(a, b), c))
    else:
        form = Form("pred", (type, type), holds)
    return form._replace(is_comparison=True)


def _set_predicate(modifiers: Modifiers, operands: Operands) -> Step:
    form = _test(modifiers, is_complement=False)
    to, *sources = operands.exactly(1 + len(form.operands))
    if not is_group(to, "|"):
        return apply_form(form, operands)
    complement = _test(Modifiers(modifiers.opcode), is_complement=True)
    inputs = [operands.source(*each) for each in zip(sources, form.operands, strict=True)]
    results = [operands.destination(each, "pred") for each in operands.pair(to)]
    operands.compared = tuple(inputs[:2])

    def step(frame: Frame) -> None:
        values = [each.read(frame) for each in inputs]
        marks = frame.marks_of(*(each.key for each in inputs))
        for result, each in zip(results, (form, complement), strict=True):
            frame.write(result, each.function(*values), marks)

    return step


def _chosen_marks(values: list[Lanes], marks: list[Array | None], lanes: int) -> Array | None:
    sides = (by_byte(each, values[0].itemsize, lanes) for each in marks[:2])
    return merge(np.where(values[2], *sides), marks[2])


def _select(modifiers: Modifiers) -> Form:
    type = modifiers.need(*_MOVABLE)
    return Form(type, (type, type, "pred"), lambda a, b, p: select(p, a, b), _chosen_marks)


def _convert_address(modifiers: Modifiers) -> Form:
    window = np.uint64(WINDOWS[modifiers.need(*WINDOWS)])
    shift = operator.sub if modifiers.flag("to") else operator.add
    return uniform(modifiers.need("u64"), 1, lambda x: shift(x, window) if window else x)


def _branch(modifiers: Modifiers, operands: Operands) -> Jump:
    modifiers.flag("uni")
    (label,) = operands.exactly(1)
    if not isinstance(label, Name) or label.text not in label.labels:
        raise malformed(f"there is no label {label.text if isinstance(label, Name) else 'there'}")
    return Jump(label.labels[label.text])


def _leave(modifiers: Modifiers, operands: Operands) -> Jump:
    modifiers.flag("uni")
    operands.exactly(0)
    return Jump(None)


FORMS: dict[str, FormRow] = {"selp": _select, "cvta": _convert_address}
ROWS: dict[str, Row] = {
    "mov": _move,
    "setp": _set_predicate,
    "bra": _branch,
    "ret": _leave,
    "exit": _leave,
}
