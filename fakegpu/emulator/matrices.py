"""Matrices that a warp holds together, and their moves to and from shared memory."""

from __future__ import annotations

import numpy as np

from accy.ir import Array
from fakegpu.emulator.accesses import gather
from fakegpu.emulator.frames import Frame
from fakegpu.emulator.meetings import whole_warps
from fakegpu.emulator.operands import Meeting, Modifiers, Operands, Row


def _load_matrices(modifiers: Modifiers, operands: Operands) -> Meeting:
    for required in ("sync", "aligned", "m8n8", "b16"):
        modifiers.need(required)
    count, is_turned = int(modifiers.need("x1", "x2", "x4")[1]), modifiers.flag("trans")
    space = modifiers.take("shared", "shared::cta") and "shared"
    to, address = operands.exactly(2)
    pointer, site = operands.pointer(address, space), operands.site
    results = [operands.destination(x, "b32") for x in operands.vector(to, count)]

    def by_register(rows: Array) -> Array:
        """From 16 bytes for each row of each warp's matrices to (matrix, lane, 4 bytes)."""
        cells = rows.reshape(-1, count, 8, 8, 2)
        cells = cells.transpose(1, 0, 3, 2, 4) if is_turned else cells.transpose(1, 0, 2, 3, 4)
        return np.ascontiguousarray(cells).reshape(count, -1, 4)

    def step(frame: Frame) -> None:
        rows = frame if count == 4 else frame.part(np.flatnonzero(frame.lane_ids < 8 * count))
        addresses = pointer.read(rows, site)
        rows.count(operands.instruction, space, addresses, 16)
        data, marks = gather(rows, site, space, addresses, 16)
        words = by_register(data).view(np.uint32)[..., 0]
        for i, result in enumerate(results):
            frame.write(result, words[i], None if marks is None else by_register(marks)[i].T)

    return whole_warps("an ldmatrix", operands, step)


ROWS: dict[str, Row] = {"ldmatrix": _load_matrices}
