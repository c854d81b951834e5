"""The transpose schedule: a flat group with inputs that run across its outputs goes tile by tile.

Such an input is read along its own rows, turned in fast memory, and used along the outputs' rows.
"""

from __future__ import annotations

import math
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass

from accy import kernel as k
from accy.ir import WARP, Var
from accy.kernel import Value
from accy.schedules.addressing import both
from accy.schedules.flat import GPU_THREADS, gpu_width
from accy.schedules.group import Group, Place, extents, size
from accy.schedules.index import Axis, Index, lanes, unravel
from accy.schedules.loops import across_lanes, ceil_div, pieces, repeat, turn
from accy.schedules.writer import Scheduled, Writer

_SHORTEST_SIDE = 16
_MOST_TILES = 4
_HEAVY = 64  # a thread would have many copies of such arithmetic
_CPU_PATCH, _CPU_STRIP = (256, 256), (64, 4096)  # down and across
_FEWEST_BLOCKS = 16
_CROWDING_BYTES = 2048


@dataclass(frozen=True)
class Crossing:
    """Inputs whose elements are adjacent along `down`, while the outputs' are along `across`."""

    down: Axis
    across: Axis
    offsets: dict[Var, Index]


def find_crossing(group: Group) -> Crossing | None:
    reads = Counter(var for var, _ in group.accesses)
    for down in group.domain[:-1]:
        across = group.domain[-1]
        crossing = [
            (var, offset)
            for var, offset in group.accesses
            if var in group.graph.body.params and reads[var] == 1 and offset.depth == 0
            if all(isinstance(atom, Axis) for atom in offset.terms)
            if offset.stride(down) == 1 and offset.stride(across) not in (0, 1)
        ]
        if crossing and min(down.extent, across.extent) >= _SHORTEST_SIDE:
            return Crossing(down, across, dict(crossing[:_MOST_TILES]))
    return None


def _corner(writer: Writer, crossing: Crossing, down: int, across: int) -> tuple[Place, int]:
    """The first place of this block's square, and the number of blocks."""
    domain, tiled = writer.group.domain, {crossing.down: down, crossing.across: across}
    steps = [tiled.get(axis, 1) for axis in domain]
    grid = tuple(map(ceil_div, extents(domain), steps))
    parts = zip(domain, unravel(writer.block(math.prod(grid)), grid), steps, strict=True)
    return {axis: index * step for axis, index, step in parts}, math.prod(grid)


def _moved(place: Place, crossing: Crossing, down: Index, across: Index) -> Place:
    return {
        **place,
        crossing.down: place[crossing.down] + down,
        crossing.across: place[crossing.across] + across,
    }


def _at(offset: Index, place: Place) -> Index:
    terms = (index * offset.terms.get(axis, 0) for axis, index in place.items())
    return sum(terms, Index(offset.constant))


def _read(writer: Writer, var: Var, offset: Index, place: Place) -> Value:
    return writer.elements.read(var, _at(offset, place))


def _read_square(
    writer: Writer, crossing: Crossing, var: Var, corner: Place, side: int
) -> list[Value]:
    """Masks are used only at the buffer's ends: they are slow on lanes that span cache lines."""
    address, elements, count = writer.address, writer.elements, math.prod(var.shape)
    places = (_moved(corner, crossing, lanes(side), Index(line)) for line in range(side))
    offsets = [_at(crossing.offsets[var], place) for place in places]
    is_inside = both(address.inside(offsets[0], count), address.inside(offsets[-1], count))

    def whole() -> list[Value]:
        return [address.load(elements.inputs[var], offset) for offset in offsets]

    def masked() -> list[Value]:
        return [elements.read(var, offset) for offset in offsets]

    return whole() if is_inside is None else k.cond(across_lanes("and", is_inside), whole, masked)


def _write(writer: Writer, crossing: Crossing, place: Place) -> None:
    down, across = (
        writer.address.guard(place[a], a.extent) for a in (crossing.down, crossing.across)
    )
    writer.write(place, both(down, across))


