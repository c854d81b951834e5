"""Decoding one instruction: its modifiers, its operands, and what it becomes.

A row of `ROWS` consumes the modifiers that it models. Any that are left over are an error.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import FORMATS, WARP, Array, Format, Source, i1
from accy.sanitizer import require_initialized
from fakegpu.emulator.errors import malformed, unmodelled
from fakegpu.emulator.execution.frames import Context, Frame, Key, Step, Supplied
from fakegpu.emulator.execution.spaces import WINDOWS
from fakegpu.emulator.instructions.operations import Operation
from fakegpu.emulator.linking.access_idioms import AccessIdioms
from fakegpu.emulator.parsing.syntax import (
    TYPE_BITS,
    Address,
    Cell,
    Group,
    Instruction,
    Literal,
    Name,
    Negated,
    Operand,
    Register,
    Variable,
)
from fakegpu.emulator.policy import Policy

if TYPE_CHECKING:
    from fakegpu.emulator.linking.provenance import Provenance
from fakegpu.emulator.parsing.tokens import literal_bits

SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
BITS = ("b16", "b32", "b64")
FLOATS = ("f16", "bf16", "f32", "f64")
MOVABLE = (*BITS, *INTEGERS, "f32", "f64")
BYTES = ("b8", "u8", "s8")
# Two elements in one word, the first in its low half.
PAIRS = {f"{type}x2": type for type in ("f16", "bf16", "u16", "s16")}

# Times the size of an element, a smaller index cannot wrap round.
FAR = 1 << 57
# These make another instruction of it, so its operands should not be called malformed.
_OTHER_INSTRUCTIONS = re.compile(r"\.(sp|block_scale|im2col\w*)\b")
_SPACES = {"shared::cta": "shared", "param::entry": "param", "param::func": "param"}
_UNMODELLED = (
    r"%(clock|n?smid|nwarpid|gridid|globaltimer|envreg|pm\d|current_"
    r"|\w*(cluster|_smem)|n?(tid|ctaid)\b)"
)
_CLUSTER_ID = re.compile(r"%(?:(n?)clusterid|cluster_(n?)ctaid)\.([xyz])")
_ID = re.compile(r"%(n?)(tid|ctaid)\.([xyz])")


@functools.cache
def format_of(type: str) -> Format:
    """The format in which NumPy holds a PTX type. Untyped and packed bits are unsigned."""
    if type == "pred":
        return i1
    kind = "i" if type[0] == "s" and type not in PAIRS else "u"
    return FORMATS[type if type in FLOATS else f"{kind}{TYPE_BITS[type]}"]


class Modifiers:
    """What follows an instruction's name. Only the order of its types matters."""

    def __init__(self, opcode: str) -> None:
        self.opcode = opcode
        self.name, *self._left = opcode.split(".")
        if foreign := _OTHER_INSTRUCTIONS.search(opcode):
            raise unmodelled(f"{foreign[0]} in {opcode}")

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

    def space(self, *choices: str) -> str | None:
        """A state space, under either of its names."""
        names = [name for name, space in _SPACES.items() if space in choices]
        found = self.take(*choices, *names)
        return _SPACES.get(found, found) if found else None

    def vector_length(self) -> int:
        found = self.take("v2", "v4", "v8")
        return int(found[1]) if found else 1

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
    """`scaled` is the 64-bit index that the address was made from, where that must not wrap."""

    base: Input
    offset: int
    scaled: Input | None = None

    def read(self, frame: Frame, site: Source) -> Lanes:
        """The address of each lane, as int64."""
        base = self.base.read(frame)
        if frame.taint:
            taint = frame.taint_of(self.base.key)
            require_initialized(frame.access(site), taint, "takes an address from")
        if self.scaled:
            index = self.scaled.read(frame)
            if (is_far := (index >= FAR) | (index <= -FAR)).any():
                who = frame.access(site)
                lane, far = who.first(is_far, index)
                raise who.fault("out_of_bounds", lane, f"uses the index {far}", ", out of bounds.")
        address = base + base.dtype.type(self.offset) if self.offset else base
        return address.view(np.int64) if address.itemsize == 8 else address.astype(np.int64)


class Jump(NamedTuple):
    """To the instruction at `target`, or out of the kernel if that is None."""

    target: int | None


# A value, and its taint by byte.
Held: TypeAlias = tuple[Lanes, Array | None]


class Exchange(NamedTuple):
    """What the lanes of a member mask, the last of `inputs`, compute together.

    They need not be at one instruction, but only at instructions with one `opcode`.
    """

    opcode: str
    inputs: Sequence[Input]
    results: Sequence[Register]
    compute: Callable[..., Sequence[Held]]


