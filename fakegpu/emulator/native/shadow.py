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
from accy.ir import WARP
from accy.sanitizer import UNINITIALIZED
from fakegpu.emulator.native.builder import Fields, Variable
from fakegpu.emulator.native.handlers import Handler
from fakegpu.emulator.native.state import (
    BLANK,
    CHUNK,
    CHUNK_BITS,
    LOCATED,
    PAGE,
    PAGE_BITS,
    READ,
    REGION,
    SAVED,
    SPACES,
    TIME_BITS,
    UNUSED,
    Status,
)

_REACH, _LANE, _WARP, _BLOCK, _TIME = 2, 4, 9, 14, 63 - TIME_BITS
MOST_BLOCKS = 1 << _TIME - _BLOCK
_VECTOR = 16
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
        fresh = _WRITTEN if is_write else 3 * (effect == "lasting")

        def reach(offset: Lanes, nbytes: Lanes) -> None:
            with h.when(pages != 0):
                _hold(h, held, region, offset >> PAGE_BITS, is_write=is_write)
            with h.when((chunks != 0) & is_write), h.counting(nbytes, 1 << CHUNK_BITS) as i:
                at = chunks + (offset + i >> CHUNK_BITS) * CHUNK.itemsize
                stop_if((chunk := Fields(at, CHUNK)).read >= worker.reusable_time)
                chunk.written = worker.now

        def update(address: Lanes, own: Lanes) -> None:
            """One cell, or a vector of them."""
            old: Lanes = h.load(address, np.int64, own.lanes)
            is_used, new = old >= unused, h.variable(own | fresh)
            with h.when(is_used.is_any()):
                changes = is_used & _needs_update(effect, old, own, widest)
                new.set(np.where(is_used, old, new.get()))
                with h.when(changes.is_any()):
                    cell, is_race = _updated(effect, old, own, barrier, warp_barrier)
                    stop_if((is_race & changes).is_any())
                    new.set(np.where(changes, cell, new.get()))
            h.store(address, new.get())

        start = offset_of(h, found, 0)
        is_in_page = start ^ start + WARP * nbytes - 1 < 1 << PAGE_BITS
        is_run = (found.step >> shift > 0) & is_in_page & (start & (1 << CHUNK_BITS) - 1 == 0)
        with h.when((shadow != 0) & is_run):
            reach(start, WARP * nbytes)
            with h.counting(WARP * length, _VECTOR) as i:
                lanes = i + h.constant(range(_VECTOR), np.int64) >> length.lowest_bit()
                update(shadow + 8 * ((start >> shift) + i), first | lanes << _LANE)
        with h.when((shadow != 0) & ~is_run), h.each_bit(found.lanes) as lane:
            reach(offset := offset_of(h, found, lane), 1)
            with h.counting(length) as i:
                update(shadow + 8 * ((offset >> shift) + i), first | lane << _LANE)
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


def _hold(h: Handler, held: Variable, region: Any, number: Lanes, *, is_write: bool) -> None:
    """Lock a page of global memory against other workers, and make it ready for the access."""
    address = region.pages + number * PAGE.itemsize
    with h.when(address != held.get()):
        _release(h, held)
        with h.repeat() as loop:
            loop.leave_unless(h.atomic("xchg", address, h.constant(1, np.int32)) != 0)
            h.call(h.external("sched_yield"))
        held.set(address)
        page, start = Fields(address, PAGE), number << PAGE_BITS
        nbytes = np.minimum(region.nbytes - start, 1 << PAGE_BITS)
        with h.when(page.state == UNUSED, is_rare=True):
            page.state = READ
            h.fill(
                region.shadow + 8 * (start >> region.shift), 0, 8 * (nbytes - 1 >> region.shift) + 8
            )
        with h.when((page.state == READ) & is_write, is_rare=True):
            page.state = _save(h, region, start, nbytes)


def _save(h: Handler, region: Any, start: Lanes, nbytes: Lanes) -> Lanes:
    state, data, taint = (
        h.variable(h.constant(SAVED, np.int32)),
        region.data + start,
        region.taint + start,
    )

    def is_filled(address: Lanes, byte: Lanes) -> Lanes:
        # A write comes first, or the system would map a page of zeros only to replace it.
        first = h.atomic("or", address, h.constant(0, np.uint8))
        rest = h.call(h.external("memcmp"), address, address + 1, nbytes - 1).astype(np.int32)
        return (first == byte) & (rest == 0)

    with h.when(region.taint != 0):
        blank = region.clean.astype(np.uint8) ^ UNINITIALIZED
        with h.when(is_filled(taint, blank) & is_filled(data, 0)):
            state.set(BLANK)
        with h.when(state.get() == SAVED):
            h.call(h.external("memcpy"), region.saved_taint + start, taint, nbytes)
    with h.when(state.get() == SAVED):
        h.call(h.external("memcpy"), region.saved_data + start, data, nbytes)
    return state.get()


def _release(h: Handler, held: Variable) -> None:
    with h.when((address := held.get()) != 0):
        h.do(f"store atomic i32 0, {h.pointer(address)} release, align 4")
