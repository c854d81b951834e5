"""Buffers: declaring them, and loads, stores and copies.

A buffer's value is its 64-bit address in its own state space. The assembler drops the high half
where a space does not need it, and until then no index can wrap back into range.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from accy.backends.ptx.scalars import as_integer, as_predicate
from accy.backends.ptx.symbols import global_identifier, identifier
from accy.backends.ptx.writer import (
    Lane,
    Lanes,
    Row,
    Writer,
    bank,
    braces,
    memory_type,
    parts,
    value_type,
)
from accy.ir import BufferType, Format, Op, Var, i1, u8

_SPACES = {"global": "global", "shared": "shared", "scratch": "local"}
_WIDEST_ACCESS = 16
_LARGEST_OFFSET = 2**30


class Address(NamedTuple):
    register: str
    offset: int = 0

    def __str__(self) -> str:
        return f"[{self.register}+{self.offset}]" if self.offset else f"[{self.register}]"

    def plus(self, nbytes: int) -> Address:
        return Address(self.register, self.offset + nbytes)


class _Piece(NamedTuple):
    """The lanes that one instruction moves."""

    lanes: slice
    address: Address
    guard: str | None


def space(buffer: Var) -> str:
    assert isinstance(buffer.type, BufferType)
    return _SPACES[buffer.type.space]


def addresses(out: Writer, buffer: Var, index: Var) -> list[Address]:
    """Where each lane of `index` points."""
    base, size = out.scalar(buffer), buffer.format.nbytes
    if not index.shape and 0 <= out.integers.get(index, -1) * size < _LARGEST_OFFSET:
        return [Address(base, out.integers[index] * size)]
    opcode = f"mad.{'lo' if index.format.bits == 64 else 'wide'}.{value_type(index.format)}"
    return [Address(out.compute("b64", opcode, i, size, base)) for i in out.lanes(index)]


def _array(format: Format, align: int, symbol: str, size: object) -> str:
    return f".align {align} .b{8 * format.nbytes} {symbol}[{size}]"


def _static(out: Writer, op: Op) -> Lanes:
    where, attrs = space(op.result), op.attrs
    symbol = identifier(attrs["name"], f"{where}{len(out.declarations)}")
    array = _array(attrs["format"], attrs["align"], symbol, attrs["size"])
    out.declarations.append(f".{where} {array};")
    return [out.compute("b64", "mov.u64", symbol)]


def _dynamic_shared(out: Writer, op: Op) -> Lanes:
    declarations = out.module.declarations
    symbol = identifier(op.attrs["name"], f"dynamic{len(declarations)}")
    declarations.append(f".extern .shared {_array(op.result.format, 16, symbol, '')};")
    start = out.compute("b64", "mov.u64", symbol)
    offset = op.attrs["offset"]
    return [out.compute("b64", "add.u64", start, offset) if offset else start]


def _global(out: Writer, op: Op) -> Lanes:
    format, value = op.result.format, op.attrs["value"]
    symbol = global_identifier(out.entry, op.attrs["name"])
    array = _array(format, op.attrs["align"], symbol, value.type.size)
    if any(value.data):
        bits = value.array.view(format.unsigned.dtype).ravel().tolist()
        array += f" = {braces([hex(each) for each in bits])}"
    out.module.declarations.append(f".visible .global {array};")
    return [out.compute("b64", "mov.u64", symbol)]


def _pieces(out: Writer, op: Op, lanes: int, mask: Var | None) -> list[_Piece]:
    buffer, index = op.operands[:2]
    size = buffer.format.nbytes
    starts = addresses(out, buffer, index)
    guards: Sequence[str | None] = [None] if mask is None else out.lanes(mask)
    if not index.shape:
        starts = [starts[0].plus(i * size) for i in range(lanes)]
    if has_one_guard := len(set(guards)) == 1:
        guards = [guards[0]] * lanes
    step = min(lanes, _WIDEST_ACCESS // size) if op.attrs["aligned"] and has_one_guard else 1
    return [_Piece(slice(i, i + step), starts[i], guards[i]) for i in range(0, lanes, step)]


class _Move(NamedTuple):
    """How adjacent elements travel: the instruction's type, and the registers that it takes."""

    type: str
    bank: str
    registers: int


