"""Instructions at which lanes wait for each other: barriers, votes, shuffles and `mma`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from accy.backends.interp.marks import merge
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.tensor_core import mma
from accy.ir import WARP, Array
from fakegpu.emulator.frames import Frame, Step, by_byte
from fakegpu.emulator.operands import Input, Meeting, Modifiers, Operands, Row, format_of
from fakegpu.emulator.syntax import Operand, malformed, unmodelled

_LANE_BITS = np.uint32(WARP - 1)
_ALL_LANES = np.uint32(2**WARP - 1)
_VOTES: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "ballot": lambda yes, voters: yes,
    "any": lambda yes, voters: yes != 0,
    "all": lambda yes, voters: yes == voters,
    "uni": lambda yes, voters: (yes == 0) | (yes == voters),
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


def _awaited_in_warp(frame: Frame) -> Array:
    """For each lane, a bit for every lane of its warp that exists and may yet come."""
    context = frame.context
    bits = context.awaited.astype(np.uint32) << context.lane_ids
    by_warp = np.bitwise_or.reduceat(bits, np.flatnonzero(context.lane_ids == 0))
    awaited: Array = by_warp[frame.pick(context.batch.warp_of)]
    return awaited


def _first_missing(frame: Frame, missing: Array) -> Array | None:
    if not missing.any():
        return None
    lowest = np.bitwise_count((missing - 1) & ~missing).astype(np.int64)
    return np.where(missing == 0, -1, frame.lanes - frame.lane_ids + lowest)


def _among(operands: Operands, mask: Operand) -> tuple[Input, Callable[[Frame], Array | None]]:
    """A member mask, and the test of whether its lanes have all come."""
    members, site = operands.source(mask, "b32"), operands.site

    def absent(frame: Frame) -> Array | None:
        named = members.read(frame)
        if named is frame.met:
            return None
        who = frame.access(site)
        who.require_initialized(frame.marks_of(members.key), "takes a member mask from")
        is_left_out = (named >> frame.lane_ids) & 1 == 0
        if is_left_out.any():
            (lane,) = who.first(is_left_out)
            raise who.fault("divergent_barrier", lane, "is not in its own member mask")
        missing = named & ~frame.present
        found = _first_missing(frame, missing & _awaited_in_warp(frame)) if missing.any() else None
        frame.met = named if found is None else None
        return found

    return members, absent


def _barrier(modifiers: Modifiers, operands: Operands) -> Meeting:
    modifiers.need("sync")
    if modifiers.name == "bar" and modifiers.flag("warp"):
        return _warp_barrier(operands)
    modifiers.flag("cta")
    if modifiers.name == "barrier":
        modifiers.need("aligned")
    if len(operands.exactly(1, 2)) == 2:
        raise unmodelled(f"{modifiers.opcode} with a thread count")
    if not 0 <= operands.integer(operands.all[0]) < 16:
        raise malformed("barriers are numbered from 0 to 15")
    return Meeting(
        "a barrier",
        _absent_from_block,
        lambda frame: frame.context.batch.barrier(frame.lanes),
        is_aligned=True,
    )


def _warp_barrier(operands: Operands) -> Meeting:
    members, absent = _among(operands, *operands.exactly(1))

    def step(frame: Frame) -> None:
        batch, named = frame.context.batch, members.read(frame)
        if (_awaited_in_warp(frame) & ~named).any():
            batch.meet(frame.lanes, frame.pick(batch.warp_of) << WARP | named.astype(np.int64))
        else:
            batch.warp_barrier(frame.lanes)

    return Meeting("a warp barrier", absent, step)


def _vote(modifiers: Modifiers, operands: Operands) -> Meeting:
    modifiers.need("sync")
    mode = modifiers.need(*_VOTES)
    to, flag, mask = operands.exactly(3)
    predicate, (members, absent) = operands.source(flag, "pred"), _among(operands, mask)
    result = operands.destination(to, modifiers.need("b32" if mode == "ballot" else "pred"))

    def step(frame: Frame) -> None:
        voters = members.read(frame) & frame.present
        yes = frame.ballot(predicate.read(frame)) & voters
        marks = frame.marks_of(predicate.key)
        if marks is not None:
            marks = np.broadcast_to(marks, frame.lanes.shape)
            spoiler = _first_missing(frame, frame.ballot(marks != 0) & voters)
            assert spoiler is not None
            marks = np.where(spoiler < 0, 0, marks[frame.positions(spoiler)])
        frame.write(result, _VOTES[mode](yes, voters), marks)

    return Meeting("a vote", absent, step)


def _source_lanes(mode: str, lane: Array, amount: Lanes, control: Lanes) -> tuple[Array, Array]:
    """The lane that each reads, and whether that is the one it asked for."""
    amount, segment = amount & _LANE_BITS, (control >> 8) & _LANE_BITS
    first = lane & segment if segment.any() else segment
    last = first | (control & _LANE_BITS & ~segment)
    if mode == "up":
        wanted, is_in_range = lane - amount, lane >= last + amount
    else:
        index = first | (amount & ~segment)
        wanted = index if mode == "idx" else lane + amount if mode == "down" else lane ^ amount
        is_in_range = wanted <= last
    return np.where(is_in_range, wanted, lane), is_in_range


def _shuffle(modifiers: Modifiers, operands: Operands) -> Meeting:
    modifiers.need("sync")
    mode, type = modifiers.need("up", "down", "bfly", "idx"), modifiers.need("b32")
    to, *sources, mask = operands.exactly(5)
    moved, amount, control = (operands.source(each, type) for each in sources)
    members, absent = _among(operands, mask)
    to, *in_range = operands.pair(to)
    result, site = operands.destination(to, type), operands.site
    flags = [operands.destination(each, "pred") for each in in_range]

    def step(frame: Frame) -> None:
        own, value = frame.lane_ids, moved.read(frame)
        source, is_in_range = _source_lanes(mode, own, amount.read(frame), control.read(frame))
        steering = marks = frame.marks_of(amount.key, control.key)
        is_missing = ((members.read(frame) & frame.present) >> source) & 1 == 0
        if is_missing.any():
            marks = merge(
                marks, frame.context.undefined(site, "an inactive lane", source) * is_missing
            )
            source = np.where(is_missing, own, source)
        positions = frame.positions(frame.lanes + (source - own).view(np.int32))
        if (held := frame.marks.get(moved.key)) is not None:
            marks = merge(marks, held if held.shape[1] == 1 else held[:, positions])
        value = value[positions] if value.ndim else value
        frame.write(
            result, np.where(is_missing, ~value, value) if is_missing.any() else value, marks
        )
        for flag in flags:
            frame.write(flag, is_in_range, steering)

    return Meeting("a shuffle", absent, step)


def _active_mask(modifiers: Modifiers, operands: Operands) -> Step:
    """The ISA promises only the lanes that happen to run together; here those are the most."""
    result = operands.destination(operands.exactly(1)[0], modifiers.need("b32"))
    return lambda frame: frame.write(result, frame.present)


def whole_warps(what: str, operands: Operands, step: Step) -> Meeting:
    """An instruction that all 32 lanes of a warp must execute."""

    def absent(frame: Frame) -> Array | None:
        if len(frame.lanes) == WARP * frame.warp_count:
            return None
        threads = frame.context.batch.grid.block_threads
        is_short = frame.pick(frame.context.batch.rank_of) >= threads - threads % WARP
        if is_short.any():
            who = frame.access(operands.site)
            deed = f"reaches {what} in a warp of only {threads % WARP} lanes"
            raise who.fault("divergent_barrier", who.first(is_short)[0], deed)
        return _first_missing(frame, _ALL_LANES & ~frame.present)

    return Meeting(what, absent, step, is_aligned=True)


def _mma(modifiers: Modifiers, operands: Operands) -> Meeting:
    for required in ("sync", "aligned", "row", "col"):
        modifiers.need(required)
    is_deep = modifiers.need("m16n8k8", "m16n8k16") == "m16n8k16"
    total = modifiers.need("f32", "f16")
    wider = ("bf16",) if is_deep else ("bf16", "tf32")
    factor = modifiers.need("f16", *(wider if total == "f32" else ()))
    modifiers.need(factor)
    modifiers.need(total)
    dtypes = [format_of(each.removeprefix("t")).dtype for each in (factor, factor, total)]
    depth = 2 if is_deep or factor == "tf32" else 1
    counts = 2 * depth, depth, dtypes[2].itemsize
    to, *sources = operands.exactly(4)
    fragments = [
        [operands.source(x, "b32") for x in operands.vector(source, count)]
        for source, count in zip(sources, counts, strict=True)
    ]
    results = [operands.destination(x, "b32") for x in operands.vector(to, counts[2])]

    def step(frame: Frame) -> None:
        a, b, c = (_fragment(frame, *each) for each in zip(fragments, dtypes, strict=True))
        words = np.ascontiguousarray(mma(a, b, c, frame.context.tensor_core).T).view(np.uint32).T
        marks = _product_marks(frame, *fragments) if frame.marks else [None] * len(results)
        for each in zip(results, words, marks, strict=True):
            frame.write(*each)

    return whole_warps("an mma", operands, step)


def _fragment(frame: Frame, registers: Sequence[Input], dtype: np.dtype[np.generic]) -> Array:
    by_lane = np.empty((len(frame.lanes), len(registers)), np.uint32)
    for i, register in enumerate(registers):
        by_lane[:, i] = register.read(frame)
    return by_lane.view(dtype).T


def _product_marks(
    frame: Frame, a: Sequence[Input], b: Sequence[Input], c: Sequence[Input]
) -> list[Array | None]:
    """A sum is spoiled by its row of `a`, its column of `b` and its own `c`."""

    def by_group(registers: Sequence[Input]) -> Array:
        marks = by_byte(frame.marks_of(*(x.key for x in registers)), 1, len(frame.lanes))
        worst: Array = marks.reshape(-1, 8, 4).max(axis=2)
        return worst

    rows, columns = (by_group(a[0::2]), by_group(a[1::2])), by_group(b).reshape(-1, 1, 4, 2)
    sums = [np.maximum(rows[i // 2][:, :, None], columns[..., i % 2]).ravel() for i in range(4)]
    by_register = np.array(sums).reshape(len(c), -1, len(frame.lanes))
    return [
        merge(own.repeat(4 // len(own), axis=0), frame.marks.get(register.key))
        for own, register in zip(by_register, c, strict=True)
    ]


ROWS: dict[str, Row] = {
    "bar": _barrier,
    "barrier": _barrier,
    "vote": _vote,
    "shfl": _shuffle,
    "activemask": _active_mask,
    "mma": _mma,
}
