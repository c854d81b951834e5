"""What the threads of a block compute together from their shares: sums, scans and products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from accy import kernel as k
from accy.ir import WARP, Shape, u32
from accy.kernel import Value
from accy.tile.layout import ThreadBlock, axis_bits, log2, pick, renumbered
from accy.tracing import apply
from accy.tracing.elementwise import fma, select


def reduce(block: ThreadBlock, op: str, value: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """Combine within each thread, then within each warp, and last through shared memory."""
    gone = {bit for axis in axes for bit in axis_bits(shape)[axis]}
    size = math.prod(shape)
    view = list(block.natural(size))
    for bit in sorted(gone, reverse=True):
        if bit >= block.bits:
            stride, lanes = 1 << bit - block.bits, range(value.type.size)
            halves = ([i for i in lanes if i & stride == side] for side in (0, stride))
            value = apply(op, *(pick(value, half) for half in halves))
            del view[bit]
        elif bit < log2(WARP):
            value = apply(op, value, k.shuffle("xor", value, 1 << bit))
            view[bit] = None
    kept = [bit for bit in range(log2(size)) if bit not in gone]
    across_warps = [bit for bit in view if bit in gone]
    held = renumbered(tuple(view), {bit: i for i, bit in enumerate([*kept, *across_warps])})
    wanted = block.natural(1 << len(kept))
    if held == wanted:
        return value
    exchange = block.publish((value, held))
    starts = range(0, 1 << len(kept) + len(across_warps), 1 << len(kept))
    parts = (block.fetch(exchange, wanted, start) for start in starts)
    return functools.reduce(functools.partial(apply, op), parts)


def scan(
    block: ThreadBlock, op: str, value: Value, shape: Shape, axis: int, reverse: bool
) -> Value:
    """Sklansky's scan: in runs that double, the later half takes in the earlier half's total."""
    view, bits = block.natural(math.prod(shape)), axis_bits(shape)[axis]
    for bit in bits:
        run = range(bits.start, bit + 1)
        total_at = 1 << bit if reverse else (1 << bit) - (1 << bits.start)
        starts = tuple(None if each in run else each for each in view)
        total = block.fetch(block.publish((value, view)), starts, total_at)
        is_later = (block.numbers(view) >> bit & 1) == int(not reverse)
        value = select(is_later, apply(op, total, value), value)
    return value


def matmul(block: ThreadBlock, shares: Sequence[Value], left: Shape, right: Shape) -> Value:
    """Each thread sums the products for its own elements, in order of depth."""
    a, b, total = shares
    depth, columns = right[-2:]
    shape = (*left[:-1], columns)
    view = block.natural(math.prod(shape))

    def of_operand(factor: Shape, summed: int) -> dict[int, int]:
        pairs = list(zip(axis_bits(shape), axis_bits(factor), strict=True))
        del pairs[summed]
        return {bit: theirs[i] for ours, theirs in pairs for i, bit in enumerate(ours)}

    a_view, b_view = renumbered(view, of_operand(left, -1)), renumbered(view, of_operand(right, -2))
    a_size, b_size = math.prod(left), math.prod(right)
    exchange = block.publish((a, block.natural(a_size)), (b, block.natural(b_size)))

    def add_product(i: Value, total: Value) -> Value:
        x = block.fetch(exchange, a_view, i).astype(total.format)
        y = block.fetch(exchange, b_view, i * columns + a_size).astype(total.format)
        return fma(x, y, total) if total.format.is_float else x * y + total

    result: Value = k.for_loop(k.constant(u32, 0), depth, 1, total, add_product)
    return result
