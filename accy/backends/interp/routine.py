"""A kernel made ready to run: each op is looked up once, and becomes a Python closure."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from accy.backends.interp import accesses, control, messages, pure, warps
from accy.backends.interp.control import EXITS, Decoded
from accy.backends.interp.flatten import Listing, flatten
from accy.backends.interp.loops import WRITES
from accy.backends.interp.machine import Block
from accy.ir import AccyError, Kernel, Target, Type, Var

STEPS = {**pure.STEPS, **accesses.STEPS, **warps.STEPS, **messages.STEPS, **control.STEPS}


@dataclass(frozen=True)
class Routine:
    kernel: Kernel
    target: Target
    listing: Listing
    blocks: tuple[Block, ...]
    written: frozenset[Var]
    # The buffers that some loop waits on.
    watched: frozenset[Var]
    # Each kind of atomic update, with the buffer that it is made to.
    updates: frozenset[tuple[Var, str]]
    # An upper bound on the bytes of one thread's registers.
    register_bytes: int


def prepare(kernel: Kernel, target: Target) -> Routine:
    listing = flatten(kernel)
    ops = [instruction.op for instruction in listing.instructions]
    loops = [instruction.loop for instruction in listing.instructions if instruction.loop]
    types = {listing.registers[var]: var.type for op in ops for var in op.results}
    return Routine(
        kernel,
        target,
        listing,
        _blocks(listing),
        frozenset(op.operands[0] for op in ops if op.name in WRITES),
        frozenset(buffer for loop in loops for buffer in loop.buffers),
        frozenset((op.operands[0], op.attrs["kind"]) for op in ops if op.name == "atomic"),
        sum(type.size * type.format.nbytes for type in types.values() if isinstance(type, Type)),
    )


def _blocks(listing: Listing) -> tuple[Block, ...]:
    instructions = listing.instructions
    edges = {0, len(instructions)} | {each.target for each in instructions if each.target >= 0}
    edges |= {at + 1 for at, each in enumerate(instructions) if each.name in EXITS}
    numbers = {start: number for number, start in enumerate(sorted(edges))}
    blocks = []
    for start, end in pairwise(numbers):
        steps, exit = [], None
        for each in instructions[start:end]:
            operands = [listing.registers[var] for var in each.operands]
            results = [listing.registers[var] for var in each.results]
            decoded = Decoded(each, operands, results, numbers[end], numbers.get(each.target, -1))
            if each.name in EXITS:
                exit = EXITS[each.name](decoded)
            elif each.name not in STEPS:
                message = f"the interpreter runs {each.name} only by its expansion"
                raise AccyError("unsupported", message, each.op.source)
            elif results or each.name != "move":
                steps.append(STEPS[each.name](decoded))
        blocks.append(Block(steps, exit))
    return tuple(blocks)
