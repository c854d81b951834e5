"""What the lanes of a warp compute together: votes, shuffles, matches and reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP, Array
from accy.sanitizer import merge
from fakegpu.emulator.execution.frames import Frame, Step, whole
from fakegpu.emulator.execution.warp_sync import exchange, lowest_lane
from fakegpu.emulator.instructions.operands import Action, Held, Modifiers, Operands, Row
from fakegpu.emulator.instructions.operations import Collective

_LANE_BITS = np.uint32(WARP - 1)
_EACH_LANE = np.uint32(1) << np.arange(WARP, dtype=np.uint32)
_VOTES: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "ballot": lambda yes, voters: yes,
    "any": lambda yes, voters: yes != 0,
    "all": lambda yes, voters: yes == voters,
    "uni": lambda yes, voters: (yes == 0) | (yes == voters),
}
_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _of_members(frame: Frame, members: Array, values: Lanes, otherwise: Lanes) -> Array:
    """For each lane, a row with the value of each member of its warp, and `otherwise` between."""
    warps = frame.pick(frame.context.batch.warp_of)
    table = np.zeros((warps[-1] + 1, WARP), values.dtype)
    table[warps, frame.lane_ids] = values
    return np.where(members[:, None] & _EACH_LANE, table[warps], np.asarray(otherwise)[..., None])


def _worst(frame: Frame, members: Array, taint: Array | None) -> Array | None:
    return None if taint is None else _of_members(frame, members, taint.max(axis=0), 0).max(axis=1)


def _vote(modifiers: Modifiers, operands: Operands) -> Action:
    has_mask, mode = modifiers.flag("sync"), modifiers.need(*_VOTES)
    to, flag, *_ = operands.exactly(2 + has_mask)
    result = operands.destination(to, modifiers.need("b32" if mode == "ballot" else "pred"))

    def compute(frame: Frame, voters: Array, flags: Held) -> list[Held]:
        yes = frame.ballot(flags[0]) & voters
        return [(_VOTES[mode](yes, voters), _worst(frame, voters, flags[1]))]

    inputs = [operands.source(flag, "pred")]
    native = Collective("vote", mode, _VOTES[mode])
    return exchange("a vote", operands, inputs, [result], compute, has_mask=has_mask, native=native)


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


def _shuffle(modifiers: Modifiers, operands: Operands) -> Action:
    has_mask, mode = modifiers.flag("sync"), modifiers.need("up", "down", "bfly", "idx")
    type, (to, *sources) = modifiers.need("b32"), operands.exactly(4 + has_mask)

    def compute(
        frame: Frame, members: Array, moved: Held, amount: Held, control: Held
    ) -> list[Held]:
        own, (value, held) = frame.lane_ids, moved
        source, is_in_range = _source_lanes(mode, own, amount[0], control[0])
        steering = taint = merge(whole(amount[1]), whole(control[1]))
        is_missing = (members >> source) & 1 == 0
        if is_any_missing := is_missing.any():
            undefined = frame.context.undefined(operands.site, "an inactive lane", source)
            taint = merge(taint, undefined * is_missing)
            source = np.where(is_missing, own, source)
        positions = frame.positions(frame.lanes + (source - own).view(np.int32))
        if held is not None:
            taint = merge(taint, held if held.shape[1] == 1 else held[:, positions])
        value = value[positions] if value.ndim else value
        value = np.where(is_missing, ~value, value) if is_any_missing else value
        return [(value, taint), (is_in_range, steering)]

    inputs = [operands.source(each, type) for each in sources[:3]]
    results = operands.pair_of(to, type, "pred")
    native = Collective("shuffle", mode, partial(_source_lanes, mode))
    return exchange(
        "a shuffle", operands, inputs, results, compute, has_mask=has_mask, native=native
    )


def _match(modifiers: Modifiers, operands: Operands) -> Action:
    modifiers.need("sync")
    is_any, (to, source, _) = modifiers.need("any", "all") == "any", operands.exactly(3)

    def compute(frame: Frame, members: Array, held: Held) -> list[Held]:
        own, taint = held[0], _worst(frame, members, held[1])
        is_equal = _of_members(frame, members, own, ~own) == np.asarray(own)[..., None]
        peers = np.bitwise_or.reduce(is_equal * _EACH_LANE, axis=1)
        return [(peers if is_any else peers * (peers == members), taint), (peers == members, taint)]

    results = [operands.destination(to, "b32")] if is_any else operands.pair_of(to, "b32", "pred")
    inputs = [operands.source(source, modifiers.need("b32", "b64"))]
    return exchange("a match", operands, inputs, results, compute)


def _reduce(modifiers: Modifiers, operands: Operands) -> Action:
    modifiers.need("sync")
    name, (to, source, _) = modifiers.need(*_REDUCTIONS), operands.exactly(3)
    type = modifiers.need(*(("u32", "s32") if name in ("add", "min", "max") else ("b32",)))

    def compute(frame: Frame, members: Array, held: Held) -> list[Held]:
        own = held[0]
        neutral = own.dtype.type(0) if name in ("add", "xor") else own
        rows = _of_members(frame, members, own, neutral)
        total = _REDUCTIONS[name].reduce(rows, axis=1, dtype=own.dtype)
        return [(total, _worst(frame, members, held[1]))]

    inputs, results = [operands.source(source, type)], [operands.destination(to, type)]
    native = Collective("reduction", name, _REDUCTIONS[name])
    return exchange("a reduction", operands, inputs, results, compute, native=native)


def _elect(modifiers: Modifiers, operands: Operands) -> Action:
    modifiers.need("sync")
    results = operands.pair_of(operands.exactly(2)[0], "b32", "pred", is_required=True)

    def compute(frame: Frame, members: Array) -> list[Held]:
        lowest = lowest_lane(members).astype(np.uint32)
        return [(lowest, None), (lowest == frame.lane_ids, None)]

    return exchange("an election", operands, [], results, compute)


def _active_mask(modifiers: Modifiers, operands: Operands) -> Step:
    """The ISA promises only the lanes that happen to run together; here as many as possible do."""
    result = operands.destination(operands.exactly(1)[0], modifiers.need("b32"))
    return lambda frame: frame.write(result, frame.present)


ROWS: dict[str, Row] = {
    "vote": _vote,
    "shfl": _shuffle,
    "match": _match,
    "redux": _reduce,
    "elect": _elect,
    "activemask": _active_mask,
}
