"""The matrix schedule for CPUs.

A block packs a panel of the right operand that stays in the second-level cache, and runs the left
operand's rows past it, a slab at a time. A slab's outputs are written as soon as it has its sums.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from accy import kernel as k
from accy.schedules.codegen.loops import ceil_div, pieces, repeat, round_up, where
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu.panels import Tile, is_read_in_place, pack_right, read_left, slab_rows
from accy.schedules.cpu.slabs import Slab, Step, blocks_wanted
from accy.schedules.indexing.index import Index, unravel
from accy.schedules.portable.matmul import Operand, operands_of
from accy.tracing.elementwise import minimum

_PANEL_VECTORS = 8192  # 512 KB of AVX-512 vectors


@dataclass(frozen=True)
class _Blocking:
    """A block computes `rows` of `strips` tiles' widths, in `steps` of `depth` words."""

    rows: int
    strips: int
    steps: int
    depth: int


def _blocking(tile: Tile, a: Operand, batches: int, n: int) -> _Blocking:
    m, words, in_place = a.lines, tile.words(a.terms), is_read_in_place(tile, a)
    # A narrow panel has room for more terms, but each one packs the left operand again.
    fewest_strips = min(2 if in_place else 4, ceil_div(n, tile.span))
    steps = ceil_div(words * fewest_strips * tile.vectors, _PANEL_VECTORS * 5 // 4)
    depth = ceil_div(words, steps)
    across = ceil_div(n, max(_PANEL_VECTORS // (depth * tile.vectors), fewest_strips) * tile.span)
    # Between steps, all of a block's sums wait in its own memory.
    down = ceil_div(m * ceil_div(n, across * tile.width), 2 * _PANEL_VECTORS) if steps > 1 else 1
    wanted = blocks_wanted(batches * m * n * a.terms)
    while batches * down * across < wanted and (m > down * tile.height or n > across * tile.span):
        is_taller = m // down >= n // across * (3 if in_place else 1) and m > down * tile.height
        if is_taller or n <= across * tile.span:
            down *= 2
        else:
            across *= 2
    rows = round_up(ceil_div(m, down), tile.height)
    return _Blocking(rows, ceil_div(n, across * tile.span), steps, depth)


def cpu(writer: Writer) -> Scheduled:
    (op,) = writer.group.ops("dot")
    *batch_shape, m, n = op.result.shape
    batches, address, tile = math.prod(batch_shape), writer.address, Tile.of(writer, op, m, n)
    any_a, _ = operands_of(writer, op, (Index(),) * len(batch_shape))
    blocking = _blocking(tile, any_a, batches, n)
    height = min(slab_rows(tile, any_a, m), blocking.rows)
    rows, columns = round_up(blocking.rows, height), blocking.strips * tile.span
    grid = batches, ceil_div(m, rows), ceil_div(n, columns)
    batch_index, down, across = unravel(writer.block(math.prod(grid)), grid)
    batch = unravel(batch_index, tuple(batch_shape))
    top, left = down * rows, across * columns
    a, b = operands_of(writer, op, batch)

    is_kept = blocking.steps > 1
    sums = k.scratch(tile.format, (rows if is_kept else height) * columns, name="sums", align=64)
    with repeat(writer.format, blocking.steps) as number, writer.trace.at(op.source):
        first = number * blocking.depth
        words = minimum(tile.words(a.terms) - address.value(first), blocking.depth)
        right = pack_right(tile, b, left, first, blocking.strips, blocking.depth)
        with pieces(address, top, m, rows, height) as piece:
            slab_top = top + piece * height
            slab = Slab(tile, sums, piece * height * is_kept, height, columns)
            panel = read_left(tile, a, slab_top, first, height, blocking.depth)
            with (
                pieces(address, slab_top, m, height, tile.height) as band,
                pieces(address, left, n, columns, tile.span) as strip,
            ):
                slab.add(panel, right, band, strip, Step(number, 0, words))
            is_last = address.inside(Index(blocking.steps - 1) - number, 1)
            with where(is_last):
                slab.write(op, (*batch, slab_top, left))
    return writer.finish("matrix", math.prod(grid))
