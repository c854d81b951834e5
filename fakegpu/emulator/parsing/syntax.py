"""The syntax tree of a PTX module. Every name except a label's is resolved."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from accy.ir import AccyError, Dim3, Source
from fakegpu.emulator.errors import at_line

_FIRST_FUNCTION = 1 << 40
# NVIDIA's and the system's headers, and Triton's and Numba's own functions.
_LIBRARY = re.compile(
    r"/nvidia/\w+/(bin/+../+)?include/|/cuda[-.\d]*/(bin/../)?(targets/[^/]+/)?include/|^/usr/include/"
    r"|__nv_nvrtc_builtin|/triton/language/|/numba(_cuda)?/(numba|cuda|core|cpython|np)/"
    r"|include/(cute|cutlass/arch)/"
)

WORKSPACE = "grid_workspace"
TYPE_BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    "b128": 128,
    "u16x2": 32,
    "s16x2": 32,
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


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    name: str
    bits: int


class Relocation(NamedTuple):
    """The `size` bytes `at` in a variable hold an address, shifted right. A function is a str."""

    at: int
    size: int
    shift: int
    target: Variable | str
    addend: int
    is_generic: bool
    line: int


@dataclass(frozen=True, eq=False)
class Variable:
    """Memory in a state space. A `count` of None is left open, as dynamic shared memory's is."""

    name: str
    space: str
    type: str
    count: int | None
    align: int
    initial: bytes = b""
    relocations: tuple[Relocation, ...] = ()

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
    labels: Labels


# A label names an instruction by its number, or a list of targets.
Labels: TypeAlias = ChainMap[str, int | tuple[Name, ...]]


class Label(NamedTuple):
    """After linking, a branch's target. `places` may still be growing while linking goes on."""

    places: Sequence[int]
    number: int

    @property
    def place(self) -> int:
        return self.places[self.number]


class Cell(NamedTuple):
    """After linking, the register that holds a function's scalar parameter."""

    register: Register


class Fault(NamedTuple):
    """After linking, why a `trap` that the linker has added is reached."""

    kind: str
    deed: str


class Address(NamedTuple):
    base: Register | Variable | None
    offset: int


class Negated(NamedTuple):
    predicate: Register


class Group(NamedTuple):
    """A vector in "{", a call's arguments in "(", two results joined by "|", or a map in "["."""

    mark: str
    items: tuple[Operand, ...]


Operand: TypeAlias = (
    Register | Variable | Literal | Name | Address | Negated | Group | Label | Cell | Fault
)
# The number of a file and a line in it, and then those of each call that it was inlined at.
Version: TypeAlias = tuple[int, int]
Places: TypeAlias = tuple[tuple[int, ...], ...]


class Instruction(NamedTuple):
    """`line` is in the PTX, and `places` are where `.loc` says that it came from."""

    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | Negated | None
    line: int
    places: Places


@dataclass(frozen=True)
class Function:
    """One with a `refusal` has syntax that the emulator lacks, and only its name was read."""

    name: str
    line: int
    params: tuple[Variable | Register, ...]
    results: tuple[Variable | Register, ...]
    instructions: Sequence[Instruction]
    is_defined: bool
    max_threads: int | None = None
    required_block: Dim3 | None = None
    required_cluster: Dim3 | None = None
    max_cluster_size: int | None = None
    needs_clusters: bool = False
    refusal: AccyError | None = None


@dataclass(frozen=True)
class Unit:
    """A whole module. `sm` is the architecture that it targets. `variables` outlast a launch.

    `is_specific` is the "a" of sm_90a. `workspace`, among the variables, is for a grid's barrier.
    """

    version: Version
    sm: int
    is_specific: bool
    target_line: int
    last_line: int
    files: Mapping[int, str]
    variables: tuple[Variable, ...]
    entries: Mapping[str, Function]
    functions: Mapping[str, Function]
    is_from_llvm: bool
    is_from_old_triton: bool
    dynamic_shared: tuple[Variable, ...]
    workspace: Variable | None

    def require_entry(self) -> None:
        if not self.entries:
            ending = AccyError("no_kernel", "the text ends, and has defined no .entry")
            raise at_line(self.last_line, ending)

    @cached_property
    def function_addresses(self) -> Mapping[str, int]:
        return {name: _FIRST_FUNCTION + 16 * i for i, name in enumerate(self.functions)}

    def sites(self, instructions: Sequence[Instruction]) -> list[Source]:
        """The user's line of each if the PTX gives one, and otherwise the PTX's own.

        For a library's code that is the line that calls it or, failing that, the last one seen.
        """
        own = {number for number, file in self.files.items() if not is_library(file)}
        sites: list[Source] = []
        places: Places = ()
        site: Source | None = None
        for instruction in instructions:
            if instruction.places != places:
                places = instruction.places
                known = [(file, line) for file, line in places if line and file in self.files]
                users = (Source(self.files[file], line) for file, line in known if file in own)
                site = next(users, site if known else None)
            sites.append(site or Source("<ptx>", instruction.line))
        return sites
