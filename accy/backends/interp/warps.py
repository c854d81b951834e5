"""The ops that pass values between the lanes of a warp."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from accy.arithmetic import Lanes, is_subnormal, mma, mma_taint
from accy.backends.interp.control import Decoded
from accy.backends.interp.machine import Machine, Step
from accy.ir import WARP, Array, f32
from accy.sanitizer import ANY_NAN, UNDECIDED, Batch, filled, merge

_SOURCES: dict[str, Callable[[Array, Lanes], Array]] = {
    "index": lambda lane, amount: amount,
    "up": np.subtract,
    "down": np.add,
    "xor": np.bitwise_xor,
}


def _over_warps(combine: np.ufunc, values: Lanes, batch: Batch) -> Array:
    starts = np.flatnonzero(batch.rank_of & (WARP - 1) == 0)
    return combine.reduceat(np.broadcast_to(values, batch.size), starts)[batch.warp_of]


def _votes(flags: Lanes, batch: Batch) -> Array:
    bits = flags.astype(np.uint32) << (batch.rank_of & (WARP - 1)).astype(np.uint32)
    return _over_warps(np.bitwise_or, bits, batch)


def _active_mask(decoded: Decoded) -> Step:
    return lambda machine: machine.assign(decoded.results[0], _votes(machine.mask, machine.batch))


def _ballot(decoded: Decoded) -> Step:
    (predicate,), (result,) = decoded.operands, decoded.results

    def step(machine: Machine) -> None:
        taint = machine.taint[predicate]
        taint = None if taint is None else _over_warps(np.maximum, taint, machine.batch)
        machine.assign(result, _votes(machine.values[predicate], machine.batch), taint)

    return step


def _shuffle(decoded: Decoded) -> Step:
    (value, amount), (result,) = decoded.operands, decoded.results
    source_of = _SOURCES[decoded.op.attrs["mode"]]

    def step(machine: Machine) -> None:
        batch = machine.batch
        lane = batch.rank_of & (WARP - 1)
        source = source_of(lane, machine.values[amount] & (WARP - 1))
        offset = source - lane
        exists = (source >= 0) & (source < WARP)
        if batch.grid.block_threads % WARP:
            exists = exists & (batch.rank_of + offset < batch.grid.block_threads)
        sources = batch.lanes + offset * exists
        moved, taint = (
            each if each is None or each.size == 1 else each[sources]
            for each in (machine.values[value], machine.taint[value])
        )
        machine.assign(result, moved, merge(taint, machine.taint[amount]))

    return step


def _mma(decoded: Decoded) -> Step:
    op, (result,) = decoded.op, decoded.results
    pair = 1 if op.operands[0].format is f32 else 2

    def step(machine: Machine) -> None:
        who, threads = machine.who(op), machine.batch.grid.block_threads
        is_short = who.pick(machine.batch.rank_of) >= threads - threads % WARP
        if is_short.any():
            detail = f" in a warp of {threads % WARP} threads, but it needs all {WARP}."
            raise who.fault("divergent_barrier", who.first(is_short)[0], "reaches the mma", detail)

        def fragments(values: list[Lanes]) -> list[Array]:
            shapes = ((*var.shape, len(who.lanes)) for var in op.operands)
            return list(map(np.broadcast_to, map(machine.pick, values), shapes))

        a, b, c = fragments([machine.values[each] for each in decoded.operands])
        total = mma(a, b, c, machine.target.tensor_core)
        given, taint = [machine.taint[each] for each in decoded.operands], None
        if machine.nondeterminism:
            x, y, z = map(_beyond_model, (a, b, c), fragments(filled(given)))
            has_open_sign = (total == 0) & np.signbit(c)
            own = np.where(has_open_sign, UNDECIDED, ANY_NAN * (total != total))
            taint = merge(mma_taint(x, y, z, pair), own)
        elif any(each is not None for each in given):
            x, y, z = fragments(filled(given))
            taint = mma_taint(x, y, z, pair)
        machine.assign(result, machine.spread(total), machine.spread(taint))

    return step


def _beyond_model(values: Array, taint: Lanes) -> Lanes:
    return merge(taint, UNDECIDED * (is_subnormal(values) | ~np.isfinite(values)))


STEPS: dict[str, Callable[[Decoded], Step]] = {
    "active_mask": _active_mask,
    "ballot": _ballot,
    "shuffle": _shuffle,
    "mma": _mma,
}
