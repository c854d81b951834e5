"""The transpose schedule for CPUs: squares are transposed in registers, and written by rows."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

from accy import kernel as k
from accy.ir import Var
from accy.kernel import Value
from accy.schedules.codegen.loops import across_lanes, ceil_div, pieces, transpose_square
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.group import Place, size
from accy.schedules.indexing.addressing import both
from accy.schedules.indexing.index import Axis, Index, lanes
from accy.schedules.portable.transpose import SHORTEST_SIDE, Transposed, find_transposed

_PATCH, _STRIP = (256, 256), (64, 4096)  # down and across
_FEWEST_BLOCKS = 16
_SET_CONFLICT_BYTES = 2048


def cpu(writer: Writer) -> Scheduled:
    """Transpose one square at a time, or a whole patch if rows would cause cache conflicts."""
    inputs = find_transposed(writer.group)
    assert inputs
    down, across = inputs.down, inputs.across
    side = min(writer.vector_width(), SHORTEST_SIDE)
    steps = (
        (offset.stride(axis) or 0) * var.format.nbytes
        for var, offset in writer.group.accesses
        for axis in (down, across)
    )
    has_set_conflicts = any(step and step % _SET_CONFLICT_BYTES == 0 for step in steps)
    most_down, most_across = _PATCH if has_set_conflicts else _STRIP
    share = size(writer.group.domain) // _FEWEST_BLOCKS
    most_down = min(most_down, math.isqrt(share))
    most_across = min(most_across, share // most_down)
    downs = ceil_div(min(most_down, down.extent), side)
    acrosses = ceil_div(min(most_across, across.extent), side)
    corner, blocks = inputs.corner(writer, downs * side, acrosses * side)
    if has_set_conflicts:
        _patch(writer, inputs, corner, side, downs, acrosses)
    else:
        with (
            pieces(writer.address, corner[down], down.extent, downs * side, side) as i,
            pieces(writer.address, corner[across], across.extent, acrosses * side, side) as j,
        ):
            _patch(writer, inputs, inputs.moved(corner, i * side, j * side), side, 1, 1)
    return writer.finish("transpose", blocks)


def _patch(
    writer: Writer, inputs: Transposed, corner: Place, side: int, downs: int, acrosses: int
) -> None:
    """Transpose `downs` × `acrosses` squares into scratch memory, and then write their rows."""
    address = writer.address
    stride = (acrosses | 1) * side  # an odd number of vectors spreads lines over the cache's sets
    tiles = {
        var: k.scratch(var.format, downs * side * stride, name="tile", align=64)
        for var in inputs.offsets
    }

    def along(axis: Axis, vectors: int, each: int) -> AbstractContextManager[Index]:
        # Masks would do, but a masked access to an unmapped page is very slow.
        return pieces(address, corner[axis], axis.extent, vectors * side, each)

    for var, tile in tiles.items():
        with (
            along(inputs.across, acrosses, side) as across,
            along(inputs.down, downs, side) as down,
        ):
            start = inputs.moved(corner, down * side, across * side)
            first = down * side * stride + across * side + lanes(side)
            square = _read_square(writer, inputs, var, start, side)
            for i, row in enumerate(transpose_square(square)):
                address.store(tile, first + i * stride, row)
    with along(inputs.down, downs, 1) as line, along(inputs.across, acrosses, side) as across:
        column = across * side + lanes(side)
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * stride + column))
        inputs.write(writer, inputs.moved(corner, line, column))


def _read_square(
    writer: Writer, inputs: Transposed, var: Var, corner: Place, side: int
) -> list[Value]:
    """Masks are used only at the buffer's ends: they are slow on lanes that span cache lines."""
    address, elements, count = writer.address, writer.elements, var.size
    places = (inputs.moved(corner, lanes(side), Index(line)) for line in range(side))
    offsets = [inputs.offsets[var].at(place) for place in places]
    is_inside = both(address.inside(offsets[0], count), address.inside(offsets[-1], count))

    def whole() -> list[Value]:
        return [address.load(elements.inputs[var], offset) for offset in offsets]

    def masked() -> list[Value]:
        return [elements.read(var, offset) for offset in offsets]

    return whole() if is_inside is None else k.cond(across_lanes("and", is_inside), whole, masked)
