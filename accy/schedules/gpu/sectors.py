"""How a GPU's threads access global memory: in vectors of up to 16 bytes, and sectors of 32.

Rows of an odd length start anywhere, and a warp that started with its row would split a sector at
each end of every request. So threads take such a run *rotated*: they start at its first
32-byte-aligned address, and wrap around to the *head*, the elements before that address.
"""

from __future__ import annotations

import math

from accy.ir import Var
from accy.schedules.group import Axes, Group, Place, buffer_bytes, size
from accy.schedules.indexing.index import Axis, Index

_SECTOR_BYTES = 32


def gpu_lanes(group: Group) -> int:
    """How many elements a thread moves at once if they are aligned: up to 16 bytes of them."""
    return min(16 // max(var.format.nbytes for var, _ in group.accesses), 8)


def gpu_width(group: Group, axes: Axes, *, ragged: bool = False) -> int:
    """How many elements along `axes` a thread can move at once.

    If `ragged`, the caller deals with a last vector that is not full.
    """
    outer, inner = group.split(axes)
    return gpu_lanes(group) if ragged and not outer else math.gcd(gpu_lanes(group), size(inner))


def head(var: Var, start: Index) -> Index:
    """How many elements of a buffer lie between the offset `start` and the next whole sector."""
    return start * -1 % (_SECTOR_BYTES // var.format.nbytes)


def largest_head(group: Group, along: Axis, place: Place) -> Index:
    """The head of the run that starts at `place`, in the largest buffer that has such runs."""
    runs = [(var, offset) for var, offset in group.runs(along) if offset.is_linear]
    if not runs:
        return Index()
    var, offset = max(runs, key=lambda run: buffer_bytes(run[0]))
    return head(var, offset.at(place))


def can_align(group: Group, axes: Axes, width: int) -> bool:
    """Whether one rotation along `axes` aligns vectors of `width` in every buffer."""
    outer, inner = group.split(axes)
    offsets = [offset for _, offset in group.memory_accesses if offset.stride(inner[-1]) != 0]
    return not outer and all(
        offset.is_linear
        and offset.stride(inner[-1]) == 1
        and (offset - offsets[0]).is_multiple(width)
        for offset in offsets
    )