class SyncPoint(NamedTuple):
    """An instruction that waits for other lanes.

    `absent` returns, for each lane, a lane that it still waits for or −1. None means all arrived.
    """

    what: str
    absent: Callable[[Frame], Array | None]
    step: Step
    exchange: Exchange | None = None


Action: TypeAlias = Step | Jump | SyncPoint


@dataclass
class KernelInfo:
    """What the instructions of one kernel share. `indices` has some addresses' 64-bit indices."""

    policy: Policy
    idioms: AccessIdioms
    provenance: Provenance
    carry: Register = field(default_factory=lambda: Register("the carry flag", 1))
    indices: dict[Register, tuple[Operand, str]] = field(default_factory=dict)
    # A number for each register that a `wgmma` uses.
    wgmma_registers: dict[Register, int] = field(default_factory=dict)
    # The memory in which `%envreg1` and `%envreg2` say that a grid's barrier is kept.
    workspace: Variable | None = None


class Operands:
    """Checks an instruction's operands against their types, and notes what it reads and writes."""

    def __init__(self, instruction: Instruction, site: Source, around: KernelInfo) -> None:
        self.instruction = instruction
        self.opcode = instruction.opcode
        self.all = instruction.operands
        self.site = site
        self.around = around
        self.reads: list[Register] = []
        self.writes: list[Register] = []
        self.compared: tuple[Input, ...] = ()
        self.variables: list[Variable] = []
        # The kernel's parameters whose addresses it takes.
        self.addressed: list[Variable] = []
        # Each with its state space, which is None for a generic one.
        self.pointers: list[tuple[Pointer, str | None]] = []
        self.operation: Operation | None = None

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
            case Cell(register):
                return self.source(register, type, may_be_wider=True)
            case Literal():
                return Input(_literal(operand, type), dtype)
            case Negated(predicate) if type == "pred":
                return self.source(predicate, type)._replace(is_negated=True)
            case Name("%is_explicit_cluster") if type == "pred":
                return Input(_special("%is_explicit_cluster"), dtype)
            case Name("%envreg1" | "%envreg2" as text) if self.around.workspace:
                return Input(self._workspace(self.around.workspace, text == "%envreg1"), dtype)
            case Name(text) if type in ("b32", "u32", "s32", "b16", "u16", "s16"):
                return Input(_special(text), dtype)
            case Name(text):
                _special(text)
            case Variable():
                return self._address_as(operand, 0, type)
            case Address(Variable() as variable) if self.opcode.startswith(
                ("mov", "cvta", "mapa", "getctarank")
            ):
                return self._address_as(variable, self.address(operand).offset, type)
        raise malformed(f"an operand of {self.opcode} is not a .{type}")

    def destination(self, operand: Operand, type: str, *, may_be_wider: bool = False) -> Register:
        if isinstance(operand, Cell):
            return self.destination(operand.register, type, may_be_wider=True)
        if isinstance(operand, Name):
            if operand.text != "_":
                raise malformed(f"{operand.text} is not a declared register")
            operand = Register("_", TYPE_BITS[type])
        if not isinstance(operand, Register):
            raise malformed(f"the result of {self.opcode} must go to a register")
        self.writes.append(self._sized(operand, type, may_be_wider))
        return operand

    def vector(self, operand: Operand, count: int) -> tuple[Operand, ...]:
        items = operand.items if is_group(operand, "{") else (operand,)
        if len(items) != count:
            raise malformed(f"{self.opcode} takes {count} registers there, not {len(items)}")
        return items

    def pair_of(self, operand: Operand, *types: str, is_required: bool = False) -> list[Register]:
        """Two results that are written `a|b`, or else only the first."""
        if is_group(operand, "|"):
            return [self.destination(*each) for each in zip(operand.items, types, strict=True)]
        if is_required:
            raise malformed(f"{self.opcode} has two results, written a|b")
        return [self.destination(operand, types[0])]

    def integer(self, operand: Operand) -> int:
        if not isinstance(operand, Literal) or operand.float_bits:
            raise unmodelled(f"{self.opcode} with anything but an integer literal there")
        return operand.value

    def address(self, operand: Operand) -> Address:
        if not isinstance(operand, Address) or not -(2**31) <= operand.offset < 2**31:
            raise malformed(f"{self.opcode} needs an address in brackets, with a 32-bit offset")
        return operand

    def pointer(self, operand: Operand, space: str | None) -> Pointer:
        space = space and space.partition("::")[0]
        self.pointers.append((pointer := self._pointer(self.address(operand), space), space))
        return pointer

    def _pointer(self, address: Address, space: str | None) -> Pointer:
        base, offset = address
        if isinstance(base, Variable):
            if space not in (None, base.space):
                raise malformed(
                    f"{base.name} is in .{base.space}, which {self.opcode} does not use"
                )
            key = self._address_of(base, 0 if space else WINDOWS[base.space])
            return Pointer(Input(key, np.dtype(np.int64)), offset)
        if base is not None and base.bits == 32:
            if space not in ("shared", "local", "param"):
                raise unmodelled(f"{self.opcode} with the 32-bit address {base.name}")
            return Pointer(self.source(base, "u32"), offset % 2**32)
        index = self.around.indices.get(base) if base else None
        return Pointer(
            self.source(base or Literal(0), "s64"), offset, index and self.source(*index)
        )

    def _address_as(self, variable: Variable, offset: int, type: str) -> Input:
        if type not in ("b64", "u64", "s64", "b32", "u32", "s32"):
            raise malformed(f"the address of {variable.name} is not a .{type}")
        if TYPE_BITS[type] < 64 and variable.space not in ("shared", "local", "param"):
            raise unmodelled(f"the address of {variable.name} as a .{type}")
        return Input(self._address_of(variable, offset), format_of(type).dtype)

    def _address_of(self, variable: Variable, offset: int) -> Supplied:
        (self.addressed if variable.space == "param" else self.variables).append(variable)
        return Supplied(lambda context: np.int64(context.spaces.addresses[variable] + offset))

    def _workspace(self, variable: Variable, is_high: bool) -> Supplied:
        """Half of its address, which is null unless the launch is cooperative."""
        address = self._address_of(variable, 0).value
        return Supplied(
            lambda context: (
                np.uint32(context.is_cooperative)
                * (address(context) >> 32 * is_high).astype(np.uint32)
            )
        )

    def _sized(self, register: Register, type: str, may_be_wider: bool) -> Register:
        bits = TYPE_BITS[type]
        if register.bits != bits and not (may_be_wider and 64 >= register.bits > bits > 1):
            raise malformed(f"{register.name} is the wrong size for a .{type} in {self.opcode}")
        return register


