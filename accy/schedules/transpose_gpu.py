"""The transpose schedule for GPUs: squares turn in a thread's registers, or in shared memory."""

from __future__ import annotations

from accy import kernel as k
from accy.ir import WARP
from accy.schedules.crossing import Crossing, find_crossing
from accy.schedules.flat import GPU_THREADS, gpu_width
from accy.schedules.index import Index, lanes, unravel
from accy.schedules.loops import repeat
from accy.schedules.writer import Scheduled, Writer

_HEAVY = 64  # a thread would have many copies of such arithmetic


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
    address, warps = writer.address, GPU_THREADS // WARP
    stride = WARP + 1  # so that a column falls in 32 banks
    corner, blocks = crossing.corner(writer, WARP, WARP)
    warp, lane = divmod(writer.thread(GPU_THREADS), WARP)
    tiles = {var: k.shared(var.format, WARP * stride, name="tile") for var in crossing.offsets}
    for line in (warp + first for first in range(0, WARP, warps)):
        for var, offset in crossing.offsets.items():
            value = writer.elements.read(var, offset.at(crossing.moved(corner, lane, line)))
            address.store(tiles[var], lane * stride + line, value)
    k.barrier()
    with repeat(writer.format, WARP // warps) as trip:
        line = trip * warps + warp
        for var, tile in tiles.items():
            writer.elements.give(var, address.load(tile, line * stride + lane))
        crossing.write(writer, crossing.moved(corner, line, lane))
    return writer.finish("transpose", blocks, GPU_THREADS)
