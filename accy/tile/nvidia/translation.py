"""A tile record as Tile IR's instructions, with tokens that keep its effects in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.backends.ptx.symbols import identifier
from accy.ir import (
    ROUNDINGS,
    SCALAR_OPS,
    BufferType,
    Constant,
    Format,
    Op,
    Region,
    Shape,
    TileRecord,
    Type,
    Var,
    i1,
    i8,
    i32,
    i64,
    require,
)
from accy.ir.graph_ops import identity
from accy.ir.kernel_ops import PRINTF_FLOATS
from accy.tile.nvidia.instructions import (
    CHOICES,
    TOKEN,
    Global,
    Instruction,
    InstructionBlock,
    Module,
    TileType,
    Value,
    ValueType,
)
from accy.tile.nvidia.legalize import legalize

_ROUNDINGS = dict(zip(ROUNDINGS, CHOICES["rounding"], strict=True))
_PREDICATES = dict(zip(("eq", "ne", "lt", "le", "gt", "ge"), CHOICES["predicate"], strict=True))
_EXTREMES = {"minimum": "min", "maximum": "max", "fmin": "min", "fmax": "max"}
_IRREGULAR = {
    "ushr": "shri",
    "umulhi": "mulhii",
    **{x: x for x in ("sqrt", "fma", "floor", "ceil")},
}
_EFFECTS = ("read", "write", "print")


def translate(record: TileRecord) -> Module:
    """The entry takes the record's parameters, then an i64 length for each that is `measured`."""
    body = legalize(record).body
    lengths = {body.params[position]: Value(TileType(i64)) for position in record.measured}
    params = [Value(_type(var)) for var in body.params]
    translator = _Translator(record.name, InstructionBlock((*params, *lengths.values())), lengths)
    translator.inline(body, params)
    translator.emit("return", ())
    return Module(identifier(record.name), translator.entry, tuple(translator.globals))


def _stored(format: Format) -> Format:
    return i8 if format is i1 else format


def _type(var: Var) -> TileType:
    if isinstance(var.type, BufferType):
        return TileType.of(_stored(var.format), is_pointer=True)
    return TileType.of(var.format, var.shape)


def _tile(value: Value) -> TileType:
    assert value.type is not None
    return value.type


def _letter(format: Format) -> str:
    """What the names of instructions call the format's family."""
    return "f" if format.is_float else "i"


def _sign(format: Format) -> str:
    return "signed" if format.is_signed else "unsigned"


def _has_effects(op: Op) -> bool:
    return any(each.name in _EFFECTS for region in op.regions for each in region.walk())


