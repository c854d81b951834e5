"""Handlers for `mma` and `wgmma`, and the checks of what a `wgmma` uses while it is unfinished."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from accy.arithmetic import Lanes, add_products, block_size, factor
from accy.ir import WARP, Array, as_format
from accy.ir.targets import TensorCore
from fakegpu.emulator.execution.clusters import OFFSET_BITS
from fakegpu.emulator.instructions.floats import canonical
from fakegpu.emulator.instructions.fragments import Layout, element_dtype
from fakegpu.emulator.instructions.operations import Group, Matmul, SharedOperand
from fakegpu.emulator.instructions.wgmma import arranged, chunk_address
from fakegpu.emulator.native.accesses import ROW_BYTES, tainted_bits
from fakegpu.emulator.native.builder import Fields
from fakegpu.emulator.native.handlers import Handler, Warp
from fakegpu.emulator.native.state import (
    ALL_LANES,
    CHUNK,
    CHUNK_BITS,
    MOST_PENDING,
    REGION,
    SPACES,
    WGMMA_REGISTER,
    Status,
)

_REGISTER_BYTES = 4 * WARP
# LLVM takes long over a shuffle of more elements.
_MOST_SHUFFLED = 256


class _Factors(NamedTuple):
    """The addresses of a matrix as f64, and of its elements' exponents."""

    values: Lanes
    exponents: Lanes


def _permuted(h: Handler, source: Lanes, order: Array, size: int) -> Lanes:
    """The address of the elements of `size` bytes that `order` picks from `source`."""
    to = h.scratch(order.size * size)
    if order.size <= _MOST_SHUFFLED:
        elements = h.load(source, f"u{size}", int(order.max()) + 1)
        h.store(to, elements.shuffled(order.ravel().tolist()))
        return to
    table = h.table(order)
    with h.counting(order.size, 8) as first:
        for i in (first + step for step in range(8)):
            index = h.load(table + 4 * i, np.int32).astype(np.int64)
            h.store(to + i * size, h.load(source + index * size, f"u{size}"))
    return to


def _places(layout: Layout) -> Array:
    """Where each lane's elements lie, once its warp's registers are put end to end."""
    per_word = 32 // layout.bits
    register, within = np.divmod(np.arange(layout.cells.shape[1]), per_word)
    places: Array = (register * WARP + np.arange(WARP)[:, None]) * per_word + within
    return places


