"""How the lanes of a warp wait for each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP, Array, Source
from accy.sanitizer import require_initialized
from fakegpu.emulator.execution.frames import Frame, Step, by_byte
from fakegpu.emulator.instructions.operands import Exchange, Held, Input, Operands, SyncPoint
from fakegpu.emulator.instructions.operations import Collective, Operation
from fakegpu.emulator.parsing.syntax import Literal, Register

_ALL_LANES = np.uint32(2**WARP - 1)


def _awaited_in_warp(frame: Frame) -> Array:
    """For each lane, a bit for every lane of its warp that exists and may yet come."""
    context = frame.context
    bits = context.awaited.astype(np.uint32) << context.lane_ids
    by_warp = np.bitwise_or.reduceat(bits, np.flatnonzero(context.lane_ids == 0))
    awaited: Array = by_warp[frame.pick(context.batch.warp_of)]
    return awaited


def lowest_lane(mask: Lanes) -> Lanes:
    return np.bitwise_count((mask - 1) & ~mask)


def _first_missing(frame: Frame, missing: Array) -> Array | None:
    if not missing.any():
        return None
    lowest = lowest_lane(missing).astype(np.int64)
    return np.where(missing == 0, -1, frame.lanes - frame.lane_ids + lowest)


def _absent_members(frame: Frame, named: Lanes, site: Source) -> Array | None:
    is_left_out = (named >> frame.lane_ids) & 1 == 0
    if is_left_out.any():
        who = frame.access(site)
        raise who.fault(
            "divergent_barrier", who.first(is_left_out)[0], "is not in its own member mask"
        )
    missing = named & ~frame.present
    return _first_missing(frame, missing & _awaited_in_warp(frame)) if missing.any() else None


def exchange(
    what: str,
    operands: Operands,
    inputs: Sequence[Input],
    results: Sequence[Register],
    compute: Callable[..., Sequence[Held]],
    *,
    has_mask: bool = True,
    native: Collective | None = None,
) -> SyncPoint | Step:
    """The lanes in the member mask, which is the last operand, synchronise.

    `compute` takes the frame, a mask of the members that have come, and what each input holds.
    The instructions of old targets have no mask, and take whichever lanes run together.
    """
    members = operands.source(operands.all[-1] if has_mask else Literal(-1), "b32")
    site = operands.site
    if native and has_mask:
        operands.operation = Operation(native, [*inputs, members], results)

    def absent(frame: Frame) -> Array | None:
        named = members.read(frame)
        if named is frame.met:
            return None
        who = frame.access(site)
        require_initialized(who, frame.taint_of(members.key), "takes a member mask from")
        found = _absent_members(frame, named, site)
        frame.met = named if found is None else None
        return found

    def step(frame: Frame) -> None:
        held = [(each.read(frame), frame.taint.get(each.key)) for each in inputs]
        outcomes = compute(frame, members.read(frame) & frame.present, *held)
        for result, outcome in zip(results, outcomes, strict=False):
            frame.write(result, *outcome)

    shared = Exchange(operands.opcode, [*inputs, members], results, compute)
    return SyncPoint(what, absent, step, shared) if has_mask else step


def join(root: Frame, parties: Sequence[tuple[Exchange, Array]], site: Source) -> Array:
    """Synchronise lanes that wait at several instructions of one opcode. Returns those done."""
    lanes = np.sort(np.concatenate([own for _, own in parties]))
    columns = [_joined(root, parties, lanes, i) for i in range(len(parties[0][0].inputs))]
    absent = _absent_members(root.part(lanes), columns[-1][0], site)
    at = np.arange(len(lanes)) if absent is None else np.flatnonzero(absent < 0)
    if not at.size:
        return at
    frame = root.part(lanes[at])
    *held, (members, _) = [
        (x[at], taint[:, at] if taint[:, at].any() else None) for x, taint in columns
    ]
    outcomes = parties[0][0].compute(frame, members & frame.present, *held)
    for party, own in parties:
        if (here := np.flatnonzero(np.isin(frame.lanes, own))).size:
            part = root.part(frame.lanes[here])
            for result, (value, taint) in zip(party.results, outcomes, strict=False):
                spread = by_byte(taint, max(result.bits // 8, 1), len(at))
                part.write(result, np.broadcast_to(value, at.shape)[here], spread[:, here])
            part.close()
    return frame.lanes


def _joined(
    root: Frame, parties: Sequence[tuple[Exchange, Array]], lanes: Array, i: int
) -> tuple[Array, Array]:
    """What `lanes` hold in the input `i` of their own instructions."""
    dtype = parties[0][0].inputs[i].dtype
    values, taint = np.empty(len(lanes), dtype), np.zeros((dtype.itemsize, len(lanes)), np.int64)
    for party, own in parties:
        part, at = root.part(own), np.searchsorted(lanes, own)
        values[at] = party.inputs[i].read(part)
        taint[:, at] = part.taint.get(party.inputs[i].key, 0)
    return values, taint


def warp_barrier(operands: Operands) -> SyncPoint | Step:
    def order(frame: Frame, members: Array) -> list[Held]:
        batch = frame.context.batch
        is_partial = _awaited_in_warp(frame) & ~members != 0
        if is_partial.any():
            groups = frame.pick(batch.warp_of) << WARP | members.astype(np.int64)
            batch.partial_barrier(frame.lanes[is_partial], groups[is_partial])
        if not is_partial.all():
            batch.warp_barrier(frame.lanes[~is_partial])
        return []

    operands.exactly(1)
    return exchange("a warp barrier", operands, [], [], order, native=Collective("barrier"))


def whole_warps(what: str, operands: Operands, step: Step) -> SyncPoint:
    """An instruction that all 32 lanes of a warp must execute."""

    def absent(frame: Frame) -> Array | None:
        if len(frame.lanes) == WARP * frame.warp_count:
            return None
        threads = frame.context.batch.grid.block_threads
        is_short = frame.pick(frame.context.batch.rank_of) >= threads - threads % WARP
        if is_short.any():
            who = frame.access(operands.site)
            action = f"reaches {what} in a warp of only {threads % WARP} lanes"
            raise who.fault("divergent_barrier", who.first(is_short)[0], action)
        return _first_missing(frame, _ALL_LANES & ~frame.present)

    return SyncPoint(what, absent, step)
