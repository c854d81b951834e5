"""Decoding one instruction: its modifiers, its operands, and what it becomes.

A row takes the modifiers that it models, and any that are left are refused.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from accy.backends.interp.rounding import Lanes
from accy.ir import FORMATS, WARP, Array, Format, Source, i1
from fakegpu.emulator.frames import Context, Frame, Key, Step, Supplied
from fakegpu.emulator.spaces import WINDOWS
from fakegpu.emulator.syntax import (
    TYPE_BITS,
    Address,
    Group,
    Instruction,
    Literal,
    Name,
    Negated,
    Operand,
    Register,
    Variable,
    malformed,
    unmodelled,
)
from fakegpu.emulator.tokens import literal_bits

SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
BITS = ("b16", "b32", "b64")
FLOATS = ("f16", "bf16", "f32", "f64")
BYTES = ("b8", "u8", "s8")

_ID = re.compile(r"%(n?)(tid|ctaid)\.([xyz])")


@functools.cache
def format_of(type: str) -> Format:
    """The format in which NumPy holds a PTX type. Untyped and packed bits are unsigned."""
    if type == "pred":
        return i1
    return FORMATS[type if type in FLOATS else f"{'i' if type[0] == 's' else 'u'}{TYPE_BITS[type]}"]


class Modifiers:
    """What follows an instruction's name. Only the order of its types matters."""

    def __init__(self, opcode: str) -> None:
        self.opcode = opcode
        self.name, *self._left = opcode.split(".")

    def take(self, *choices: str) -> str | None:
        for modifier in self._left:
            if modifier in choices:
                self._left.remove(modifier)
                return modifier
        return None

    def flag(self, modifier: str) -> bool:
        return self.take(modifier) is not None

    def need(self, *choices: str) -> str:
        if (found := self.take(*choices)) is None:
            raise unmodelled(f"{self.opcode}, only {self.name} with one of .{' .'.join(choices)}")
        return found

    def finish(self) -> None:
        if self._left:
            raise unmodelled(f".{self._left[0]} in {self.opcode}")


class Input(NamedTuple):
    """An operand, and the type that it is read as."""

    key: Key
    dtype: np.dtype[Any]
    is_negated: bool = False

    def read(self, frame: Frame) -> Lanes:
        key, dtype, is_negated = self
        value = frame[key]
        if value.dtype is not dtype:
            if value.itemsize > dtype.itemsize:
                value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
            value = value.view(dtype)
        return ~value if is_negated else value


def extended(value: Lanes, register: Register) -> Lanes:
    """A result for a register that may be wider. Only a signed integer extends its sign."""
    if 8 * value.itemsize >= register.bits:
        return value
    integer = value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
    return integer.astype(f"{integer.dtype.kind}{register.bits // 8}")


class Pointer(NamedTuple):
    base: Input
    offset: int

    def read(self, frame: Frame, site: Source) -> Lanes:
        """The address of each lane, as int64."""
        base = self.base.read(frame)
        if frame.marks:
            marks = frame.marks_of(self.base.key)
            frame.access(site).require_initialized(marks, "takes an address from")
        address = base + base.dtype.type(self.offset) if self.offset else base
        return address.view(np.int64) if address.itemsize == 8 else address.astype(np.int64)


class Jump(NamedTuple):
    """To the instruction at `target`, or out of the kernel if that is None."""

    target: int | None


class Meeting(NamedTuple):
    """An instruction that waits for other lanes.

    `absent` gives each lane one that it still waits for, or −1; and None if all have come.
    Unless it `is_aligned`, the ISA lets them come to another instruction of the same kind.
    """

    what: str
    absent: Callable[[Frame], Array | None]
    step: Step
    is_aligned: bool = False


Action: TypeAlias = Step | Jump | Meeting


