"""Tile IR as bytecode: a header, then sections. Types, strings and constants go by index."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from accy.ir import Constant, Type, i1, i32
from accy.tile.nvidia.instructions import (
    CHOICES,
    FIXED,
    FORMS,
    Instruction,
    InstructionBlock,
    Module,
    TileType,
    Value,
    ValueType,
)

_HEADER = b"\x7fTileIR\0" + struct.pack("<BBH", 13, 3, 0)
_PADDING = b"\xcb"
_END, _STRINGS, _FUNCTIONS, _CONSTANTS, _TYPES, _GLOBALS = 0, 1, 2, 4, 5, 6
_ELEMENT_TAGS = {
    "i1": 0,
    "i8": 1,
    "i16": 2,
    "i32": 3,
    "i64": 4,
    "f16": 5,
    "bf16": 6,
    "f32": 7,
    "f64": 9,
    "f8e4m3": 10,
    "f8e5m2": 11,
}
_POINTER, _TILE, _FUNCTION, _TOKEN = 12, 13, 16, 17
_INTEGER, _FLOAT, _DICTIONARY = 1, 2, 10
_ENTRY, _NO_LOCATION, _PUBLIC, _WRITABLE = 2, 0, 0, 0


def encode_module(module: Module) -> bytes:
    encoder = _Encoder()
    body = encoder.entry(module)
    symbols = [
        _varints(
            encoder.string(each.name),
            encoder.type(TileType.of(each.contents.type.format, each.contents.type.shape)),
            encoder.constant(each.contents),
            *(each.align, _PUBLIC, _WRITABLE),
        )
        for each in module.globals
    ]
    out = bytearray(_HEADER)
    if symbols:
        _add_section(out, _GLOBALS, _varints(len(symbols)) + b"".join(symbols), 1)
    _add_section(out, _FUNCTIONS, _padded(_varints(1) + body, 8), 8)
    _add_section(out, _CONSTANTS, _table(encoder.constants, "Q"), 8)
    _add_section(out, _TYPES, _table(encoder.types, "I"), 4)
    _add_section(out, _STRINGS, _table(encoder.strings, "I"), 4)
    return bytes([*out, _END])


def _varints(*numbers: int) -> bytes:
    out = bytearray()
    for number in numbers:
        while number > 0x7F:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
    return bytes(out)


def _array(code: str, numbers: Sequence[int]) -> bytes:
    return _varints(len(numbers)) + struct.pack(f"<{len(numbers)}{code}", *numbers)


def _padded(data: bytes, alignment: int) -> bytes:
    return data + _PADDING * (-len(data) % alignment)


def _table(entries: Iterable[bytes], code: str) -> bytes:
    items = list(entries)
    starts = list(itertools.accumulate(map(len, items), initial=0))[:-1]
    count = _padded(_varints(len(items)), struct.calcsize(code))
    return count + struct.pack(f"<{len(items)}{code}", *starts) + b"".join(items)


def _add_section(out: bytearray, number: int, data: bytes, alignment: int) -> None:
    out += bytes([number | 0x80 * (alignment > 1)]) + _varints(len(data))
    if alignment > 1:
        out += _varints(alignment)
        out += _PADDING * (-len(out) % alignment)
    out += data


def _interned(table: dict[bytes, int], entry: bytes) -> int:
    return table.setdefault(entry, len(table))


class _Encoder:
    def __init__(self) -> None:
        self.strings: dict[bytes, int] = {}
        self.types: dict[bytes, int] = {}
        self.constants: dict[bytes, int] = {}
        # Values are numbered in order, and the numbers of a block's are free again after it.
        self._numbers: dict[Value, int] = {}

    def string(self, text: str) -> int:
        return _interned(self.strings, text.encode(errors="replace"))

    def constant(self, contents: Constant) -> int:
        # Flags are packed eight to a byte. They come here only as all true or all false.
        data = bytes([0xFF * contents.bits]) if contents.type.format is i1 else contents.data
        return _interned(self.constants, _varints(len(data)) + data)

    def type(self, type: ValueType) -> int:
        if type is None:
            return _interned(self.types, _varints(_TOKEN))
        element = self._element(type)
        if type.is_pointer:
            element = _interned(self.types, _varints(_POINTER, element))
        return _interned(self.types, _varints(_TILE, element) + _array("q", type.shape))

    def _element(self, type: TileType) -> int:
        return _interned(self.types, _varints(_ELEMENT_TAGS[type.format.name]))

    def entry(self, module: Module) -> bytes:
        params = self._define(module.body.params)
        signature = _interned(self.types, _varints(_FUNCTION, len(params), *params, 0))
        body = b"".join(map(self._instruction, module.body.instructions))
        return _varints(self.string(module.name), signature, _ENTRY, _NO_LOCATION, len(body)) + body

    def _define(self, values: Sequence[Value]) -> list[int]:
        """Number `values`, and give their types."""
        for value in values:
            self._numbers[value] = len(self._numbers)
        return [self.type(value.type) for value in values]

    def _block(self, block: InstructionBlock) -> bytes:
        outer = len(self._numbers)
        params = self._define(block.params)
        body = b"".join(map(self._instruction, block.instructions))
        while len(self._numbers) > outer:
            self._numbers.popitem()
        return _varints(1, len(params), *params, len(block.instructions)) + body

    def _instruction(self, instruction: Instruction) -> bytes:
        form, blocks = FORMS[instruction.name], instruction.blocks
        fields = b"".join(self._field(name, instruction) for name in form.fields)
        operands = [len(instruction.operands)] * form.variadic + [
            self._numbers[value] for value in (*instruction.operands, instruction.token) if value
        ]
        regions = _varints(len(blocks)) + b"".join(map(self._block, blocks)) if blocks else b""
        results = [len(instruction.results)] * (form.variadic or bool(blocks))
        results += self._define(instruction.results)
        return _varints(form.opcode, *results) + fields + _varints(*operands) + regions

    def _field(self, name: str, instruction: Instruction) -> bytes:
        value: Any = instruction.attrs.get(name, FIXED.get(name, 0))
        match name:
            case "present":
                return _varints(_present(instruction))
            case "contents":
                return _varints(self.constant(value))
            case "symbol" | "message":
                return _varints(self.string(value))
            case "order":
                return _array("i", value)
            case "identity":
                return _varints(1) + self._number(value)
            case "hints":
                return self._hints(value) if value else b""
            case _:
                return _varints(CHOICES[name].index(value) if value and name in CHOICES else value)

    def _number(self, scalar: Constant) -> bytes:
        format, bits = scalar.type.format, scalar.bits
        element = self._element(TileType.of(format))
        if not format.is_float:
            return _varints(_INTEGER, element, bits)
        # A float's bits are stored as a signed 64-bit number, with its sign in the lowest bit.
        return _varints(_FLOAT, element, (bits << 1 ^ -(bits >> 63)) & (1 << 64) - 1)

    def _hints(self, latencies: dict[str, int]) -> bytes:
        entries = (
            _varints(self.string(gpu), _DICTIONARY, 1, self.string("latency"))
            + self._number(Constant.full(Type(i32), latency))
            for gpu, latency in latencies.items()
        )
        return _varints(len(latencies)) + b"".join(entries)


def _present(instruction: Instruction) -> int:
    """A bit for each optional attribute, and then for each optional operand."""
    has_scope, has_hints, has_token = False, bool(instruction.attrs.get("hints")), True
    has_mask = has_padding = len(instruction.operands) == 3
    flags = {
        "load_ptr_tko": [has_scope, has_hints, has_mask, has_padding, has_token],
        "store_ptr_tko": [has_scope, has_hints, has_mask, has_token],
        "print_tko": [has_token],
    }[instruction.name]
    return sum(flag << bit for bit, flag in enumerate(flags))
