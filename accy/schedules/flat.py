"""The flat schedule: each output element is computed alone. It takes their count as an argument."""

from __future__ import annotations

from accy import kernel as k
from accy.schedules.access import EXPENSIVE
from accy.schedules.group import Axes, Group, size, spread
from accy.schedules.index import Index, known, lanes
from accy.schedules.loops import ceil_div, power_of_two, round_up
from accy.schedules.writer import Scheduled, Writer
from accy.tracing.elementwise import maximum, minimum

GPU_THREADS = 256
_GPU_VECTORS_FROM = 4096
# Past this cost a mask is cheap beside the arithmetic, and a second copy of the body is not.
_HEAVY = 96


def cpu_block_elements(group: Group, total: int) -> int:
    """A block's share of `total` elements: few, but enough to repay starting it.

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
    threads = min(GPU_THREADS, round_up(ceil_div(total, width), 32))
    blocks = ceil_div(total, threads * width)

    count = minimum(writer.scalar("count", total), total)
    vector = value(writer.block(blocks) * threads + writer.thread(threads))
    start = vector * width

    def whole() -> None:
        writer.write(spread(known(vector, total // width) * width + lanes(width), group.domain))

    def tail() -> None:
        if width > 1:
            with k.loop(start, count) as offset:
                writer.write(spread(known(offset, total), group.domain))

    k.cond(start + width <= count, whole, tail)
    return writer.finish("flat", blocks, threads)


def gpu_width(group: Group, axes: Axes, *, ragged: bool = False) -> int:
    """How many elements along `axes` a thread can move at once, up to 16 bytes of them.

    If `ragged`, the caller deals with a last vector that is not full.
    """
    outer, inner = group.split(axes)
    width = min(16 // max(var.format.nbytes for var, _ in group.accesses), 8)
    while size(inner) % width and (outer or not ragged):
        width //= 2
    return width
