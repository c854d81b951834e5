"""Loads and stores.

An access goes to memory in the elements of the buffer that it hits, whatever its own type. So a
report counts the user's elements, and half a word can be uninitialised while the other half is not.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import AccyError, Array
from accy.sanitizer import Access, FenceScope, Memory
from fakegpu.emulator.errors import malformed, unmodelled
from fakegpu.emulator.execution.frames import Frame, Step, Supplied, by_byte
from fakegpu.emulator.execution.spaces import Piece
from fakegpu.emulator.instructions.forms import move_all
from fakegpu.emulator.instructions.operands import (
    BITS,
    BYTES,
    INTEGERS,
    Input,
    Modifiers,
    Operands,
    Row,
    extended,
    format_of,
)
from fakegpu.emulator.instructions.operations import Operation, Transfer
from fakegpu.emulator.parsing.syntax import Cell, Operand, Variable

SCOPES: dict[str, FenceScope] = {
    "cta": "block",
    "cluster": "cluster",
    "gpu": "device",
    "sys": "system",
}
_TYPES = (*BYTES, *BITS, *INTEGERS, "f32", "f64")
EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")
_HINTS = (
    [f"L1::{each}" for each in (*EVICTIONS, "no_allocate")],
    [f"L2::{each}" for each in EVICTIONS],
    [f"L2::{size}B" for size in (64, 128, 256)],
)
_NEAR_NULL = 1 << 36
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Order(NamedTuple):
    """The fences that an access's `.acquire` and `.release` stand for."""

    semantics: str | None
    scope: str

    def before(self, frame: Frame) -> None:
        if self.semantics in ("release", "acq_rel"):
            frame.context.batch.fence(frame.lanes, SCOPES[self.scope], acquire=False)

    def after(self, frame: Frame) -> None:
        if self.semantics in ("acquire", "acq_rel"):
            frame.context.batch.fence(frame.lanes, SCOPES[self.scope], release=False)

    def confine(
        self, who: Access, piece: Piece, memory: Memory, index: Lanes, *, is_update: bool
    ) -> None:
        is_block = self.scope == "cta" or (
            self.scope == "cluster" and who.batch.grid.cluster_size == 1
        )
        if is_block and piece.space == "global":
            memory.confine(who, index, is_update)


def each_piece(
    operands: Operands,
    address: Operand,
    space: str | None,
    access: Callable[[Frame, Access, Piece], None],
    nbytes: int,
) -> Step:
    """A step that makes `access` once for each region that its lanes point into.

    It is counted as moving `nbytes` a lane.
    """
    pointer, site = operands.pointer(address, space), operands.site

    def step(frame: Frame) -> None:
        who, addresses = frame.access(site), pointer.read(frame, site)
        if frame.context.counts and nbytes:
            frame.count(operands.instruction, space, addresses, nbytes)
        for piece in frame.context.spaces.pieces(who, space, addresses):
            try:
                if piece.at is None:
                    access(frame, who, piece)
                else:
                    part = frame.part(piece.at)
                    access(part, part.access(site), piece)
                    part.close()
            except AccyError:
                if piece.space == "global" and nbytes:
                    _refuse_null(who, space, addresses)
                raise

    return step


def _refuse_null(who: Access, space: str | None, addresses: Lanes) -> None:
    """Such an address has nothing to do with the nearest buffer, which a report would name."""
    if space in (None, "global") and (is_low := abs(addresses) < _NEAR_NULL).any():
        lane, address = who.first(is_low, addresses)
        detail = ", which is in no buffer: the pointer is null, or is for another state space."
        raise who.fault("out_of_bounds", lane, f"uses the address {address:#x}", detail) from None


def elements(who: Access, piece: Piece, size: int, count: int) -> tuple[Memory, Lanes, int]:
    """The view, index and number of the elements that `count` values of `size` bytes cover."""
    unit = min(size, piece.region.itemsize or size)
    memory, total = piece.region.memory.view(_UNSIGNED[unit]), count * size // unit
    return memory, memory.index_of(who, piece.offsets, total), total


