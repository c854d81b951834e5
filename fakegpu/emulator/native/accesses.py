"""Handlers for loads, stores and `cp.async`.

An access takes up to three records: `locate` checks its addresses, `shadow.check` looks for races,
and another moves the data. The first changes nothing, so it can be run again after a stop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP
from fakegpu.emulator.instructions.operands import FAR, extended, format_of
from fakegpu.emulator.instructions.operations import Group, Transfer
from fakegpu.emulator.native.builder import Fields
from fakegpu.emulator.native.handlers import Handler, Warp
from fakegpu.emulator.native.shadow import IN_FLIGHT, located, offset_of, written_by
from fakegpu.emulator.native.state import (
    ALL_LANES,
    CHUNK,
    CHUNK_BITS,
    COPY,
    LOGGED,
    REGION,
    SPACES,
    UNFINISHED,
    Status,
)
from fakegpu.emulator.parsing.syntax import Register

ROW_BYTES = 16
_IN_EACH_BYTE = 0x0101_0101_0101_0101


class Place(NamedTuple):
    """The numbers of `locate`.

    `which` of the instruction's addresses it is, `spaces` has a bit for each that it may be in,
    and only `lanes` of a warp give an address. `access` is the number that the log knows it by.
    """

    which: Lanes
    offset: Lanes
    window: Lanes
    spaces: Lanes
    lanes: Lanes
    is_write: Lanes
    access: Lanes


def locate(h: Handler, nbytes: int, is_scaled: bool, is_sized: bool) -> None:
    """The inputs are the base, an index if it `is_scaled`, and a copy's size if it `is_sized`."""
    worker, place = h.worker, Place(*h.numbers)
    h.stop_if(worker.log_end > worker.log_limit, Status.LOG_FULL)
    warps, latest = h.variable(h.constant(0, np.uint32)), h.variable(worker.regions)
    inputs = range(len(h.signature.inputs))
    with h.each_warp() as warp:
        lanes = warp.lanes & place.lanes.astype(np.uint32)
        h.stop_if(warp.taint(*inputs) & lanes != 0, Status.UNINITIALIZED)
        warps.set(warps.get() | (lanes != 0).astype(np.uint32) << warp.number.astype(np.uint32))
        bases = warp.read(0)
        bases += place.offset.astype(bases.dtype)
        is_bad = bases & nbytes - 1 != 0
        if is_scaled:
            is_bad |= ((index := warp.read(1)) >= FAR) | (index <= -FAR)
        if is_sized:
            size = warp.read(inputs[-1])
            size = np.where(size, 0, nbytes) if size.dtype == bool else size
            is_bad |= (size != 0) & (size != nbytes)
        h.stop_if(is_bad.packed() & lanes != 0, Status.OUT_OF_BOUNDS)
        if is_sized:
            lanes &= (size != 0).packed()
        found = located(h, place.which, warp.number)
        found.lanes, found.region, found.step = lanes, latest.get(), -1
        with h.when(lanes != 0):
            first = h.load(warp.address(0) + lanes.lowest_bit() * bases.itemsize, bases.dtype)
            first += place.offset.astype(bases.dtype)
            address = first.astype(np.int64) + place.window
            with h.when(~_holds(latest.get(), address), is_rare=True):
                latest.set(_region_at(h, address, place.is_write))
            found.region = latest.get()
            region: Any = Fields(latest.get(), REGION)
            # A region whose addresses have 32 bits is smaller than that.
            offsets = (bases - (region.base - place.window).astype(bases.dtype)).view(
                f"u{bases.itemsize}"
            )
            is_bad = offsets > (region.nbytes - nbytes).astype(offsets.dtype)
            is_refused = (region.space & place.spaces == 0) | (
                np.minimum(region.alignment, region.nbytes) < nbytes
            )
            h.stop_if((is_bad.packed() & lanes != 0) | is_refused, Status.OUT_OF_BOUNDS)
            found.offsets = offsets
            steps = h.constant(np.arange(WARP) * nbytes, bases.dtype)
            is_same, is_adjacent = (
                (x == first).packed() & lanes == ALL_LANES for x in (bases, bases - steps)
            )
            found.step = np.where(is_same, 0, np.where(is_adjacent, nbytes, -1))
            with h.when(region.stride != 0, is_rare=True):
                found.offsets += (warp.number * WARP + h.lane_ids()) * region.stride
                found.step = -1
            with h.when(region.space == SPACES["global"]):
                _check_global(h, place, found, region, nbytes)
    worker.located_warps = warps.get()


