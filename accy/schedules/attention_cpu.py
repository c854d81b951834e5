"""The attention schedule for CPUs: the scores of a few whole rows never leave the cache.

A block packs both right factors once. For each slab of rows it then computes the scores, runs each
row's reductions, packs the weights, and multiplies those by the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from accy import kernel as k
from accy.ir import Op
from accy.kernel import Buffer, Value
from accy.schedules.group import Group
from accy.schedules.index import Index, Point, unravel
from accy.schedules.loops import ceil_div, repeat, round_up
from accy.schedules.matrix_cpu import blocks_wanted, pieces, write_sums
from accy.schedules.panels import Left, Right, Tile, pack_left, pack_right, read_left
from accy.schedules.products import factors
from accy.schedules.rows import reduce_row
from accy.schedules.teams import Lanes
from accy.schedules.writer import Scheduled, Writer
from accy.tracing.elementwise import minimum

_SLAB_ROWS = 24
_ROWS_WORTH_PACKING_FOR = 512
_STEP_WORDS = 128  # so much of a strip stays in the first-level cache while the slab passes
# With more, the factors outweigh the scores, and do better in kernels that share them out.
_MOST_LINES, _MOST_PACKED = 256, 2**21


def can_schedule(group: Group) -> bool:
    scores, mix = group.ops("dot")
    _, columns = group.orient(mix, *mix.result.shape[-2:])
    depth, terms = scores.operands[0].shape[-1], mix.operands[0].shape[-1]
    return max(depth, columns) <= _MOST_LINES and terms * (depth + columns) <= _MOST_PACKED


class _Product:
    """One of the two products, with the whole of its right factor packed."""

    def __init__(self, writer: Writer, op: Op, batch: Point, m: int) -> None:
        self.op = op
        self.a, b = writer.group.orient(op, *factors(writer, op, batch))
        self.tile = Tile.of(writer, op, m, b.lines)
        self.strips, self.words = ceil_div(b.lines, self.tile.span), self.tile.words(b.terms)
        self.stride = self.strips * self.tile.span
        with writer.trace.at(op.source):
            self.right: Right = pack_right(self.tile, b, Index(), Index(), self.strips, self.words)

    def multiply(self, left: Left, rows: int, name: str) -> Buffer:
        """The sums of `rows`, which are whole tiles."""
        tile, writer = self.tile, self.tile.writer
        sums = k.scratch(tile.format, rows * self.stride, name=name, align=64)
        steps = ceil_div(self.words, _STEP_WORDS)
        with (
            writer.trace.at(self.op.source),
            repeat(writer.format, self.strips) as strip,
            repeat(writer.format, steps) as step,
            repeat(writer.format, rows // tile.height) as band,
        ):
            first, top = writer.address.value(step * _STEP_WORDS), band * tile.height
            words = first, minimum(first + _STEP_WORDS, self.words)
            tile.add(
                sums, tile.cells(top, strip, self.stride), step, left, top, self.right, strip, words
            )
        return sums


def cpu(writer: Writer) -> Scheduled:
    group, address, elements = writer.group, writer.address, writer.elements
    scores, mix = group.ops("dot")
    batch_shape, batches = mix.result.shape[:-2], math.prod(mix.result.shape[:-2])
    m, n = group.orient(mix, *mix.result.shape[-2:])
    work = math.prod(scores.result.shape) * (scores.operands[0].shape[-1] + n)
    down = max(ceil_div(m, _ROWS_WORTH_PACKING_FOR), ceil_div(blocks_wanted(work), batches))
    rows = round_up(ceil_div(m, down), min(_SLAB_ROWS, m))
    grid = batches, ceil_div(m, rows)
    batch_index, piece = unravel(writer.block(math.prod(grid)), grid)
    batch = unravel(batch_index, batch_shape)
    scoring, mixing = (_Product(writer, op, batch, min(_SLAB_ROWS, m)) for op in (scores, mix))
    slab = round_up(min(_SLAB_ROWS, m), mixing.tile.height)
    results = {op: k.scratch(op.result.format, slab, name="reduced") for op in group.ops("reduce")}

    with pieces(writer, piece * rows, m, rows, slab) as number:
        top = piece * rows + number * slab
        elements.give(scores.result, _score(scoring, top, round_up(slab, scoring.tile.height)))

        def reduce(row: Index) -> None:
            point = (*batch, *group.orient(mix, top + row, Index()))
            team = Lanes.along(writer, mixing.a.terms)
            reduce_row(writer, team, group.place(mix.result, point), [mixing.a.var])
            for op, buffer in results.items():
                address.store(buffer, row, elements.given[op.result](()))

        def recall(row: Index) -> None:
            for op, buffer in results.items():
                elements.give(op.result, address.load(buffer, row))

        weights = pack_left(mixing.tile, mixing.a, top, Index(), slab, mixing.words, reduce)
        sums = mixing.multiply(weights, slab, "sums")
        corner = (*batch, top, Index())
        write_sums(mixing.tile, mix, sums, Index(), corner, slab, mixing.stride, recall)
    return writer.finish("matrix", math.prod(grid))


def _score(scoring: _Product, top: Index, rows: int) -> Callable[[Point], Value]:
    """Compute the scores of a slab, and give the way to read them."""
    writer = scoring.tile.writer
    left = read_left(scoring.tile, scoring.a, top, Index(), rows, scoring.words)
    scores = scoring.multiply(left, rows, "scores")

    def element(point: Point) -> Value:
        row, term = writer.group.orient(scoring.op, *point[-2:])
        offset = (row - top) * scoring.stride + term
        return writer.address.load(
            scores, offset, writer.address.guard(offset, rows * scoring.stride)
        )

    return element
