"""The system's functions, `vprintf` and `__assertfail`, and `trap`."""

from __future__ import annotations

import re
import sys

import numpy as np

from accy.backends.interp.threads import Access
from accy.ir import Array, Source
from fakegpu.emulator.accesses import elements
from fakegpu.emulator.frames import Frame, Step
from fakegpu.emulator.operands import Modifiers, Operands, Row
from fakegpu.emulator.syntax import Group, Name, Operand, malformed, unmodelled

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(l{0,2})(.?)", re.S)
_PRINTED_AS = {
    **dict.fromkeys("di", "i"),
    **dict.fromkeys("uxXo", "u"),
    **dict.fromkeys("eEfgG", "f"),
}


def _call(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.flag("uni")
    *results, function = operands.all[:-1] or operands.exactly(1)
    if not isinstance(function, Name) or function.text not in ("vprintf", "__assertfail"):
        raise unmodelled("calls to anything but vprintf and __assertfail")
    prints = function.text == "vprintf"
    *_, arguments = operands.exactly(2, 2 + prints)
    types = ("s64", "s64") if prints else ("s64", "s64", "u32", "s64", "u64")
    given = zip(_listed(arguments, len(types)), types, strict=True)
    inputs = [operands.source(operands.cell(x), type) for x, type in given]
    statuses = [operands.destination(operands.cell(*_listed(x, 1)), "b32") for x in results]
    site = operands.site

    def step(frame: Frame) -> None:
        who = frame.access(site)
        values = [np.broadcast_to(each.read(frame), frame.lanes.shape) for each in inputs]
        who.require_initialized(frame.marks_of(*(each.key for each in inputs)), "passes on")
        if not prints:
            message, file = (_string(frame, who, int(each[0])) for each in values[:2])
            place = Source(file, int(values[2][0])) if file else site
            raise frame.access(place).fault(
                "assertion", frame.lanes[0], "fails an assertion", f": {message}"
            )
        counts = _print(frame, who, *values)
        for status in statuses:
            frame.write(status, counts)

    return step


def _listed(operand: Operand, count: int) -> tuple[Operand, ...]:
    if not isinstance(operand, Group) or operand.mark != "(" or len(operand.items) != count:
        raise malformed(f"the call needs a list of {count} in parentheses")
    return operand.items


def _string(frame: Frame, who: Access, address: int) -> str:
    reader = who._replace(lanes=who.lanes[:1])
    (piece,) = frame.context.spaces.pieces(reader, None, np.int64(address))
    memory, start, data = piece.region.memory.view(np.uint8), piece.offsets, bytearray()
    while byte := memory.load(reader, start + len(data))[0].item():
        data.append(byte)
    return data.decode(errors="replace")


def _print(frame: Frame, who: Access, templates: Array, buffers: Array) -> Array:
    """Print a line for each lane, and give the number of values in each."""
    counts = np.zeros(len(templates), np.uint32)
    for address in np.unique(templates).tolist():
        at = np.flatnonzero(templates == address)
        printers = who._replace(lanes=who.lanes[at])
        template, dtypes = _python_format(_string(frame, printers, address))
        columns, offset = [], 0
        for dtype in dtypes:
            offset += -offset % dtype.itemsize
            columns.append(_gather(frame, printers, buffers[at] + offset, dtype).tolist())
            offset += dtype.itemsize
        rows = zip(*columns, strict=True) if columns else [()] * len(at)
        sys.stdout.write("".join(template % row for row in rows))
        counts[at] = len(dtypes)
    return counts


def _python_format(template: str) -> tuple[str, list[np.dtype[np.generic]]]:
    dtypes = []

    def convert(match: re.Match[str]) -> str:
        options, length, letter = match.groups()
        if match[0] == "%%":
            return match[0]
        if letter not in _PRINTED_AS:
            raise unmodelled(f"{match[0]!r} in a format for vprintf")
        kind = _PRINTED_AS[letter]
        dtypes.append(np.dtype(f"{kind}{8 if length or kind == 'f' else 4}"))
        return f"%{options}{letter}"

    return _CONVERSION.sub(convert, template), dtypes


def _gather(frame: Frame, who: Access, addresses: Array, dtype: np.dtype[np.generic]) -> Array:
    values = np.empty(len(addresses), dtype)
    for piece in frame.context.spaces.pieces(who, None, addresses):
        reader = who._replace(lanes=who.lanes[piece.at])
        whole = piece._replace(region=piece.region._replace(itemsize=0))
        memory, index, _ = elements(reader, whole, dtype.itemsize, 1)
        found, marks = memory.load(reader, index)
        reader.require_initialized(marks, "prints")
        values[piece.at] = found.view(dtype)
    return values


def _trap(modifiers: Modifiers, operands: Operands) -> Step:
    operands.exactly(0)
    site = operands.site

    def step(frame: Frame) -> None:
        raise frame.access(site).fault("assertion", frame.lanes[0], "traps")

    return step


ROWS: dict[str, Row] = {"call": _call, "trap": _trap}
