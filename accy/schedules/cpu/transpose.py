"""The transpose schedule for CPUs: squares are transposed in registers, and written by rows."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

from accy import kernel as k
from accy.ir import Var
from accy.kernel import Value
from accy.schedules.codegen.loops import across_lanes, ceil_div, pieces, repeat, transpose_square
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu import prefetching
from accy.schedules.group import Place, offset_of, size
from accy.schedules.indexing.addressing import both
from accy.schedules.indexing.index import Axis, Index, lanes
from accy.schedules.portable.transpose import SHORTEST_SIDE, Transposed, find_transposed

_MOST_DOWN, _MOST_ACROSS = 64, 512
_FEWEST_BLOCKS = 16
_ROWS_AHEAD = 4  # of the output


def cpu(writer: Writer) -> Scheduled:
    """A block transposes a patch in its own memory, so that it writes long runs."""
    inputs = find_transposed(writer.group)
    assert inputs
    side = min(writer.vector_width(), SHORTEST_SIDE)
    share = size(writer.group.domain) // _FEWEST_BLOCKS
    most_down = min(_MOST_DOWN, math.isqrt(share))
    most_across = min(_MOST_ACROSS, share // most_down)
    downs = ceil_div(min(most_down, inputs.down.extent), side)
    acrosses = ceil_div(min(most_across, inputs.across.extent), side)
    corner, blocks = inputs.corner(writer, downs * side, acrosses * side)
    _patch(writer, inputs, corner, side, downs, acrosses)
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
        ahead = inputs.moved(corner, line + _ROWS_AHEAD, across * side)
        for var, output in writer.outputs.items():
            if prefetching.is_worth_it(var):
                prefetching.fetch(writer, output, offset_of(ahead, writer.group.layouts[var]), 1)
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * stride + column))
        inputs.write(writer, inputs.moved(corner, line, column))


def _read_square(
    writer: Writer, inputs: Transposed, var: Var, corner: Place, side: int
) -> list[Value]:
    """Masks are used only at the buffer's ends: they are slow on lanes that span cache lines."""
    address, elements, count = writer.address, writer.elements, var.size

    def offset(line: Index) -> Index:
        return inputs.offsets[var].at(inputs.moved(corner, lanes(side), line))

    first, step = offset(Index()), inputs.offsets[var].terms[inputs.across]
    offsets = [first + line * step for line in range(side)]
    is_inside = both(address.inside(offsets[0], count), address.inside(offsets[-1], count))

    def whole() -> list[Value]:
        return [address.load(elements.inputs[var], offset) for offset in offsets]

    def masked() -> list[Value]:
        square = k.scratch(var.format, side * side, name="edge", align=64)
        with repeat(writer.format, side) as line:
            address.store(square, line * side + lanes(side), elements.read(var, offset(line)))
        return [address.load(square, lanes(side) + line * side) for line in range(side)]

    if prefetching.is_worth_it(var):
        with repeat(writer.format, side) as line:
            prefetching.fetch(writer, elements.inputs[var], offset(line + side) - lanes(side), 1)
    return whole() if is_inside is None else k.cond(across_lanes("and", is_inside), whole, masked)
