"""The matrix schedule for CPUs.

A block packs a panel of the right factor that stays in the second-level cache, and runs the left
factor's rows past it, a slab at a time. A slab's outputs are written as soon as it has its sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from accy import kernel as k
from accy.ir import CpuTarget, Op
from accy.kernel import Buffer
from accy.schedules.index import Index, Point, known, lanes, unravel
from accy.schedules.loops import ceil_div, repeat, round_up, where
from accy.schedules.panels import Tile, is_read_in_place, pack_right, read_left, slab_rows
from accy.schedules.products import Factor, factors
from accy.schedules.writer import Scheduled, Writer
from accy.tracing.elementwise import minimum

_PANEL_VECTORS = 8192  # 512 KB of AVX-512 vectors
_FEWEST_BLOCKS = 8
_PRODUCTS_WORTH_A_BLOCK = 2**19


@dataclass(frozen=True)
class _Blocking:
    """A block computes `rows` of `strips` tiles' widths, in `steps` of `depth` words."""

    rows: int
    strips: int
    steps: int
    depth: int


def blocks_wanted(products: int) -> int:
    return min(_FEWEST_BLOCKS, products // _PRODUCTS_WORTH_A_BLOCK)


def _blocking(tile: Tile, a: Factor, batches: int, n: int, slab: int) -> _Blocking:
    m, words, in_place = a.lines, tile.words(a.terms), is_read_in_place(tile, a)
    # A narrow panel has room for more terms, but each one packs the left factor again.
    fewest_strips = min(2 if in_place else 4, ceil_div(n, tile.span))
    steps = ceil_div(words * fewest_strips * tile.vectors, _PANEL_VECTORS * 5 // 4)
    depth = ceil_div(words, steps)
    across = ceil_div(n, max(_PANEL_VECTORS // (depth * tile.vectors), fewest_strips) * tile.span)
    # Between steps, all of a block's sums wait in its own memory.
    down = ceil_div(m * ceil_div(n, across * tile.width), 2 * _PANEL_VECTORS) if steps > 1 else 1
    wanted = blocks_wanted(batches * m * n * a.terms)
    while batches * down * across < wanted and (m > down * slab or n > across * tile.span):
        is_taller = m // down >= n // across * (3 if in_place else 1) and m > down * slab
        if is_taller or n <= across * tile.span:
            down *= 2
        else:
            across *= 2
    rows = round_up(ceil_div(m, down), tile.height)
    return _Blocking(rows, ceil_div(n, across * tile.span), steps, depth)


@contextmanager
def pieces(writer: Writer, start: Index, end: int, most: int, each: int) -> Iterator[Index]:
    """Run the block for each piece of `each` from `start` on, within `most` and up to `end`."""
    count = ceil_div(most, each)
    if (start + (count - 1) * each).within(end):
        with repeat(writer.format, count) as piece:
            yield piece
    else:
        left = (end + each - 1 - writer.address.value(start)) // each
        with k.loop(0, minimum(left, count)) as counter:
            yield known(counter, count)


def cpu(writer: Writer) -> Scheduled:
    assert isinstance(writer.target, CpuTarget)
    (op,) = writer.group.ops("dot")
    *batch_shape, m, n = op.result.shape
    batches, address, tile = math.prod(batch_shape), writer.address, Tile.of(writer, op, m, n)
    any_a, _ = factors(writer, op, (Index(),) * len(batch_shape))
    size = _blocking(tile, any_a, batches, n, tile.height)
    slab = min(slab_rows(tile, any_a, m), size.rows)
    rows, columns = round_up(size.rows, slab), size.strips * tile.span
    grid = batches, ceil_div(m, rows), ceil_div(n, columns)
    batch_index, down, across = unravel(writer.block(math.prod(grid)), grid)
    batch = unravel(batch_index, tuple(batch_shape))
    top, left = down * rows, across * columns
    a, b = factors(writer, op, batch)

    is_kept = size.steps > 1
    sums = k.scratch(tile.format, (rows if is_kept else slab) * columns, name="sums", align=64)
    with repeat(writer.format, size.steps) as step, writer.trace.at(op.source):
        first = step * size.depth
        words = 0, minimum(tile.words(a.terms) - address.value(first), size.depth)
        right = pack_right(tile, b, left, first, size.strips, size.depth)
        with pieces(writer, top, m, rows, slab) as number:
            slab_top, held = top + number * slab, number * slab * is_kept
            panel = read_left(tile, a, slab_top, first, slab, size.depth)
            with (
                pieces(writer, slab_top, m, slab, tile.height) as band,
                pieces(writer, left, n, columns, tile.span) as strip,
            ):
                cells = tile.cells(held + band * tile.height, strip, columns)
                tile.add(sums, cells, step, panel, band * tile.height, right, strip, words)
            with where(address.inside(Index(size.steps - 1) - step, 1)):
                corner = (*batch, slab_top, left)
                write_sums(tile, op, sums, held, corner, slab, columns)
    return writer.finish("matrix", math.prod(grid))


def write_sums(
    tile: Tile,
    op: Op,
    sums: Buffer,
    held: Index,
    corner: Point,
    rows: int,
    columns: int,
    before_row: Callable[[Index], None] = lambda row: None,
) -> None:
    """Compute and store the outputs from `rows` × `columns` sums, which start at row `held`."""
    writer, group, (*batch, top, left) = tile.writer, tile.writer.group, corner
    m, n = group.orient(op, *op.result.shape[-2:])
    address, width = writer.address, min(tile.width, writer.vector_width())
    with pieces(writer, top, m, rows, 1) as row:
        before_row(row)
        line = known(address.value(top + row), m)
        with pieces(writer, left, n, columns, width) as vector:
            column = vector * width + lanes(width)
            writer.elements.give(op.result, address.load(sums, (held + row) * columns + column))
            point = (*batch, *group.orient(op, line, left + column))
            writer.write(group.place(op.result, point), address.inside(left + column, n))
