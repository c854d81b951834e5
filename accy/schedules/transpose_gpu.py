"""The transpose schedule for GPUs: squares turn in a thread's registers, or in shared memory."""

from __future__ import annotations

import math

from accy import kernel as k
from accy.ir import WARP
from accy.schedules.crossing import Crossing, find_crossing
from accy.schedules.flat import GPU_THREADS
from accy.schedules.index import Index, lanes, unravel
from accy.schedules.loops import ceil_div, repeat, round_up
from accy.schedules.sectors import gpu_width, head, largest_head
from accy.schedules.writer import Scheduled, Writer

_HEAVY = 64  # a thread would have many copies of such arithmetic
_TILES, _TILE_BYTES = ((128, 64), (64, 64), (32, 32)), 32_768


def gpu(writer: Writer) -> Scheduled:
    crossing = find_crossing(writer.group)
    assert crossing
    group, (down, across) = writer.group, (crossing.down, crossing.across)
    side = min(gpu_width(group, (down,)), gpu_width(group, (across,)))
    if side >= 4 and group.cost < _HEAVY:
        return _in_registers(writer, crossing, side)
    return _in_shared(writer, crossing)


def _in_registers(writer: Writer, crossing: Crossing, side: int) -> Scheduled:
    """Each thread turns a square of vectors. A warp reads runs of 4, and writes runs of 8."""
    corner, blocks = crossing.corner(writer, 16 * side, 16 * side)
    warp_down, warp_across, down, across = unravel(writer.thread(GPU_THREADS), (4, 2, 4, 8))
    corner = crossing.moved(
        corner, (warp_down * 4 + down) * side, (warp_across * 8 + across) * side
    )
    places = [crossing.moved(corner, lanes(side), Index(i)) for i in range(side)]
    squares = {
        var: [writer.elements.read(var, offset.at(place)) for place in places]
        for var, offset in crossing.offsets.items()
    }
    for line in range(side):
        for var, square in squares.items():
            writer.elements.give(var, k.pack(*(vector[line] for vector in square)))
        crossing.write(writer, crossing.moved(corner, Index(line), lanes(side)))
    return writer.finish("transpose", blocks, GPU_THREADS)


def _in_shared(writer: Writer, crossing: Crossing) -> Scheduled:
    """Warps read the tile's columns and write its lines, each rotated to meet the sectors."""
    address, warps = writer.address, GPU_THREADS // WARP
    height, length = _shared_tile(crossing)
    corner, blocks = crossing.corner(writer, height, length)
    warp, lane = divmod(writer.thread(GPU_THREADS), WARP)
    # Lines are padded by a word, so that a column falls in 32 banks.
    strides = {var: length + ceil_div(4, var.format.nbytes) for var in crossing.offsets}
    tiles = {var: k.shared(var.format, height * strides[var], name="tile") for var in strides}
    for column in (warp + first for first in range(0, length, warps)):
        for var, offset in crossing.offsets.items():
            start = offset.at(crossing.moved(corner, Index(), column))
            down = (lanes(height // WARP) * WARP + lane + head(var, start)) % height
            value = writer.elements.read(var, start + down)
            address.store(tiles[var], down * strides[var] + column, value)
    k.barrier()
    with (
        repeat(writer.format, height // warps) as trip,
        repeat(writer.format, length // WARP) as part,
    ):
        line = trip * warps + warp
        first = largest_head(writer.group, crossing.across, crossing.moved(corner, line, Index()))
        across = (part * WARP + lane + first) % length
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * strides[var] + across))
        crossing.write(writer, crossing.moved(corner, line, across))
    return writer.finish("transpose", blocks, GPU_THREADS)


def _shared_tile(crossing: Crossing) -> tuple[int, int]:
    """Long sides have few ends to straddle sectors, but all the tiles must fit."""
    nbytes = sum(var.format.nbytes for var in crossing.offsets)
    height, length = next(sides for sides in _TILES if math.prod(sides) * nbytes <= _TILE_BYTES)
    return (
        min(height, round_up(crossing.down.extent, WARP)),
        min(length, round_up(crossing.across.extent, WARP)),
    )
