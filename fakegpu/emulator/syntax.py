"""What the parser makes of PTX text, with every name but a label's resolved."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from accy.ir import AccyError, Dim3, Source

TYPE_BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    "f16": 16,
    "bf16": 16,
    "f32": 32,
    "f64": 64,
    "f16x2": 32,
    "bf16x2": 32,
    "tf32": 32,
    "e4m3x2": 16,
    "e5m2x2": 16,
}


def at_line(line: int, error: AccyError) -> AccyError:
    return AccyError(error.kind, f"line {line} of the PTX: {error.message}")


def malformed(message: str) -> AccyError:
    return AccyError("bad_ptx", message)


def unmodelled(what: str) -> AccyError:
    return AccyError("unsupported", f"the emulator does not model {what}")


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    name: str
    bits: int


@dataclass(frozen=True, eq=False)
class Variable:
    """Memory in a state space. A `count` of None is left open, as dynamic shared memory's is."""

    name: str
    space: str
    type: str
    count: int | None
    align: int
    initial: bytes = b""

    @property
    def nbytes(self) -> int:
        return (self.count or 0) * TYPE_BITS[self.type] // 8


class Literal(NamedTuple):
    """An integer, or the bits of a float of `float_bits`."""

    value: int
    float_bits: int = 0


class Name(NamedTuple):
    """A label, a function or a special register. `labels` are those in scope, later ones too."""

    text: str
    labels: ChainMap[str, int]


class Address(NamedTuple):
    base: Register | Variable | None
    offset: int


class Negated(NamedTuple):
    predicate: Register


class Group(NamedTuple):
    """A vector in "{", a call's arguments in "(", or two results joined by "|"."""

    mark: str
    items: tuple[Operand, ...]


Operand: TypeAlias = Register | Variable | Literal | Name | Address | Negated | Group


class Instruction(NamedTuple):
    """`line` is in the PTX, and `source` is where `.loc` says that it came from."""

    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | Negated | None
    line: int
    source: tuple[int, int] | None


@dataclass(frozen=True)
class Function:
    name: str
    params: tuple[Variable, ...]
    variables: tuple[Variable, ...]
    instructions: Sequence[Instruction]
    max_threads: int | None = None
    required_block: Dim3 | None = None


@dataclass(frozen=True)
class Unit:
    """A whole module. `sm` is the architecture that it targets."""

    sm: int
    files: Mapping[int, str]
    variables: tuple[Variable, ...]
    entries: Mapping[str, Function]

    def source(self, instruction: Instruction) -> Source:
        """The user's line if the PTX gives one, and otherwise the PTX's own."""
        file, line = instruction.source or (0, 0)
        if line and file in self.files:
            return Source(self.files[file], line)
        return Source("<ptx>", instruction.line)
