"""Handlers that choose which lanes of a block run next, and the loop that calls every handler.

As in the reference engine, the lanes at the lowest place run first, so lanes that diverge at a
branch reconverge after it. Lanes that come early to a barrier or a warp op wait at its node.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from accy.arithmetic import Lanes
from accy.sanitizer import UNINITIALIZED
from fakegpu.emulator.native.builder import Builder, Fields
from fakegpu.emulator.native.handlers import Handler
from fakegpu.emulator.native.state import ALL_LANES, MOST_WARPS, NODE, SHARED, Status

_EMPTY, _READY, _WAITING = range(3)
# The reference engine judges whether a loop is endless by this trip, and so is given longer ones.
_MOST_TRIPS = 1 << 19
_MOST_TRIPS_IN_BLOCK = 1 << 23


def dispatcher_text() -> str:
    """A function that takes a worker, and runs it from its record until a handler stops it."""
    builder = Builder(1)
    record = builder.variable(builder.worker.record)
    with builder.repeat() as loop:
        loop.leave_unless((current := record.get()) != 0)
        record.set(builder.call(builder.load(current, np.int64), builder.arguments[0], current))
    builder.leave(0)
    return builder.text()


def begin_block(h: Handler) -> None:
    """It is at node 0. Its number is about how many records a block runs."""
    worker = h.worker
    _spend(h, h.numbers[0])
    # The log has taken each copy to finish.
    has_copies = worker.first_copy != worker.end_copy
    h.stop_if(has_copies & (worker.log != 0), Status.FAULT)
    worker.block += 1
    with h.when(worker.block >= worker.chunk_end):
        counter = Fields(worker.shared, SHARED).address("next_block")
        worker.block = h.atomic("add", counter, worker.chunk)
        worker.chunk_end = worker.block + worker.chunk
    h.stop_if(worker.block >= worker.block_count, Status.DONE)
    now = h.tick()
    worker.start_time = worker.block_time = worker.proxy_time = now
    worker.finished_time = worker.reusable_time = now
    worker.trips = worker.wgmma_groups = 0
    h.fill(worker.loop_trips, 0, 8 * worker.node_count)
    with h.when(has_copies):
        h.fill(worker.own_shadow, 0, worker.own_shadow_bytes)
    worker.first_copy = worker.end_copy = worker.copy_groups = 0
    h.fill(worker.own_taint, UNINITIALIZED, worker.own_taint_bytes)
    worker.awaited = worker.existing
    _activate(h, worker.existing)


def _spend(h: Handler, records: Lanes) -> None:
    """Python gets a turn now and then, to handle signals and to see whether to go on."""
    h.stop_if(h.worker.budget < 0, Status.PAUSED)
    h.worker.budget -= records * h.worker.warp_count


def _activate(h: Handler, lanes: Lanes) -> None:
    h.worker.active = lanes = h.cast(lanes, np.uint32, MOST_WARPS)
    h.worker.active_warps = (lanes != 0).packed()


def _is_any(lanes: Lanes) -> Lanes:
    return (lanes != 0).is_any()


def _node(h: Handler, number: Lanes) -> Any:
    return Fields(h.worker.nodes + number * NODE.itemsize, NODE)


def enter(h: Handler) -> None:
    """The active lanes are joined by those that are queued at the node of this number."""
    node, state = _node(h, h.numbers[0]), h.worker.node_states + h.numbers[0]
    with h.when(h.load(state, np.uint8) != _EMPTY):
        _activate(h, h.worker.active | node.lanes)
        node.lanes = 0
        h.store(state, h.constant(_EMPTY, np.uint8))
        h.worker.queued -= 1


def _queue(h: Handler, number: Lanes, lanes: Lanes, state: int = _READY) -> None:
    with h.when(_is_any(lanes)):
        address = h.worker.node_states + number
        h.worker.queued += h.load(address, np.uint8) == _EMPTY
        h.store(address, h.constant(state, np.uint8))
        _node(h, number).lanes |= lanes


def _run_lowest(h: Handler) -> None:
    """Go to the lowest node at which lanes are ready, or if all have exited, to the next block."""
    worker, ready = h.worker, h.constant(_READY, np.int32)
    with h.when(worker.queued == 0):
        h.leave(_node(h, 0).record)
    found: Lanes = h.call(h.external("memchr"), worker.node_states, ready, worker.node_count)
    h.stop_if(found == 0, Status.DIVERGENCE)
    _activate(h, 0)
    h.leave(_node(h, found - worker.node_states).record)


def _taken(h: Handler) -> Lanes:
    """The lanes of each warp for which the guard holds."""
    taken = h.scratch(4 * MOST_WARPS)
    h.store(taken, h.constant(0, np.uint32, MOST_WARPS))
    with h.each_warp() as warp:
        h.store(taken + 4 * warp.number, warp.lanes)
    return h.load(taken, np.uint32, MOST_WARPS)


def jump(h: Handler, is_backward: bool) -> None:
    """Its numbers are the target's node and the next. A loop also has its length."""
    worker, (target, following, *length) = h.worker, h.numbers
    if is_backward:
        _spend(h, length[0])
    taken = _taken(h)
    rest = worker.active & ~taken
    if is_backward:
        count = worker.loop_trips + 8 * following
        trips: Lanes = np.where(_is_any(taken), h.load(count, np.int64) + 1, 0)
        h.store(count, trips)
        worker.trips += 1
        is_long = (trips >= _MOST_TRIPS) | (worker.trips >= _MOST_TRIPS_IN_BLOCK)
        h.stop_if(is_long, Status.LONG_LOOP)
    with h.when(~_is_any(taken)):
        h.leave(h.following)
    with h.when(~_is_any(rest) & ((worker.queued == 0) | is_backward)):
        h.leave(_node(h, target).record)
    _queue(h, target, taken)
    _queue(h, following, rest)
    _run_lowest(h)