def _holds(region: Lanes, address: Lanes) -> Lanes:
    fields: Any = Fields(region, REGION)
    return (address - fields.base).view(np.uint64) < fields.nbytes.view(np.uint64)


def _region_at(h: Handler, address: Lanes, is_write: Lanes) -> Lanes:
    region = h.variable(h.worker.regions)
    end = h.worker.regions + h.worker.region_count * REGION.itemsize
    with h.repeat() as loop:
        with h.when(region.get() == end, is_rare=True):
            h.worker.unmapped, h.worker.is_write = address, is_write
            h.stop(Status.UNMAPPED)
        loop.leave_unless(~_holds(region.get(), address))
        region.set(region.get() + REGION.itemsize)
    return region.get()


def _check_global(h: Handler, place: Place, found: Any, region: Any, nbytes: int) -> None:
    worker = h.worker
    with h.when((place.is_write != 0) & (region.shadow == 0), is_rare=True):
        worker.unmapped = region.base
        h.stop(Status.UNSHADOWED)
    with h.when((covered := region.covered) != 0), h.each_bit(found.lanes) as lane:
        ones = h.constant(_IN_EACH_BYTE, np.uint64)
        outside = tainted_bits(h, covered + offset_of(h, found, lane), ones, nbytes)
        h.stop_if(outside != 0, Status.OUT_OF_BOUNDS)
    lanes, length = np.where(found.step < 0, found.lanes, 1), np.maximum(found.step * WARP, nbytes)
    with h.when(worker.log != 0), h.each_bit(lanes) as lane:
        start, last = offset_of(h, found, lane), Fields(worker.log_end - LOGGED.itemsize, LOGGED)
        is_same = (last.access == place.access) & (last.region == found.region)
        with h.when(~(is_same & (start >= last.start) & (start <= last.end))):
            new: Any = Fields(worker.log_end, LOGGED)
            new.access, new.region, new.start, new.end = place.access, found.region, start, start
            worker.log_end += LOGGED.itemsize
        last = Fields(worker.log_end - LOGGED.itemsize, LOGGED)
        last.end = np.maximum(last.end, start + length)


@contextmanager
def _each_access(h: Handler) -> Iterator[tuple[Warp, Any, Any]]:
    with h.each_warp(h.worker.located_warps) as warp:
        found = located(h, 0, warp.number)
        yield warp, found, Fields(found.region, REGION)


def _words(h: Handler, address: Lanes, nbytes: int) -> list[Lanes]:
    size = min(nbytes, 8)
    return [h.load(address + at, f"u{size}") for at in range(0, nbytes, size)]


def tainted_bits(h: Handler, address: Lanes, clean: Lanes, nbytes: int) -> Lanes:
    first, *rest = (x ^ clean.astype(x.dtype) for x in _words(h, address, nbytes))
    return (first | rest[0] if rest else first).astype(np.uint64)


def _tainted_lanes(h: Handler, found: Any, region: Any, nbytes: int) -> Lanes:
    lanes, taint, clean = h.variable(h.constant(0, np.uint32)), region.taint, region.clean
    with h.when(taint != 0), h.each_bit(found.lanes) as lane:
        bits = tainted_bits(h, taint + offset_of(h, found, lane), clean, nbytes)
        with h.when(bits != 0, is_rare=True):
            h.stop_if(bits & UNFINISHED * _IN_EACH_BYTE != 0, Status.RACE)
            lanes.set(lanes.get() | (1 << lane).astype(np.uint32))
    return lanes.get()


def _set_taint(h: Handler, address: Lanes, byte: Lanes, nbytes: int) -> None:
    h.store(address, h.cast(byte, np.uint8, nbytes))


