"""`assert` and `print`: the ops that report to the user."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from accy.backends.interp.control import Decoded
from accy.backends.interp.machine import Machine, Step
from accy.ir.kernel_ops import PRINTF_FLOATS
from accy.sanitizer import merge, require_initialized


def _assert(decoded: Decoded) -> Step:
    (condition,), op = decoded.operands, decoded.op

    def step(machine: Machine) -> None:
        who, holds = machine.who(op), machine.pick(machine.values[condition])
        require_initialized(who, machine.pick(machine.taint[condition]), "asserts")
        if not holds.all():
            (lane,) = who.first(~holds)
            raise who.fault("assertion", lane, "fails an assertion", f": {op.attrs['message']}")

    return step


def _print(decoded: Decoded) -> Step:
    op = decoded.op
    slots = [*(PRINTF_FLOATS.get(var.format, "%d") for var in op.operands), "\n"]
    pieces = [piece.replace("%", "%%") for piece in op.attrs["pieces"]]
    template = "".join(piece + slot for piece, slot in zip(pieces, slots, strict=True))

    def step(machine: Machine) -> None:
        who = machine.who(op)
        taint = merge(*(machine.pick(machine.taint[each]) for each in decoded.operands))
        require_initialized(who, taint, "prints")
        values = (machine.pick(machine.values[each]) for each in decoded.operands)
        columns = (column.tolist() for column in np.broadcast_arrays(who.lanes, *values))
        lines = (template % row[1:] for row in zip(*columns, strict=True))
        who.batch.grid.checker.printed += lines

    return step


STEPS: dict[str, Callable[[Decoded], Step]] = {"assert": _assert, "print": _print}
