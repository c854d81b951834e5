"""The column schedule for a CPU's long, wide reductions: it reads memory in order.

A block has a band of adjacent rows. Their results wait in its own memory while it sweeps the band
once for each column.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from accy import kernel as k
from accy.ir import Op
from accy.kernel import Buffer
from accy.schedules.codegen.loops import ceil_div, repeat
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.group import Place, size, spread
from accy.schedules.indexing.access import EXPENSIVE, reduced_point
from accy.schedules.indexing.addressing import Mask
from accy.schedules.indexing.index import Index, lanes
from accy.tracing import apply

_BAND_BYTES, _LEAST_BAND_BYTES = 16_384, 1024
_FEWEST_BLOCKS = 4


def is_wide(writer: Writer) -> bool:
    """Whether there are more adjacent rows than the vector registers can hold at once."""
    group = writer.group
    return size(group.split(group.rows)[1]) > writer.vector_width(4)


def cpu(writer: Writer) -> Scheduled:
    group, address, elements = writer.group, writer.address, writer.elements
    (outer, inner), width = group.split(group.rows), writer.vector_width()
    inner_bytes = size(inner) * group.widest
    for_blocks = min(
        ceil_div(_FEWEST_BLOCKS, size(outer)), ceil_div(inner_bytes, _LEAST_BAND_BYTES)
    )
    vectors = ceil_div(size(inner), width * max(ceil_div(inner_bytes, _BAND_BYTES), for_blocks))
    across = ceil_div(size(inner), vectors * width)
    band, piece = divmod(writer.block(size(outer) * across), across)
    results: dict[Op, Buffer] = {}

    @contextmanager
    def sweep() -> Iterator[tuple[Index, Place, Mask]]:
        """Run the block for each vector of the band, with the results so far."""
        with repeat(writer.format, vectors) as vector:
            cell = vector * width + lanes(width)
            row = piece * vectors * width + cell
            for op, buffer in results.items():
                elements.give(op.result, address.load(buffer, cell))
            yield cell, spread(band, outer) | spread(row, inner), address.inside(row, size(inner))

    def add(op: Op, totals: Buffer, columns: Sequence[Index]) -> None:
        with sweep() as (cell, row, _):
            total, result = address.load(totals, cell), group.point(op.result, row)
            for column in columns:
                point = reduced_point(op, result, [*spread(column, group.columns).values()])
                total = apply(op.attrs["op"], total, elements.at(op.operands[0], point))
            address.store(totals, cell, total)

    # Cheap terms are added in pairs, one from each half, which halves the work on the totals.
    # Adjacent columns would do that too, but would not read memory in order.
    count = size(group.columns)
    together = 2 if group.cost < EXPENSIVE and len(group.columns) == 1 else 1
    sweeps, spare = divmod(count, together)
    for op in group.ops("reduce"):
        x, init = op.operands
        totals = k.scratch(x.format, vectors * width, name="totals", align=64)
        with writer.trace.at(op.source):
            with sweep() as (cell, _, _):
                address.store(totals, cell, elements.at(init, ()))
            with repeat(writer.format, sweeps) as column:
                add(op, totals, [column + i * sweeps for i in range(together)])
            if spare:
                add(op, totals, [Index(count - 1)])
        results[op] = totals
    for columns, outputs in writer.outputs_by_columns().items():
        with repeat(writer.format, size(columns)) as column, sweep() as (_, row, mask):
            writer.write({**row, **spread(column, columns)}, mask, outputs)
    return writer.finish("column", size(outer) * across)
