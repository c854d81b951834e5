"""The matrix schedule for CPUs: packed panels, and a tile of accumulators in registers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from accy import kernel as k
from accy.ir import CpuTarget, Format, Op
from accy.kernel import Buffer, Value
from accy.schedules.addressing import widen
from accy.schedules.index import Index, Point, known, lanes, unravel
from accy.schedules.loops import ceil_div, power_of_two, repeat, round_up
from accy.schedules.products import Factor, factors, multiply_add
from accy.schedules.writer import Scheduled, Writer
from accy.tracing.elementwise import minimum

# A block's three panels take about 1 MB in f32, and stay in the second-level cache.
_BLOCK_ROWS, _BLOCK_COLUMN_BYTES, _BLOCK_DEPTH = 264, 2048, 256
_FEWEST_BLOCKS = 4
_PRODUCTS_WORTH_A_BLOCK = 2**19


@dataclass(frozen=True)
class _Tiling:
    """A block computes `rows` × `columns`, `depth` terms at a time, in `height` × `span` tiles."""

    width: int
    height: int
    span: int
    rows: int
    columns: int
    depth: int


def _tiling(target: CpuTarget, format: Format, batches: int, m: int, n: int, depth: int) -> _Tiling:
    nbytes = max(format.nbytes, 4)
    width = min(target.vector_bytes // nbytes, power_of_two(n))
    vectors = min(target.vector_registers // 8, ceil_div(n, width))
    # One register for each vector of the right factor, and two to spare; the rest accumulate.
    height = min((target.vector_registers - vectors - 2) // vectors, 12, m)
    if format.is_narrow:
        vectors, height = 1, min(4, m)  # each step expands into many ops
    span = vectors * width
    down, across = ceil_div(m, _BLOCK_ROWS), ceil_div(n * nbytes, _BLOCK_COLUMN_BYTES)
    wanted = min(_FEWEST_BLOCKS, batches * m * n * depth // _PRODUCTS_WORTH_A_BLOCK)
    while batches * down * across < wanted and (m > down * height or n > across * span):
        taller = m // down >= n // across and m > down * height
        down, across = (2 * down, across) if taller or n <= across * span else (down, 2 * across)
    rows, columns = round_up(ceil_div(m, down), height), round_up(ceil_div(n, across), span)
    return _Tiling(
        width, height, span, rows, columns, ceil_div(depth, ceil_div(depth, _BLOCK_DEPTH))
    )


def cpu(writer: Writer) -> Scheduled:
    assert isinstance(writer.target, CpuTarget)
    (op,) = writer.group.ops("dot")
    address, format = writer.address, op.result.format
    *batch_shape, m, n = op.result.shape
    batches, depth = math.prod(batch_shape), op.operands[0].shape[-1]
    tiling = _tiling(writer.target, format, batches, m, n, depth)
    grid = batches, ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    batch_index, down, across = unravel(writer.block(math.prod(grid)), grid)
    batch = unravel(batch_index, tuple(batch_shape))
    top, left = down * tiling.rows, across * tiling.columns

    sums = k.scratch(format, tiling.rows * tiling.columns, name="sums", align=64)
    with repeat(writer.format, tiling.rows * tiling.columns // tiling.width) as vector:
        address.store(sums, vector * tiling.width + lanes(tiling.width), k.constant(format, 0))
    a, b = factors(writer, op, batch)
    with repeat(writer.format, ceil_div(depth, tiling.depth)) as step, writer.trace.at(op.source):
        first = step * tiling.depth
        left_panel = _pack_left(writer, tiling, format, a, top, first)
        right_panel = _pack_right(writer, tiling, format, b, left, first)
        terms = minimum(depth - address.value(first), tiling.depth)
        _multiply(writer, tiling, left_panel, right_panel, sums, terms)
    _write(writer, tiling, op, sums, batch, top, left)
    return writer.finish("matrix", math.prod(grid))


@dataclass(frozen=True)
class _Panel:
    """The left factor's rows for one step, in whichever order was quicker to read."""

    buffer: Buffer
    row_stride: int
    term_stride: int


