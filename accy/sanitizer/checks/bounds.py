"""Accesses that are out of bounds or misaligned. Either ends the launch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from accy.arithmetic import Lanes
from accy.sanitizer.threads import Access

if TYPE_CHECKING:
    from accy.sanitizer.memory import Memory


def require_inside(memory: Memory, who: Access, index: Lanes, count: int, verb: str) -> Lanes:
    """Check `count` elements from each index, and return the indices as int64."""
    elements, last = index.astype(np.int64), memory.count - count
    # Seen as unsigned, a negative index is a huge one.
    if (elements.view(np.uint64).max() if elements.ndim else int(elements) % 2**64) > last:
        lane, first = who.first((index < 0) | (index > last), index)
        before = (memory.origin - memory.start) // memory.itemsize
        element = (first if first < 0 else max(first, memory.count)) - before
        action = f"{verb} {memory.name}[{element}]"
        extent = f"{memory.count - before} elements of {memory.itemsize} bytes"
        extent += f", and its allocation has {before} more before those" if before else ""
        detail = f", out of bounds: it has {extent}."
        raise who.fault("out_of_bounds", lane, action, detail)
    return elements


def require_aligned(
    memory: Memory, who: Access, offset: Lanes, nbytes: int, is_on: Lanes | None
) -> None:
    """`offset` is in bytes. Lanes in which `is_on` is false are not checked."""
    excess, declared = (offset + memory.start) & (nbytes - 1), memory.allocation.alignment
    if declared < nbytes:
        excess = excess | declared
    excess = excess if is_on is None else excess * is_on
    if np.count_nonzero(excess):
        lane, byte = who.first(excess != 0, offset + memory.start)
        index = (byte - memory.origin) // memory.itemsize
        action = f"accesses {nbytes} bytes from {memory.name}[{index}]"
        detail = f", but byte {byte} is not aligned to {nbytes}."
        if declared < nbytes:
            detail = f", but it is declared with align={declared}."
        raise who.fault("misaligned", lane, action, detail)
