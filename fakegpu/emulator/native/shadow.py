"""The native race check, which knows only program order, warp barriers and block barriers.

A cell is one word. It has the time and the thread of the latest access, and two distances, each
from 0 for one thread, through a warp and a block, to 3 for the grid:

- the *spread* is how far apart the threads are that have used it since a barrier ordered them all;
- the *reach* is how far from its writer the last write is known. It is kept as 3 less that.

A read is a race if the spread passes the reach, and a write if there is any spread.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from accy.arithmetic import Lanes
from fakegpu.emulator.native.builder import Fields, Variable
from fakegpu.emulator.native.handlers import Handler
from fakegpu.emulator.native.state import (
    CHUNK,
    CHUNK_BITS,
    LOCATED,
    PAGE,
    PAGE_BITS,
    REGION,
    SPACES,
    Status,
)

_REACH, _LANE, _WARP, _BLOCK, _TIME = 2, 4, 9, 14, 36
MOST_BLOCKS = 1 << _TIME - _BLOCK
# Loops end before the time has passed this by enough to overflow.
MOST_TIME = 1 << 26
_WRITTEN = 3 << _REACH
# No access is ordered after this.
IN_FLIGHT = 2**63 - 1

# A `constant` read must follow no write, and a `lasting` one must also have none after it.
# Lanes of one store to `replicas` count as one where they have the same address.
Effect = Literal["read", "constant", "lasting", "write", "replicas"]


def located(h: Handler, which: Lanes, warp: Lanes) -> Any:
    """An instruction has up to two addresses."""
    return Fields(h.worker.located + (2 * warp + which) * LOCATED.itemsize, LOCATED)


def offset_of(h: Handler, found: Any, lane: Lanes) -> Lanes:
    return h.load(found.address("offsets") + 8 * lane, np.int64)


def written_by(h: Handler, thread: Lanes) -> Lanes:
    """The cell that a write by this thread of the block leaves now."""
    return h.worker.now << _TIME | h.worker.block << _BLOCK | thread << _LANE | _WRITTEN


def check(h: Handler, effect: Effect) -> None:
    """Check and record the access that has been located. Its numbers are which, and its bytes."""
    worker, (which, nbytes) = h.worker, h.numbers
    is_write = effect in ("write", "replicas")
    if effect == "replicas":
        h.tick()
    barrier, held = worker.block_time << _TIME, h.variable(h.constant(0, np.int64))

    def stop_if(is_race: Lanes) -> None:
        with h.when(is_race, is_rare=True):
            _release(h, held)
            h.stop(Status.RACE)

    with h.each_bit(worker.located_warps) as warp:
        found = located(h, which, warp)
        region: Any = Fields(found.region, REGION)
        shadow, shift, pages, chunks = region.shadow, region.shift, region.pages, region.chunks
        is_shared = region.space == SPACES["shared"]
        # Shared memory is the block's alone, so a barrier settles all that has happened to it.
        unused, widest = np.where(is_shared, barrier, 1), np.where(is_shared, 2, 3)
        first = written_by(h, warp << _WARP - _LANE) & ~_WRITTEN
        warp_barrier = h.load(worker.address("warp_times") + 8 * warp, np.int64) << _TIME
        length = np.maximum(nbytes >> shift, 1)
        with h.when(shadow != 0), h.each_bit(found.lanes) as lane:
            offset, own = offset_of(h, found, lane), first | lane << _LANE
            with h.when(pages != 0):
                _hold(h, held, region, pages, offset >> PAGE_BITS, saves=is_write)
            if is_write:
                with h.when(chunks != 0):
                    chunk: Any = Fields(chunks + (offset >> CHUNK_BITS) * CHUNK.itemsize, CHUNK)
                    stop_if(chunk.read >= worker.reusable_time)
                    chunk.written = worker.now
            with h.counting(length) as i:
                address = shadow + 8 * ((offset >> shift) + i)
                old: Lanes = h.load(address, np.int64)
                new = h.variable(own | (_WRITTEN if is_write else 3 * (effect == "lasting")))
                with h.when(old >= unused):
                    new.set(old)
                    with h.when(_needs_update(effect, old, own, widest)):
                        cell, is_race = _updated(effect, old, own, barrier, warp_barrier)
                        stop_if(is_race)
                        new.set(cell)
                h.store(address, new.get())
    _release(h, held)
    if effect == "replicas":
        h.tick()


def _needs_update(effect: Effect, old: Lanes, own: Lanes, widest: Lanes) -> Lanes:
    """Another read tells nothing new of a cell that is already read from as far as can be."""
    if effect == "replicas":
        return old >> _TIME != own >> _TIME
    return old != 0 if effect == "write" else old & 3 != widest


def _updated(
    effect: Effect, old: Lanes, own: Lanes, barrier: Lanes, warp_barrier: Lanes
) -> tuple[Lanes, Lanes]:
    """The cell after an access, and whether that is a race."""
    apart = (old ^ own) & (1 << _TIME) - 1
    distance = sum((apart >> at != 0).astype(np.int64) for at in (_LANE, _WARP, _BLOCK))
    spread, reach = np.maximum(old & 3, distance), 3 - (old >> _REACH & 3)
    ordered: Lanes = np.where(old < barrier, 2, (old < warp_barrier).astype(np.int64))
    reach = np.where(spread <= ordered, np.maximum(reach, ordered), reach)
    spread = np.where(spread <= ordered, 0, spread)
    if effect in ("write", "replicas"):
        return own | _WRITTEN, spread > 0
    is_race = spread > reach if effect == "read" else reach < 3
    return own | 3 - reach << _REACH | (3 if effect == "lasting" else spread), is_race


def _hold(
    h: Handler, held: Variable, region: Any, pages: Lanes, number: Lanes, *, saves: bool
) -> None:
    """Lock a page of global memory against other workers, and save it before its first write."""
    address = pages + number * PAGE.itemsize
    with h.when(address != held.get()):
        _release(h, held)
        page: Any = Fields(address, PAGE)
        with h.repeat() as loop:
            loop.leave_unless(h.atomic("xchg", address, h.constant(1, np.int32)) != 0)
            h.call(h.external("sched_yield"))
        held.set(address)
        if saves:
            with h.when(page.is_saved == 0):
                page.is_saved, start = 1, number << PAGE_BITS
                nbytes = np.minimum(region.nbytes - start, 1 << PAGE_BITS)
                h.call(h.external("memcpy"), region.saved_data + start, region.data + start, nbytes)
                with h.when(region.taint != 0):
                    taint = region.saved_taint + start, region.taint + start
                    h.call(h.external("memcpy"), *taint, nbytes)


def _release(h: Handler, held: Variable) -> None:
    with h.when((address := held.get()) != 0):
        h.do(f"store atomic i32 0, {h.pointer(address)} release, align 4")