class _Translator:
    def __init__(self, name: str, entry: InstructionBlock, lengths: dict[Var, Value]) -> None:
        self.name = name
        self.entry = self.block = entry
        self.globals: list[Global] = []
        self._lengths = lengths
        self._values: dict[Var, Value] = {}
        # Any two parameters may be the same memory, so there is one order for all of them.
        self._last_write = self.make("make_token", TOKEN)
        self._reads: list[Value] = []

    def emit(
        self,
        name: str,
        types: Sequence[ValueType],
        *operands: Value,
        blocks: Sequence[InstructionBlock] = (),
        token: Value | None = None,
        **attrs: Any,
    ) -> tuple[Value, ...]:
        results = tuple(map(Value, types))
        self.block.instructions.append(
            Instruction(name, results, operands, attrs, (*blocks,), token)
        )
        return results

    def make(self, name: str, type: ValueType, *operands: Value, **attrs: Any) -> Value:
        return self.emit(name, [type], *operands, **attrs)[0]

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self._values.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            made = RULES[op.name](self, op, *(self._values[var] for var in op.operands))
            results = [made] if isinstance(made, Value) else made
            self._values.update(zip(op.results, results, strict=True))
        return [self._values[var] for var in region.yields]

    def _nested(
        self, types: Sequence[ValueType], end: str, body: Callable[..., Sequence[Value]]
    ) -> InstructionBlock:
        outer = self.block, self._last_write, self._reads
        block = self.block = InstructionBlock(tuple(map(Value, types)))
        self._reads = list(self._reads)
        self.emit(end, (), *body(*block.params))
        self.block, self._last_write, self._reads = outer
        return block

    def _after_all(self) -> Value:
        if self._reads:
            joined = self._reads[0]
            if len(self._reads) > 1:
                joined = self.make("join_tokens", TOKEN, *self._reads)
            self._last_write, self._reads = joined, []
        return self._last_write

    def _full(self, format: Format, shape: Shape, number: int) -> Value:
        contents = Constant.full(Type(format, shape), number)
        return self.make("constant", TileType.of(format, shape), contents=contents)

    def _shaped(self, name: str, x: Value, shape: Shape) -> Value:
        return x if _tile(x).shape == shape else self.make(name, _tile(x)._replace(shape=shape), x)

    def _spread(self, scalar: Value, shape: Shape) -> Value:
        return self._shaped("broadcast", self._shaped("reshape", scalar, (1,) * len(shape)), shape)

    def _permuted(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        shape = tuple(_tile(x).shape[axis] for axis in order)
        return self.make("permute", _tile(x)._replace(shape=shape), x, order=order)

    def _arithmetic(self, name: str, format: Format, *operands: Value, **attrs: Any) -> Value:
        type, letter = _tile(operands[0]), _letter(format)
        attrs["sign"] = "unsigned" if name.startswith("u") else _sign(format)
        if (predicate := _PREDICATES.get(name.removeprefix("u"))) is not None:
            ordering = "unordered" if name == "ne" else "ordered"
            attrs |= {"predicate": predicate, "ordering": ordering}
            return self.make(f"cmp{letter}", type._replace(format=i1), *operands, **attrs)
        if name == "not":
            ones = self._full(type.format, type.shape, 1 if format is i1 else -1)
            return self.make("xori", type, *operands, ones)
        instruction = _IRREGULAR.get(name, _EXTREMES.get(name, name) + letter)
        keeps_nan = name in ("minimum", "maximum")
        return self.make(instruction, type, *operands, propagate_nan=keeps_nan, **attrs)

    def scalar_op(self, op: Op, *operands: Value) -> Value:
        rounding = _ROUNDINGS[op.attrs.get("rounding", "nearest_even")]
        return self._arithmetic(op.name, op.operands[0].format, *operands, rounding=rounding)

    def convert(self, op: Op, x: Value) -> Value:
        source, to = op.operands[0].format, op.result.format
        if source.is_float or to.is_float:
            name = f"{_letter(source)}to{_letter(to)}"
        else:
            name = "exti" if source.bits < to.bits else "trunci"
        sign = _sign(to if source.is_float else source)
        return x if x.type == _type(op.result) else self.make(name, _type(op.result), x, sign=sign)

    def bitcast(self, op: Op, x: Value) -> Value:
        return x if x.type == _type(op.result) else self.make("bitcast", _type(op.result), x)

    def direct(self, op: Op, *operands: Value) -> Value:
        name = {"subtile": "extract", "concatenate": "cat"}.get(op.name, op.name)
        attrs = {"contents": op.attrs.get("value"), "dim": op.attrs.get("axis")}
        return self.make(name, _type(op.result), *operands, **attrs)

    def transpose(self, op: Op, x: Value) -> Value:
        return self._permuted(x, op.attrs["order"])

    def broadcast(self, op: Op, x: Value) -> Value:
        shape, axes = op.attrs["shape"], op.attrs["axes"]
        ordered = self._permuted(x, sorted(range(len(axes)), key=axes.__getitem__))
        ones = tuple(extent if axis in axes else 1 for axis, extent in enumerate(shape))
        return self._shaped("broadcast", self._shaped("reshape", ordered, ones), shape)

    def _aggregate(self, name: str, op: Op, x: Value, type: TileType, **attrs: Any) -> Value:
        combiner, format = op.attrs["op"], op.result.format
        require(not format.is_narrow, "unsupported", f"{op.name}: Tile IR would not round {format}")
        body = self._nested(
            [TileType.of(format)] * 2,
            "yield",
            lambda *pair: [self._arithmetic(combiner, format, *pair)],
        )
        neutral = Constant.full(Type(format), identity(combiner, format))
        return self.make(name, type, x, blocks=[body], identity=neutral, **attrs)

    def reduce(self, op: Op, x: Value, init: Value) -> Value:
        for axis in sorted(op.attrs["axes"], reverse=True):
            shape = _tile(x).shape
            smaller = _tile(x)._replace(shape=(*shape[:axis], *shape[axis + 1 :]))
            x = self._aggregate("reduce", op, x, smaller, dim=axis)
        start = self._spread(init, op.result.shape)
        return self._arithmetic(op.attrs["op"], op.result.format, start, x)

    def prefix(self, op: Op, x: Value) -> Value:
        attrs = {"dim": op.attrs["axis"], "reverse": op.attrs["reverse"]}
        return self._aggregate("scan", op, x, _tile(x), **attrs)

    def matmul(self, op: Op, *operands: Value) -> Value:
        format = op.operands[0].format
        return self.make(f"mma{_letter(format)}", _type(op.result), *operands, sign=_sign(format))

    def grid(self, op: Op) -> Value:
        name = "get_tile_block_id" if op.name == "block_id" else "get_num_tile_blocks"
        return self.emit(name, [TileType(i32)] * 3)["xyz".index(op.attrs["axis"])]

    def length(self, op: Op, _: Value) -> Value:
        return self._lengths[op.operands[0]]

    def scratch(self, op: Op) -> Value:
        # An alloca lasts as long as its block, and ours as long as the kernel.
        pointer = Value(_type(op.result))
        self.entry.instructions.append(Instruction("alloca", (pointer,), (), op.attrs))
        return pointer

    def module_global(self, op: Op) -> Value:
        name = identifier(op.attrs["name"], "global" if op.attrs["name"] == self.name else "")
        # Its type is a tile's, so zeros fill it up to a power of two.
        stored = op.attrs["value"].array.ravel().view(_stored(op.result.format).dtype)
        flat = np.zeros(1 << (stored.size - 1).bit_length(), stored.dtype)
        flat[: stored.size] = stored
        self.globals.append(Global(name, Constant.of(flat), op.attrs["align"]))
        return self.make("get_global", _type(op.result), symbol=name)

    def _addresses(self, base: Value, offsets: Value) -> Value:
        pointers = self._spread(base, _tile(offsets).shape)
        return self.make("offset", pointers.type, pointers, offsets)

    def _as_stored(self, x: Value) -> Value:
        type = _tile(x)
        is_flag = type.format is i1
        return self.make("exti", type._replace(format=i8), x, sign="unsigned") if is_flag else x

    def read(self, op: Op, base: Value, offsets: Value, *guard: Value) -> Value:
        shape = op.result.shape
        operands = self._addresses(base, offsets), *guard[:1], *map(self._as_stored, guard[1:])
        types = TileType.of(_stored(op.result.format), shape), TOKEN
        x, token = self.emit(
            "load_ptr_tko", types, *operands, token=self._last_write, hints=_hints(op)
        )
        self._reads.append(token)
        is_flag = op.result.format is i1
        return self._arithmetic("ne", i8, x, self._full(i8, shape, 0)) if is_flag else x

    def write(self, op: Op, base: Value, offsets: Value, x: Value, *mask: Value) -> Sequence[Value]:
        operands = self._addresses(base, offsets), self._as_stored(x), *mask
        self._last_write = self.make(
            "store_ptr_tko", TOKEN, *operands, token=self._after_all(), hints=_hints(op)
        )
        return ()

    def check(self, op: Op, condition: Value) -> Sequence[Value]:
        return self.emit("assert", (), condition, message=op.attrs["message"])

    def print(self, op: Op, *operands: Value) -> Sequence[Value]:
        pieces = [piece.replace("%", "%%") for piece in op.attrs["pieces"]]
        slots = [*(_slot(var.format) for var in op.operands), "\n"]
        message = "".join(piece + slot for piece, slot in zip(pieces, slots, strict=True))
        widened = [
            self.make("exti", TileType(i32), x, sign=_sign(var.format))
            if var.format.bits < 32
            else x
            for x, var in zip(operands, op.operands, strict=True)
        ]
        self._last_write = self.make(
            "print_tko", TOKEN, *widened, token=self._after_all(), message=message
        )
        return ()

    def _with_token(self, op: Op, values: Sequence[Value]) -> list[Value]:
        """A branch or loop with effects carries a token, after its other values."""
        return [*values, self._after_all()] if _has_effects(op) else list(values)

    def _without_token(self, op: Op, values: Sequence[Value]) -> Sequence[Value]:
        if not _has_effects(op):
            return values
        self._last_write, self._reads = values[-1], []
        return values[:-1]

    def branch(self, op: Op, condition: Value, *operands: Value) -> Sequence[Value]:
        def side(region: Region) -> InstructionBlock:
            return self._nested(
                (), "yield", lambda: self._with_token(op, self.inline(region, operands))
            )

        types = [*map(_type, op.results), *[TOKEN] * _has_effects(op)]
        results = self.emit("if", types, condition, blocks=list(map(side, op.regions)))
        return self._without_token(op, results)

    def counted_loop(self, op: Op, *operands: Value) -> Sequence[Value]:
        def trip(*params: Value) -> list[Value]:
            return self._with_token(op, self.inline(op.regions[0], self._without_token(op, params)))

        given = self._with_token(op, operands)
        types = [each.type for each in given[2:]]
        body, unsigned = self._nested(types, "continue", trip), not op.operands[0].format.is_signed
        results = self.emit("for", types[1:], *given, blocks=[body], unsigned=unsigned)
        return self._without_token(op, results)

    def loop(self, op: Op, *operands: Value) -> Sequence[Value]:
        def trip(*params: Value) -> list[Value]:
            carries = self._without_token(op, params)
            (goes_on,) = self.inline(op.regions[0], carries)
            leave = self._nested((), "break", lambda: self._with_token(op, carries))
            self.emit("if", (), goes_on, blocks=[self._nested((), "yield", tuple), leave])
            return self._with_token(op, self.inline(op.regions[1], carries))

        given = self._with_token(op, operands)
        types = [each.type for each in given]
        results = self.emit("loop", types, *given, blocks=[self._nested(types, "continue", trip)])
        return self._without_token(op, results)


def _hints(op: Op) -> dict[str, int]:
    return dict(sorted(zip(op.attrs["on"], op.attrs["latency"], strict=True)))


def _slot(format: Format) -> str:
    if format.is_float:
        return PRINTF_FLOATS[format]
    length = "ll" if format.bits == 64 else ""
    return f"%{length}{'d' if format.is_signed else 'u'}"


RULES: dict[str, Callable[..., Value | Sequence[Value]]] = {
    **dict.fromkeys(SCALAR_OPS, _Translator.scalar_op),
    **dict.fromkeys(("constant", "select", "iota", "reshape"), _Translator.direct),
    **dict.fromkeys(("subtile", "concatenate"), _Translator.direct),
    **dict.fromkeys(("block_id", "grid_size"), _Translator.grid),
    "convert": _Translator.convert,
    "bitcast": _Translator.bitcast,
    "transpose": _Translator.transpose,
    "broadcast": _Translator.broadcast,
    "reduce": _Translator.reduce,
    "prefix": _Translator.prefix,
    "matmul": _Translator.matmul,
    "length": _Translator.length,
    "shared": _Translator.scratch,
    "global": _Translator.module_global,
    "read": _Translator.read,
    "write": _Translator.write,
    "assert": _Translator.check,
    "print": _Translator.print,
    "if": _Translator.branch,
    "for": _Translator.counted_loop,
    "while": _Translator.loop,
}
