"""The attention schedule for CPUs: the scores of a few whole rows never leave the cache.

A block packs both right operands once. For each slab of rows it then computes the scores, runs each
row's reductions, packs the weights, and multiplies those by the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from accy import kernel as k
from accy.ir import Op
from accy.kernel import Value
from accy.schedules.codegen.loops import ceil_div, pieces, repeat, round_up
from accy.schedules.codegen.teams import Lanes
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu.panels import Left, Tile, pack_left, pack_right, read_left
from accy.schedules.cpu.slabs import Slab, Step, blocks_wanted
from accy.schedules.group import Group
from accy.schedules.indexing.index import Index, Point, unravel
from accy.schedules.portable.matmul import operands_of
from accy.schedules.portable.rows import reduce_row
from accy.tracing.elementwise import minimum

_SLAB_ROWS = 24  # few enough for their scores to stay in the cache
_ROWS_WORTH_PACKING_FOR = 512
_STEP_WORDS = 128  # this much of a strip stays in the L1 cache while a slab is computed
# Limits on a key's length and on a head's keys and values. Above them, separate kernels do better.
_MOST_LINES, _MOST_PACKED = 256, 2**21


def can_schedule(group: Group) -> bool:
    scores, mix = group.ops("dot")
    rows, columns = group.orient(mix, *mix.result.shape[-2:])
    depth, terms = scores.operands[0].shape[-1], mix.operands[0].shape[-1]
    fits = max(depth, columns) <= _MOST_LINES and terms * (depth + columns) <= _MOST_PACKED
    return fits and rows > 1


class _PackedMatmul:
    """One of the two matmuls, with the whole of its right operand packed."""

    def __init__(self, tile: Tile, op: Op, batch: Point) -> None:
        self.tile, self.op, writer = tile, op, tile.writer
        self.a, b = writer.group.orient(op, *operands_of(writer, op, batch))
        self.strips, self.words = ceil_div(b.lines, tile.span), tile.words(b.terms)
        with writer.trace.at(op.source):
            self.right = pack_right(tile, b, Index(), Index(), self.strips, self.words)

    def multiply(self, left: Left, rows: int, name: str) -> Slab:
        """The sums of `rows`, which are whole tiles."""
        tile, writer, columns = self.tile, self.tile.writer, self.strips * self.tile.span
        sums = k.scratch(tile.format, rows * columns, name=name, align=64)
        slab = Slab(tile, sums, Index(), rows, columns)
        with (
            writer.trace.at(self.op.source),
            repeat(writer.format, self.strips) as strip,
            repeat(writer.format, ceil_div(self.words, _STEP_WORDS)) as number,
            repeat(writer.format, rows // tile.height) as band,
        ):
            first = number * _STEP_WORDS
            step = Step(
                number, first, minimum(self.words - writer.address.value(first), _STEP_WORDS)
            )
            slab.add(left, self.right, band, strip, step)
        return slab


def cpu(writer: Writer) -> Scheduled:
    group, address, elements = writer.group, writer.address, writer.elements
    scores, mix = group.ops("dot")
    batch_shape, batches = mix.result.shape[:-2], math.prod(mix.result.shape[:-2])
    m, n = group.orient(mix, *mix.result.shape[-2:])
    terms, least_height = mix.operands[0].shape[-1], min(_SLAB_ROWS, m)
    tile = Tile.of(writer, mix, least_height, n)
    height = round_up(least_height, tile.height)
    work = scores.result.size * (scores.operands[0].shape[-1] + n)
    down = max(ceil_div(m, _ROWS_WORTH_PACKING_FOR), ceil_div(blocks_wanted(work), batches))
    rows = round_up(ceil_div(m, down), height)
    grid = batches, ceil_div(m, rows)
    batch_index, piece = unravel(writer.block(math.prod(grid)), grid)
    batch = unravel(batch_index, batch_shape)
    scoring = _PackedMatmul(Tile.of(writer, scores, height, terms), scores, batch)
    mixing = _PackedMatmul(tile, mix, batch)
    results = {
        op: k.scratch(op.result.format, height, name="reduced") for op in group.ops("reduce")
    }

    with pieces(address, piece * rows, m, rows, height) as number:
        top = piece * rows + number * height
        elements.give(scores.result, _score(scoring, top, round_up(height, scoring.tile.height)))

        def reduce(row: Index) -> None:
            point = (*batch, *group.orient(mix, top + row, Index()))
            team = Lanes.along(writer, terms)
            reduce_row(writer, team, group.place(mix.result, point), [mixing.a.var])
            for op, buffer in results.items():
                address.store(buffer, row, elements.given[op.result](()))

        def recall(row: Index) -> None:
            for op, buffer in results.items():
                elements.give(op.result, address.load(buffer, row))

        weights = pack_left(tile, mixing.a, top, Index(), height, mixing.words, reduce)
        mixing.multiply(weights, height, "sums").write(mix, (*batch, top, Index()), recall)
    return writer.finish("matrix", math.prod(grid))


def _score(scoring: _PackedMatmul, top: Index, rows: int) -> Callable[[Point], Value]:
    """Compute the scores of a slab, and give the way to read them."""
    writer = scoring.tile.writer
    left = read_left(scoring.tile, scoring.a, top, Index(), rows, scoring.words)
    scores = scoring.multiply(left, rows, "scores")

    def element(point: Point) -> Value:
        row, term = writer.group.orient(scoring.op, *point[-2:])
        offset = scores.offset(row - top, term)
        mask = writer.address.guard(offset, rows * scores.columns)
        return writer.address.load(scores.buffer, offset, mask)

    return element
