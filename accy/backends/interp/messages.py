"""`assert` and `print`: the ops that talk to the user."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from accy.backends.interp.control import Wired
from accy.backends.interp.machine import Machine, Step
from accy.backends.interp.marks import merge
from accy.ir.kernel_ops import PRINTF_FLOATS


def _assert(wired: Wired) -> Step:
    (condition,), op = wired.operands, wired.op

    def step(machine: Machine) -> None:
        who, holds = machine.who(op), machine.pick(machine.values[condition])
        who.require_initialized(machine.pick(machine.marks[condition]), "asserts")
        if not holds.all():
            (lane,) = who.first(~holds)
            raise who.fault("assertion", lane, "fails an assertion", f": {op.attrs['message']}")

    return step


def _print(wired: Wired) -> Step:
    op = wired.op
    slots = [*(PRINTF_FLOATS.get(var.format, "%d") for var in op.operands), "\n"]
    pieces = [piece.replace("%", "%%") for piece in op.attrs["pieces"]]
    template = "".join(piece + slot for piece, slot in zip(pieces, slots, strict=True))

    def step(machine: Machine) -> None:
        who = machine.who(op)
        marks = merge(*(machine.pick(machine.marks[each]) for each in wired.operands))
        who.require_initialized(marks, "prints")
        values = (machine.pick(machine.values[each]) for each in wired.operands)
        columns = (column.tolist() for column in np.broadcast_arrays(who.lanes, *values))
        machine.context.printed += (template % row[1:] for row in zip(*columns, strict=True))

    return step


STEPS: dict[str, Callable[[Wired], Step]] = {"assert": _assert, "print": _print}
