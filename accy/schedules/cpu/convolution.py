"""The convolution schedule for CPUs: a matmul that reads an operand's windows where they lie.

A tile multiplies single elements of the windows by vectors of the other operand. An element's
offset is a part for its line plus a part for its term, and a block keeps the latter in a table.
So any strides, dilation and layout cost the same, and only the other operand is packed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from accy import kernel as k
from accy.ir import Op, Var
from accy.kernel import Value
from accy.schedules.codegen.loops import ceil_div, pieces, repeat, round_up, transpose_square
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu import matmul, prefetching
from accy.schedules.cpu.panels import Left, Right, Tile, UnpackedRight, lies_in_strips, pack_right
from accy.schedules.cpu.slabs import Slab, Step, blocks_wanted
from accy.schedules.group import size, spread
from accy.schedules.indexing.addressing import Addressing
from accy.schedules.indexing.index import Axis, Index, Point, known, lanes, ravel, unravel
from accy.schedules.portable.matmul import Operand, operands_of
from accy.tracing.elementwise import maximum, minimum

# A block's panel and its sums take 128 KB and 192 KB of AVX-512 vectors, in the second-level cache.
_PANEL_VECTORS, _SUM_VECTORS = 2048, 3072
# Each block packs a panel for itself, which takes as long as to multiply about ten lines by it.
_LINES_WORTH_A_PANEL, _FEWEST_BLOCKS = 192, 4
_SHORTEST_RUN = 8


def cpu(writer: Writer) -> Scheduled:
    """This schedule if an operand has windows, and otherwise the matrix schedule."""
    (op,) = writer.group.ops("dot")
    batch_shape, address = op.result.shape[:-2], writer.address
    any_batch = tuple(Index.of(Axis(2 + at, extent)) for at, extent in enumerate(batch_shape))
    candidates = [each for each in operands_of(writer, op, any_batch) if _has_windows(each)]
    if not candidates:
        return matmul.cpu(writer)
    # The operand with fewer lines is the cheaper to pack.
    is_left = max(candidates, key=lambda each: (_repeats(each), each.lines)).is_left
    order = 1 if is_left else -1
    (m, n), terms = op.result.shape[-2:][::order], op.operands[0].shape[-1]
    batches, tile = math.prod(batch_shape), Tile.of(writer, op, m, n, pairs=False)
    across = ceil_div(n, tile.span)
    rows = _rows(tile, m, batches * across, blocks_wanted(batches * m * n * terms))
    grid = batches, ceil_div(m, rows), across
    batch_index, down, strip = unravel(writer.block(math.prod(grid)), grid)
    batch, top, left = unravel(batch_index, batch_shape), down * rows, strip * tile.span
    windows, other = operands_of(writer, op, batch)[::order]

    is_packed = other.var.format is tile.format and lies_in_strips(tile, other)
    steps = ceil_div(terms * tile.vectors, _PANEL_VECTORS)
    depth = min(round_up(ceil_div(terms, steps), tile.width), terms)
    sums = k.scratch(tile.format, round_up(rows, tile.width) * tile.span, name="sums", align=64)
    slab = Slab(tile, sums, Index(), rows, tile.span)
    with repeat(writer.format, ceil_div(terms, depth)) as number, writer.trace.at(op.source):
        first = number * depth
        count = minimum(terms - address.value(first), depth)
        right: Right | UnpackedRight = UnpackedRight(other, strip, first, depth)
        if not is_packed:
            right = _pack(tile, other, left, first, depth)
        in_place = _read_windows(tile, windows, top, first, depth)
        with pieces(address, top, m, rows, tile.height) as band:

            def prefetch(word: Index) -> None:
                if is_packed:
                    bands = rows // tile.height
                    prefetching.next_in_strips(tile, other, (left, first), depth, band, bands, word)

            slab.add(in_place, right, band, Index(), Step(number, Index(), count), prefetch)
    if is_left:
        slab.write(op, (*batch, top, left))
    else:
        _write_transposed(slab, op, batch, top, left)
    return writer.finish("convolution", math.prod(grid))


def _origin(operand: Operand, line: Index, term: Index) -> tuple[Var, Index]:
    origin = operand.writer.elements.origin(operand.var, operand.point(line, term))
    assert origin is not None
    return origin


def _any_offset(operand: Operand) -> Index | None:
    """The offset of the term `Axis(0)` of the line `Axis(1)`, if the operand is only a view."""
    point = operand.point(Index.of(Axis(1, operand.lines)), Index.of(Axis(0, operand.terms)))
    origin = operand.writer.elements.origin(operand.var, point)
    return None if origin is None else origin[1]


def _repeats(operand: Operand) -> bool:
    """Whether the operand has more elements than the memory that it comes from."""
    return operand.var.size > _origin(operand, Index(), Index())[0].size


def _has_windows(operand: Operand) -> bool:
    """Whether its lines or its terms run over several axes of memory, each independently.

    A view that only merges axes in runs of whole vectors is left to the matrix schedule.
    """
    offset, both = _any_offset(operand), {Axis(0, operand.terms), Axis(1, operand.lines)}
    if offset is None or all(offset.stride(axis) is not None for axis in both):
        return False
    if any(both <= set(Index.of(atom).atoms()) for atom in offset.terms):
        return False
    if _repeats(operand):
        return True
    width, whole = operand.writer.vector_width(), Index.of(Axis(1, operand.lines))
    within = Index.of(Axis(-1, width))
    lines, terms = (
        Index.of(Axis(0, ceil_div(count, width))) * width + within
        for count in (operand.lines, operand.terms)
    )
    offsets = _origin(operand, whole, terms), _origin(operand, lines, Index())
    return all(offset.stride(Axis(-1, width)) != 1 for _, offset in offsets)


def _rows(tile: Tile, m: int, strips: int, wanted: int) -> int:
    """The lines of windows in a block."""
    down = ceil_div(m * tile.vectors, _SUM_VECTORS)
    while strips * down < wanted and m > down * tile.height:
        if strips * down >= _FEWEST_BLOCKS and m < 2 * down * _LINES_WORTH_A_PANEL:
            break
        down *= 2
    down += down > 1 and strips * down % 2
    return round_up(ceil_div(m, down), tile.height)


def _clamped(address: Addressing, index: Index, extent: int) -> Index:
    if index.within(extent):
        return index
    return known(minimum(address.value(index), extent - 1), extent)


def _read_windows(tile: Tile, windows: Operand, top: Index, first: Index, depth: int) -> Left:
    """`depth` terms from `first` on, of the lines from `top` on. Any past the end are repeats."""
    writer, address = tile.writer, tile.writer.address
    var, corner = _origin(windows, Index(), Index())
    table = k.scratch(writer.format, depth, name="terms", align=64)
    with repeat(writer.format, depth) as word:
        _, offset = _origin(windows, Index(), _clamped(address, first + word, windows.terms))
        address.store(table, word, address.value(offset - corner))

    def read(row: Index, word: Index) -> Value:
        _, start = _origin(windows, _clamped(address, top + row, windows.lines), Index())
        offset = address.value(start) + address.load(table, word)
        return writer.elements.inputs[var].load(offset).astype(tile.format)

    return read


@contextmanager
def _in_runs(
    address: Addressing, start: Index, most: int, end: int, run: int, width: int
) -> Iterator[tuple[Index, Index, Value]]:
    """Cover `most` positions from `start` on, up to `end`, by vectors that each lie in one run.

    The block gets the run's number, the vector's start in it, and how many positions are left.
    """
    first = address.value(start)
    last = minimum(first + most, end)
    with k.loop(first // run, (last + (run - 1)) // run) as number:
        stop = minimum(last - number * run, run)
        with k.loop(maximum(first - number * run, 0), stop, width) as within:
            yield known(number, end // run), known(within, run), stop - within


def _run_of_terms(operand: Operand) -> int:
    """How many terms at a time are adjacent in memory."""
    if _any_offset(operand) is None:
        return 1
    terms, line = operand.terms, Index.of(Axis(1, operand.lines))
    small = [n for n in range(1, math.isqrt(terms) + 1) if terms % n == 0]
    for run in sorted({*small, *(terms // n for n in small)}, reverse=True):
        term = Index.of(Axis(0, terms // run)) * run + Index.of(Axis(-1, run))
        if _origin(operand, line, term)[1].stride(Axis(-1, run)) == 1:
            return run
    return 1


def _pack(tile: Tile, other: Operand, left: Index, first: Index, depth: int) -> Right:
    """One strip. Where terms are adjacent in runs, a square overwrites the last one's excess."""
    writer, address, width = tile.writer, tile.writer.address, tile.width
    run = _run_of_terms(other)
    if run < _SHORTEST_RUN or width == 1:
        return pack_right(tile, other, left, first, 1, depth)
    buffer = k.scratch(tile.format, (depth + width) * tile.span, name="right", align=64)
    with (
        repeat(writer.format, tile.vectors) as vector,
        _in_runs(address, first, depth, other.terms, run, width) as (number, within, _),
    ):
        term = number * run + within
        corner = known(address.value(term - first), depth) * tile.span + vector * width
        cells = [corner + lanes(width) + at * tile.span for at in range(width)]
        with repeat(writer.format, width) as at:
            line = _clamped(address, left + vector * width + at, other.lines)
            var, offset = _origin(other, line, term)
            value = writer.elements.read(var, offset + lanes(width)).astype(tile.format)
            address.store(buffer, cells[0] + at * tile.span, value)
        square = transpose_square([address.load(buffer, cell) for cell in cells])
        for cell, value in zip(cells, square, strict=True):
            address.store(buffer, cell, value)
    return Right(buffer, tile.span, depth)