def _move(format: Format, count: int) -> _Move:
    nbytes = count * format.nbytes
    if count == 1:
        return _Move(memory_type(format), bank(format), 1)
    if nbytes <= 4:
        return _Move(f"b{8 * nbytes}", "b32", 1)
    registers = nbytes // max(4, format.nbytes)
    element = memory_type(format) if format.bits >= 32 else "b32"
    return _Move(f"v{registers}.{element}", f"b{max(32, format.bits)}", registers)


def _registers(out: Writer, lanes: Lanes, format: Format) -> list[str]:
    return out.unpack(lanes, format) if len(lanes) == 1 else out.pack(lanes, format)


def _operand(registers: Sequence[str]) -> str:
    return registers[0] if len(registers) == 1 else braces(registers)


def _as_stored(out: Writer, var: Var) -> Lanes:
    """An `i1` is a byte in memory."""
    return [as_integer(out, x) for x in out.lanes(var)] if var.format is i1 else out.values[var]


def _load(out: Writer, op: Op) -> Lanes:
    buffer, _, *guard = op.operands
    mask, other = guard or (None, None)
    format = u8 if buffer.format is i1 else buffer.format
    fallback = None if other is None else _as_stored(out, other)
    lanes: list[Lane] = []
    for piece in _pieces(out, op, op.result.size, mask):
        count = piece.lanes.stop - piece.lanes.start
        move = _move(format, count)
        if fallback is None:
            registers = [out.new(move.bank) for _ in range(move.registers)]
        else:
            defaults = _registers(out, fallback[piece.lanes], format)
            registers = [out.copy(move.bank, default) for default in defaults]
        opcode = f"ld.{space(buffer)}.{move.type}"
        out.emit(opcode, _operand(registers), piece.address, guard=piece.guard)
        lanes += registers if count == 1 else parts(registers, format)[:count]
    return [as_predicate(out, x) for x in out.unpack(lanes, u8)] if buffer.format is i1 else lanes


def _store(out: Writer, op: Op) -> None:
    buffer, _, value, *mask = op.operands
    format = u8 if buffer.format is i1 else buffer.format
    lanes = _as_stored(out, value)
    for piece in _pieces(out, op, len(lanes), mask[0] if mask else None):
        stored = lanes[piece.lanes]
        opcode = f"st.{space(buffer)}.{_move(format, len(stored)).type}"
        operand = _operand(_registers(out, stored, format))
        out.emit(opcode, piece.address, operand, guard=piece.guard)


def _load_matrix(out: Writer, op: Op) -> Lanes:
    (start,), words = addresses(out, *op.operands), [out.new("b32") for _ in range(4)]
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * op.attrs['turned']}.shared.b16"
    out.emit(opcode, braces(words), start)
    return parts(words, op.result.format)


def _copy_async(out: Writer, op: Op) -> None:
    to, to_index, source, index, mask = op.operands
    nbytes = op.attrs["count"] * to.format.nbytes
    (destination,), (origin,) = addresses(out, to, to_index), addresses(out, source, index)
    guard = None if out.integers.get(mask) else out.scalar(mask)
    if not out.target.has_async_copy:
        move = _move(u8, nbytes)
        words = _operand([out.copy("b32", 0) for _ in range(move.registers)])
        out.emit(f"ld.global.{move.type}", words, origin, guard=guard)
        out.emit(f"st.shared.{move.type}", destination, words)
        return
    opcode = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global"
    if guard is None:
        out.emit(opcode, destination, origin, nbytes)
        return
    # The ISA does not excuse a wild address when no byte is read from it.
    wanted = out.compute("b64", "add.u64", *origin) if origin.offset else origin.register
    safe = Address(out.select("b64", guard, wanted, out.scalar(source)))
    out.emit(opcode, destination, safe, nbytes, out.select("b32", guard, nbytes, 0))


def _copy_commit(out: Writer, op: Op) -> None:
    if out.target.has_async_copy:
        out.emit("cp.async.commit_group")


def _copy_wait(out: Writer, op: Op) -> None:
    if out.target.has_async_copy:
        out.emit("cp.async.wait_group", op.attrs["pending"])


ROWS: dict[str, Row] = {
    "shared": _static,
    "scratch": _static,
    "dynamic_shared": _dynamic_shared,
    "global": _global,
    "load": _load,
    "store": _store,
    "load_matrix": _load_matrix,
    "copy_async": _copy_async,
    "copy_commit": _copy_commit,
    "copy_wait": _copy_wait,
}
