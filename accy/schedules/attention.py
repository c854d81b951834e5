"""The attention schedule: a product, reductions along its rows, and a product with the result.

A GPU block keeps the scores of its rows in shared memory. Where a row is too long for that, and
`rescale` allows, it goes a chunk at a time, and scales its sums down whenever the maximum rises.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from accy import kernel as k
from accy.ir import WARP, Op, Var
from accy.ir.graph_ops import identity
from accy.kernel import Buffer, Value
from accy.schedules.access import reduced_point
from accy.schedules.group import Group
from accy.schedules.index import Index, Point, ravel, unravel
from accy.schedules.loops import across_warp, ceil_div, fold, repeat, round_up
from accy.schedules.matrix_gpu import Product, write_sums
from accy.schedules.multipliers import Sums, multiplier
from accy.schedules.products import factors
from accy.schedules.softmax import Softmax, find_softmax
from accy.schedules.writer import Scheduled, Writer
from accy.tracing import apply
from accy.tracing.elementwise import exp, select

_ROWS, _THREADS, _STAGES = 32, 128, 2
_ROW_BYTES = 640  # of scores; the factors' tiles take the rest of static shared memory
_CHUNK = 64
_MOST_COLUMNS = 256  # each 64 of them compute the scores again


def can_schedule(group: Group) -> bool:
    scores, mix = group.ops("dot")
    is_online = "rescale" in group.graph.math and find_softmax(group, mix.operands[0])
    return mix.result.shape[-1] <= _MOST_COLUMNS and bool(_fits(scores, mix) or is_online)


def _fits(scores: Op, mix: Op) -> bool:
    return mix.operands[0].shape[-1] * max(scores.result.format.nbytes, 4) <= _ROW_BYTES


def gpu(writer: Writer) -> Scheduled:
    block = _Block(writer)
    scores, mix = block.scores, block.mix
    with writer.trace.at(mix.source):
        softmax = None if _fits(scores, mix) else find_softmax(writer.group, mix.operands[0])
        sums = _online(block, softmax) if softmax else _at_once(block)
    write_sums(block.team, mix, sums, (*block.batch, block.top, block.left))
    return writer.finish("matrix", block.blocks, _THREADS)


class _Block:
    """A block's rows, their scores for one chunk of terms, and a number for each row."""

    def __init__(self, writer: Writer) -> None:
        self.writer, self.address = writer, writer.address
        self.scores, self.mix = writer.group.ops("dot")
        *batch_shape, m, n = self.mix.result.shape
        self.terms = self.mix.operands[0].shape[-1]
        self.chunk = round_up(self.terms, WARP) if _fits(self.scores, self.mix) else _CHUNK
        columns = 64 if n > 32 else 32
        grid = math.prod(batch_shape), ceil_div(m, _ROWS), ceil_div(n, columns)
        self.blocks, self.thread = math.prod(grid), writer.thread(_THREADS)
        batch, down, across = unravel(writer.block(self.blocks), grid)
        self.batch = unravel(batch, tuple(batch_shape))
        self.top, self.left = down * _ROWS, across * columns
        self.team = multiplier(writer, self.mix, self.thread, _ROWS, columns)
        self.weighing = Product.of(self.team, *factors(writer, self.mix, self.batch), _STAGES)
        self.stride = self.chunk + 4
        self.tile = k.shared(self.scores.result.format, _ROWS * self.stride, name="scores")

    def score(self, first: Index) -> None:
        """Compute a chunk of scores, and make them the elements of the first product."""
        writer = self.writer
        team = multiplier(writer, self.scores, self.thread, _ROWS, WARP)
        a, b = factors(writer, self.scores, self.batch)
        is_turned = writer.group.is_turned
        product = Product.of(team, *((b, a) if is_turned else (a, b)), _STAGES)
        with repeat(writer.format, self.chunk // WARP) as tile, writer.trace.at(self.scores.source):
            sums = product.add(team.zeros(), self.top, first + tile * WARP, Index(), a.terms)
            for (row, column), total in zip(team.cells(), sums, strict=True):
                self.address.store(self.tile, row * self.stride + tile * WARP + column, total)
            k.barrier()

        def element(point: Point) -> Value:
            row, term = point[-2:][:: -1 if is_turned else 1]
            return self._read(self.tile, (row - self.top) * self.stride + term - first)

        writer.elements.give(self.scores.result, element)

    def _read(self, buffer: Buffer, offset: Index) -> Value:
        return self.address.load(buffer, offset, self.address.guard(offset, buffer.size or 0))

    def per_row(self, like: Var, name: str) -> Buffer:
        return k.shared(like.format, _ROWS, name=name)

    def publish(self, op: Op, buffer: Buffer) -> None:
        """Make `buffer` the results of a reduction."""
        first = ravel((*self.batch, self.top), self.mix.result.shape[:-1])
        shape = op.result.shape
        self.writer.elements.give(
            op.result, lambda at: self._read(buffer, ravel(at, shape) - first)
        )

    @contextmanager
    def each_row(self) -> Iterator[Index]:
        """Run the block in each warp, for its share of the rows."""
        warps = _THREADS // WARP
        with repeat(self.writer.format, _ROWS // warps) as trip:
            yield trip * warps + self.thread // WARP

    def record(self, buffer: Buffer, row: Index, value: Value) -> None:
        self.address.store(buffer, row, value, self.address.inside(self.thread % WARP, 1))

    def init(self, op: Op) -> Value:
        return self.writer.elements.at(op.operands[1], ())

    def reduce(self, op: Op, row: Index, first: Index, start: Value) -> Value:
        """`start` combined with a chunk of a row, by a warp."""
        writer, combiner = self.writer, op.attrs["op"]
        place = writer.group.place(self.mix.result, (*self.batch, self.top + row, Index()))

        def step(trip: Index, so_far: Value) -> Value:
            term = first + trip * WARP + self.thread % WARP
            point = reduced_point(op, writer.group.point(op.result, place), [term])
            combined: Value = apply(combiner, so_far, writer.elements.at(op.operands[0], point))
            is_term = self.address.inside(term, self.terms)
            return combined if is_term is None else select(is_term, combined, so_far)

        neutral = k.constant(start.format, identity(combiner, start.format))
        share = fold(writer.format, self.chunk // WARP, neutral, step)
        return apply(combiner, start, across_warp(combiner, share))

    def weigh(self, sums: Sums, first: Index) -> Sums:
        return self.weighing.add(sums, self.top, self.left, first, self.chunk)


def _at_once(block: _Block) -> Sums:
    results = {op: block.per_row(op.result, "reduced") for op in block.writer.group.ops("reduce")}
    block.score(Index())
    with block.each_row() as row:
        for op, buffer in results.items():
            value = block.reduce(op, row, Index(), block.init(op))
            block.writer.elements.give(op.result, value)
            block.record(buffer, row, value)
    k.barrier()
    for op, buffer in results.items():
        block.publish(op, buffer)
    return block.weigh(block.team.zeros(), Index())


def _online(block: _Block, softmax: Softmax) -> Sums:
    writer, address, peak, total = block.writer, block.address, softmax.peak, softmax.total
    peaks, shifts, scales, totals = (
        block.per_row(peak.result, name) for name in ("peaks", "shifts", "scales", "totals")
    )
    rows = [row for row, _ in block.team.cells()]
    with block.each_row() as row:
        block.record(peaks, row, block.init(peak))
        block.record(totals, row, k.constant(peaks.format, 0))

    def step(chunk: Index, sums: Sums) -> Sums:
        first = chunk * block.chunk
        block.score(first)
        with block.each_row() as row:
            old, old_total = address.load(peaks, row), address.load(totals, row)
            new = block.reduce(peak, row, first, old)
            # Until a row has a finite score its weights are 0, not the NaN of inf - inf.
            shift = select(new == -math.inf, 0, new)
            scale = exp(old - shift)
            writer.elements.give(peak.result, shift)
            new_total = block.reduce(total, row, first, old_total * scale) if total else old_total
            k.warp_barrier()
            for buffer, value in zip(
                (peaks, shifts, scales, totals), (new, shift, scale, new_total), strict=True
            ):
                block.record(buffer, row, value)
        k.barrier()
        block.publish(peak, shifts)
        if total:
            writer.elements.give(total.result, lambda point: k.constant(totals.format, 1))
        scaled = [
            s * address.load(scales, r).astype(s.format) for s, r in zip(sums, rows, strict=True)
        ]
        sums = block.weigh(scaled, first)
        k.barrier()
        return sums

    sums = fold(writer.format, ceil_div(block.terms, block.chunk), block.team.zeros(), step)
    with block.each_row() as row:
        # A row with no finite score is NaN after all.
        one = select(address.load(peaks, row) == -math.inf, math.nan, k.constant(peaks.format, 1))
        whole = address.load(totals, row) * one + block.init(total) if total else one
        k.warp_barrier()
        block.record(totals, row, whole)
        block.record(scales, row, whole if softmax.is_normalised else one)
    k.barrier()
    block.publish(peak, peaks)
    if total:
        block.publish(total, totals)
    return [s / address.load(scales, r).astype(s.format) for s, r in zip(sums, rows, strict=True)]
