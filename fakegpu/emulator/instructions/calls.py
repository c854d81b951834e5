"""The system's functions, `vprintf` and `__assertfail`, and `trap`."""

from __future__ import annotations

import re
from typing import Any, cast

import numpy as np

from accy.ir import AccyError, Array, Source
from accy.sanitizer import Access, require_initialized
from fakegpu.emulator.errors import malformed, unmodelled
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.instructions.loads_stores import gather
from fakegpu.emulator.instructions.operands import Modifiers, Operands, Row
from fakegpu.emulator.instructions.operations import Operation
from fakegpu.emulator.parsing.syntax import Fault, Group, Name

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d{0,4})(?:\.(\*|\d{0,4}))?(hh|h|ll|l|z|j|t|)(.?)", re.S)
_LENGTHS = {"hh": 1, "h": 2, "": 4}
_WIDEST = 9999


class TrapError(AccyError):
    """A kernel's own `trap`. Its kind is `assertion`, but a driver reports the two differently."""


def _call(modifiers: Modifiers, operands: Operands) -> Step:
    """The linker has left only calls to the system, each with its three operands."""
    results, function, arguments = cast(tuple[Group, Name, Group], operands.all)
    prints = function.text == "vprintf"
    types = ("s64", "s64") if prints else ("s64", "s64", "u32", "s64", "u64")
    if len(arguments.items) != len(types) or len(results.items) > prints:
        raise malformed(f"the call does not fit the parameters of {function.text}")
    inputs = [operands.source(*each) for each in zip(arguments.items, types, strict=True)]
    statuses = [operands.destination(each, "b32") for each in results.items]
    site = operands.site
    if not prints:
        operands.operation = Operation("fault")

    def step(frame: Frame) -> None:
        who = frame.access(site)
        values = [np.broadcast_to(each.read(frame), frame.lanes.shape) for each in inputs]
        require_initialized(who, frame.taint_of(*(each.key for each in inputs)), "passes on")
        if not prints:
            message, file = (_string(frame, who, int(each[0])) for each in values[:2])
            place = Source(file, int(values[2][0])) if file else site
            raise frame.access(place).fault(
                "assertion", frame.lanes[0], "fails an assertion", f": {message}"
            )
        counts = _print(frame, site, *values)
        for status in statuses:
            frame.write(status, counts)

    return step


def _string(frame: Frame, who: Access, address: int) -> str:
    reader = who._replace(lanes=who.lanes[:1])
    (piece,) = frame.context.spaces.pieces(reader, None, np.int64(address))
    memory, start, data = piece.region.memory.view(np.uint8), piece.offsets, bytearray()
    while True:
        byte, taint = memory.load(reader, start + len(data))
        require_initialized(reader, taint, "prints")
        if not byte.item():
            return data.decode(errors="replace")
        data.append(byte.item())


def _print(frame: Frame, site: Source, templates: Array, buffers: Array) -> Array:
    """Print for each lane in turn, and give the number of values that each has printed."""
    counts, lines = np.zeros(len(templates), np.uint32), np.empty(len(templates), object)
    for address in np.unique(templates).tolist():
        at = np.flatnonzero(templates == address)
        values = _Values(frame.part(at), site, buffers[at])
        template = _string(values.frame, values.who, address)
        pieces, start = [], 0
        for match in _CONVERSION.finditer(template):
            pieces += [[template[start : match.start()]] * len(at), _converted(match, values)]
            start = match.end()
        pieces.append([template[start:]] * len(at))
        lines[at], counts[at] = list(map("".join, zip(*pieces, strict=True))), values.count
    frame.context.batch.grid.checker.printed.extend(lines)
    return counts


class _Values:
    """The arguments that some lanes have laid out in memory, each at its own alignment."""

    def __init__(self, frame: Frame, site: Source, buffers: Array) -> None:
        self.frame, self.who, self.count = frame, frame.access(site), 0
        self._buffers, self._offset = buffers, 0

    def take(self, kind: str, size: int) -> list[Any]:
        """A value that is narrower than an int was passed as one."""
        passed = max(size, 4)
        start = self._offset + -self._offset % passed
        self._offset, self.count = start + passed, self.count + 1
        data, taint = gather(self.frame, self.who.site, None, self._buffers + start, passed)
        require_initialized(self.who, None if taint is None else taint.T, "prints")
        return list(data.view(f"{kind}{size}")[:, 0].tolist())


def _converted(match: re.Match[str], values: _Values) -> list[str]:
    flags, width, precision, length, letter = match.groups()
    lanes = len(values.frame.lanes)
    if match[0] == "%%":
        return ["%"] * lanes
    if not letter or letter not in "diuxXoeEfFgGcsp":
        raise unmodelled(f"{match[0]!r} in a format for vprintf, at {values.who.site}")
    widths, precisions = (
        values.take("i", 4) if x == "*" else [-1 if x is None else int(x or 0)] * lanes
        for x in (width, precision)
    )
    if letter in "sp":
        column = values.take("i" if letter == "s" else "u", 8)
    elif letter in "eEfFgG":
        column = values.take("f", 8)
    else:
        size = 1 if letter == "c" else _LENGTHS.get(length, 8)
        column = values.take("i" if letter in "di" else "u", size)
    if letter == "s":
        column = [
            _string(values.frame, values.who._replace(lanes=values.who.lanes[i:]), x)
            if x
            else "(null)"
            for i, x in enumerate(column)
        ]
    return [_as_in_c(flags, *each, letter) for each in zip(widths, precisions, column, strict=True)]


def _as_in_c(flags: str, width: int, precision: int, value: Any, letter: str) -> str:
    """Python's `%`, corrected where it differs from C's `printf`."""
    if letter == "p":
        value, letter = hex(value) if value else "(nil)", "s"
    if letter in "uxXo":
        flags = flags.replace("+", "").replace(" ", "")
    if letter in "xXo" and "#" in flags and (letter == "o" or not value):
        flags, precision = flags.replace("#", ""), max(precision, len(f"{value:o}") + bool(value))
    if (letter in "diuxXo" and precision >= 0) or (letter in "eEfFgG" and not np.isfinite(value)):
        flags = flags.replace("0", "")
    if width < 0:
        flags += "-"
    digits = f".{min(precision, _WIDEST)}" if precision >= 0 else ""
    return str(f"%{flags}{min(abs(width), _WIDEST) or ''}{digits}{letter}" % value)


def _trap(modifiers: Modifiers, operands: Operands) -> Step:
    reasons = [each for each in operands.all if isinstance(each, Fault)]
    operands.exactly(len(reasons))
    (kind, deed), site = reasons[0] if reasons else ("assertion", "traps"), operands.site
    operands.operation = Operation("fault")

    def step(frame: Frame) -> None:
        fault = frame.access(site).fault(kind, frame.lanes[0], deed)
        raise fault if reasons else TrapError(*fault.args)

    return step


ROWS: dict[str, Row] = {"call": _call, "trap": _trap}
