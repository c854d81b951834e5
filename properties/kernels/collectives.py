"""Statements in which a warp or a block works together."""

from __future__ import annotations

import math
import typing
from contextlib import AbstractContextManager, nullcontext

import accy
from accy import kernel as k
from accy.ir import COMBINERS, SCALAR_OPS, WARP, Format, Type, bf16, f16, f32, i16, u32
from accy.ir.kernel_ops import ShuffleMode
from accy.kernel import assert_
from properties.kernels import memory
from properties.kernels.writer import Statement, Tally, Team, Window, Writer

_TALLY_SIZE = 3


def _active_mask(writer: Writer) -> None:
    writer.keep(k.active_mask())


def _vote(writer: Writer) -> None:
    result = writer.pick((k.ballot, k.ballot, k.warp_any, k.warp_all))(writer.flag())
    writer.keep(result)
    writer.scope.agreed.append((Team.WARP, result.astype(u32)))


def _shuffle(writer: Writer) -> None:
    amount = writer.value(Type(u32)) if writer.chance(0.5) else writer.between(0, WARP + 2)
    mode = writer.pick(typing.get_args(ShuffleMode))
    writer.keep(k.shuffle(mode, writer.value(Type(writer.format())), amount))


def _reduce_or_scan(writer: Writer) -> None:
    format = writer.pick([each for each in (*writer.recipe.formats, f32) if not each.is_narrow])
    op = writer.pick([op for op in COMBINERS if format in SCALAR_OPS[op].formats])
    value = writer.value(Type(format))
    if writer.chance(0.5):
        writer.keep(k.warp_reduce(op, value))
    else:
        writer.keep(k.warp_scan(op, value, exclusive=writer.chance(0.5)))


def _publish(writer: Writer, window: Window, team: Team) -> None:
    """Let `team` read what its threads have just written, for a few statements."""
    barrier = k.barrier if team is Team.BLOCK else k.warp_barrier
    barrier()
    writer.scope.windows.append(window)
    memory.read(writer, window)
    writer.statements(writer.between(0, 2))
    if writer.scope.in_loop:
        writer.scope.windows = [each for each in writer.scope.windows if each is not window]
        barrier()


def _block_exchange(writer: Writer) -> None:
    format, threads, cells = writer.format(), writer.recipe.threads, writer.recipe.cells
    size = max(threads, cells)
    stage = writer.shared(format, size, align=format.nbytes)
    value = writer.value(Type(format))
    with k.loop(writer.rank, size, threads) as i:
        stage[size - 1 - i] = value
    _publish(writer, Window(stage, size, is_aligned=False), Team.BLOCK)


