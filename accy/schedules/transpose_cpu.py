"""The transpose schedule for CPUs: squares turn in registers, and are written line by line."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

from accy import kernel as k
from accy.ir import Var
from accy.kernel import Value
from accy.schedules.addressing import both
from accy.schedules.crossing import SHORTEST_SIDE, Crossing, find_crossing
from accy.schedules.group import Place, size
from accy.schedules.index import Axis, Index, lanes
from accy.schedules.loops import across_lanes, ceil_div, pieces, turn
from accy.schedules.writer import Scheduled, Writer

_PATCH, _STRIP = (256, 256), (64, 4096)  # down and across
_FEWEST_BLOCKS = 16
_CROWDING_BYTES = 2048


def cpu(writer: Writer) -> Scheduled:
    """A block goes a square at a time, unless lines a page apart would then evict each other."""
    crossing = find_crossing(writer.group)
    assert crossing
    down, across = crossing.down, crossing.across
    side = min(writer.vector_width(), SHORTEST_SIDE)
    steps = (
        (offset.stride(axis) or 0) * var.format.nbytes
        for var, offset in writer.group.accesses
        for axis in (down, across)
    )
    is_crowded = any(step and step % _CROWDING_BYTES == 0 for step in steps)
    most_down, most_across = _PATCH if is_crowded else _STRIP
    share = size(writer.group.domain) // _FEWEST_BLOCKS
    most_down = min(most_down, math.isqrt(share))
    most_across = min(most_across, share // most_down)
    downs = ceil_div(min(most_down, down.extent), side)
    acrosses = ceil_div(min(most_across, across.extent), side)
    corner, blocks = crossing.corner(writer, downs * side, acrosses * side)
    if is_crowded:
        _patch(writer, crossing, corner, side, downs, acrosses)
    else:
        with (
            pieces(writer.address, corner[down], down.extent, downs * side, side) as i,
            pieces(writer.address, corner[across], across.extent, acrosses * side, side) as j,
        ):
            _patch(writer, crossing, crossing.moved(corner, i * side, j * side), side, 1, 1)
    return writer.finish("transpose", blocks)


def _patch(
    writer: Writer, crossing: Crossing, corner: Place, side: int, downs: int, acrosses: int
) -> None:
    """Turn `downs` × `acrosses` squares into the block's own memory, and then write their lines."""
    address = writer.address
    stride = (acrosses | 1) * side  # an odd number of vectors spreads lines over the cache's sets
    tiles = {
        var: k.scratch(var.format, downs * side * stride, name="tile", align=64)
        for var in crossing.offsets
    }

    def along(axis: Axis, vectors: int, each: int) -> AbstractContextManager[Index]:
        # Masks would do, but a masked access to an unmapped page is very slow.
        return pieces(address, corner[axis], axis.extent, vectors * side, each)

    for var, tile in tiles.items():
        with (
            along(crossing.across, acrosses, side) as across,
            along(crossing.down, downs, side) as down,
        ):
            start = crossing.moved(corner, down * side, across * side)
            first = down * side * stride + across * side + lanes(side)
            for i, row in enumerate(turn(_read_square(writer, crossing, var, start, side))):
                address.store(tile, first + i * stride, row)
    with along(crossing.down, downs, 1) as line, along(crossing.across, acrosses, side) as across:
        column = across * side + lanes(side)
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * stride + column))
        crossing.write(writer, crossing.moved(corner, line, column))


def _read_square(
    writer: Writer, crossing: Crossing, var: Var, corner: Place, side: int
) -> list[Value]:
    """Masks are used only at the buffer's ends: they are slow on lanes that span cache lines."""
    address, elements, count = writer.address, writer.elements, math.prod(var.shape)
    places = (crossing.moved(corner, lanes(side), Index(line)) for line in range(side))
    offsets = [crossing.offsets[var].at(place) for place in places]
    is_inside = both(address.inside(offsets[0], count), address.inside(offsets[-1], count))

    def whole() -> list[Value]:
        return [address.load(elements.inputs[var], offset) for offset in offsets]

    def masked() -> list[Value]:
        return [elements.read(var, offset) for offset in offsets]

    return whole() if is_inside is None else k.cond(across_lanes("and", is_inside), whole, masked)
