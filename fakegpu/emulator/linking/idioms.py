"""Instructions whose meaning depends on their neighbours, or on the module's target."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from fakegpu.emulator.parsing.syntax import Group, Instruction, Label, Operand, Register

_PRODUCTS = ("mul.f32", "mul.f64")
_FLUSHED_OF_OLD = re.compile(
    r"(abs|add|cos|cvt|div|ex2|fma|lg2|mad|max|min|mul|neg|rcp|rsqrt|setp|sin|sqrt|sub)(?!.*ftz)"
    r"(?=\..*f32)|(set|slct)(?!.*ftz)(?=\..*f32$)"
)


def modernized(instruction: Instruction) -> Instruction:
    """What an instruction for sm_1x means on a later GPU: f32 flushes, and `mad` rounds."""
    opcode = re.sub(r"^mad(?=(\.ftz)?(\.sat)?\.f(32|64)$)", "mad.rn", instruction.opcode)
    return instruction._replace(opcode=f"{opcode}.ftz" if _FLUSHED_OF_OLD.match(opcode) else opcode)


def fuse(instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    """Each plain `add` of a plain `mul` becomes an `fma`, as in NVIDIA's assembler.

    That is done only where the factors are surely unchanged.
    """
    if not any(each.opcode in _PRODUCTS for each in instructions):
        return instructions
    targets = {x.place for each in instructions for x in each.operands if isinstance(x, Label)}
    fused: list[Instruction] = []
    # Where each register was last written, since the last place that a branch can reach.
    written: dict[Register, int] = {}
    for place, instruction in enumerate(instructions):
        if place in targets:
            written.clear()
        fused.append(_fused(instruction, instructions, written))
        written.update((x, place) for x in registers(instruction.operands[:1]))
    return fused


def registers(operands: Sequence[Operand]) -> list[Register]:
    flat = (x for each in operands for x in (each.items if isinstance(each, Group) else [each]))
    return [x for x in flat if isinstance(x, Register)]


def _fused(
    sum: Instruction, code: Sequence[Instruction], written: Mapping[Register, int]
) -> Instruction:
    if sum.opcode not in ("add.f32", "add.f64") or len(sum.operands) != 3:
        return sum
    to, left, right = sum.operands
    for place in sorted(written[x] for x in registers([left, right]) if x in written):
        opcode, (value, *factors), guard, *_ = code[place]
        is_plain = opcode == f"mul{sum.opcode[3:]}" and guard is None and len(factors) == 2
        if is_plain and all(written.get(x, -1) < place for x in registers(factors)):
            operands = to, *factors, right if value is left else left
            return sum._replace(opcode=f"fma.rn{sum.opcode[3:]}", operands=operands)
    return sum
