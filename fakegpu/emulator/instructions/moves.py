"""Moving values and addresses, and branching."""

from __future__ import annotations

import operator

import numpy as np

from accy.arithmetic import Lanes
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Frame, Step, by_byte
from fakegpu.emulator.execution.spaces import WINDOWS, is_within
from fakegpu.emulator.instructions.forms import Form, FormRow, apply_form, move_all, uniform
from fakegpu.emulator.instructions.operands import (
    BITS,
    MOVABLE,
    Jump,
    Modifiers,
    Operands,
    Row,
    format_of,
)
from fakegpu.emulator.instructions.operations import Compute, Operation
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Group, Label


def _copy(type: str) -> Form:
    return Form(type, (type,), lambda x: x, lambda values, taint, lanes: taint[0])


def _move(modifiers: Modifiers, operands: Operands) -> Step:
    to, source = operands.exactly(2)
    if length := modifiers.take("v2", "v4"):
        type, count = modifiers.need(*MOVABLE), int(length[1])
        inputs = [operands.source(each, type) for each in operands.vector(source, count)]
        return move_all(
            operands, inputs, [operands.destination(x, type) for x in operands.vector(to, count)]
        )
    vector = next((each for each in (to, source) if isinstance(each, Group)), None)
    if vector is None:
        return apply_form(_copy(modifiers.need("pred", *MOVABLE)), operands)
    type, count = modifiers.need(*BITS), len(vector.items)
    if count not in (2, 4) or TYPE_BITS[type] < 8 * count:
        raise malformed(f"a .{type} cannot be cut into {count} parts")
    return (_unpack if vector is to else _pack)(operands, type, count)


def _pack(operands: Operands, type: str, count: int) -> Step:
    width, dtype = TYPE_BITS[type] // count, format_of(type).dtype
    parts = [operands.source(each, f"b{width}") for each in operands.vector(operands.all[1], count)]
    result = operands.destination(operands.all[0], type)

    def packed(first: Lanes, *rest: Lanes) -> list[Lanes]:
        value = first.astype(dtype)
        for i, part in enumerate(rest, 1):
            value = value | part.astype(dtype) << (i * width)
        return [value]

    operands.operation = Operation(Compute("pack", packed), parts, [result])

    def step(frame: Frame) -> None:
        (value,), taint = packed(*(part.read(frame) for part in parts)), None
        if frame.taint:
            each = (frame.taint.get(part.key) for part in parts)
            taint = np.concatenate([by_byte(x, width // 8, len(frame.lanes)) for x in each])
        frame.write(result, value, taint)

    return step


def _unpack(operands: Operands, type: str, count: int) -> Step:
    width = TYPE_BITS[type] // count
    source = operands.source(operands.all[1], type)
    parts = [operands.destination(x, f"b{width}") for x in operands.vector(operands.all[0], count)]

    def unpacked(value: Lanes) -> list[Lanes]:
        return [(value >> (i * width)).astype(f"u{width // 8}") for i in range(count)]

    operands.operation = Operation(Compute("unpack", unpacked), [source], parts)

    def step(frame: Frame) -> None:
        values, taint = unpacked(source.read(frame)), frame.taint.get(source.key)
        for i, part in enumerate(parts):
            own = taint if taint is None or len(taint) == 1 else np.split(taint, count)[i]
            frame.write(part, values[i], own)

    return step


def _required_space(modifiers: Modifiers) -> str:
    """A cluster's shared memory lies in the same window as a block's."""
    space = modifiers.space(*WINDOWS, "shared::cluster") or modifiers.need(*WINDOWS)
    return space.removesuffix("::cluster")


def _convert_address(modifiers: Modifiers) -> Form:
    window = np.int64(WINDOWS[_required_space(modifiers)])
    shift = operator.sub if modifiers.flag("to") else operator.add
    modifiers.need("u64")
    return uniform("s64", 1, lambda x: shift(x, window) if window else x)


def _is_in_space(modifiers: Modifiers) -> Form:
    space = _required_space(modifiers)
    # The ISA puts the window of a kernel's parameters inside the global one.
    spaces = ("global", "param") if space == "global" else (space,)
    return Form(
        "pred",
        ("s64",),
        lambda x: (x != 0) & np.any([is_within(each, x) for each in spaces], axis=0),
    )


def _branch(modifiers: Modifiers, operands: Operands) -> Jump:
    modifiers.flag("uni")
    (label,) = operands.exactly(1)
    assert isinstance(label, Label)
    return Jump(label.place)


def _leave(modifiers: Modifiers, operands: Operands) -> Jump:
    modifiers.flag("uni")
    operands.exactly(0)
    return Jump(None)


FORMS: dict[str, FormRow] = {"cvta": _convert_address, "isspacep": _is_in_space}
ROWS: dict[str, Row] = {"mov": _move, "bra": _branch, "ret": _leave, "exit": _leave}
