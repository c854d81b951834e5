"""Barriers among the threads of a block.

All threads come to an aligned barrier at one instruction, so it needs no state. One that counts
its threads, or is not aligned, may be reached at any, and releases them when it is complete.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from accy.ir import WARP, Array
from accy.sanitizer import require_initialized
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.barrier_state import BARRIERS, tally
from fakegpu.emulator.execution.frames import Frame
from fakegpu.emulator.execution.warp_sync import warp_barrier
from fakegpu.emulator.instructions.operands import Action, Modifiers, Operands, Row, SyncPoint
from fakegpu.emulator.instructions.operations import Operation
from fakegpu.emulator.parsing.syntax import Literal

# From the number of threads whose predicate holds, and the number of all.
_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "popc": lambda yes, voters: yes.astype(np.uint32),
    "and": lambda yes, voters: yes == voters,
    "or": lambda yes, voters: yes != 0,
}


def _absent_from_block(frame: Frame) -> Array | None:
    batch = frame.context.batch
    if len(frame.lanes) == batch.size:
        return None
    missing = frame.context.awaited.copy()
    missing[frame.lanes] = False
    by_block = missing.reshape(batch.block_count, -1)
    first = np.where(by_block.any(axis=1), by_block.argmax(axis=1), -1)[frame.pick(batch.block_of)]
    if (first < 0).all():
        return None
    return np.where(first < 0, -1, frame.lanes - frame.pick(batch.rank_of) + first)


def _barrier(modifiers: Modifiers, operands: Operands) -> Action:
    kind = modifiers.need("sync", "arrive", "red")
    if (modifiers.name, kind) == ("bar", "sync") and modifiers.flag("warp"):
        return warp_barrier(operands)
    modifiers.flag("cta")
    is_aligned = modifiers.name == "bar" or modifiers.flag("aligned")
    given = operands.exactly(*{"sync": (1, 2), "arrive": (2,), "red": (3, 4)}[kind])
    if kind == "red":
        mode = modifiers.need(*_REDUCTIONS)
        result = operands.destination(given[0], modifiers.need("u32" if mode == "popc" else "pred"))
    number, *count = given[1:-1] if kind == "red" else given
    flag = operands.source(given[-1] if kind == "red" else Literal(0), "pred")
    if isinstance(number, Literal) and not 0 <= operands.integer(number) < BARRIERS:
        raise malformed(f"barriers are numbered from 0 to {BARRIERS - 1}")
    is_plain = is_aligned and not count and isinstance(number, Literal)
    inputs = [operands.source(each, "u32") for each in (number, *count)]
    if kind == "sync" and not count and isinstance(number, Literal):
        operands.operation = Operation("barrier")

    def arrive(frame: Frame) -> None:
        who = frame.access(operands.site)
        number, *count = (each.read(frame) for each in inputs)
        require_initialized(who, frame.taint_of(*(each.key for each in inputs)), "passes a barrier")
        if (number >= BARRIERS).any() or any(((x % WARP != 0) | (x == 0)).any() for x in count):
            detail = f": its number must be below {BARRIERS}, and its count a multiple of {WARP}."
            raise who.fault("divergent_barrier", frame.lanes[0], "names a bad barrier", detail)
        vote = flag.read(frame), frame.taint_of(flag.key)
        frame.context.arrivals.arrive(who, number, sum(count), *vote, waits=kind != "arrive")

    def absent(frame: Frame) -> Array | None:
        arrive(frame)
        return frame.context.arrivals.absent(frame.lanes)

    def step(frame: Frame) -> None:
        context = frame.context
        if is_plain:
            context.batch.barrier(frame.lanes)
        else:
            outcome = context.arrivals.leave(frame.lanes)
        if kind == "red":
            if is_plain:
                blocks = frame.pick(context.batch.block_of)
                outcome = tally(blocks, flag.read(frame), frame.taint_of(flag.key))
            frame.write(result, _REDUCTIONS[mode](outcome[0], outcome[1]), outcome[2])

    if kind == "arrive":
        return arrive
    return SyncPoint("a barrier", _absent_from_block if is_plain else absent, step)


ROWS: dict[str, Row] = {"bar": _barrier, "barrier": _barrier}