def _read_fragment(h: Handler, warp: Warp, layout: Layout, first: int) -> tuple[Lanes, Lanes]:
    """The matrix that the inputs from `first` on hold, by rows, and the taint of any of them."""
    held, taint = (
        h.scratch(layout.registers * _REGISTER_BYTES),
        h.variable(h.constant(0, np.uint32)),
    )
    with h.counting(layout.registers) as i:
        slot = h.slot(first + i)
        h.store(held + i * _REGISTER_BYTES, h.load(warp.frame + slot.values, np.uint32, WARP))
        taint.set(taint.get() | h.load(warp.frame + slot.taint, np.uint32))
    order = _places(layout).ravel()[np.unique(layout.cells, return_index=True)[1]]
    return _permuted(h, held, order, layout.bits // 8), taint.get()


def _write_fragment(h: Handler, warp: Warp, layout: Layout, matrix: Lanes, taint: Lanes) -> None:
    order = layout.cells.ravel()[np.argsort(_places(layout).ravel())]
    held = _permuted(h, matrix, order, layout.bits // 8)
    with h.counting(layout.registers) as i:
        slot = h.slot(len(h.signature.inputs) + i)
        h.store(warp.frame + slot.values, h.load(held + i * _REGISTER_BYTES, np.uint32, WARP))
        h.store(warp.frame + slot.taint, np.where(taint != 0, np.uint32(ALL_LANES), 0))


def _factors(
    h: Handler, matrix: Lanes, type: str, count: int, is_negated: bool = False
) -> _Factors:
    dtype, found = element_dtype(type), _Factors(h.scratch(8 * count), h.scratch(2 * count))
    with h.counting(count, WARP) as i:
        values, exponents = factor(h.load(matrix + i * dtype.itemsize, dtype, WARP))
        h.store(found.values + 8 * i, -values if is_negated else values)
        h.store(found.exponents + 2 * i, exponents)
    return found


def _multiply_add(
    h: Handler, a: _Factors, b: _Factors, c: Lanes, matmul: Matmul, core: TensorCore
) -> None:
    """As `arithmetic.multiply_add`, in place, for a part of a row at a time."""
    (_, m, n), k, dtype = matmul.c.shape, _depth(matmul), element_dtype(matmul.c.type)
    block = min(block_size(as_format(element_dtype(matmul.a.type)), core), k)
    width = math.gcd(n, WARP)
    h.worker.budget -= m * n * k // WARP
    with h.counting(n, width) as column, h.counting(m) as row:
        address = c + (row * n + column) * dtype.itemsize
        with h.counting(k, block) as start:
            left, right = row * k + start, start * n + column

            def pairs(x: Lanes, y: Lanes, dtype: type) -> list[tuple[Lanes, Lanes]]:
                size = np.dtype(dtype).itemsize
                x, y = x + size * left, y + size * right
                return [
                    (h.load(x + size * i, dtype), h.load(y + size * i * n, dtype, width))
                    for i in range(block)
                ]

            def aligned_sum(scale: Lanes) -> Lanes:
                terms = [np.trunc(x * y * scale) for x, y in pairs(a.values, b.values, np.float64)]
                # The terms are whole numbers, so any order gives the same sum.
                return sum(terms[2::2], terms[0]) + sum(terms[3::2], terms[1])

            sums = (x + y for x, y in pairs(a.exponents, b.exponents, np.int16))
            largest = functools.reduce(np.maximum, sums)
            total = add_products(h.load(address, dtype, width), largest, aligned_sum, core)
            h.store(address, canonical(total))


def _depth(matmul: Matmul) -> int:
    a = matmul.a
    return a.shape[2] if isinstance(a, Layout) else 2 * ROW_BYTES // element_dtype(a.type).itemsize


def mma(h: Handler, matmul: Matmul, core: TensorCore) -> None:
    assert isinstance(matmul.a, Layout)
    assert isinstance(matmul.b, Layout)
    with h.each_warp(has_slots=False) as warp:
        factors, first, taint = [], 0, h.constant(0, np.uint32)
        for layout in matmul.a, matmul.b:
            matrix, own = _read_fragment(h, warp, layout, first)
            factors.append(_factors(h, matrix, layout.type, math.prod(layout.shape)))
            first, taint = first + layout.registers, taint | own
        c, own = _read_fragment(h, warp, matmul.c, first)
        _multiply_add(h, factors[0], factors[1], c, matmul, core)
        _write_fragment(h, warp, matmul.c, c, taint | own)


def _uniform(h: Handler, first_warp: Lanes, i: int) -> Lanes:
    """An input that all threads of a warpgroup must agree on."""
    (_, bits, is_negated, _), slot = h.signature.inputs[i], h.slot(i)
    frames = [h.worker.frames + (first_warp + each) * h.worker.frame_bytes for each in range(4)]
    value: Lanes = h.load(frames[0] + slot.values, np.int32 if bits == 1 else np.uint64)
    for frame in frames:
        h.stop_if(h.load(frame + slot.taint, np.uint32) != 0, Status.UNINITIALIZED)
        if bits == 1:
            differs = h.load(frame + slot.values, np.int32) != value >> 31
        else:
            differs = (h.load(frame + slot.values, np.uint64, WARP) != value).is_any()
        h.stop_if(differs, Status.DIVERGENCE)
    return (value != 0) ^ is_negated if bits == 1 else value


def _read_shared(h: Handler, operand: SharedOperand, descriptor: Lanes, is_left: bool) -> Lanes:
    """The address of a copy of the matrix, by rows."""
    worker, count, size = h.worker, 2 * operand.rows, element_dtype(operand.type).itemsize
    addresses, chunks = h.scratch(4 * count), h.scratch(count * ROW_BYTES)
    with h.counting(count, 16) as first:
        numbers = first.astype(np.int32) + h.constant(range(16), np.int32)
        h.store(addresses + 4 * first, chunk_address(descriptor, numbers, operand.is_transposed))
    place, start = h.variable(worker.regions), h.load(addresses, np.int32)
    with h.repeat() as loop:
        region: Any = Fields(place.get(), REGION)
        # The variables in shared memory come first.
        h.stop_if(region.space != SPACES["shared"], Status.OUT_OF_BOUNDS)
        offset = start - (region.base & (1 << OFFSET_BITS) - 1)
        loop.leave_unless((offset < 0) | (offset >= region.nbytes))
        place.set(place.get() + REGION.itemsize)
    region = Fields(place.get(), REGION)
    with h.counting(count) as i:
        offset = h.load(addresses + 4 * i, np.int32) - (region.base & (1 << OFFSET_BITS) - 1)
        h.stop_if((offset < 0) | (offset > region.nbytes - ROW_BYTES), Status.OUT_OF_BOUNDS)
        taint = tainted_bits(h, region.taint + offset, region.clean, ROW_BYTES)
        h.stop_if(taint != 0, Status.UNINITIALIZED)
        chunk: Any = Fields(region.chunks + (offset >> CHUNK_BITS) * CHUNK.itemsize, CHUNK)
        h.stop_if(chunk.written >= worker.proxy_time, Status.RACE)
        chunk.read = worker.now
        h.store(chunks + i * ROW_BYTES, h.load(region.data + offset, np.uint8, ROW_BYTES))
    elements = np.arange(count * ROW_BYTES // size).reshape(count, -1)
    (order,) = arranged([elements], operand.rows, operand.is_transposed)
    return _permuted(h, chunks, order if is_left else order.T, size)


def wgmma(h: Handler, matmul: Matmul, core: TensorCore) -> None:
    """It computes at once. All of the block is here, in whole warpgroups."""
    a, b, k = matmul.a, matmul.b, _depth(matmul)
    assert isinstance(b, SharedOperand)
    at = a.registers if isinstance(a, Layout) else 1
    h.stop_if(h.worker.wgmma_fence <= h.worker.start_time, Status.RACE)
    h.worker.last_wgmma = h.worker.now
    with h.counting(h.worker.warp_count, 4) as first:
        matrix = _read_shared(h, b, _uniform(h, first, at), is_left=False)
        right = _factors(h, matrix, b.type, k * b.rows)
        adds = _uniform(h, first, len(h.signature.inputs) - 1)
        if isinstance(a, SharedOperand):
            whole = _read_shared(h, a, _uniform(h, first, 0), is_left=True)
        with h.each_warp((15 << first).astype(np.uint32), has_slots=False) as warp:
            if isinstance(a, Layout):
                matrix, taint = _read_fragment(h, warp, a, 0)
            else:
                matrix, taint = whole + (warp.number - first) * (16 * 2 * ROW_BYTES), 0
            left = _factors(h, matrix, a.type, 16 * k, matmul.is_negated)
            c, own = _read_fragment(h, warp, matmul.c, at + 1)
            with h.when(~adds):
                h.fill(c, 0, matmul.c.registers * _REGISTER_BYTES)
            _multiply_add(h, left, right, c, matmul, core)
            _write_fragment(h, warp, matmul.c, c, taint | np.where(adds, own, 0))


def wgmma_fence(h: Handler) -> None:
    h.worker.wgmma_fence = h.tick()


def proxy_fence(h: Handler) -> None:
    """It counts only if all of the block makes it together."""
    worker, lacking = (
        h.worker,
        h.variable(h.worker.active_warps ^ (h.worker.existing != 0).packed()),
    )
    with h.each_warp() as warp:
        lacking.set(lacking.get() | warp.lanes ^ warp.mask("existing"))
    with h.when(lacking.get() == 0):
        worker.proxy_fence = h.tick()
        worker.proxy_time = np.maximum(worker.proxy_time, worker.block_time)


def group_matmuls(h: Handler, group: Group) -> None:
    worker = h.worker

    def commit_time(number: Lanes) -> Lanes:
        return worker.address("commit_times") + 8 * (number & MOST_PENDING - 1)

    if group.pending is None:
        h.store(commit_time(worker.wgmma_groups), h.tick())
        worker.wgmma_groups += 1
        return
    with h.when(worker.wgmma_groups > group.pending):
        time = h.load(commit_time(worker.wgmma_groups - group.pending - 1), np.int64)
        worker.finished_time = np.maximum(worker.finished_time, time)
    # Another warpgroup learns of it only at a barrier.
    with h.when(worker.warp_count == 4):
        worker.reusable_time = worker.finished_time


def _register(h: Handler, number: Lanes) -> Any:
    return Fields(h.worker.wgmma_registers + number * WGMMA_REGISTER.itemsize, WGMMA_REGISTER)


def _require_before(h: Handler, time: Lanes, *events: Lanes) -> None:
    h.stop_if(functools.reduce(np.maximum, events) >= time, Status.RACE)


def start_wgmma(h: Handler, factor_count: int) -> None:
    """As `Warpgroups.multiply`. The numbers are the shape, the factors' registers and the sums'."""
    worker, shape = h.worker, h.numbers[0]
    for is_factor, numbers in (
        (True, range(factor_count)),
        (False, range(factor_count, len(h.numbers) - 1)),
    ):
        with h.counting(len(numbers)) as i:
            register = _register(h, h.number(1 + numbers.start + i))
            if is_factor:
                _require_before(h, worker.finished_time, register.accumulates)
                _require_before(h, worker.wgmma_fence, register.written)
                register.multiplies = worker.now
            else:
                reshaped = np.where(register.shape != shape, register.accumulates, 0)
                _require_before(h, worker.finished_time, register.multiplies)
                _require_before(h, worker.wgmma_fence, register.accessed, reshaped)
                register.accumulates, register.shape = worker.now, shape


def use_registers(h: Handler, read_count: int, is_move: bool) -> None:
    """As `Warpgroups.access` and `move`. The numbers are the registers read, and those written.

    An access by some threads counts as one by all, but a move must be made by all or by none.
    """
    worker, registers = h.worker, [_register(h, each) for each in h.numbers]
    reads, writes = registers[:read_count], registers[read_count:]
    moving, idle = h.variable(h.constant(0, np.uint32)), h.variable(h.constant(0, np.uint32))
    with h.each_warp((worker.existing != 0).packed()) as warp:
        moving.set(moving.get() | warp.lanes)
        idle.set(idle.get() | warp.lanes ^ warp.mask("existing"))
    with h.when(moving.get() == 0):
        h.leave(h.following)
    if not is_move:
        for register in reads:
            _require_before(h, worker.finished_time, register.accumulates)
            register.accessed = worker.now
        for register in writes:
            _require_before(h, worker.finished_time, register.accumulates, register.multiplies)
            register.accessed = register.written = worker.now
        return
    h.stop_if(idle.get() != 0, Status.DIVERGENCE)
    zero = h.constant(0, np.int64)
    moved = {
        name: functools.reduce(np.maximum, (getattr(each, name) for each in reads), zero)
        for name in WGMMA_REGISTER.names or ()
    }
    for register in writes:
        with h.when(moved["accumulates"] < worker.finished_time):
            _require_before(h, worker.finished_time, register.accumulates, register.multiplies)
        register.accumulates, register.shape = moved["accumulates"], moved["shape"]
        register.written = np.maximum(register.written, moved["written"])
        register.accessed = np.maximum(register.accessed, moved["accessed"])
