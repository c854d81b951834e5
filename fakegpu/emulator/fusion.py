"""A product and a sum that name no rounding mode are fused, as NVIDIA's assembler fuses them."""

from __future__ import annotations

from collections.abc import Sequence

from fakegpu.emulator.syntax import Group, Instruction, Name, Operand, Register

_PRODUCTS = ("mul.f32", "mul.f64")


def fuse(instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    """Each plain `add` of a plain `mul` becomes an `fma`, if the factors are surely unchanged."""
    if not any(each.opcode in _PRODUCTS for each in instructions):
        return instructions
    names = (x for each in instructions for x in each.operands if isinstance(x, Name))
    targets = {name.labels.get(name.text) for name in names}
    products: list[Instruction] = []
    fused = []
    for place, instruction in enumerate(instructions):
        if place in targets:
            products.clear()
        fused.append(_fused(instruction, products))
        results = _results(instruction)
        products = [each for each in products if not any(x in each.operands for x in results)]
        is_plain = instruction.opcode in _PRODUCTS and instruction.guard is None
        if is_plain and len(instruction.operands) == 3:
            products += [instruction] * (instruction.operands[0] not in instruction.operands[1:])
    return fused


def _results(instruction: Instruction) -> Sequence[Operand]:
    first = instruction.operands[:1]
    return first[0].items if first and isinstance(first[0], Group) else first


def _fused(sum: Instruction, products: Sequence[Instruction]) -> Instruction:
    if not sum.opcode.startswith("add.f") or len(sum.operands) != 3:
        return sum
    to, left, right = sum.operands
    for product in products:
        value, *factors = product.operands
        if (
            isinstance(value, Register)
            and value in (left, right)
            and sum.opcode[3:] == product.opcode[3:]
        ):
            operands = to, *factors, right if value is left else left
            return sum._replace(opcode=f"fma.rn{sum.opcode[3:]}", operands=operands)
    return sum