class Operands:
    """Checks an instruction's operands against their types, and notes what it reads and writes."""

    def __init__(
        self,
        instruction: Instruction,
        site: Source,
        params: Sequence[Variable],
        cells: dict[Variable, Register],
    ) -> None:
        self.instruction = instruction
        self.opcode = instruction.opcode
        self.all = instruction.operands
        self.site = site
        self.params = params
        self.reads: list[Register] = []
        self.writes: list[Register] = []
        self.compared: tuple[Input, ...] = ()
        self.variables: list[Variable] = []
        self._cells = cells

    def exactly(self, *counts: int) -> tuple[Operand, ...]:
        if len(self.all) not in counts:
            raise malformed(f"{self.opcode} takes {counts[0]} operands, not {len(self.all)}")
        return self.all

    def source(self, operand: Operand, type: str, *, may_be_wider: bool = False) -> Input:
        dtype = format_of(type).dtype
        match operand:
            case Register():
                self.reads.append(self._sized(operand, type, may_be_wider))
                return Input(operand, dtype)
            case Literal():
                return Input(_literal(operand, type), dtype)
            case Negated(predicate) if type == "pred":
                return self.source(predicate, type)._replace(is_negated=True)
            case Name(text) if type in ("b32", "u32", "s32", "b16", "u16", "s16"):
                return Input(_special(text), dtype)
            case Name(text):
                _special(text)
            case Variable(space=space) if type in ("b64", "u64", "s64", "b32", "u32", "s32"):
                if space == "param" or (dtype.itemsize < 8 and not WINDOWS[space]):
                    raise unmodelled(f"the address of {operand.name} as a .{type}")
                return Input(self._address_of(operand, 0), dtype)
        raise malformed(f"an operand of {self.opcode} is not a .{type}")

    def destination(self, operand: Operand, type: str, *, may_be_wider: bool = False) -> Register:
        if isinstance(operand, Name):
            if operand.text != "_":
                raise malformed(f"{operand.text} is not a declared register")
            operand = Register("_", TYPE_BITS[type])
        if not isinstance(operand, Register):
            raise malformed(f"the result of {self.opcode} must go to a register")
        self.writes.append(self._sized(operand, type, may_be_wider))
        return operand

    def vector(self, operand: Operand, count: int) -> tuple[Operand, ...]:
        items = operand.items if is_group(operand, "{") else (operand,)  # type: ignore[union-attr]
        if len(items) != count:
            raise malformed(f"{self.opcode} takes {count} registers there, not {len(items)}")
        return items

    def pair(self, operand: Operand) -> tuple[Operand, ...]:
        """One result, or two that are written `a|b`."""
        return operand.items if isinstance(operand, Group) and operand.mark == "|" else (operand,)

    def integer(self, operand: Operand) -> int:
        if not isinstance(operand, Literal) or operand.float_bits:
            raise unmodelled(f"{self.opcode} with anything but an integer literal there")
        return operand.value

    def address(self, operand: Operand) -> Address:
        if not isinstance(operand, Address) or not -(2**31) <= operand.offset < 2**31:
            raise malformed(f"{self.opcode} needs an address in brackets, with a 32-bit offset")
        return operand

    def pointer(self, operand: Operand, space: str | None) -> Pointer:
        base, offset = self.address(operand)
        if isinstance(base, Variable):
            if base.space not in WINDOWS or space not in (None, base.space):
                raise malformed(
                    f"{base.name} is in .{base.space}, which {self.opcode} does not use"
                )
            key = self._address_of(base, 0 if space else WINDOWS[base.space])
            return Pointer(Input(key, np.dtype(np.int64)), offset)
        if isinstance(base, Register) and base.bits == 32 and space in ("shared", "local"):
            return Pointer(self.source(base, "u32"), offset % 2**32)
        return Pointer(self.source(base or Literal(0), "s64"), offset)

    def cell(self, variable: Operand | None) -> Register:
        """The register that stands for a call's argument or result."""
        if not isinstance(variable, Variable) or variable.space != "param" or variable.count != 1:
            raise unmodelled(f"{self.opcode} on anything but a scalar .param variable")
        if variable in self.params:
            raise malformed(f"{variable.name} is a parameter of the kernel")
        return self._cells.setdefault(variable, Register(variable.name, TYPE_BITS[variable.type]))

    def _address_of(self, variable: Variable, window: int) -> Supplied:
        self.variables.append(variable)
        return Supplied(lambda context: np.int64(context.spaces.addresses[variable] + window))

    def _sized(self, register: Register, type: str, may_be_wider: bool) -> Register:
        bits = TYPE_BITS[type]
        if register.bits != bits and not (may_be_wider and register.bits > bits > 1):
            raise malformed(f"{register.name} is the wrong size for a .{type} in {self.opcode}")
        return register


Row: TypeAlias = Callable[[Modifiers, Operands], Action]


def is_group(operand: Operand, mark: str) -> bool:
    return isinstance(operand, Group) and operand.mark == mark


@functools.lru_cache(maxsize=4096)
def _literal(literal: Literal, type: str) -> Supplied:
    format = format_of(type)
    value = format.unsigned.dtype.type(literal_bits(literal, type)).view(format.dtype)
    return Supplied(lambda context: value)


def _id(context: Context, is_count: bool, is_block: bool, axis: int) -> Lanes:
    batch = context.batch
    if is_count:
        return np.uint32((batch.grid.blocks if is_block else batch.grid.block)[axis])
    return batch.block_id(axis) if is_block else batch.thread_id(axis)


_SPECIALS: dict[str, Callable[[Context], Lanes]] = {
    "%laneid": lambda context: context.lane_ids,
    "%warpid": lambda context: (context.batch.rank_of // WARP).astype(np.uint32),
}


@functools.cache
def _special(name: str) -> Supplied:
    if match := _ID.fullmatch(name):
        which = bool(match[1]), match[2] == "ctaid", "xyz".index(match[3])
        return Supplied(lambda context: _id(context, *which))
    if name in _SPECIALS:
        return Supplied(_SPECIALS[name])
    if re.match(
        r"%(clock|lanemask|n?smid|nwarpid|gridid|globaltimer|envreg|pm\d|n?cluster|\w+_smem)", name
    ):
        raise unmodelled(f"the special register {name}")
    raise malformed(f"{name} is not declared")
