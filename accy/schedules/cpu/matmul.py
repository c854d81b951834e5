"""The matrix schedule for CPUs.

A panel of the right operand stays in the second-level cache while the left operand's rows run past
it, a slab at a time. A slab's outputs are written as soon as it has its sums. The block packs the
panel, unless it lies in strips already, as a constant does, or only one band of rows will read it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

from accy import kernel as k
from accy.schedules.codegen.loops import ceil_div, pieces, repeat, round_up, where
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu import dots, prefetching
from accy.schedules.cpu.panels import (
    Right,
    Tile,
    UnpackedRight,
    is_read_in_place,
    lies_in_strips,
    pack_right,
    read_left,
    slab_rows,
)
from accy.schedules.cpu.slabs import ROWS_PER_READ, Slab, Step, blocks_wanted
from accy.schedules.indexing.index import Index, unravel
from accy.schedules.portable.matmul import Operand, operands_of
from accy.tracing.elementwise import minimum

_PANEL_VECTORS = 8192  # 512 KB of AVX-512 vectors
_STRIP_VECTORS, _MOST_ROWS = 4096, 512  # the rows' sums wait in the cache beside two strips
_MOST_PANELS = 16
# The fewest columns of a wide panel, and the bytes that packing takes at once from a row.
_WIDE_COLUMNS, _RUN_BYTES = 256, 256
# The processor follows only a few streams at once, and those only if they are long.
_SWEPT_TERMS, _WIDEST_SWEEP, _FEWEST_SWEEPS = 8, 2048, 4


@dataclass(frozen=True)
class _Blocking:
    """A block computes `rows` of `panels` in turn, each `strips` tiles wide and in `steps` of
    `depth` words."""

    rows: int
    strips: int
    steps: int
    depth: int
    panels: int = 1


def _wide_panels(tile: Tile, a: Operand, batches: int, n: int) -> _Blocking:
    """The left operand is packed for each panel, so a panel is as wide as the cache allows."""
    m, words = a.lines, tile.words(a.terms)
    # A narrow panel has room for more terms, but each one packs the left operand again.
    fewest_strips = min(max(_WIDE_COLUMNS // tile.span, 4), ceil_div(n, tile.span))
    steps = ceil_div(words * fewest_strips * tile.vectors, _PANEL_VECTORS * 5 // 4)
    depth = ceil_div(words, steps)
    across = ceil_div(n, max(_PANEL_VECTORS // (depth * tile.vectors), fewest_strips) * tile.span)
    # Between steps, all of a block's sums wait in its own memory.
    down = ceil_div(m * ceil_div(n, across * tile.width), 2 * _PANEL_VECTORS) if steps > 1 else 1
    wanted = _blocks_wanted(a, batches, n)
    while batches * down * across < wanted and (m > down * tile.height or n > across * tile.span):
        is_taller = m // down >= n // across and m > down * tile.height
        if is_taller or n <= across * tile.span:
            down *= 2
        else:
            across *= 2
    rows = round_up(ceil_div(m, down), tile.height)
    widest = ceil_div(n, across * tile.span)

    def time(strips: int) -> int:
        """Packing the left operand takes about as long as half a strip."""
        blocks = batches * ceil_div(m, rows) * ceil_div(n, strips * tile.span)
        return _rounds(blocks) * (2 * strips + 1)

    narrowest = ceil_div(widest, 2) if wanted > 1 else widest
    return _Blocking(rows, min(range(narrowest, widest + 1), key=time), steps, depth)


def _strip_by_strip(tile: Tile, a: Operand, batches: int, n: int, together: int) -> _Blocking:
    """Reading the left operand again costs little, so a panel is one strip of the right one.

    That leaves room in the cache for the next, which is prefetched. Narrow strips that are packed
    from rows go `together`, in shorter steps, because those rows compete for the cache's sets.
    """
    m, strips = a.lines, ceil_div(n, together * tile.span)
    room = _STRIP_VECTORS // min(together, 2)
    steps = ceil_div(a.terms * together * tile.vectors, room)
    wanted = ceil_div(_blocks_wanted(a, batches, n), batches)
    down = max(ceil_div(m, _MOST_ROWS), ceil_div(wanted, strips))
    most = min(max(strips // ceil_div(max(wanted, 1), down), 1), _MOST_PANELS)
    heights = [round_up(ceil_div(m, parts), tile.height) for parts in (down, 2 * down)]

    def time(option: tuple[int, int]) -> int:
        """Each panel is read from memory, and nothing prefetches a block's first."""
        rows, panels = option
        blocks = batches * ceil_div(m, rows) * ceil_div(strips, panels)
        return _rounds(blocks) * (panels * (rows + ROWS_PER_READ) + min(rows, 2 * ROWS_PER_READ))

    rows, panels = min(product(heights[: 1 + (wanted > 1)], range(1, most + 1)), key=time)
    return _Blocking(rows, together, steps, ceil_div(a.terms, steps), panels)


