"""The transpose schedule for GPUs: squares are transposed in registers or in shared memory."""

from __future__ import annotations

import math

from accy import kernel as k
from accy.ir import WARP
from accy.schedules.codegen.loops import ceil_div, repeat, round_up
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.gpu.sectors import gpu_width, head, largest_head
from accy.schedules.indexing.index import Index, lanes, unravel
from accy.schedules.portable.flat import GPU_THREADS
from accy.schedules.portable.transpose import Transposed, find_transposed

_HEAVY = 64  # a thread would have many copies of such arithmetic
# The largest tile that fits is taken: long sides have the fewest ends that split a sector.
_TILES, _TILE_BYTES = ((128, 64), (64, 64), (32, 32)), 32_768


def gpu(writer: Writer) -> Scheduled:
    inputs = find_transposed(writer.group)
    assert inputs
    group, (down, across) = writer.group, (inputs.down, inputs.across)
    side = min(gpu_width(group, (down,)), gpu_width(group, (across,)))
    if side >= 4 and group.cost < _HEAVY:
        return _in_registers(writer, inputs, side)
    return _in_shared(writer, inputs)


def _in_registers(writer: Writer, inputs: Transposed, side: int) -> Scheduled:
    """Each thread transposes a square of vectors. A warp reads runs of 4 and writes runs of 8."""
    corner, blocks = inputs.corner(writer, 16 * side, 16 * side)
    warp_down, warp_across, down, across = unravel(writer.thread(GPU_THREADS), (4, 2, 4, 8))
    corner = inputs.moved(corner, (warp_down * 4 + down) * side, (warp_across * 8 + across) * side)
    places = [inputs.moved(corner, lanes(side), Index(i)) for i in range(side)]
    squares = {
        var: [writer.elements.read(var, offset.at(place)) for place in places]
        for var, offset in inputs.offsets.items()
    }
    for line in range(side):
        for var, square in squares.items():
            writer.elements.give(var, k.pack(*(vector[line] for vector in square)))
        inputs.write(writer, inputs.moved(corner, Index(line), lanes(side)))
    return writer.finish("transpose", blocks, GPU_THREADS)


def _in_shared(writer: Writer, inputs: Transposed) -> Scheduled:
    """Warps read the tile's columns and write its rows, each from a 32-byte-aligned address."""
    address, warps = writer.address, GPU_THREADS // WARP
    height, length = _shared_tile(inputs)
    corner, blocks = inputs.corner(writer, height, length)
    warp, lane = divmod(writer.thread(GPU_THREADS), WARP)
    # Lines are padded by a word, so that a column falls in 32 banks.
    strides = {var: length + ceil_div(4, var.format.nbytes) for var in inputs.offsets}
    tiles = {var: k.shared(var.format, height * strides[var], name="tile") for var in strides}
    for column in (warp + first for first in range(0, length, warps)):
        for var, offset in inputs.offsets.items():
            start = offset.at(inputs.moved(corner, Index(), column))
            down = (lanes(height // WARP) * WARP + lane + head(var, start)) % height
            value = writer.elements.read(var, start + down)
            address.store(tiles[var], down * strides[var] + column, value)
    k.barrier()
    with (
        repeat(writer.format, height // warps) as trip,
        repeat(writer.format, length // WARP) as part,
    ):
        line = trip * warps + warp
        first = largest_head(writer.group, inputs.across, inputs.moved(corner, line, Index()))
        across = (part * WARP + lane + first) % length
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * strides[var] + across))
        inputs.write(writer, inputs.moved(corner, line, across))
    return writer.finish("transpose", blocks, GPU_THREADS)


def _shared_tile(inputs: Transposed) -> tuple[int, int]:
    nbytes = sum(var.format.nbytes for var in inputs.offsets)
    height, length = next(sides for sides in _TILES if math.prod(sides) * nbytes <= _TILE_BYTES)
    return (
        min(height, round_up(inputs.down.extent, WARP)),
        min(length, round_up(inputs.across.extent, WARP)),
    )