def _pack_left(
    writer: Writer, tiling: _Tiling, format: Format, a: Factor, top: Index, first: Index
) -> _Panel:
    by_term = a.runs_along_terms
    lines, length = (tiling.rows, tiling.depth) if by_term else (tiling.depth, tiling.rows)
    width = min(writer.vector_width(), power_of_two(length))
    # An odd number of vectors to a line spreads the lines over the cache's sets.
    stride = (ceil_div(length, width) | 1) * width
    buffer = k.scratch(format, lines * stride, name="left", align=64)
    with repeat(writer.format, lines) as line, repeat(writer.format, ceil_div(length, width)) as i:
        along = i * width + lanes(width)
        row, term = (line, along) if by_term else (along, line)
        value = a.at(top + row, first + term).astype(format)
        writer.address.store(buffer, line * stride + along, value)
    return _Panel(buffer, stride, 1) if by_term else _Panel(buffer, 1, stride)


def _pack_right(
    writer: Writer, tiling: _Tiling, format: Format, b: Factor, left: Index, first: Index
) -> Buffer:
    """Strips of `span` columns, each with its terms in order."""
    buffer = k.scratch(format, tiling.depth * tiling.columns, name="right", align=64)
    strips, swap = tiling.columns // tiling.span, b.runs_along_terms
    outer_count, inner_count = (strips, tiling.depth) if swap else (tiling.depth, strips)
    with repeat(writer.format, outer_count) as outer, repeat(writer.format, inner_count) as inner:
        strip, term = (outer, inner) if swap else (inner, outer)
        for start in range(0, tiling.span, tiling.width):
            column = lanes(tiling.width) + start
            value = b.at(left + strip * tiling.span + column, first + term).astype(format)
            offset = (strip * tiling.depth + term) * tiling.span + column
            writer.address.store(buffer, offset, value)
    return buffer


def _multiply(
    writer: Writer, tiling: _Tiling, left: _Panel, right: Buffer, sums: Buffer, terms: Value
) -> None:
    address = writer.address
    columns = [lanes(tiling.width) + start for start in range(0, tiling.span, tiling.width)]
    with (
        repeat(writer.format, tiling.columns // tiling.span) as strip,
        repeat(writer.format, tiling.rows // tiling.height) as band,
    ):
        rows = [band * tiling.height + row for row in range(tiling.height)]
        cells = [r * tiling.columns + strip * tiling.span + c for r in rows for c in columns]

        def step(counter: Value, tile: list[Value]) -> list[Value]:
            term, before = known(counter, tiling.depth), iter(tile)
            line = (strip * tiling.depth + term) * tiling.span
            bs = [address.load(right, line + column) for column in columns]
            after = []
            for row in rows:
                a = address.load(left.buffer, row * left.row_stride + term * left.term_stride)
                a = widen(a, columns[0].lane)
                after += [multiply_add(a, b, next(before)) for b in bs]
            return after

        tile = k.for_loop(0, terms, 1, [address.load(sums, cell) for cell in cells], step)
        for cell, value in zip(cells, tile, strict=True):
            address.store(sums, cell, value)


def _write(
    writer: Writer, tiling: _Tiling, op: Op, sums: Buffer, batch: Point, top: Index, left: Index
) -> None:
    address, (m, n) = writer.address, op.result.shape[-2:]
    width = min(tiling.width, writer.vector_width())
    start = address.value(top)
    with (
        k.loop(start, minimum(start + tiling.rows, m)) as counter,
        repeat(writer.format, tiling.columns // width) as vector,
    ):
        row, column = known(counter, m), vector * width + lanes(width)
        writer.elements.give(op.result, address.load(sums, (row - top) * tiling.columns + column))
        place = writer.group.place(op.result, (*batch, row, left + column))
        writer.write(place, address.inside(left + column, n))
