"""`load_matrix`, as shuffles and plain loads."""

from __future__ import annotations

from accy import kernel as k
from accy.ir import WARP
from accy.kernel import Buffer, Value


def load_matrix(buffer: Buffer, index: Value, *, turned: bool) -> Value:
    lane = k.lane_id()
    group, member = lane >> 2, (lane & 3) << 1
    elements = []
    # Each run of eight lanes holds the starts of one matrix's rows.
    for first_lane in range(0, WARP, 8):
        for half in (0, 1):
            row, column = (member + half, group) if turned else (group, member + half)
            start = k.shuffle("index", index, row + first_lane)
            elements.append(buffer[start + column.astype(index.format)])
    return k.pack(*elements)
