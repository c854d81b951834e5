"""`load_matrix`, as shuffles and plain loads."""

from __future__ import annotations

from accy import kernel as k
from accy.kernel import Buffer, Value


def load_matrix(buffer: Buffer, index: Value, *, turned: bool) -> Value:
    lane = k.lane_id()
    group, member = lane >> 2, (lane & 3) << 1
    elements = []
    for first in range(0, 32, 8):
        for second in (0, 1):
            row, column = (member + second, group) if turned else (group, member + second)
            elements.append(
                buffer[k.shuffle("index", index, row + first) + column.astype(index.format)]
            )
    return k.pack(*elements)
