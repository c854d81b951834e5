"""Writes one LLVM function as text: typed values, instructions and structured control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from accy.ir import Constant, CpuTarget, Format, Number, Shape, Type, f32, f64, i1, i64, u8


@dataclass(frozen=True, slots=True)
class Value:
    """An LLVM operand, which prints with its type. A pointer's format is its element's.

    `bits` is known for a constant whose lanes are all alike.
    """

    name: str
    format: Format
    shape: Shape = ()
    bits: int | None = None
    is_pointer: bool = False

    @property
    def type(self) -> str:
        return spell(self.format, self.shape, is_pointer=self.is_pointer)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def full(self, number: Number) -> Value:
        return constant(self.format, number, self.shape)


Values: TypeAlias = Sequence[Value]

# Narrow floats travel as integers: a `bfloat` phi alone flushes subnormals on some processors.
_FLOAT_TYPES = {f32: "float", f64: "double"}
_LIKELY = ', !prof !{!"branch_weights", i32 1000, i32 1}'
_UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 1000}'


def spell(format: Format, shape: Shape = (), *, is_pointer: bool = False) -> str:
    element = "ptr" if is_pointer else _FLOAT_TYPES.get(format) or f"i{format.bits}"
    return f"<{shape[0]} x {element}>" if shape else element


def mangle(format: Format, shape: Shape) -> str:
    """A type as it appears in an intrinsic's name."""
    element = f"{'f' if format in _FLOAT_TYPES else 'i'}{format.bits}"
    return f"v{shape[0]}{element}" if shape else element


def from_bits(format: Format, bits: int, shape: Shape = ()) -> Value:
    text = str(bits)
    if format in _FLOAT_TYPES:
        text = f"bitcast (i{format.bits} {bits} to {spell(format)})"
    return Value(f"splat ({spell(format)} {text})" if shape else text, format, shape, bits)


def constant(format: Format, number: Number, shape: Shape = ()) -> Value:
    return from_bits(format, format.encode(number), shape)


def literal(value: Constant) -> Value:
    format, shape = value.type.format, value.type.shape
    if value.is_uniform:
        return from_bits(format, value.bits, shape)
    lanes = np.frombuffer(value.data, format.unsigned.dtype).tolist()
    return Value(f"<{', '.join(str(from_bits(format, bits)) for bits in lanes)}>", format, shape)


def iota(format: Format, lanes: int) -> Value:
    return literal(Constant(Type(format, (lanes,)), np.arange(lanes, dtype=format.dtype).tobytes()))


def poison(format: Format, shape: Shape = ()) -> Value:
    return Value("poison", format, shape)


@dataclass(eq=False)
class BasicBlock:
    """A basic block. If it `follows_suspension`, registers from before may be lost on the way."""

    label: str
    phis: list[tuple[Value, list[tuple[Value, BasicBlock]]]] = field(default_factory=list)
    instructions: list[tuple[Value | None, str]] = field(default_factory=list)
    follows_suspension: bool = False

    def lines(self) -> list[str]:
        lines = [f"{self.label}:"]
        for result, edges in self.phis:
            choices = ", ".join(f"[{value.name}, %{block.label}]" for value, block in edges)
            lines.append(f"  {result.name} = phi {result.type} {choices}")
        for value, text in self.instructions:
            lines.append(f"  {value.name} = {text}" if value else f"  {text}")
        return lines


