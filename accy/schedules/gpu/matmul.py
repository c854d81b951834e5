"""The matrix schedule for GPUs: tiles flow through shared memory while earlier ones multiply."""

from __future__ import annotations

import math
from dataclasses import dataclass

from accy import kernel as k
from accy.ir import GpuTarget, Op, f32
from accy.schedules.codegen.loops import ceil_div, fold, where
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.gpu.multipliers import Multiplier, Sums, multiplier, uses_mma
from accy.schedules.gpu.tiles import CHUNK_BYTES, Tiles
from accy.schedules.indexing.addressing import both
from accy.schedules.indexing.index import Index, Point, known, unravel
from accy.schedules.portable.matmul import Operand, operands_of

_STAGES = 3  # two asynchronous copies are in flight while the third tile is multiplied
_STEP_BYTES = 64
_MOST_SIDE = 128  # the sums of a larger tile would not fit in the threads' registers
# With fewer blocks than this, larger tiles would leave multiprocessors idle.
_BLOCKS_TO_FILL_A_GPU = 128


@dataclass(frozen=True)
class TiledMatmul:
    """A block's tiles for two operands, and the threads that multiply them."""

    multiplier: Multiplier
    a: Tiles
    b: Tiles
    stages: int

    @staticmethod
    def of(multiplier: Multiplier, a: Operand, b: Operand, stages: int) -> TiledMatmul:
        terms = min(_STEP_BYTES // a.var.format.nbytes, 32)
        left = Tiles.of(a, multiplier.rows, terms, stages, multiplier.swizzle(a, is_left=True))
        right = Tiles.of(b, multiplier.columns, terms, stages, multiplier.swizzle(b, is_left=False))
        return TiledMatmul(multiplier, left, right, stages)

    def add(self, sums: Sums, top: Index, left: Index, first: Index, count: int) -> Sums:
        """`sums` plus `count` terms from `first` on. A barrier must come before the next use."""
        writer, thread = self.multiplier.writer, self.multiplier.thread
        steps, ahead = ceil_div(count, self.a.terms), self.stages - 1

        def fill(step: Index) -> None:
            if step.low < steps:
                with where(writer.address.inside(step, steps)):
                    if not step.within(steps):
                        step = known(writer.address.value(step), steps)
                    for tiles, line in ((self.a, top), (self.b, left)):
                        tiles.fill(thread, step % self.stages, line, first + step * tiles.terms)
            k.copy_commit()

        def multiply(step: Index, sums: Sums) -> Sums:
            k.copy_wait(ahead - 1)
            # This both publishes the current stage, and frees the one that was read last time.
            k.barrier()
            fill(step + ahead)
            return self.multiplier.add(sums, self.a, self.b, step % self.stages)

        for step in range(ahead):
            fill(Index(step))
        return fold(writer.format, steps, sums, multiply)


def _tile(op: Op) -> tuple[int, int]:
    """The largest that leaves enough blocks, and whose sums fit a thread's registers."""
    *batch_shape, m, n = op.result.shape
    for columns in (_MOST_SIDE, 64) if op.result.format is f32 else (64,):
        # A tile at the edge counts only if it is nearly full.
        blocks = math.prod(batch_shape) * ((m + 32) // _MOST_SIDE) * ((n + 16) // columns)
        if blocks >= _BLOCKS_TO_FILL_A_GPU:
            return _MOST_SIDE, columns
    return 64 if m > 32 else 32, 64 if n > 32 else 32


def gpu(writer: Writer) -> Scheduled:
    assert isinstance(writer.target, GpuTarget)
    (op,) = writer.group.ops("dot")
    *batch_shape, m, n = op.result.shape
    batches = math.prod(batch_shape)
    rows, columns = _tile(op)
    threads = 128 if uses_mma(writer, op) or rows == 32 else 256
    grid = batches, ceil_div(m, rows), ceil_div(n, columns)
    batch_index, down, across = unravel(writer.block(math.prod(grid)), grid)
    batch, top, left = unravel(batch_index, tuple(batch_shape)), down * rows, across * columns

    with writer.trace.at(op.source):
        team = multiplier(writer, op, writer.thread(threads), rows, columns)
        a, b = operands_of(writer, op, batch)
        matmul = TiledMatmul.of(team, a, b, _STAGES if writer.target.has_async_copy else 2)
        sums = matmul.add(team.zeros(), top, left, Index(), a.terms)
    write_sums(team, op, sums, (*batch, top, left))
    return writer.finish("matrix", math.prod(grid), threads)


def write_sums(team: Multiplier, op: Op, sums: Sums, corner: Point) -> None:
    """Compute and store the outputs from a thread's sums, for the tile that starts at `corner`."""
    writer, group, (*batch, top, left) = team.writer, team.writer.group, corner
    m, n = group.orient(op, *op.result.shape[-2:])
    # The operands aside, these are the tensors that the epilogue accesses.
    met = [var for var, offset in group.accesses if set(offset.atoms()) <= set(group.domain)]
    width = math.gcd(CHUNK_BYTES // max(var.format.nbytes for var in met), n)
    for (row, column), total in team.in_runs(sums, width):
        writer.elements.give(op.result, total)
        mask = both(writer.address.inside(top + row, m), writer.address.guard(left + column, n))
        point = (*batch, *group.orient(op, top + row, left + column))
        writer.write(group.place(op.result, point), mask)