def load(h: Handler, transfer: Transfer) -> None:
    dtype, results = format_of(transfer.type).dtype, h.signature.results
    count, nbytes = len(results), len(results) * dtype.itemsize
    with _each_access(h) as (warp, found, region):
        data, first, step = region.data, offset_of(h, found, 0), found.step
        # With no taint to look at, the data stands in for it and is masked off.
        has_taint = region.taint != 0
        taint, clean = np.where(has_taint, region.taint, data), region.clean
        seen = h.variable(h.constant(0, np.uint64))

        def put(i: int, value: Lanes, lane: Lanes = 0) -> None:
            address = warp.address(i) + lane * (results[i] // 8)
            h.store(address, extended(value, Register("", results[i])))

        def one_lane(lane: Lanes) -> None:
            offset = offset_of(h, found, lane)
            seen.set(seen.get() | tainted_bits(h, taint + offset, clean, nbytes))
            for i in range(count):
                put(i, h.load(data + offset + i * dtype.itemsize, dtype), lane)

        with h.when(step == 0):
            seen.set(tainted_bits(h, taint + first, clean, nbytes))
            for i in range(count):
                put(i, h.load(data + first + i * dtype.itemsize, dtype).spread(WARP))
        with h.when(step > 0):
            words = h.load(taint + first, np.uint32, WARP * nbytes // 4) != clean.astype(np.uint32)
            seen.set(words.is_any())
            values = h.load(data + first, dtype, WARP * count)
            for i in range(count):
                put(i, values.shuffled(range(i, WARP * count, count)))
        with h.when(step < 0):
            _each_lane(h, found.lanes, one_lane)
        lanes = h.variable(h.constant(0, np.uint32))
        with h.when(has_taint & (seen.get() != 0), is_rare=True):
            lanes.set(_tainted_lanes(h, found, region, nbytes))
        for i in range(count):
            warp.write_taint(i, lanes.get())


def _each_lane(h: Handler, lanes: Lanes, body: Callable[[Lanes], None]) -> None:
    with h.when(lanes == ALL_LANES), h.counting(WARP, 4) as first:
        for i in range(4):
            body(first + i)
    with h.when(lanes != ALL_LANES), h.each_bit(lanes) as lane:
        body(lane)


def store(h: Handler, transfer: Transfer) -> None:
    size, inputs = format_of(transfer.type).nbytes, h.signature.inputs
    count = len(inputs)
    with _each_access(h) as (warp, found, region):
        warp.require_initialized(*range(count))
        data, is_adjacent = region.data, found.step > 0

        def one_lane(lane: Lanes) -> None:
            to = data + offset_of(h, found, lane)
            for i, each in enumerate(inputs):
                value = h.load(warp.address(i) + lane * (each.bits // 8), f"u{size}")
                h.store(to + i * size, value)

        if count == 1:
            with h.when(is_adjacent):
                h.store(data + offset_of(h, found, 0), warp.read(0))
        with h.when(~is_adjacent | (count > 1)):
            _each_lane(h, found.lanes, one_lane)
        _mark_written(h, found, region, size * count)


def _mark_written(h: Handler, found: Any, region: Any, nbytes: int) -> None:
    taint, clean = region.taint, region.clean
    with h.when((taint != 0) & (found.step > 0)):
        _set_taint(h, taint + offset_of(h, found, 0), clean, WARP * nbytes)
    with h.when((taint != 0) & (found.step <= 0)), h.each_bit(found.lanes) as lane:
        _set_taint(h, taint + offset_of(h, found, lane), clean, nbytes)


def _halves(transfer: Transfer, count: int) -> list[list[int]]:
    """For each matrix, where each of its 16-bit elements comes from, in rows or in a register."""
    order = np.array(transfer.order[::2]) // 2
    if transfer.is_load:
        by_matrix = order.reshape(WARP, count, 2).swapaxes(0, 1).reshape(count, -1)
        halves: list[list[int]] = (by_matrix % (2 * WARP)).tolist()
        return halves
    return (order // (2 * count) * 2 + order % 2).reshape(count, -1).tolist()  # type: ignore[no-any-return]


def load_matrices(h: Handler, transfer: Transfer) -> None:
    count, rows = len(h.signature.results), h.scratch(WARP * ROW_BYTES)
    with _each_access(h) as (warp, found, region):
        taint = np.where(_tainted_lanes(h, found, region, ROW_BYTES) != 0, np.uint32(ALL_LANES), 0)
        data = region.data
        for lane in range(8 * count):
            row = h.load(data + offset_of(h, found, lane), np.uint8, ROW_BYTES)
            h.store(rows + lane * ROW_BYTES, row)
        for i, order in enumerate(_halves(transfer, count)):
            matrix = h.load(rows + i * 8 * ROW_BYTES, np.uint16, 2 * WARP)
            warp.write(i, matrix.shuffled(order).view(np.uint32), taint)


def store_matrices(h: Handler, transfer: Transfer) -> None:
    count, rows = len(h.signature.inputs), h.scratch(WARP * ROW_BYTES)
    with _each_access(h) as (warp, found, region):
        warp.require_initialized(*range(count))
        for i, order in enumerate(_halves(transfer, count)):
            h.store(rows + i * 8 * ROW_BYTES, warp.read(i).view(np.uint16).shuffled(order))
        data = region.data
        with h.each_bit(found.lanes) as lane:
            row = h.load(rows + lane * ROW_BYTES, np.uint8, ROW_BYTES)
            h.store(data + offset_of(h, found, lane), row)
        _mark_written(h, found, region, ROW_BYTES)


def _copy_at(h: Handler, number: Lanes) -> Any:
    return Fields(h.worker.copies + (number & h.worker.copy_mask) * COPY.itemsize, COPY)


def _set_cells(h: Handler, region: Any, offset: Lanes, nbytes: Lanes, cell: Lanes) -> None:
    with h.counting(nbytes >> region.shift) as i:
        h.store(region.shadow + 8 * ((offset >> region.shift) + i), h.cast(cell, np.int64))


def start_copy(h: Handler, nbytes: int) -> None:
    """The data moves at once, but any use of it is a race until the copy has been waited for."""
    worker = h.worker
    with _each_access(h) as (warp, found, region):
        origin = located(h, 1, warp.number)
        source: Any = Fields(origin.region, REGION)
        h.stop_if(_tainted_lanes(h, origin, source, nbytes) != 0, Status.UNINITIALIZED)
        with h.each_bit(found.lanes) as lane:
            offset, value = offset_of(h, found, lane), h.variable(h.constant(0, np.uint8, nbytes))
            with h.when(origin.lanes >> lane & 1 != 0):
                value.set(h.load(source.data + offset_of(h, origin, lane), np.uint8, nbytes))
            h.store(region.data + offset, value.get())
            _set_taint(h, region.taint + offset, UNFINISHED, nbytes)
            _set_cells(h, region, offset, nbytes, IN_FLIGHT)
            copy = _copy_at(h, worker.end_copy)
            copy.region, copy.offset, copy.nbytes = found.region, offset, nbytes
            copy.thread, copy.group = warp.number * WARP + lane, worker.copy_groups
            worker.end_copy += 1


def group_copies(h: Handler, group: Group) -> None:
    """All of the block is here, so its threads have the same groups."""
    worker = h.worker
    worker.copy_groups += int(group.commits)
    if group.pending is None:
        return
    with h.repeat() as loop:
        loop.leave_unless(worker.first_copy < worker.end_copy)
        copy = _copy_at(h, worker.first_copy)
        loop.leave_unless(copy.group < worker.copy_groups - group.pending)
        region: Any = Fields(copy.region, REGION)
        offset, nbytes, thread = copy.offset, copy.nbytes, copy.thread
        # The copy of a thread that has exited is never waited for.
        lanes = h.load(worker.address("active") + (thread >> 5 << 2), np.uint32)
        h.stop_if(lanes >> (thread & WARP - 1) & 1 == 0, Status.RACE)
        with h.counting(nbytes, 4) as i:
            _set_taint(h, region.taint + offset + i, 0, 4)
        _set_cells(h, region, offset, nbytes, written_by(h, thread))
        with h.when(region.chunks != 0):
            Fields(
                region.chunks + (offset >> CHUNK_BITS) * CHUNK.itemsize, CHUNK
            ).written = worker.now
        worker.first_copy += 1
