"""Ready-made kernels, sized at run time. Each function builds one for a format and a block size.

Narrow floats are summed in f32 and rounded once.
"""

from __future__ import annotations

from accy import kernel as k
from accy.ir import WARP, Format, FormatLike, Kernel, as_format, f32, i32, i64, require, u32
from accy.ir.graph_ops import identity
from accy.ir.launches import as_block
from accy.tracing.elementwise import maximum, minimum, select

__all__ = ["block_sums", "matmul", "prefix_sum", "segment_sum"]


def _accumulator(format: FormatLike) -> Format:
    format = as_format(format)
    require(format.bits > 1, "bad_format", "i1 cannot be summed. Convert it to an integer format.")
    return f32 if format.is_narrow else format


def _strided_sum(x: k.Buffer, start: k.Value, end: k.Value, stride: k.Value | int) -> k.Value:
    """This thread's share of `x[start:end]`."""
    wide = _accumulator(x.format)
    first = start + k.thread_id().astype(start.format)
    total: k.Value = k.for_loop(
        first, end, stride, k.constant(wide, 0), lambda i, total: total + x[i].astype(wide)
    )
    return total


def _store_block_total(out: k.Buffer, value: k.Value, block: int) -> None:
    """Sum the threads' values by a tree in shared memory, into this block's element of `out`."""
    thread = k.thread_id()
    partial = k.shared(value.format, block, name="partial")
    partial[thread] = value

    def halve(count: k.Value) -> k.Value:
        half = (count + 1) // 2
        k.barrier()
        with k.when(thread < count - half):
            partial[thread] += partial[thread + half]
        return half

    k.while_loop(lambda count: count > 1, halve, k.constant(u32, block))
    with k.when(thread == 0):
        out[k.block_id()] = partial[0].astype(out.format)


def prefix_sum(format: FormatLike = f32, *, block: int = 256) -> Kernel:
    """`(out, x, n)`: the inclusive sums of `x[:n]`. One block does it all; `out` may be `x`."""
    wide, (block, _, _) = _accumulator(format), as_block(block)
    nothing, warps = identity("add", wide), -(-block // WARP)

    @k.define(k.buffer(format), k.buffer(format), k.scalar(u32), grid=1, block=block)
    def prefix_sum(out: k.Buffer, x: k.Buffer, n: k.Value) -> None:
        thread, warp = k.thread_id(), k.warp_id()
        totals = k.shared(wide, warps, name="totals")

        def scan_chunk(start: k.Value, before: k.Value) -> k.Value:
            inside = thread < n - start
            element = x.load(start + thread, mask=inside).astype(wide)
            in_warp = k.warp_scan("add", select(inside, element, nothing))
            with k.when((k.lane_id() == WARP - 1) | (thread == block - 1)):
                totals[warp] = in_warp
            k.barrier()
            after = before
            for other in range(warps):
                before = select(warp == other, after, before)
                after += totals[other]
            out.store(start + thread, (before + in_warp).astype(format), mask=inside)
            k.barrier()
            return after

        k.for_loop(0, n, block, k.constant(wide, nothing), scan_chunk)

    return prefix_sum


def segment_sum(format: FormatLike = f32, *, block: int = 256, offsets: FormatLike = i32) -> Kernel:
    """`(out, x, offsets, n)`: `out[s]` is the sum of `x[offsets[s]:offsets[s + 1]]`.

    Launch a block for each segment. Offsets are clamped to between 0 and `n`, and a segment that
    ends before it starts is empty.
    """
    block, _, _ = as_block(block)
    require(as_format(offsets).is_signed, "bad_format", f"offsets are signed, not {offsets}")

    @k.define(k.buffer(format), k.buffer(format), k.buffer(offsets), k.scalar(u32), block=block)
    def segment_sum(out: k.Buffer, x: k.Buffer, offsets: k.Buffer, n: k.Value) -> None:
        start, end = (
            minimum(maximum(offsets[k.block_id() + side].astype(i64), 0), n.astype(i64))
            for side in (0, 1)
        )
        _store_block_total(out, _strided_sum(x, start, end, block), block)

    return segment_sum


def block_sums(format: FormatLike = f32, *, block: int = 256) -> Kernel:
    """`(out, x, n)`: a partial sum of `x[:n]` for each block. One block gives the whole sum."""
    block, _, _ = as_block(block)

    @k.define(k.buffer(format), k.buffer(format), k.scalar(u32), grid=1, block=block)
    def block_sums(out: k.Buffer, x: k.Buffer, n: k.Value) -> None:
        start, stride = (count.astype(i64) * block for count in (k.block_id(), k.grid_size()))
        _store_block_total(out, _strided_sum(x, start, n.astype(i64), stride), block)

    return block_sums


def matmul(format: FormatLike = f32, *, tile: int = 16) -> Kernel:
    """`(out, a, b, rows, depth, cols)`: the product of two matrices in row-major order.

    Launch a block for each tile of `out`: `grid=(ceil(cols / tile), ceil(rows / tile))`.
    """
    wide = _accumulator(format)

    @k.define(*[k.buffer(format)] * 3, *[k.scalar(u32)] * 3, block=(tile, tile))
    def matmul(
        out: k.Buffer, a: k.Buffer, b: k.Buffer, rows: k.Value, depth: k.Value, cols: k.Value
    ) -> None:
        x, y = k.thread_id("x"), k.thread_id("y")
        col, row = k.global_id("x"), k.global_id("y")
        a_tile = k.shared(wide, tile * tile, name="a_tile")
        b_tile = k.shared(wide, tile * tile, name="b_tile")

        def add_tile(start: k.Value, total: k.Value) -> k.Value:
            a_tile[y * tile + x] = _element(a, row, start + x, rows, depth).astype(wide)
            b_tile[y * tile + x] = _element(b, start + y, col, depth, cols).astype(wide)
            k.barrier()
            for i in range(tile):
                total += a_tile[y * tile + i] * b_tile[i * tile + x]
            k.barrier()
            return total

        total = k.for_loop(0, depth, tile, k.constant(wide, 0), add_tile)
        out.store(_offset(row, col, cols), total.astype(format), mask=(row < rows) & (col < cols))

    return matmul


def _offset(row: k.Value, col: k.Value, cols: k.Value) -> k.Value:
    return row.astype(i64) * cols.astype(i64) + col.astype(i64)


def _element(matrix: k.Buffer, row: k.Value, col: k.Value, rows: k.Value, cols: k.Value) -> k.Value:
    """An element of a matrix, or 0 beyond its edges."""
    return matrix.load(_offset(row, col, cols), mask=(row < rows) & (col < cols))