Row: TypeAlias = Callable[[Modifiers, Operands], Action]


def is_group(operand: Operand, mark: str) -> TypeGuard[Group]:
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


def _cluster_id(context: Context, is_count: bool, is_within: bool, axis: int) -> Lanes:
    """A cluster's place in the grid or, with `is_within`, a block's in its cluster."""
    extent = np.uint32(context.batch.grid.cluster[axis])
    if is_within:
        return extent if is_count else context.batch.block_id(axis) % extent
    return _id(context, is_count, True, axis) // extent


def block_ids() -> dict[Supplied, int]:
    """The axis of each operand that differs between the blocks of a launch with no clusters."""
    names = "ctaid", "clusterid"
    return {_special(f"%{name}.{x}"): axis for name in names for axis, x in enumerate("xyz")}


_ONE, _ONES = np.uint32(1), np.uint32(2**WARP - 1)
_SPECIALS: dict[str, Callable[[Context], Lanes]] = {
    "%laneid": lambda context: context.lane_ids,
    "%lanemask_eq": lambda context: _ONE << context.lane_ids,
    "%lanemask_lt": lambda context: ~(_ONES << context.lane_ids),
    "%lanemask_le": lambda context: ~(_ONES << 1 << context.lane_ids),
    "%lanemask_ge": lambda context: _ONES << context.lane_ids,
    "%lanemask_gt": lambda context: _ONES << 1 << context.lane_ids,
    "%dynamic_smem_size": lambda context: np.uint32(context.spaces.dynamic_bytes),
    "%cluster_ctarank": lambda context: (
        context.batch.block_of % context.batch.grid.cluster_size
    ).astype(np.uint32),
    "%cluster_nctarank": lambda context: np.uint32(context.batch.grid.cluster_size),
    "%is_explicit_cluster": lambda context: np.bool_(context.batch.grid.has_clusters),
    "%warpid": lambda context: (context.batch.rank_of // WARP).astype(np.uint32),
}


@functools.cache
def _special(name: str) -> Supplied:
    if match := _ID.fullmatch(name):
        which = bool(match[1]), match[2] == "ctaid", "xyz".index(match[3])
        return Supplied(lambda context: _id(context, *which), is_uniform=which[0])
    if match := _CLUSTER_ID.fullmatch(name):
        which = bool(match[1] or match[2]), match[2] is not None, "xyz".index(match[3])
        return Supplied(lambda context: _cluster_id(context, *which), is_uniform=which[0])
    if name in _SPECIALS:
        return Supplied(_SPECIALS[name], is_uniform=False)
    if re.match(_UNMODELLED, name):
        raise unmodelled(f"the special register {name}")
    raise malformed(f"{name} is not declared")
