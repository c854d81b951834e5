"""The text of one kernel as it grows, and the registers that hold its values.

A vector is a list of lanes. An `i1` is a predicate, and f16 and bf16 have 16-bit registers. Other
narrow formats are kept in 32 bits, extended by their own sign, since the ISA leaves 16-bit integer
arithmetic partly to the machine. Narrow lanes that arrive packed stay so until one is needed alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from accy.ir import Format, GpuTarget, Op, Source, Var, bf16, f16, i1


class _Part(NamedTuple):
    """A narrow lane inside a 32-bit register, counted from the low end."""

    word: str
    position: int


Lane: TypeAlias = str | _Part
Lanes: TypeAlias = Sequence[Lane]
Row: TypeAlias = Callable[["Writer", Op], Lanes | None]

PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%rd"}


def bank(format: Format) -> str:
    """The type of the registers that hold `format`."""
    if format is i1:
        return "pred"
    return "b16" if format in (f16, bf16) else f"b{max(32, format.bits)}"


def value_type(format: Format) -> str:
    """The type of instructions that compute on `format` in its registers."""
    if format.is_float and format.bits > 8:
        return format.name
    return f"{'s' if format.is_signed else 'u'}{max(32, format.bits)}"


def memory_type(format: Format) -> str:
    """The type of instructions that move `format` between memory and its registers."""
    if format.is_float and format.bits > 8:
        return "b16" if format.is_narrow else format.name
    return f"{'s' if format.is_signed else 'u'}{8 * format.nbytes}"


@dataclass
class Instruction:
    """One line of PTX. Its result, if it has one, is its first operand."""

    opcode: str
    operands: tuple[str, ...]
    guard: str | None = None

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def type(self) -> str:
        return self.opcode.rpartition(".")[2]

    def __str__(self) -> str:
        prefix = f"@{self.guard} " if self.guard else ""
        return f"\t{prefix}{self.opcode} {', '.join(self.operands)}".rstrip() + ";"


@dataclass
class ModuleScope:
    """What the kernels of a module declare outside their bodies."""

    target: GpuTarget
    declarations: list[str] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict)


class Writer:
    """Writes the body of one entry.

    `warp_mask` and `last_lane` describe the lanes that exist, and `active_mask` those that the
    enclosing regions enable. Each is a register or a literal, in kernels that need it.
    """

    def __init__(self, module: ModuleScope, name: str, entry: str) -> None:
        self.module = module
        self.target = module.target
        self.name = name
        self.entry = entry
        self.declarations: list[str] = []
        self.lines: list[Instruction | str] = []
        self.registers: Counter[str] = Counter()
        self.values: dict[Var, Lanes] = {}
        self.integers: dict[Var, int] = {}
        self.reductions: set[Op] = set()
        self.warp_mask = self.last_lane = self.active_mask = ""
        self._labels = 0
        self._source: Source | None = None

    def emit(self, opcode: str, *operands: object, guard: str | None = None) -> None:
        self.lines.append(Instruction(opcode, tuple(map(str, operands)), guard))

    def new(self, bank: str) -> str:
        self.registers[bank] += 1
        return f"{PREFIXES[bank]}{self.registers[bank] - 1}"

    def compute(self, bank: str, opcode: str, *operands: object) -> str:
        """Emit an instruction whose result goes to a new register."""
        result = self.new(bank)
        self.emit(opcode, result, *operands)
        return result

    def copy(self, bank: str, source: object) -> str:
        return self.compute(bank, f"mov.{bank}", source)

    def select(self, bank: str, predicate: str, if_true: object, if_false: object) -> str:
        return self.compute(bank, f"selp.{bank}", if_true, if_false, predicate)

    def test(self, comparison: str, type: str, a: object, b: object) -> str:
        return self.compute("pred", f"setp.{comparison}.{type}", a, b)

    def label(self, purpose: str) -> str:
        self._labels += 1
        return f"$L{self._labels}_{purpose}"

    def place(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def locate(self, source: Source | None) -> None:
        """Attribute the instructions that follow to a line of the user's."""
        if source is None or source == self._source:
            return
        self._source = source
        files = self.module.files
        self.lines.append(f"\t.loc {files.setdefault(source.file, len(files) + 1)} {source.line} 0")

    def scalar(self, var: Var) -> str:
        (register,) = self.lanes(var)
        return register

    def lanes(self, var: Var) -> list[str]:
        """A register for each lane of `var`."""
        return self.unpack(self.values[var], var.format)

    def unpack(self, lanes: Lanes, format: Format) -> list[str]:
        registers: dict[Lane, str] = {}
        for lane in lanes:
            if isinstance(lane, str):
                registers[lane] = lane
            elif lane in registers:
                continue
            elif bank(format) == "b16":
                halves = [self.new("b16"), self.new("b16")]
                self.emit("mov.b32", braces(halves), lane.word)
                registers.update({_Part(lane.word, i): half for i, half in enumerate(halves)})
            else:
                bits = lane.position * format.bits, format.bits
                registers[lane] = self.compute("b32", f"bfe.{value_type(format)}", lane.word, *bits)
        return [registers[lane] for lane in lanes]

    def pack(self, lanes: Lanes, format: Format) -> list[str]:
        """Lanes as whole registers, laid out as in memory: narrow ones share 32-bit words."""
        if format.bits >= 32:
            return self.unpack(lanes, format)
        count = 32 // format.bits
        return [self._word(lanes[i : i + count], format) for i in range(0, len(lanes), count)]

    def _word(self, lanes: Lanes, format: Format) -> str:
        first = lanes[0]
        if isinstance(first, _Part) and all(
            lane == _Part(first.word, i) for i, lane in enumerate(lanes)
        ):
            return first.word
        registers = self.unpack(lanes, format)
        if bank(format) == "b16":
            return self.copy("b32", braces(registers))
        word = registers[0]
        for i, register in enumerate(registers[1:], 1):
            word = self.compute("b32", "bfi.b32", register, word, i * format.bits, format.bits)
        return word


def parts(words: Sequence[str], format: Format) -> list[Lane]:
    """The lanes of packed registers. This undoes `Writer.pack`, and costs no instruction."""
    if format.bits >= 32:
        return list(words)
    return [_Part(word, i) for word in words for i in range(32 // format.bits)]


def braces(registers: Sequence[object]) -> str:
    return f"{{{', '.join(map(str, registers))}}}"