class Builder:
    """Appends to the last of `blocks`.

    No LLVM pass runs before code generation, so what is written here is what gets selected.
    """

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.blocks = [BasicBlock("entry")]
        self.declarations: set[str] = set()
        self.suspensions = 0
        self._names = 0

    def fresh(self, format: Format, shape: Shape = (), *, is_pointer: bool = False) -> Value:
        self._names += 1
        return Value(f"%v{self._names}", format, shape, is_pointer=is_pointer)

    def emit(
        self, text: str, format: Format, shape: Shape = (), *, is_pointer: bool = False
    ) -> Value:
        result = self.fresh(format, shape, is_pointer=is_pointer)
        self.blocks[-1].instructions.append((result, text))
        return result

    def perform(self, text: str) -> None:
        self.blocks[-1].instructions.append((None, text))

    def binary(self, opcode: str, x: Value, y: Value | int) -> Value:
        y = y if isinstance(y, Value) else x.full(y)
        return self.emit(f"{opcode} {x}, {y.name}", x.format, x.shape)

    def compare(self, condition: str, x: Value, y: Value | Number) -> Value:
        y = y if isinstance(y, Value) else x.full(y)
        opcode = "fcmp" if x.format.is_float else "icmp"
        return self.emit(f"{opcode} {condition} {x}, {y.name}", i1, x.shape)

    def both(self, x: Value, y: Value) -> Value:
        """The `and` of two flags. Code generation would not drop a true one from a branch."""
        return y if x.bits == 1 else x if y.bits == 1 else self.binary("and", x, y)

    def invert(self, x: Value) -> Value:
        return self.binary("xor", x, from_bits(x.format, (1 << x.format.bits) - 1, x.shape))

    def select(self, flag: Value, if_true: Value, if_false: Value) -> Value:
        return self.emit(f"select {flag}, {if_true}, {if_false}", if_true.format, if_true.shape)

    def cast(self, opcode: str, x: Value, to: Format) -> Value:
        return self.emit(f"{opcode} {x} to {spell(to, x.shape)}", to, x.shape)

    def bitcast(self, x: Value, to: Format) -> Value:
        if x.bits is not None:
            return from_bits(to, x.bits, x.shape)
        if spell(x.format) == spell(to):
            return Value(x.name, to, x.shape)
        return self.cast("bitcast", x, to)

    def resize(self, x: Value, to: Format) -> Value:
        """An integer or flag, wrapped or extended by its own sign."""
        if to.bits == x.format.bits:
            return self.bitcast(x, to)
        if x.bits is not None and x.bits <= min(x.format.max, to.max):
            return from_bits(to, x.bits, x.shape)
        extend = "sext" if x.format.is_signed else "zext"
        return self.cast("trunc" if to.bits < x.format.bits else extend, x, to)

    def call_text(self, returned: str, name: str, arguments: Values) -> str:
        """Declare an intrinsic, and give the text that calls it."""
        types = ", ".join(argument.type for argument in arguments)
        self.declarations.add(f"declare {returned} @llvm.{name}({types})")
        return f"call {returned} @llvm.{name}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, x: Value, *others: Value) -> Value:
        """Call an intrinsic whose result has the type of its first argument."""
        text = self.call_text(x.type, f"{name}.{mangle(x.format, x.shape)}", (x, *others))
        return self.emit(text, x.format, x.shape)

    def any(self, flags: Value) -> Value:
        return self._reduce("or", flags)

    def all(self, flags: Value) -> Value:
        return self._reduce("and", flags)

    def _reduce(self, opcode: str, flags: Value) -> Value:
        name = f"vector.reduce.{opcode}.{mangle(i1, flags.shape)}"
        return self.emit(self.call_text("i1", name, [flags]), i1)

    def splat(self, x: Value, shape: Shape) -> Value:
        """`x` in every lane, unless it has `shape` already."""
        if x.shape == shape:
            return x
        if x.bits is not None:
            return from_bits(x.format, x.bits, shape)
        first = self.insert(poison(x.format, shape), x, 0)
        return self.permute(first, first, (0,) * shape[0])

    def extract(self, vector: Value, lane: Value | int) -> Value:
        lane = lane if isinstance(lane, Value) else constant(i64, lane)
        return self.emit(f"extractelement {vector}, {lane}", vector.format)

    def insert(self, vector: Value, x: Value, lane: Value | int) -> Value:
        lane = lane if isinstance(lane, Value) else constant(i64, lane)
        return self.emit(f"insertelement {vector}, {x}, {lane}", vector.format, vector.shape)

    def permute(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        picks = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(f"shufflevector {a}, {b}, {picks}", a.format, (len(lanes),))

    def offset(self, pointer: Value, nbytes: Value | int, format: Format = u8) -> Value:
        """A pointer to elements of `format`, that many bytes further on."""
        nbytes = nbytes if isinstance(nbytes, Value) else constant(i64, nbytes)
        return self.emit(f"getelementptr i8, {pointer}, {nbytes}", format, is_pointer=True)

    def block(self, purpose: str) -> BasicBlock:
        self._names += 1
        return BasicBlock(f"{purpose}{self._names}")

    def jump(self, to: BasicBlock) -> BasicBlock:
        """End the current block, and give it."""
        self.perform(f"br label %{to.label}")
        return self.blocks[-1]

    def fail(self) -> Values:
        """Return false from the kernel."""
        self.perform("ret i1 false")
        self.blocks.append(self.block("unreachable"))
        return ()

    def _fork(
        self, flag: Value, if_true: BasicBlock, if_false: BasicBlock, hint: str = ""
    ) -> BasicBlock:
        self.perform(f"br {flag}, label %{if_true.label}, label %{if_false.label}{hint}")
        return self.blocks[-1]

    def _phi(self, block: BasicBlock, edges: list[tuple[Value, BasicBlock]]) -> Value:
        model = edges[0][0]
        result = self.fresh(model.format, model.shape, is_pointer=model.is_pointer)
        block.phis.append((result, edges))
        return result

    def branch(
        self,
        flag: Value,
        then: Callable[[], Values],
        otherwise: Callable[[], Values] = tuple,
        *,
        is_likely: bool = False,
    ) -> Values:
        """What `then` builds if `flag` holds, and else what `otherwise` does."""
        if flag.bits is not None:
            return then() if flag.bits else otherwise()
        first, second, join = self.block("then"), self.block("else"), self.block("join")
        suspensions = self.suspensions
        self._fork(flag, first, second, _LIKELY * is_likely)
        self.blocks.append(first)
        if_true, first_end = then(), self.jump(join)
        second.follows_suspension = self.suspensions > suspensions
        self.blocks.append(second)
        if_false, second_end = otherwise(), self.jump(join)
        join.follows_suspension = self.suspensions > suspensions
        self.blocks.append(join)
        pairs = zip(if_true, if_false, strict=True)
        return [self._phi(join, [(x, first_end), (y, second_end)]) for x, y in pairs]

    def loop(
        self,
        initial: Values,
        head: Callable[..., tuple[Value, Values]],
        tail: Callable[..., Values] | None = None,
        *,
        is_brief: bool = False,
    ) -> Values:
        """A loop that runs `head` on its carries, for a flag and some values.

        Without the flag those are the results. With it they go through `tail`, if there is one,
        and become the next carries. If it `is_brief`, the tail seldom runs.
        """
        header, done = self.block("loop"), self.block("done")
        suspensions = self.suspensions
        before = self.jump(header)
        self.blocks.append(header)
        goes_on, results = head(*[self._phi(header, [(x, before)]) for x in initial])
        if tail is None:
            following, latch = results, self._fork(goes_on, header, done)
        else:
            rest = self.block("body")
            self._fork(goes_on, rest, done, _UNLIKELY * is_brief)
            self.blocks.append(rest)
            following, latch = tail(*results), self.jump(header)
        for (_, edges), value in zip(header.phis, following, strict=True):
            edges.append((value, latch))
        header.follows_suspension = done.follows_suspension = self.suspensions > suspensions
        self.blocks.append(done)
        return results