def _warp_exchange(writer: Writer) -> None:
    format, threads = writer.format(), writer.recipe.threads
    stage = writer.shared(format, -(-threads // WARP) * WARP)
    base = writer.rank // WARP * WARP
    value = writer.value(Type(format))
    with k.loop(writer.rank - base, WARP, accy.minimum(threads - base, WARP)) as i:
        stage[base + i] = value
    _publish(writer, Window(stage, WARP, base), Team.WARP)


def _shared_tally(writer: Writer) -> None:
    format = writer.pick(memory.ATOMIC_FORMATS)
    buffer = writer.shared(format, _TALLY_SIZE, align=format.nbytes)
    tally = Tally(buffer, _TALLY_SIZE, writer.pick(memory.commuting_kinds(format)))
    with k.loop(writer.rank, _TALLY_SIZE, writer.recipe.threads) as i:
        buffer[i] = writer.between(0, 9)
    k.barrier()
    writer.scope.tallies.append(tally)
    memory.contribute(writer, tally)
    writer.statements(writer.between(0, 2))
    writer.scope.tallies.pop()
    k.barrier()
    writer.keep(buffer[writer.below(_TALLY_SIZE)])
    if writer.scope.in_loop:
        k.barrier()


def _copy_async(writer: Writer) -> None:
    """Two groups of copies: a thread reads its part of the first, and the block the second."""
    tables = [each for each in writer.scope.windows if each.size == memory.TABLE_SIZE]
    source = writer.pick([each.buffer for each in tables if each.buffer.space == "global"])
    format, threads = source.format, writer.recipe.threads
    count = writer.pick([n for n in (4, 8, 16) if n >= format.nbytes]) // format.nbytes
    first, second = (writer.shared(format, threads * count) for _ in range(2))
    for stage in (first, second):
        index = writer.below(memory.TABLE_SIZE // count) * count
        mask = writer.flag() if writer.chance(0.5) else True
        k.copy_async(stage, writer.rank * count, source, index, count, mask=mask)
        k.copy_commit()
    writer.statements(writer.between(0, 1))
    k.copy_wait(1)
    writer.keep(first[writer.rank * count + writer.below(count)])
    k.copy_wait()
    if writer.scope.team is Team.BLOCK and threads * count >= writer.recipe.cells:
        _publish(writer, Window(second, threads * count), Team.BLOCK)


def _fragment(writer: Writer, format: Format, lanes: int, bits: int) -> k.Value:
    """Finite, normal multiples of 1/128, for which the tensor-core model fixes every bit."""
    mixed = k.constant(u32, [writer.between(0, 2**32 - 1) for _ in range(lanes)])
    whole = (mixed * writer.below(2**16) >> 16).astype(i16) >> (16 - bits)
    return (whole.astype(f32) * 2.0**-7).astype(format)


def _mma(writer: Writer) -> None:
    threads, format = writer.recipe.threads, writer.pick((f16, bf16, f32))
    total = writer.pick((f16, f32)) if format is f16 else f32
    bits = 11 if total is f16 else 16
    guard: AbstractContextManager[None] = nullcontext()
    if threads % WARP:
        guard = k.when(writer.rank < threads - threads % WARP)
    with guard, writer.region(Team.WARP):
        a, b = (_fragment(writer, format, nbytes // format.nbytes, bits) for nbytes in (16, 8))
        # Adding +0 removes the sign of a zero, which the model leaves free.
        writer.keep(k.mma(a, b, _fragment(writer, total, 4, bits)).astype(f32) + 0)


# Float atomic sums, and what follows from a contended atomic's result, are exempt from comparison
# with the interpreter even where every order gives the same. So these two check themselves.


def _count_off(writer: Writer) -> None:
    """A few threads each add 1, with an atomic add or by compare-and-swap."""
    counter = k.shared(writer.pick(memory.ATOMIC_FORMATS), 1)
    contenders = min(writer.recipe.threads, writer.between(2, 5))
    counter.store(0, 0, mask=writer.rank == 0)
    k.barrier()

    def is_beaten(_: None) -> k.Value:
        seen = k.atomic_load(counter, 0)
        return k.atomic("cas", counter, 0, seen + 1, expected=seen) != seen

    with k.when(writer.rank >= writer.recipe.threads - contenders):
        if writer.chance(0.5):
            k.atomic("add", counter, 0, 1)
        else:
            k.while_loop(is_beaten, lambda _: None)
    k.barrier()
    with k.when(writer.rank == 0):
        assert_(counter[0] == contenders, "an atomic update was lost")


def hand_off(writer: Writer, published: k.Buffer, arrivals: k.Buffer) -> None:
    """The last block to arrive reads what every block published, ordered only by a counter."""
    blocks, by_fences = math.prod(writer.recipe.grid), writer.chance(0.5)
    with k.when(writer.rank == 0):
        published[writer.block_rank] = writer.block_rank + 1
        if by_fences:
            k.fence()
        ticket = k.atomic("add", arrivals, 0, 1, order="relaxed" if by_fences else "acq_rel")
        with k.when(ticket == blocks - 1):
            if by_fences:
                k.fence()
            with k.loop(0, k.constant(u32, blocks)) as block:
                assert_(published[block] == block + 1, "a published value has not arrived")


STATEMENTS = (
    Statement(_active_mask, 1),
    Statement(_vote, 1, Team.WARP),
    Statement(_shuffle, 1.5, Team.WARP),
    Statement(_reduce_or_scan, 0.5, Team.WARP),
    Statement(_warp_exchange, 0.8, Team.WARP),
    Statement(_block_exchange, 2, Team.BLOCK),
    Statement(_shared_tally, 0.7, Team.BLOCK),
    Statement(_count_off, 0.5, Team.BLOCK),
    Statement(_copy_async, 0.4),
    Statement(_mma, 0.3, Team.WARP),
)
