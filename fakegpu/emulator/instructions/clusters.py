"""A cluster's barrier, and addresses in its other blocks."""

from __future__ import annotations

import numpy as np

from accy.arithmetic import Lanes
from accy.sanitizer import require_initialized
from fakegpu.emulator.execution.clusters import RANK_SHIFT
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.instructions.forms import Form, apply_form
from fakegpu.emulator.instructions.operands import Action, Modifiers, Operands, Row, SyncPoint

_RANK_MASK = 0x7F << RANK_SHIFT


def _barrier(modifiers: Modifiers, operands: Operands) -> Action:
    modifiers.need("cluster")
    kind = modifiers.need("arrive", "wait")
    semantics = modifiers.take(*(("release", "relaxed") if kind == "arrive" else ("acquire",)))
    modifiers.flag("aligned")
    operands.exactly(0)

    def arrive(frame: Frame) -> None:
        frame.context.cluster_barrier.arrive(frame.access(operands.site), semantics == "relaxed")

    def wait(frame: Frame) -> None:
        context = frame.context
        context.cluster_barrier.wait(frame.lanes)
        context.window.has_met[frame.pick(context.batch.block_of)] = True

    if kind == "arrive":
        return arrive
    return SyncPoint(
        "a cluster barrier", lambda frame: frame.context.cluster_barrier.absent(frame.lanes), wait
    )


def with_rank(address: Lanes, rank: Lanes) -> Lanes:
    """The same place, in the shared memory of the block of that rank."""
    mask = address.dtype.type(_RANK_MASK)
    return address & ~mask | rank.astype(address.dtype) << RANK_SHIFT


def _map_address(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.flag("shared::cluster")
    type = modifiers.need("u32", "u64")
    to, given, block = operands.exactly(3)
    address, rank = operands.source(given, type), operands.source(block, "u32")
    result = operands.destination(to, type)

    def step(frame: Frame) -> None:
        ranks, size = rank.read(frame), frame.context.batch.grid.cluster_size
        who = frame.access(operands.site)
        require_initialized(who, frame.taint_of(rank.key), "takes a block's rank from")
        # Code may map an address that it never uses, so a rank past the cluster fails only then.
        mapped = with_rank(address.read(frame), np.minimum(ranks, size))
        frame.write(result, mapped, frame.taint_of(address.key))

    return step


def _rank_of_address(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.flag("shared::cluster")
    type = modifiers.need("u32", "u64")
    form = Form("u32", (type,), lambda x: ((x & _RANK_MASK) >> RANK_SHIFT).astype(np.uint32))
    return apply_form(form, operands)


ROWS: dict[str, Row] = {
    "barrier.cluster": _barrier,
    "mapa": _map_address,
    "getctarank": _rank_of_address,
}
