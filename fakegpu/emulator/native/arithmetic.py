"""Handlers for the instructions that use only registers. The rows' own functions emit the code.

Taint has one bit for a whole register, so it covers all that the reference engine's does.
"""

from __future__ import annotations

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP
from fakegpu.emulator.instructions.operands import extended
from fakegpu.emulator.instructions.operations import Collective, Compute
from fakegpu.emulator.native.handlers import Handler, Warp
from fakegpu.emulator.native.state import ALL_LANES, Status
from fakegpu.emulator.parsing.syntax import Register


def compute(h: Handler, operation: Compute) -> None:
    inputs = range(len(h.signature.inputs))
    scalars = [h.uniform(i) for i in inputs]
    with h.each_warp() as warp:
        values = [warp.read(i) if x is None else x for i, x in enumerate(scalars)]
        taint = _taint(operation.name, values, [warp.taint(i) for i in inputs])
        for i, value in zip(
            range(len(h.signature.results)), operation.function(*values), strict=False
        ):
            warp.write(i, value, taint)


def _taint(opcode: str, values: list[Lanes], taint: list[Lanes]) -> Lanes:
    """Code often computes with lanes that it then masks off, and does that in these ways."""
    if opcode.startswith("selp."):
        is_first = values[2].packed()
        return taint[0] & is_first | taint[1] & ~is_first | taint[2]
    if opcode in ("and.pred", "or.pred"):
        a, b = (x.packed() if opcode == "and.pred" else ~x.packed() for x in values)
        return taint[0] & (b | taint[1]) | taint[1] & a
    return np.bitwise_or(taint[0], _taint("", values, taint[1:])) if taint[1:] else taint[0]


def move(h: Handler) -> None:
    with h.each_warp() as warp:
        held = [(warp.read(i), warp.taint(i)) for i in range(len(h.signature.inputs))]
        for i, (value, taint) in enumerate(held):
            warp.write(i, extended(value, Register("", h.signature.results[i])), taint)


def undefine(h: Handler) -> None:
    with h.each_warp() as warp:
        warp.write_taint(0, ALL_LANES)


def block_id(h: Handler) -> None:
    """Its number is the axis."""
    block, x, y = h.worker.block, h.worker.grid_x, h.worker.grid_y
    (axis,) = h.numbers
    place: Lanes = np.where(
        axis == 0, block % x, np.where(axis == 1, block // x % y, block // (x * y))
    )
    with h.each_warp() as warp:
        warp.write(0, place.astype(f"u{h.signature.results[0] // 8}"), 0)


def collective(h: Handler, operation: Collective) -> None:
    """`control.await_members` has come first."""
    time = h.tick() if operation.kind == "barrier" else None
    with h.each_warp() as warp:
        named = warp.read(len(h.signature.inputs) - 1)
        members = named & warp.lanes
        if operation.kind == "shuffle":
            _shuffle(h, warp, operation, members)
        elif operation.kind == "barrier":
            # A barrier of only some lanes is taken to order nothing.
            is_partial = (warp.mask("awaited") & ~members != 0).packed() & warp.lanes
            with h.when(is_partial == 0):
                h.store(h.worker.address("warp_times") + 8 * warp.number, time)
        else:
            taint = (warp.taint(0) & members != 0).packed()
            reduce = _vote if operation.kind == "vote" else _reduce
            warp.write(0, reduce(h, warp, operation, members), taint)


def _shuffle(h: Handler, warp: Warp, operation: Collective, members: Lanes) -> None:
    own, moved = h.lane_ids(), h.scratch(4 * WARP)
    source, is_in_range = operation.function(own, warp.read(1), warp.read(2))
    is_missing = members >> source & 1 == 0
    h.store(moved, np.where(is_missing, own, source))
    for lane in range(WARP):
        index = h.load(moved + 4 * lane, np.uint32).astype(np.int64)
        h.store(moved + 4 * lane, h.load(warp.address(0) + 4 * index, np.uint32))
    value: Lanes = h.load(moved, np.uint32, WARP)
    steering = warp.taint(1, 2)
    taint = (is_missing | (warp.taint(0) >> source & 1 != 0)).packed() | steering
    warp.write(0, np.where(is_missing, ~value, value), taint)
    if len(h.signature.results) > 1:
        warp.write(1, is_in_range, steering)


def _vote(h: Handler, warp: Warp, operation: Collective, members: Lanes) -> Lanes:
    return operation.function(warp.read(0).packed() & members, members)


def _reduce(h: Handler, warp: Warp, operation: Collective, members: Lanes) -> Lanes:
    h.stop_if((members != ALL_LANES).packed() & warp.lanes != 0, Status.DIVERGENCE)
    value = warp.read(0)
    for distance in (16, 8, 4, 2, 1):
        value = operation.function(value, value.shuffled([i ^ distance for i in range(WARP)]))
    return value