def leave(h: Handler) -> None:
    """`ret`. Its number is the next node. Where PTX's rule holds, that may complete a barrier."""
    worker, taken = h.worker, _taken(h)
    with h.when(~_is_any(taken)):
        h.leave(h.following)
    h.stop_if(worker.last_wgmma >= worker.finished_time, Status.RACE)
    with h.when(worker.is_structured == 0):
        worker.awaited &= ~taken
        with h.when(worker.queued != 0), h.counting(worker.node_count) as i:
            state: Lanes = h.load(worker.node_states + i, np.uint8)
            h.store(worker.node_states + i, np.minimum(state, _READY))
    _queue(h, h.numbers[0], worker.active & ~taken)
    _run_lowest(h)


def fault(h: Handler) -> None:
    h.stop_if(_is_any(_taken(h)), Status.FAULT)


def nothing(h: Handler) -> None:
    """Even so, its guard must be initialised."""
    _taken(h)


def _wait(h: Handler, early: Lanes) -> None:
    """These lanes wait at the node of the handler's number, and the rest go on without them."""
    h.stop_if(h.worker.is_structured != 0, Status.DIVERGENCE)
    _queue(h, h.numbers[0], early, _WAITING)
    _activate(h, h.worker.active & ~early)
    with h.when(h.worker.active_warps == 0):
        _run_lowest(h)


def await_all(h: Handler, scope: Literal["warps", "block", "warpgroups"]) -> None:
    """Whole warps, all of the block that has not exited, or all of it in whole warpgroups."""
    worker, active = h.worker, h.worker.active
    short = np.where(active == ALL_LANES, 0, active)
    if scope == "warps":
        with h.when(_is_any(short), is_rare=True):
            _wait(h, short)
        return
    expected = worker.awaited if scope == "block" else worker.existing
    with h.when(_is_any(active ^ expected), is_rare=True):
        _wait(h, active)
    if scope == "warpgroups":
        h.stop_if(_is_any(short) | (worker.warp_count & 3 != 0), Status.DIVERGENCE)


def await_members(h: Handler) -> None:
    """Those in each lane's member mask, which is the input."""
    is_early, early = h.variable(h.constant(False, bool)), h.scratch(4 * MOST_WARPS)
    with h.each_warp() as warp:
        warp.require_initialized(0)
        named = warp.read(0)
        is_left_out = (named >> h.lane_ids() & 1 == 0).packed() & warp.lanes != 0
        h.stop_if(is_left_out, Status.DIVERGENCE)
        missing = named & (warp.mask("awaited") & ~warp.lanes)
        h.store(early + 4 * warp.number, lanes := (missing != 0).packed() & warp.lanes)
        is_early.set(is_early.get() | (lanes != 0))
    with h.when(is_early.get(), is_rare=True):
        _wait(h, h.load(early, np.uint32, MOST_WARPS).instruction("freeze") & h.worker.active)


def barrier(h: Handler) -> None:
    worker = h.worker
    worker.block_time = h.tick()
    worker.proxy_time = np.maximum(worker.proxy_time, worker.proxy_fence)
    worker.reusable_time = worker.finished_time
