"""Handlers for loads, stores and `cp.async`.

An access takes up to three records: `locate` checks its addresses, `shadow.check` looks for races,
and another moves the data. The first changes nothing, so it can be run again after a stop.
"""

from __future__ import annotations

from collections.abc import Iterator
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


class Place(NamedTuple):
    """The numbers of `locate`.

    `which` of the instruction's addresses it is, `spaces` has a bit for each that it may be in,
    and only `lanes` of a warp give an address. `access` is the number that the log knows it by.
    """

    which: int
    offset: int
    window: int
    spaces: int
    nbytes: int
    lanes: int
    is_write: int
    access: int


def locate(h: Handler, is_scaled: bool, is_sized: bool) -> None:
    """The inputs are the base, an index if it `is_scaled`, and what a copy reads if it `is_sized`."""
    worker, place = h.worker, Place(*h.numbers)
    numbers: Any = place
    h.stop_if(worker.log_end > worker.log_limit, Status.LOG_FULL)
    warps, latest = h.variable(h.constant(0, np.uint32)), h.variable(worker.regions)
    with h.each_warp() as warp:
        lanes = warp.lanes & numbers.lanes.astype(np.uint32)
        inputs = range(len(h.signature.inputs))
        h.stop_if(warp.taint(*inputs) & lanes != 0, Status.UNINITIALIZED)
        base = warp.read(0)
        addresses = (base + numbers.offset.astype(base.dtype)).astype(np.int64) + place.window
        is_bad = addresses & place.nbytes - 1 != 0
        if is_scaled:
            is_bad |= ((index := warp.read(1)) >= FAR) | (index <= -FAR)
        with h.when(lanes != 0):
            warps.set(warps.get() | (1 << warp.number).astype(np.uint32))
        if is_sized:
            size = warp.read(inputs[-1])
            size = np.where(size, 0, place.nbytes) if size.dtype == bool else size.astype(np.int64)
            is_bad |= (size != 0) & (size != place.nbytes)
        h.stop_if(is_bad.packed() & lanes != 0, Status.OUT_OF_BOUNDS)
        if is_sized:
            lanes &= (size != 0).packed()
        found = located(h, place.which, warp.number)
        found.lanes, found.region, found.offsets = lanes.astype(np.int64), latest.get(), addresses
        with h.when(lanes != 0):
            first = offset_of(h, found, lanes.lowest_bit())
            with h.when(~_holds(latest.get(), first)):
                latest.set(_region_at(h, first))
            found.region = latest.get()
            region: Any = Fields(latest.get(), REGION)
            offsets = addresses - region.base
            is_bad = (offsets < 0) | (offsets > region.nbytes - place.nbytes)
            is_refused = (region.space & place.spaces == 0) | (region.alignment < place.nbytes)
            h.stop_if((is_bad.packed() & lanes != 0) | is_refused, Status.OUT_OF_BOUNDS)
            found.offsets = offsets
            with h.when(region.stride != 0):
                found.offsets += (warp.number * WARP + h.lane_ids()) * region.stride
            with h.when(region.space == SPACES["global"]):
                _check_global(h, place, found, region)
    worker.located_warps = warps.get()


def _holds(region: Lanes, address: Lanes) -> Lanes:
    fields: Any = Fields(region, REGION)
    return (address - fields.base).view(np.uint64) < fields.nbytes.view(np.uint64)


def _region_at(h: Handler, address: Lanes) -> Lanes:
    region = h.variable(h.worker.regions)
    end = h.worker.regions + h.worker.region_count * REGION.itemsize
    with h.repeat() as loop:
        with h.when(region.get() == end, is_rare=True):
            h.worker.unmapped = address
            h.stop(Status.UNMAPPED)
        loop.leave_unless(~_holds(region.get(), address))
        region.set(region.get() + REGION.itemsize)
    return region.get()


def _check_global(h: Handler, place: Any, found: Any, region: Any) -> None:
    worker = h.worker
    with h.when((place.is_write != 0) & (region.shadow == 0), is_rare=True):
        worker.unmapped = region.base
        h.stop(Status.UNSHADOWED)
    with h.when((covered := region.covered) != 0), h.each_bit(found.lanes) as lane:
        start = covered + offset_of(h, found, lane)
        with h.counting(place.nbytes) as i:
            h.stop_if(h.load(start + i, np.uint8) == 0, Status.OUT_OF_BOUNDS)
    with h.when(worker.log != 0), h.each_bit(found.lanes) as lane:
        start, last = offset_of(h, found, lane), Fields(worker.log_end - LOGGED.itemsize, LOGGED)
        is_same = (last.access == place.access) & (last.region == found.region)
        with h.when(~(is_same & (start >= last.start) & (start <= last.end))):
            new: Any = Fields(worker.log_end, LOGGED)
            new.access, new.region, new.start, new.end = place.access, found.region, start, start
            worker.log_end += LOGGED.itemsize
        last = Fields(worker.log_end - LOGGED.itemsize, LOGGED)
        last.end = np.maximum(last.end, start + place.nbytes)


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
            h.stop_if(bits & int.from_bytes(bytes([UNFINISHED] * 8)) != 0, Status.RACE)
            lanes.set(lanes.get() | (1 << lane).astype(np.uint32))
    return lanes.get()


def _set_taint(h: Handler, address: Lanes, byte: Lanes, nbytes: int) -> None:
    h.store(address, h.cast(byte, np.uint8, nbytes))


def load(h: Handler, transfer: Transfer) -> None:
    dtype, results = format_of(transfer.type).dtype, h.signature.results
    with _each_access(h) as (warp, found, region):
        taint, data = _tainted_lanes(h, found, region, len(results) * dtype.itemsize), region.data
        with h.each_bit(found.lanes) as lane:
            source = data + offset_of(h, found, lane)
            for i, bits in enumerate(results):
                value = extended(h.load(source + i * dtype.itemsize, dtype), Register("", bits))
                h.store(warp.address(i) + lane * (bits // 8), value)
        for i in range(len(results)):
            warp.write_taint(i, taint)


def store(h: Handler, transfer: Transfer) -> None:
    size, inputs = format_of(transfer.type).nbytes, h.signature.inputs
    with _each_access(h) as (warp, found, region):
        warp.require_initialized(*range(len(inputs)))
        data = region.data
        with h.each_bit(found.lanes) as lane:
            to = data + offset_of(h, found, lane)
            for i, each in enumerate(inputs):
                value = h.load(warp.address(i) + lane * (each.bits // 8), f"u{size}")
                h.store(to + i * size, value)
        _mark_written(h, found, region, size * len(inputs))


def _mark_written(h: Handler, found: Any, region: Any, nbytes: int) -> None:
    taint, clean = region.taint, region.clean
    with h.when(taint != 0), h.each_bit(found.lanes) as lane:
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
            Fields(region.chunks + (offset >> CHUNK_BITS) * CHUNK.itemsize, CHUNK).written = worker.now
        worker.first_copy += 1
