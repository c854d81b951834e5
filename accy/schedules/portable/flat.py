"""The flat schedule: each output element is computed alone. It takes their count as an argument."""

from __future__ import annotations

import itertools

from accy import kernel as k
from accy.ir import WARP
from accy.kernel import Value
from accy.schedules.codegen.loops import ceil_div, power_of_two, round_up
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.gpu.sectors import gpu_width, largest_head
from accy.schedules.group import Axes, Group, size, spread
from accy.schedules.indexing.access import EXPENSIVE
from accy.schedules.indexing.index import Index, known, lanes
from accy.tracing.elementwise import maximum, minimum

GPU_THREADS = 256
_GPU_VECTORS_FROM = 4096
_STRETCH = 8 * WARP
# Past this cost a mask is cheap beside the arithmetic, and a second copy of the body is not.
_HEAVY = 96


def cpu_block_elements(group: Group, total: int) -> int:
    """The elements for one block: few, but enough to outweigh the cost of starting it.

    Many blocks keep the threads evenly loaded, and the interpreter runs them all at once.
    """
    return min(max(total // 512, 128 if group.cost >= EXPENSIVE else 256), 16_384)


def cpu(writer: Writer) -> Scheduled:
    group, value = writer.group, writer.address.value
    total = size(group.domain)
    width = min(writer.vector_width(4 if group.ops("iterate") else 1), power_of_two(total))
    outer, inner = group.split(group.domain)
    if 2 * size(inner) < width:
        outer, inner = (), group.domain
    rows, columns = size(outer), size(inner)
    share = round_up(cpu_block_elements(group, total), width)
    pieces, rows_each = ceil_div(columns, share), min(max(share // columns, 1), rows)
    blocks = ceil_div(rows, rows_each) * pieces

    count = writer.scalar("count", total)
    band, piece = divmod(writer.block(blocks), pieces)
    first_row, start = value(band * rows_each), value(piece * share)
    with k.loop(first_row, minimum(first_row + rows_each, rows)) as row:
        place = spread(known(row, rows), outer)
        end = maximum(minimum(minimum(count - row * columns, columns), start + share), start)

        def write(vector: Index, is_masked: bool) -> None:
            column = vector * width + lanes(width)
            mask = None
            if is_masked:
                room = end - value(vector * width)
                mask = writer.address.first_lanes(room, width) if width > 1 else room > 0
            at = place | spread(column, inner)
            for var in writer.outputs:  # the inputs may end at `count` too
                writer.elements.at(var, group.point(var, at), mask)
            writer.write(at, mask)

        shift = width.bit_length() - 1
        first = start >> shift
        if group.cost < _HEAVY and columns >= 4 * width:
            with k.loop(first, end >> shift) as vector:
                write(known(vector, columns // width), is_masked=False)
            first = end >> shift
        with k.loop(first, (end + (width - 1)) >> shift) as vector:
            write(known(vector, ceil_div(columns, width)), is_masked=True)
    return writer.finish("flat", blocks)


def gpu(writer: Writer) -> Scheduled:
    group, value = writer.group, writer.address.value
    total = size(group.domain)
    is_worth_it = total >= _GPU_VECTORS_FROM and group.cost < _HEAVY
    width = gpu_width(group, group.domain, ragged=True) if is_worth_it else 1
    outer, inner = group.split(group.domain)
    if is_worth_it and width == 1 and size(inner) >= _STRETCH:
        return _by_stretches(writer, outer, inner)
    threads = min(GPU_THREADS, round_up(ceil_div(total, width), WARP))
    blocks = ceil_div(total, threads * width)

    count = minimum(writer.scalar("count", total), total)
    vector = value(writer.block(blocks) * threads + writer.thread(threads))
    start = vector * width

    def whole() -> None:
        writer.write(spread(known(vector, total // width) * width + lanes(width), group.domain))

    def tail() -> None:
        if width > 1:
            _one_by_one(writer, start, count)

    k.cond(start + width <= count, whole, tail)
    return writer.finish("flat", blocks, threads)


def _by_stretches(writer: Writer, outer: Axes, inner: Axes) -> Scheduled:
    """Give each warp part of one unaligned row, so that per-row values are read only once."""
    group, address, rows, length = writer.group, writer.address, size(outer), size(inner)
    stretches = ceil_div(length, _STRETCH)
    each = round_up(ceil_div(length, stretches), WARP)
    blocks = ceil_div(rows * stretches * WARP, GPU_THREADS)
    warp, lane = divmod(writer.block(blocks) * GPU_THREADS + writer.thread(GPU_THREADS), WARP)
    row, stretch = divmod(warp, stretches)
    count = minimum(writer.scalar("count", rows * length), rows * length)
    start = address.value(row * length)

    def whole() -> None:
        place = spread(known(address.value(row), rows), outer)
        head = largest_head(group, inner[-1], place)
        positions = [stretch * each + first + lane for first in range(0, each, WARP)]
        places = [place | spread((position + head) % length, inner) for position in positions]
        for at, var in itertools.product(places, writer.outputs):  # no load waits for a store
            writer.elements.at(var, group.point(var, at))
        for at, position in zip(places, positions, strict=True):
            writer.write(at, address.inside(position, length))

    def tail() -> None:
        first = start + address.value(stretch * each + lane)
        _one_by_one(writer, first, minimum(first + each, count), WARP)

    k.cond(start + length <= count, whole, tail)
    return writer.finish("flat", blocks, GPU_THREADS)


def _one_by_one(writer: Writer, start: Value, end: Value, step: int = 1) -> None:
    domain = writer.group.domain
    with k.loop(start, end, step) as offset:
        writer.write(spread(known(offset, size(domain)), domain))
