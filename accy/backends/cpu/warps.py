"""Warp ops as kernel IR: lanes write to shared memory, synchronise, read, and synchronise again."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from accy import kernel as k
from accy.ir import WARP, Format, Target, f32, f64, u32, u64
from accy.ir.kernel_ops import ShuffleMode
from accy.ir.launches import MAX_THREADS
from accy.kernel.memory import Buffer
from accy.kernel.values import Value, thread_rank
from accy.tracing.elementwise import maximum, minimum, select, trunc

SHORT_WARP = f"reaches an mma in a warp of fewer than {WARP} threads"

_ROWS, _COLUMNS, _MOST_DEPTH = 16, 8, 16
_TF32_BITS = 0xFFFFE000
_MATRIX_WORDS = (_ROWS + _COLUMNS) * _MOST_DEPTH


@dataclass(frozen=True)
class _WarpOp:
    """`rewrite(exchange, target, *operands, **attrs)`, and the words that each warp exchanges."""

    rewrite: Callable[..., Value]
    format: Format
    words: int

    def exchange(self) -> Buffer:
        return k.shared(self.format, self.words * MAX_THREADS // WARP, name="exchange")


def _place() -> tuple[Value, Value, Value]:
    """The rank of the warp's first thread, the caller's lane, and how many lanes exist."""
    rank = thread_rank()
    threads = k.block_size("x") * k.block_size("y") * k.block_size("z")
    lane = rank % WARP
    return rank - lane, lane, minimum(threads - (rank - lane), WARP)


def _ballot(exchange: Buffer, target: Target, predicate: Value) -> Value:
    first, lane, lanes = _place()
    exchange[thread_rank()] = predicate.astype(u32) << lane
    k.warp_barrier()
    bits: Value = k.for_loop(
        0, lanes, 1, lane.full(0), lambda i, so_far: so_far | exchange[first + i]
    )
    k.warp_barrier()
    return bits


def _shuffle(
    exchange: Buffer, target: Target, value: Value, amount: Value, *, mode: ShuffleMode
) -> Value:
    first, lane, lanes = _place()
    amount %= WARP
    # A lane below the first wraps round to one far above the last.
    source = {"index": amount, "up": lane - amount, "down": lane + amount, "xor": lane ^ amount}
    exchange[thread_rank()] = value.bitcast(u32)
    k.warp_barrier()
    moved = exchange[first + select(source[mode] < lanes, source[mode], lane)]
    k.warp_barrier()
    return moved.bitcast(value.format)


def _mma(exchange: Buffer, target: Target, a: Value, b: Value, c: Value) -> Value:
    """The exchange holds the warp's rows of `a`, then its columns of `b`."""
    core, is_tf32 = target.tensor_core, a.format is f32
    pair, depth, block = (1, 8, core.tf32_block) if is_tf32 else (2, 16, core.half_block)
    floor = core.f32_floor if c.format is f32 else core.f16_floor
    first, lane, lanes = _place()
    k.assert_(lanes == WARP, SHORT_WARP)
    group, member = lane // 4, lane % 4
    matrices = first // WARP * _MATRIX_WORDS

    def widened(fragment: Value) -> Value:
        if is_tf32:
            return (fragment.bitcast(u32) & _TF32_BITS).bitcast(f32)
        return fragment.astype(f32)

    def starts(line: Value, lines: list[int]) -> Value:
        return matrices + (line + k.constant(u32, lines)) * depth

    a_lanes, b_lanes = range(a.type.size), range(b.type.size)
    a_steps = k.constant(u32, [i % pair + 4 * pair * (i // (2 * pair)) for i in a_lanes])
    b_steps = k.constant(u32, [i % pair + 4 * pair * (i // pair) for i in b_lanes])
    a_rows = starts(group, [8 * (i // pair % 2) for i in a_lanes])
    exchange[a_rows + a_steps + member * pair] = widened(a)
    exchange[matrices + (group + _ROWS) * depth + b_steps + member * pair] = widened(b)
    k.warp_barrier()
    rows, columns = starts(group, [0, 0, 8, 8]), starts(2 * member + _ROWS, [0, 1, 0, 1])

    def operands(step: Value) -> tuple[Value, Value]:
        return exchange[rows + step].astype(f64), exchange[columns + step].astype(f64)

    def add_block(start: Value, total: Value) -> Value:
        def largest(step: Value, so_far: Value) -> Value:
            x, y = operands(step)
            return maximum(so_far, _unit(x, a.format) * _unit(y, a.format))

        def add_product(step: Value, so_far: Value) -> Value:
            x, y = operands(step)
            term: Value = trunc(x * y * scale)
            return so_far + term

        wide = total.astype(f64)
        least = maximum(_unit(wide, c.format), 2.0**floor)
        scale = 2.0**core.alignment_bits / k.for_loop(start, start + block, 1, least, largest)
        products = k.for_loop(start, start + block, 1, wide.full(0), add_product)
        exact: Value = (products + trunc(wide * scale)) / scale
        if c.format is not f32:
            return exact.astype(c.format)
        # The sum is truncated, but it overflows to infinity.
        overflowed: Value = select(abs(exact) >= 2.0**128, exact * math.inf, exact)
        return overflowed.astype(f32, rounding="toward_zero")

    result: Value = k.for_loop(lane.full(0), depth, block, c, add_block)
    k.warp_barrier()
    return result


def _unit(x: Value, format: Format) -> Value:
    """Two to the exponent that `x`, an f64, has in `format`. It is finite, and 0 for a zero."""
    power = (x.bitcast(u64) & (0x7FF << f64.fraction_bits)).bitcast(f64)
    clamped: Value = minimum(maximum(power, 2.0**format.min_exponent), 2.0**128)
    return select(x == 0, x.full(0), clamped)


WARP_OPS = {
    "ballot": _WarpOp(_ballot, u32, WARP),
    "shuffle": _WarpOp(_shuffle, u32, WARP),
    "mma": _WarpOp(_mma, f32, _MATRIX_WORDS),
}