def cpu(writer: Writer) -> Scheduled:
    """A block goes a square at a time, unless lines a page apart would then evict each other."""
    crossing = find_crossing(writer.group)
    assert crossing
    down, across = crossing.down, crossing.across
    side = min(writer.vector_width(), _SHORTEST_SIDE)
    steps = (
        (offset.stride(axis) or 0) * var.format.nbytes
        for var, offset in writer.group.accesses
        for axis in (down, across)
    )
    is_crowded = any(step and step % _CROWDING_BYTES == 0 for step in steps)
    most_down, most_across = _CPU_PATCH if is_crowded else _CPU_STRIP
    share = size(writer.group.domain) // _FEWEST_BLOCKS
    most_down = min(most_down, math.isqrt(share))
    most_across = min(most_across, share // most_down)
    downs = ceil_div(min(most_down, down.extent), side)
    acrosses = ceil_div(min(most_across, across.extent), side)
    corner, blocks = _corner(writer, crossing, downs * side, acrosses * side)
    if is_crowded:
        _patch(writer, crossing, corner, side, downs, acrosses)
    else:
        with (
            pieces(writer.address, corner[down], down.extent, downs * side, side) as i,
            pieces(writer.address, corner[across], across.extent, acrosses * side, side) as j,
        ):
            _patch(writer, crossing, _moved(corner, crossing, i * side, j * side), side, 1, 1)
    return writer.finish("transpose", blocks)


def _patch(
    writer: Writer, crossing: Crossing, corner: Place, side: int, downs: int, acrosses: int
) -> None:
    """Turn `downs` × `acrosses` squares into the block's own memory, and then write their lines."""
    address = writer.address
    stride = (acrosses | 1) * side
    tiles = {
        v: k.scratch(v.format, downs * side * stride, name="tile", align=64)
        for v in crossing.offsets
    }

    def along(axis: Axis, vectors: int, each: int) -> AbstractContextManager[Index]:
        # Masks would do, but a masked access to an unmapped page is very slow.
        return pieces(address, corner[axis], axis.extent, vectors * side, each)

    for var in crossing.offsets:
        with (
            along(crossing.across, acrosses, side) as across,
            along(crossing.down, downs, side) as down,
        ):
            start = _moved(corner, crossing, down * side, across * side)
            first = down * side * stride + across * side + lanes(side)
            for i, row in enumerate(turn(_read_square(writer, crossing, var, start, side))):
                address.store(tiles[var], first + i * stride, row)
    with along(crossing.down, downs, 1) as line, along(crossing.across, acrosses, side) as across:
        column = across * side + lanes(side)
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * stride + column))
        _write(writer, crossing, _moved(corner, crossing, line, column))


def gpu(writer: Writer) -> Scheduled:
    crossing = find_crossing(writer.group)
    assert crossing
    group, (down, across) = writer.group, (crossing.down, crossing.across)
    side = min(gpu_width(group, (down,)), gpu_width(group, (across,)))
    return (
        _in_registers(writer, crossing, side)
        if side >= 4 and group.cost < _HEAVY
        else _in_shared(writer, crossing)
    )


def _in_registers(writer: Writer, crossing: Crossing, side: int) -> Scheduled:
    """Each thread turns a square of vectors. A warp reads runs of 4, and writes runs of 8."""
    corner, blocks = _corner(writer, crossing, 16 * side, 16 * side)
    warp_down, warp_across, down, across = unravel(writer.thread(GPU_THREADS), (4, 2, 4, 8))
    corner = _moved(
        corner, crossing, (warp_down * 4 + down) * side, (warp_across * 8 + across) * side
    )
    places = [_moved(corner, crossing, lanes(side), Index(i)) for i in range(side)]
    squares = {
        var: [_read(writer, var, offset, place) for place in places]
        for var, offset in crossing.offsets.items()
    }
    for line in range(side):
        for var, square in squares.items():
            writer.elements.give(var, k.pack(*(vector[line] for vector in square)))
        _write(writer, crossing, _moved(corner, crossing, Index(line), lanes(side)))
    return writer.finish("transpose", blocks, GPU_THREADS)


def _in_shared(writer: Writer, crossing: Crossing) -> Scheduled:
    address, warps = writer.address, GPU_THREADS // WARP
    stride = WARP + 1  # so that a column falls in 32 banks
    corner, blocks = _corner(writer, crossing, WARP, WARP)
    warp, lane = divmod(writer.thread(GPU_THREADS), WARP)
    tiles = {var: k.shared(var.format, WARP * stride, name="tile") for var in crossing.offsets}
    for line in (warp + first for first in range(0, WARP, warps)):
        for var, offset in crossing.offsets.items():
            value = _read(writer, var, offset, _moved(corner, crossing, lane, line))
            address.store(tiles[var], lane * stride + line, value)
    k.barrier()
    with repeat(writer.format, WARP // warps) as trip:
        line = trip * warps + warp
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * stride + lane))
        _write(writer, crossing, _moved(corner, crossing, line, lane))
    return writer.finish("transpose", blocks, GPU_THREADS)