def _sweeping(tile: Tile, a: Operand, batches: int, n: int) -> _Blocking:
    """One band of rows reads the right operand in place, along a few of its rows at a time."""
    wanted = ceil_div(min(_blocks_wanted(a, batches, n), _FEWEST_SWEEPS), batches)
    across = max(wanted, ceil_div(n, _WIDEST_SWEEP))
    steps = ceil_div(a.terms, _SWEPT_TERMS) if n > tile.span else 1
    return _Blocking(tile.height, ceil_div(n, across * tile.span), steps, ceil_div(a.terms, steps))


def _rounds(blocks: int) -> int:
    """The time of equal blocks on two threads and on four, counting that of idle threads."""
    return round_up(blocks, 2) + round_up(blocks, 4)


def _blocks_wanted(a: Operand, batches: int, n: int) -> int:
    return blocks_wanted(batches * max(a.lines, ROWS_PER_READ) * n * a.terms)


def cpu(writer: Writer) -> Scheduled:
    (op,) = writer.group.ops("dot")
    *batch_shape, m, n = op.result.shape
    any_a, any_b = operands_of(writer, op, (Index(),) * len(batch_shape))
    if dots.suits(any_a, any_b, op):
        return dots.cpu(writer)
    batches, address, tile = math.prod(batch_shape), writer.address, Tile.of(writer, op, m, n)
    is_read_once = m <= tile.height and not any_b.runs_along_terms
    is_in_strips = lies_in_strips(tile, any_b) and (is_read_once or any_b.var.format is tile.word)
    is_streamed = is_in_strips if is_read_once else is_read_in_place(tile, any_a)
    if is_streamed:
        run = ceil_div(min(n, _RUN_BYTES // any_b.var.format.nbytes), tile.span)
        together = 1 if is_in_strips or any_b.runs_along_terms else run
        blocking = _strip_by_strip(tile, any_a, batches, n, together)
    else:
        blocking = (_sweeping if is_read_once else _wide_panels)(tile, any_a, batches, n)
    height = min(slab_rows(tile, any_a, m), blocking.rows)
    rows, columns = round_up(blocking.rows, height), blocking.strips * tile.span
    grid = batches, ceil_div(m, rows), ceil_div(n, columns * blocking.panels)
    batch_index, down, across = unravel(writer.block(math.prod(grid)), grid)
    batch = unravel(batch_index, tuple(batch_shape))
    top, leftmost = down * rows, across * blocking.panels
    a, b = operands_of(writer, op, batch)

    is_kept = blocking.steps > 1
    sums = k.scratch(tile.format, (rows if is_kept else height) * columns, name="sums", align=64)
    with (
        pieces(address, leftmost * columns, n, blocking.panels * columns, columns) as panel,
        repeat(writer.format, blocking.steps) as number,
        writer.trace.at(op.source),
    ):
        first, first_strip = number * blocking.depth, (leftmost + panel) * blocking.strips
        left = first_strip * tile.span
        words = minimum(tile.words(a.terms) - address.value(first), blocking.depth)
        right: Right | UnpackedRight = UnpackedRight(b, first_strip, first, blocking.depth)
        if not is_in_strips and not is_read_once:
            right = pack_right(tile, b, left, first, blocking.strips, blocking.depth)
        is_last = address.inside(Index(blocking.steps - 1) - number, 1)

        def prefetcher(piece: Index, band: Index, strip: Index) -> Callable[[Index], None]:
            """Ask for whatever will be read from memory next: now, or with each word."""
            depth, strips = blocking.depth, blocking.strips
            bands, in_slab = rows // tile.height, height // tile.height
            if is_streamed and is_in_strips:
                place = (left, first), depth, piece * in_slab + band, bands
                return partial(prefetching.next_in_strips, tile, b, *place)
            if is_read_once:
                start = left + strip * tile.span
                return lambda word: prefetching.run(b, start, first + word + depth, tile.span)
            if tile.least:
                return lambda word: None
            if is_streamed:
                turn, step = divmod(number + 1, blocking.steps)
                corner = left + turn * columns, step * depth
                turn = (piece * in_slab + band) * strips + strip
                share = prefetching.Share(b, corner, columns, depth, turn, bands * strips)
            else:
                corner, turn = (top + (piece + 1) * height, first), band * strips + strip
                share = prefetching.Share(a, corner, height, depth, turn, in_slab * strips)
            share.fetch_before_tile()
            return share.fetch_with_word

        with pieces(address, top, m, rows, height) as piece:
            slab_top = top + piece * height
            slab = Slab(tile, sums, piece * height * is_kept, height, columns)
            lines = read_left(tile, a, slab_top, first, height, blocking.depth)
            with (
                pieces(address, slab_top, m, height, tile.height) as band,
                pieces(address, left, n, columns, tile.span) as strip,
            ):
                with where(is_last):
                    corner = *batch, slab_top + band * tile.height, left + strip * tile.span
                    prefetching.outputs(tile, op, corner)
                ahead = prefetcher(piece, band, strip)
                slab.add(lines, right, band, strip, Step(number, Index(), words), ahead)
            with where(is_last):
                slab.write(op, (*batch, slab_top, left))
    return writer.finish("matrix", math.prod(grid))
