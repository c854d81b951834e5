"""Shows every use of a `wgmma`'s registers to the batch's `Warpgroups`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.execution.warpgroups import Warpgroups
from fakegpu.emulator.instructions.operands import Jump, Operands, SyncPoint
from fakegpu.emulator.linking.flow import Decoded
from fakegpu.emulator.parsing.syntax import Cell, Register


def watched(code: Sequence[Decoded], numbers: dict[Register, int]) -> list[Decoded]:
    """`numbers` has the registers of each `wgmma`, and gains those that are copied to or from."""
    copies: dict[Register, list[Register]] = defaultdict(list)
    for operands in filter(is_move, (each.operands for each in code) if numbers else ()):
        linked = [each for each in (*operands.reads, *operands.writes) if each.bits > 1]
        for register in linked:
            copies[register] += linked
    found = list(numbers)
    for register in found:
        for other in copies[register]:
            if other not in numbers:
                numbers[other] = len(numbers)
                found.append(other)
    return [_watched(each, numbers) for each in code]


def is_move(operands: Operands) -> bool:
    return operands.opcode.startswith("mov.") or any(type(x) is Cell for x in operands.all)


def _watched(decoded: Decoded, numbers: dict[Register, int]) -> Decoded:
    action, _, operands = decoded
    if not numbers or isinstance(action, Jump) or operands.opcode.startswith("wgmma"):
        return decoded
    reads, writes = (
        np.array([numbers[each] for each in registers if each in numbers], np.int64)
        for registers in (operands.reads, operands.writes)
    )
    if not (reads.size or writes.size):
        return decoded
    note = Warpgroups.move if is_move(operands) else Warpgroups.access
    inner: Step = action.step if isinstance(action, SyncPoint) else action

    def step(frame: Frame) -> None:
        note(frame.context.warpgroups, frame.access(operands.site), frame.warps, reads, writes)
        inner(frame)

    return decoded._replace(
        action=action._replace(step=step) if isinstance(action, SyncPoint) else step
    )
