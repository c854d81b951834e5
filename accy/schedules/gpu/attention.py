"""The attention schedule for GPUs: a matmul, reductions along its rows, and a second matmul.

A block keeps the scores of its rows in shared memory. A row too long for that goes a chunk at
a time. A softmax under `rescale` needs one pass, which scales its sums down whenever the maximum
rises. Anything else computes the scores again for each reduction, and for the last matmul.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from accy import kernel as k
from accy.ir import WARP, Op, Var
from accy.ir.graph_ops import identity
from accy.kernel import Buffer, Value
from accy.schedules.codegen.loops import across_warp, ceil_div, fold, repeat, round_up
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.gpu.matmul import TiledMatmul, write_sums
from accy.schedules.gpu.multipliers import Sums, multiplier
from accy.schedules.group import Group
from accy.schedules.indexing.access import reduced_point
from accy.schedules.indexing.index import Index, Point, unravel
from accy.schedules.portable.matmul import operands_of
from accy.schedules.portable.softmax import Softmax, find_softmax
from accy.tracing import apply
from accy.tracing.elementwise import exp, select

_ROWS, _THREADS, _STAGES = 32, 128, 2
SHORT_ROW = 160  # f32 scores that fit in static shared memory beside the operands' tiles
_CHUNK = 64
_MOST_COLUMNS = 256  # the scores are computed again for every 64 columns of the result


def can_schedule(group: Group) -> bool:
    _, mix = group.ops("dot")
    _, columns = group.orient(mix, *mix.result.shape[-2:])
    is_short = mix.operands[0].shape[-1] <= SHORT_ROW
    may_be_long = "rescale" in group.graph.math and bool(group.ops("exp") or group.ops("exp2"))
    return columns <= _MOST_COLUMNS and (is_short or may_be_long)


def gpu(writer: Writer) -> Scheduled:
    block, group = _Block(writer), writer.group
    mix, may_rescale = (block.mix, block.chunks > 1 and "rescale" in group.graph.math)
    with writer.trace.at(mix.source):
        softmax = find_softmax(group, mix) if may_rescale else None
        sums = _online(block, softmax) if softmax else _in_passes(block)
    write_sums(block.team, mix, sums, (*block.batch, block.top, block.left))
    return writer.finish("matrix", block.blocks, _THREADS)


class _Block:
    """A block's rows, their scores for one chunk of terms, and a number for each row."""

    def __init__(self, writer: Writer) -> None:
        self.writer, self.address, group = writer, writer.address, writer.group
        self.scores, self.mix = group.ops("dot")
        *batch_shape, m, n = self.mix.result.shape
        m, n = group.orient(self.mix, m, n)
        self.terms = self.mix.operands[0].shape[-1]
        whole_row = round_up(self.terms, WARP)
        fits = whole_row * max(self.scores.result.format.nbytes // 4, 1) <= SHORT_ROW
        self.chunk = whole_row if fits else _CHUNK
        self.chunks = ceil_div(self.terms, self.chunk)
        columns = 64 if n > 32 else 32
        grid = math.prod(batch_shape), ceil_div(m, _ROWS), ceil_div(n, columns)
        self.blocks, self.thread = math.prod(grid), writer.thread(_THREADS)
        batch, down, across = unravel(writer.block(self.blocks), grid)
        self.batch = unravel(batch, tuple(batch_shape))
        self.top, self.left = down * _ROWS, across * columns
        self.scoring = self._matmul(self.scores, WARP)
        self.weighing = self._matmul(self.mix, columns)
        self.team = self.weighing.multiplier
        # Rows are staggered by what `mma` stores to each at once, or else by what a fill reads.
        self.stride = self.chunk + (8 if self.weighing.a.terms == WARP else 16)
        self.tile = k.shared(self.scores.result.format, _ROWS * self.stride, name="scores")

    def _matmul(self, op: Op, columns: int) -> TiledMatmul:
        team = multiplier(self.writer, op, self.thread, _ROWS, columns)
        a, b = self.writer.group.orient(op, *operands_of(self.writer, op, self.batch))
        return TiledMatmul.of(team, a, b, _STAGES)

    def score(self, first: Index) -> None:
        """Compute a chunk of scores, and make them the elements of the first matmul."""
        writer, team, depth = self.writer, self.scoring.multiplier, self.scoring.a.operand.terms
        if self.chunks == 1 and self.scores.result in writer.elements.given:
            return
        with repeat(writer.format, self.chunk // WARP) as tile, writer.trace.at(self.scores.source):
            sums = self.scoring.add(team.zeros(), self.top, first + tile * WARP, Index(), depth)
            for (row, column), total in zip(team.cells(), sums, strict=True):
                self.address.store(self.tile, row * self.stride + tile * WARP + column, total)
            k.barrier()

        def element(point: Point) -> Value:
            row, term = writer.group.orient(self.scores, *point[-2:])
            return self._read(self.tile, (row - self.top) * self.stride + term - first)

        writer.elements.give(self.scores.result, element)

    def _read(self, buffer: Buffer, offset: Index) -> Value:
        return self.address.load(buffer, offset, self.address.guard(offset, buffer.size or 0))

    def per_row(self, like: Var, name: str) -> Buffer:
        return k.shared(like.format, _ROWS, name=name)

    def publish(self, op: Op, buffer: Buffer) -> None:
        """Make `buffer` the results of a reduction."""
        group = self.writer.group

        def element(point: Point) -> Value:
            place = dict.fromkeys(group.domain, Index()) | group.place(op.result, point)
            row, _ = group.orient(self.mix, *group.point(self.mix.result, place)[-2:])
            return self._read(buffer, row - self.top)

        self.writer.elements.give(op.result, element)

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
        own = writer.group.orient(self.mix, self.top + row, Index())
        place = writer.group.place(self.mix.result, (*self.batch, *own))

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
        sums = self.weighing.add(sums, self.top, self.left, first, self.chunk)
        k.barrier()
        return sums


def _in_passes(block: _Block) -> Sums:
    writer = block.writer
    for op in writer.group.ops("reduce"):
        results = block.per_row(op.result, "reduced")
        with block.each_row() as row:
            block.record(results, row, block.init(op))
        k.warp_barrier()
        with repeat(writer.format, block.chunks) as chunk:
            block.score(chunk * block.chunk)
            with block.each_row() as row:
                so_far = writer.address.load(results, row)
                value = block.reduce(op, row, chunk * block.chunk, so_far)
                k.warp_barrier()
                block.record(results, row, value)
            k.barrier()
        block.publish(op, results)

    def step(chunk: Index, sums: Sums) -> Sums:
        block.score(chunk * block.chunk)
        return block.weigh(sums, chunk * block.chunk)

    return fold(writer.format, block.chunks, block.team.zeros(), step)


def _online(block: _Block, softmax: Softmax) -> Sums:
    writer, address, peak, total = block.writer, block.address, softmax.peak, softmax.total
    peaks, shifts, scales, totals = (
        block.per_row(peak.result, name) for name in ("peaks", "shifts", "scales", "totals")
    )
    with block.each_row() as row:
        block.record(peaks, row, block.init(peak))
        block.record(totals, row, k.constant(peaks.format, 0))

    def by_row(op: str, sums: Sums) -> Sums:
        """Each sum, multiplied or divided by its row's scale."""
        cells = zip(block.team.cells(), sums, strict=True)
        return [apply(op, x, address.load(scales, row).astype(x.format)) for (row, _), x in cells]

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
            block.record(peaks, row, new)
            block.record(shifts, row, shift)
            block.record(scales, row, scale)
            block.record(totals, row, new_total)
        k.barrier()
        block.publish(peak, shifts)
        if total:
            writer.elements.give(total.result, lambda point: k.constant(totals.format, 1))
        return block.weigh(by_row("mul", sums), first)

    sums = fold(writer.format, block.chunks, block.team.zeros(), step)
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
    return by_row("div", sums)