def _write_transposed(slab: Slab, op: Op, batch: Point, top: Index, left: Index) -> None:
    """Compute and store the outputs, given that the slab has a row for each column of `op`."""
    tile, writer = slab.tile, slab.tile.writer
    group, address, side = writer.group, writer.address, tile.width
    width, layout = min(side, writer.vector_width()), group.layouts[op.result]
    n, m = op.result.shape[-2:]
    inner = group.split(layout)[1]
    while m % size(inner):
        inner = inner[1:]
    outer, run = layout[: len(layout) - len(inner)], size(inner) if inner else m
    # An odd number of vectors spreads the lines over the cache's sets.
    stride = (ceil_div(slab.rows, side) + 1 | 1) * side
    lines = k.scratch(tile.format, side * stride, name="lines", align=64)
    last = minimum(m - address.value(top), slab.rows) - 1  # later rows may have no sums
    with pieces(address, left, n, tile.span, side) as vector:
        with pieces(address, top, m, slab.rows, side) as square:
            rows = (minimum(address.value(square * side + at), last) for at in range(side))
            cells = (
                slab.offset(known(row, slab.rows), vector * side + lanes(side)) for row in rows
            )
            for at, value in enumerate(
                transpose_square([address.load(slab.buffer, c) for c in cells])
            ):
                address.store(lines, square * side + lanes(side) + at * stride, value)
        with (
            pieces(address, left + vector * side, n, side, 1) as line,
            _in_runs(address, top, slab.rows, m, run, width) as (number, within, room),
        ):
            row = known(address.value(left + vector * side + line), n)
            cell = known(address.value(number * run + within - top), slab.rows) + lanes(width)
            mask = address.first_lanes(room, width) if width > 1 else None
            writer.elements.give(op.result, address.load(lines, line * stride + cell, mask))
            column = within + lanes(width)
            if inner:
                runs = ravel((*batch, row, number), (*op.result.shape[:-1], m // run))
                place = spread(runs, outer) | spread(column, inner)
            else:
                place = group.place(op.result, (*batch, row, column))
            writer.write(place, mask)
