"""Tile IR as data, and the table of its instructions that the text and the bytecode both read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from accy.ir import Constant, Format, Shape


class TileType(NamedTuple):
    """Tile IR's integers have no sign, so here they are all of the signed formats."""

    format: Format
    shape: Shape = ()
    is_pointer: bool = False

    @staticmethod
    def of(format: Format, shape: Shape = (), *, is_pointer: bool = False) -> TileType:
        return TileType(format.signed if format.is_integer else format, shape, is_pointer)


TOKEN = None
ValueType: TypeAlias = TileType | None


@dataclass(frozen=True, eq=False)
class Value:
    type: ValueType


@dataclass(frozen=True)
class Instruction:
    """`token` orders it after earlier effects. An attribute that is left out has its default."""

    name: str
    results: tuple[Value, ...]
    operands: tuple[Value, ...]
    attrs: Mapping[str, Any]
    blocks: tuple[InstructionBlock, ...] = ()
    token: Value | None = None


@dataclass(frozen=True)
class InstructionBlock:
    params: tuple[Value, ...]
    instructions: list[Instruction] = field(default_factory=list)


class Global(NamedTuple):
    name: str
    contents: Constant
    align: int


@dataclass(frozen=True)
class Module:
    """One entry, and its globals."""

    name: str
    body: InstructionBlock
    globals: tuple[Global, ...]


class Form(NamedTuple):
    """`text` follows the name, and `fields` lie between the result types and the operands.

    In `text`, {operands} and {types} list the operands and their types, {0} and {t0} are the
    first of each, {result} lists the result types, and other names are fields. A `variadic`
    instruction's bytecode counts its results and its operands.
    """

    opcode: int
    text: str
    fields: tuple[str, ...] = ()
    variadic: bool = False


# Each choice's code is its position.
CHOICES = {
    "rounding": ("nearest_even", "zero", "negative_inf", "positive_inf"),
    "sign": ("unsigned", "signed"),
    "ordering": ("unordered", "ordered"),
    "predicate": (
        *("equal", "not_equal", "less_than", "less_than_or_equal"),
        *("greater_than", "greater_than_or_equal"),
    ),
}
# Fields that always have one code, which the text leaves out.
FIXED = {"no_flags": 0, "wraps": 0, "weak": 0, "truncates": 1, "toward_zero": 6}


def _forms(
    text: str, fields: str = "", *, variadic: bool = False, **opcodes: int
) -> dict[str, Form]:
    return {
        name.rstrip("_"): Form(opcode, text, tuple(fields.split()), variadic)
        for name, opcode in opcodes.items()
    }


_PLAIN = "{operands} : {result}"
_CHANGE = " : {types} -> {result}"
_SIGNED = "{operands} {sign} : {result}"
_AGGREGATE = "{0} dim={dim}%s identities=[{identity}]" + _CHANGE + " \n{block_params} {blocks}"
_MEMORY = "weak {operands}{token}{hints}" + _CHANGE

FORMS = {
    **_forms(_PLAIN, absi=0x01, andi=0x04, ceil=0x0D, floor=0x27, mulhii=0x4D, ori=0x52, xori=0x6C),
    **_forms(_PLAIN, "wraps", addi=0x03, muli=0x4E, negi=0x50, shli=0x60, subi=0x68),
    **_forms(_SIGNED, "sign", maxi=0x46, mini=0x48, remi=0x5A, shri=0x61),
    **_forms(_SIGNED, "sign truncates", divi=0x15),
    **_forms(
        "{operands} {rounding} : {result}",
        "no_flags rounding",
        addf=0x02,
        divf=0x14,
        fma=0x28,
        mulf=0x4C,
        sqrt=0x64,
        subf=0x67,
    ),
    **_forms("{operands}{propagate_nan} : {result}", "propagate_nan", maxf=0x45, minf=0x47),
    **_forms(
        "{predicate} {ordering} {operands} : {t0} -> {result}", "predicate ordering", cmpf=0xE
    ),
    **_forms("{predicate} {operands}, {sign} : {t0} -> {result}", "predicate sign", cmpi=0x0F),
    **_forms("{operands} : {t0}, {result}", select=0x5F),
    **_forms("{operands}" + _CHANGE, bitcast=0x09, broadcast=0x0B, offset=0x51, reshape=0x5B),
    **_forms("{0}" + _CHANGE, "wraps", trunci=0x6B),
    **_forms("{0} {sign}" + _CHANGE, "sign", exti=0x25),
    **_forms("{0} {rounding}" + _CHANGE, "rounding", ftof=0x2A),
    **_forms("{0} {sign} " + _CHANGE, "sign toward_zero", ftoi=0x2B),
    **_forms("{0} {sign} {rounding}" + _CHANGE, "sign rounding", itof=0x3B),
    **_forms("{contents} : {result}", "contents", constant=0x10),
    **_forms(": {result}", iota=0x3A, make_token=0x44),
    **_forms(": {r0}", get_num_tile_blocks=0x2E, get_tile_block_id=0x30),
    **_forms("{operands} dim = {dim}" + _CHANGE, "dim", cat=0x0C),
    **_forms("{0} {order}" + _CHANGE, "order", permute=0x53),
    **_forms("{0}[{indices}] : {t0} -> {result}", variadic=True, extract=0x26),
    **_forms("{operands} : {types}", "no_flags", mmaf=0x49),
    **_forms("{operands} {sign} {sign} : {types}", "sign sign", mmai=0x4A),
    **_forms(_AGGREGATE % "", "dim identity", variadic=True, reduce=0x58),
    **_forms(_AGGREGATE % " reverse={reverse}", "dim reverse identity", variadic=True, scan=0x5E),
    **_forms("{symbol} : {result}", "symbol", get_global=0x2C),
    **_forms(
        "num_elem = {size}, alignment = {align} : {result}", "no_flags size align", alloca=0x71
    ),
    **_forms(_MEMORY, "present weak hints", load_ptr_tko=0x3D, store_ptr_tko=0x65),
    **_forms(_PLAIN, variadic=True, join_tokens=0x3C),
    **_forms("{0}, {message} : {t0}", "message", assert_=0x05),
    **_forms("{message}{printed} -> {result}", "present message", variadic=True, print_tko=0x55),
    **_forms("{0}{gives} {blocks}", if_=0x32),
    **_forms("{range}{carries} {blocks}", "unsigned", variadic=True, for_=0x29),
    **_forms("{state} {blocks}", variadic=True, loop=0x41),
    **_forms("{handed}", variadic=True, break_=0x0A, continue_=0x11, return_=0x5C, yield_=0x6D),
}
