"""The matrix schedule for a few rows on a CPU, when both operands run along their terms.

Transposing the right operand would take longer than multiplying by it. So the lanes hold terms, a
tile is a few dot products at once, and each is summed across its lanes at the end.
"""

from __future__ import annotations

import math

from accy import kernel as k
from accy.ir import CpuTarget, Op
from accy.kernel import Value
from accy.schedules.codegen.loops import across_lanes, ceil_div, fold_vectors, pieces, round_up
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu import prefetching
from accy.schedules.cpu.panels import Tile
from accy.schedules.cpu.slabs import ROWS_PER_READ, Slab, blocks_wanted
from accy.schedules.indexing.addressing import Mask, widen
from accy.schedules.indexing.index import Index, known, lanes, unravel
from accy.schedules.portable.matmul import Operand, multiply_add, operands_of
from accy.tracing.elementwise import minimum, select

# With more rows, packing pays. With fewer terms, the sums across lanes take too long.
_MOST_ROWS, _FEWEST_TERMS = 32, 256
_COLUMNS, _WIDEST_BLOCK = 4, 256


def suits(a: Operand, b: Operand, op: Op) -> bool:
    is_thin = a.lines <= _MOST_ROWS and a.terms >= _FEWEST_TERMS
    return is_thin and a.runs_along_terms and b.runs_along_terms and not op.result.format.is_narrow


def cpu(writer: Writer) -> Scheduled:
    (op,), address, target = writer.group.ops("dot"), writer.address, writer.target
    assert isinstance(target, CpuTarget)
    (*batch_shape, m, n), format = op.result.shape, op.result.format
    batches, terms = math.prod(batch_shape), op.operands[0].shape[-1]
    width = target.vector_bytes // max(format.nbytes, 4)
    height = ceil_div(m, ceil_div(m, (target.vector_registers - _COLUMNS - 1) // _COLUMNS))
    wanted = ceil_div(blocks_wanted(batches * max(m, ROWS_PER_READ) * n * terms), batches)
    across = max(wanted, ceil_div(n, _WIDEST_BLOCK))
    across = round_up(across, 4) if across > 2 else across  # so that threads have equal shares
    rows, columns = round_up(m, height), round_up(ceil_div(n, across), max(width, _COLUMNS))
    grid = batches, ceil_div(n, columns)
    batch_index, piece = unravel(writer.block(math.prod(grid)), grid)
    batch, left = unravel(batch_index, tuple(batch_shape)), piece * columns
    a, b = operands_of(writer, op, batch)
    tile = Tile(writer, format, width, 1, height, None)
    slab = Slab(
        tile, k.scratch(format, rows * columns, name="sums", align=64), Index(), rows, columns
    )

    def lines(operand: Operand, first: Index, count: int) -> list[Index]:
        """The last line stands in for any after it."""
        values = (minimum(address.value(first + i), operand.lines - 1) for i in range(count))
        return [known(value, operand.lines) for value in values]

    with (
        writer.trace.at(op.source),
        # Whole vectors of sums are read back, so all of their lanes are computed.
        pieces(address, left, round_up(n, width), columns, _COLUMNS) as strip,
        pieces(address, Index(), m, rows, height) as band,
    ):
        down, along = lines(a, band * height, height), lines(b, left + strip * _COLUMNS, _COLUMNS)

        def add(term: Index, mask: Mask, sums: list[Value]) -> list[Value]:
            def read(operand: Operand, line: Index) -> Value:
                value = tile.read(operand, line, term)
                return value if mask is None else select(mask, value, 0)

            for line in along:
                prefetching.run(b, line + 2 * _COLUMNS, term - lanes(width), width)
            ys, before = [read(b, line) for line in along], iter(sums)
            return [
                multiply_add(x, y, next(before)) for x in (read(a, i) for i in down) for y in ys
            ]

        zeros = [widen(k.constant(format, 0), lanes(width).lane)] * (height * _COLUMNS)
        for i, total in enumerate(fold_vectors(writer.format, terms, width, zeros, add)):
            cell = slab.offset(band * height + i // _COLUMNS, strip * _COLUMNS + i % _COLUMNS)
            address.store(slab.buffer, cell, across_lanes("add", total))
    slab.write(op, (*batch, Index(), left))
    return writer.finish("matrix", math.prod(grid))