def gather(
    frame: Frame, site: Hashable, space: str | None, addresses: Lanes, nbytes: int
) -> tuple[Array, Array | None]:
    """`nbytes` aligned bytes for each lane, and their taint, both of shape (lanes, nbytes)."""
    data, taint = np.empty((len(frame.lanes), nbytes), np.uint8), None
    who, size = frame.access(site), min(nbytes, 8)
    for piece in frame.context.spaces.pieces(who, space, np.broadcast_to(addresses, len(data))):
        at, reader = piece.rows, piece.part_of(who)
        memory, index, total = elements(reader, piece, size, nbytes // size)
        values, found = memory.load(reader, index, total)
        data[at] = np.ascontiguousarray(values.T).view(np.uint8)
        if found is not None:
            taint = np.zeros(data.shape, np.int64) if taint is None else taint
            taint[at] = found.T.repeat(memory.dtype.itemsize, axis=1)
    return data, taint


def scatter(
    frame: Frame,
    site: Hashable,
    space: str | None,
    addresses: Lanes,
    data: Array,
    taint: Array | None,
) -> None:
    """The reverse of `gather`."""
    who, nbytes = frame.access(site), data.shape[1]
    size = min(nbytes, 8)
    for piece in frame.context.spaces.pieces(who, space, np.broadcast_to(addresses, len(data))):
        at, writer = piece.rows, piece.part_of(who)
        require_writable(writer, piece)
        memory, index, total = elements(writer, piece, size, nbytes // size)
        own = None if taint is None else taint[at].reshape(len(index), total, -1).max(axis=2).T
        memory.store(writer, index, np.ascontiguousarray(data[at]).view(memory.dtype).T, own, total)


def require_writable(who: Access, piece: Piece) -> None:
    if piece.space in ("const", "param"):
        raise who.fault("out_of_bounds", who.lanes[0], f"writes to .{piece.space} memory")


def take_hints(modifiers: Modifiers, operands: Operands) -> None:
    """Caches are not modelled, so hints about them are checked and have no effect."""
    for choices in _HINTS:
        modifiers.take(*choices)
    if modifiers.flag("L2::cache_hint") and operands.all:
        operands.source(operands.all[-1], "b64")
        operands.all = operands.all[:-1]


def _shape(modifiers: Modifiers) -> tuple[str, int]:
    type, count = modifiers.need(*_TYPES), modifiers.vector_length()
    if count * format_of(type).nbytes > 16:
        raise unmodelled(f"{modifiers.opcode}, which moves more than 16 bytes")
    return type, count


def _order(modifiers: Modifiers, one_way: str) -> Order | None:
    """None for a weak access. A volatile one is a relaxed one, and so is one to `.mmio`."""
    semantics = modifiers.take("weak", "volatile", "relaxed", one_way)
    if semantics == "relaxed":
        modifiers.take("mmio")
    if semantics in (None, "weak"):
        return None
    return Order(semantics, "sys" if semantics == "volatile" else modifiers.need(*SCOPES))


def _load(modifiers: Modifiers, operands: Operands) -> Step:
    space = modifiers.space("global", "shared", "shared::cluster", "local", "const", "param")
    take_hints(modifiers, operands)
    (type, count), order = _shape(modifiers), _order(modifiers, "acquire")
    if not order:
        modifiers.take("ca", "cg", "cs", "lu", "cv")
    is_noncoherent = not order and space == "global" and modifiers.flag("nc")
    to, address = operands.exactly(2)
    results = [operands.destination(x, type, may_be_wider=True) for x in operands.vector(to, count)]
    dtype = format_of(type).dtype
    if isinstance(address, Cell) and count == 1:
        return move_all(operands, [operands.source(address, type)], results)
    if space == "param" and isinstance(operands.address(address).base, Variable):
        return move_all(operands, _parameters(operands, address, type, count), results)
    provenance, idioms = operands.around.provenance, operands.around.idioms
    is_guess = id(operands.instruction) in idioms.guesses
    is_shuffled = id(operands.instruction) in idioms.shuffled
    is_unsynchronized = idioms.never_polls and order is not None and order.semantics == "volatile"
    if is_guess:
        order = Order("relaxed", "sys")
    if not order:
        provenance.plain_loads.add(id(operands.instruction))
        operands.operation = Operation(Transfer(True, type, is_noncoherent), (), results)

    def weak(frame: Frame, who: Access, piece: Piece) -> None:
        memory, index, total = elements(who, piece, dtype.itemsize, count)
        who = who._replace(precedes_warp=True) if is_shuffled else who
        values, taint = memory.load(who, index, total if total > 1 else 0)
        if is_noncoherent:
            memory.require_constant(who, index, total)
        if frame.context.is_traced:
            provenance.loaded(frame, operands, memory.hashes(who, index, total))
        if total == 1:
            frame.write(results[0], extended(values.view(dtype), results[0]), taint)
            return
        if total > count:
            values = np.ascontiguousarray(values.T).view(dtype).T
        values = values[:, 0] if not index.ndim and values.shape[1] == 1 else values
        for i, result in enumerate(results):
            own = None if taint is None else np.split(taint, count)[i]
            if own is not None and len(own) > 1:
                own = own.repeat(memory.dtype.itemsize, axis=0)
                own = np.pad(own, ((0, result.bits // 8 - len(own)), (0, 0)), mode="edge")
            frame.write(result, extended(values[i].view(dtype), result), own)

    def strong(frame: Frame, who: Access, piece: Piece) -> None:
        assert order
        memory = piece.region.memory.view(_UNSIGNED[dtype.itemsize])
        index = memory.index_of(who, piece.offsets, count)
        if is_guess:
            what = f"a plain read of {memory.name} at {who.site} is the first guess of a CAS loop"
            who.batch.grid.checker.benign[what] = None
        for i, result in enumerate(results):
            value, taint = memory.atomic_load(who, index + i)
            order.confine(who, piece, memory, index + i, is_update=False)
            if is_unsynchronized and piece.space == "shared":
                taint = memory.volatile().load(who, index + i)[1]
            frame.write(result, extended(value.view(dtype), result), taint)
        order.after(frame)

    return each_piece(operands, address, space, strong if order else weak, count * dtype.itemsize)


def _parameters(operands: Operands, address: Operand, type: str, count: int) -> list[Input]:
    base, offset = operands.address(address)
    dtype = format_of(type).dtype
    if not isinstance(base, Variable) or base.space != "param":
        raise malformed(f"{operands.opcode} takes a parameter")
    if not 0 <= offset <= base.nbytes - count * dtype.itemsize or offset % dtype.itemsize:
        raise malformed(f"{operands.opcode} does not fit {base.name} at byte {offset}")
    operands.variables.append(base)

    def at(start: int) -> Supplied:
        return Supplied(lambda context: np.frombuffer(context.arguments[base], dtype, 1, start)[0])

    return [Input(at(offset + i * dtype.itemsize), dtype) for i in range(count)]


def _store(modifiers: Modifiers, operands: Operands) -> Step:
    space = modifiers.space("global", "shared", "shared::cluster", "local", "param")
    take_hints(modifiers, operands)
    (type, count), order = _shape(modifiers), _order(modifiers, "release")
    if not order:
        modifiers.take("wb", "cg", "cs", "wt")
    address, source = operands.exactly(2)
    inputs = [operands.source(x, type, may_be_wider=True) for x in operands.vector(source, count)]
    size = format_of(type).nbytes
    if space == "param":
        if not isinstance(address, Cell) or count > 1:
            raise malformed(f"{operands.opcode} must write a function's parameter or result")
        return move_all(operands, inputs, [operands.destination(address, type)])
    provenance, idioms = operands.around.provenance, operands.around.idioms
    is_padding = id(operands.instruction) in idioms.padding
    is_update = id(operands.instruction) in idioms.split_updates
    if not order:
        operands.operation = Operation(Transfer(False, type), inputs)

    def weak(frame: Frame, who: Access, piece: Piece) -> None:
        require_writable(who, piece)
        memory, index, total = elements(who, piece, size, count)
        values = [each.read(frame).view(_UNSIGNED[size]) for each in inputs]
        taint = _stored_taint(frame, inputs, size, total)
        if total == 1 and not frame.context.is_traced:
            own = None if taint is None else taint[0]
            memory.store(who, index, values[0], own, may_be_padding=is_padding)
            return
        by_lane = np.empty((len(frame.lanes), count), _UNSIGNED[size])
        for i, value in enumerate(values):
            by_lane[:, i] = value
        by_element = by_lane.view(memory.dtype).T
        hashes = None
        if frame.context.is_traced:
            hashes = provenance.stored(frame, operands, [x.key for x in inputs], by_element)
        memory.store(who, index, by_element, taint, total, may_be_padding=is_padding, hashes=hashes)

    def strong(frame: Frame, who: Access, piece: Piece) -> None:
        assert order
        require_writable(who, piece)
        memory = piece.region.memory.view(_UNSIGNED[size])
        index = memory.index_of(who, piece.offsets, count)
        order.before(frame)
        for i, each in enumerate(inputs):
            value = each.read(frame).view(memory.dtype)
            write_only(
                who, memory.atomic, "exchange", index + i, value, None, frame.taint_of(each.key)
            )
            order.confine(who, piece, memory, index + i, is_update=True)
            if is_update or (idioms.never_polls and piece.space == "shared"):
                memory.volatile().note_volatile_store(who, index + i, is_update)

    return each_piece(operands, address, space, strong if order else weak, count * size)


def write_only(who: Access, atomic: Callable[..., object], *arguments: object) -> None:
    """An atomic that does not count as a read, so no later fence acquires through it."""
    seen = who.batch.seen[who.lanes]
    atomic(who, *arguments)
    who.batch.seen[who.lanes] = seen


def _stored_taint(frame: Frame, inputs: Sequence[Input], size: int, total: int) -> Array | None:
    """The taint of the `total` elements that the low `size` bytes of each input make up."""
    if not frame.taint or not any(each.key in frame.taint for each in inputs):
        return None
    lanes = len(frame.lanes)
    taint = [frame.taint.get(each.key) for each in inputs]
    stored = [by_byte(None if each is None else each[:size], size, lanes) for each in taint]
    merged: Array = np.concatenate(stored).reshape(total, -1, lanes).max(axis=1)
    return merged


ROWS: dict[str, Row] = {"ld": _load, "ldu": _load, "st": _store}
