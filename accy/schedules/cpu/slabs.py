"""A slab of a CPU's matmul: some rows of sums, added to a tile at a time and then written out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from accy import kernel as k
from accy.expand import narrow
from accy.ir import Op
from accy.kernel import Buffer, Value
from accy.kernel.values import emit
from accy.schedules.codegen.loops import ceil_div, pieces
from accy.schedules.cpu.panels import Left, Right, Tile, UnpackedRight
from accy.schedules.indexing.addressing import widen
from accy.schedules.indexing.index import Index, Point, known, lanes
from accy.schedules.portable.matmul import multiply_add

_FEWEST_BLOCKS = 8
_PRODUCTS_WORTH_A_BLOCK = 2**19
# Reading a word of the right operand from memory takes as long as multiplying it by this many rows.
ROWS_PER_READ = 8


def blocks_wanted(products: int) -> int:
    return min(_FEWEST_BLOCKS, products // _PRODUCTS_WORTH_A_BLOCK)


class Step(NamedTuple):
    """This many of the panels' `words` from `start` on. Step number 0 starts the sums."""

    number: Index
    start: Index
    words: Value | int


@dataclass(frozen=True)
class Slab:
    """`rows` × `columns` sums, in whole tiles. They lie in `buffer` from its row `first` on."""

    tile: Tile
    buffer: Buffer
    first: Index
    rows: int
    columns: int

    def offset(self, row: Index, column: Index) -> Index:
        return (self.first + row) * self.columns + column

    def add(
        self,
        left: Left,
        right: Right | UnpackedRight,
        band: Index,
        strip: Index,
        step: Step,
        prefetch: Callable[[Index], None] = lambda word: None,
    ) -> None:
        """Add one step's products to the tile where a band of rows meets a strip of columns.

        `prefetch` runs once for each word, so that memory is read while the tile multiplies.
        """
        tile, address, lane = self.tile, self.tile.writer.address, lanes(self.tile.width).lane
        all_rows = [band * tile.height + row for row in range(tile.height)]

        def add_to(rows: list[Index], add: Callable[[Value, Value, Value], Value]) -> None:
            cells = [self.offset(row, strip * tile.span + c) for row in rows for c in tile.columns]

            def zeros() -> list[Value]:
                return [widen(k.constant(tile.format, 0), lane)] * len(cells)

            def so_far() -> list[Value]:
                return [address.load(self.buffer, cell) for cell in cells]

            def trip(counter: Value, sums: list[Value]) -> list[Value]:
                place = address.value(step.start) + counter if step.start.high else counter
                word, before = known(place, right.depth), iter(sums)
                prefetch(word)
                ys = right.row(tile, strip, word)
                xs = (widen(left(row, word), lane) for row in rows)
                return [add(x, y, next(before)) for x in xs for y in ys]

            number = step.number
            start = k.cond(address.value(number) == 0, zeros, so_far) if number.high else zeros()
            # A loop from 0 has a known bound, so it has no check for Ctrl-C to spill the sums.
            sums = k.for_loop(0, step.words, 1, start, trip)
            for cell, value in zip(cells, sums, strict=True):
                address.store(self.buffer, cell, value)

        def add_carefully() -> None:
            # Unpacked pairs need registers too, so there is room for only half of the sums.
            half = ceil_div(tile.height, 2)
            for first in range(0, tile.height, half):
                add_to(all_rows[first : first + half], narrow.fma_pairs)

        if tile.least:
            add_quickly = partial(add_to, all_rows, partial(emit, "fma_pairs"))
            k.cond(tile.is_safe, add_quickly, add_carefully)
        else:
            add_to(all_rows, multiply_add)

    def write(
        self, op: Op, corner: Point, before_row: Callable[[Index], None] = lambda row: None
    ) -> None:
        """Compute and store the outputs, given that the sums are those of `op` from `corner` on."""
        writer, (*batch, top, left) = self.tile.writer, corner
        group, address = writer.group, writer.address
        m, n = group.orient(op, *op.result.shape[-2:])
        width = min(self.tile.width, writer.vector_width())
        with pieces(address, top, m, self.rows, 1) as row:
            before_row(row)
            line = known(address.value(top + row), m)
            with pieces(address, left, n, self.columns, width) as vector:
                column = vector * width + lanes(width)
                writer.elements.give(op.result, address.load(self.buffer, self.offset(row, column)))
                point = (*batch, *group.orient(op, line, left + column))
                writer.write(group.place(op.result, point), address.inside(left + column, n))
