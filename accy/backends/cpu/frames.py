"""Keeps the values that outlive a suspension in the thread's frame.

A *stretch* is the blocks from one that follows a suspension up to the next such. Control flow is
structured, so a stretch's first block dominates the rest. A value that is used in a stretch
other than its own is stored where it is made, and loaded where that stretch starts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from accy.backends.cpu.abi import CACHE_LINE, WORD, round_up
from accy.backends.cpu.builder import BasicBlock, Value

_REGISTER = re.compile(r"%v\d+")


def keep_in_frame(blocks: Sequence[BasicBlock], frame: Value, start: int) -> int:
    """Rewrite `blocks` to use `frame` from byte `start` on, and give the first byte left free."""
    heads: dict[BasicBlock, BasicBlock] = {}
    made: dict[str, tuple[Value, BasicBlock]] = {}
    head = blocks[0]
    for block in blocks:
        head = heads[block] = block if block.follows_suspension else head
        for value, _ in (*block.phis, *block.instructions):
            if value is not None:
                made[value.name] = value, block
    wanted: dict[BasicBlock, dict[str, None]] = {head: {} for head in heads.values()}

    def rename(name: str, user: BasicBlock) -> str:
        if name not in made or heads[made[name][1]] is heads[user]:
            return name
        wanted[heads[user]][name] = None
        return f"{name}.{heads[user].label}"

    for block in blocks:
        _rename_uses(block, rename)

    slots: dict[str, int] = {}
    for name in dict.fromkeys(name for names in wanted.values() for name in names):
        value, _ = made[name]
        nbytes = WORD if value.is_pointer else value.format.nbytes * math.prod(value.shape)
        slots[name] = round_up(start, min(CACHE_LINE, 1 << (nbytes - 1).bit_length()))
        start = slots[name] + nbytes

    def slot(name: str, pointer: str) -> tuple[None, str]:
        return None, f"{pointer} = getelementptr i8, {frame}, i64 {slots[name]}"

    for block in blocks:
        moves: list[tuple[Value | None, str]] = []
        for name in wanted.get(block, ()):
            copy = f"{name}.{block.label}"
            moves.append(slot(name, f"{copy}.slot"))
            moves.append((None, f"{copy} = load {made[name][0].type}, ptr {copy}.slot, align 1"))
        for value, text in (*((phi, "") for phi, _ in block.phis), *block.instructions):
            if text:
                moves.append((value, text))
            if value is not None and value.name in slots:
                moves.append(slot(value.name, f"{value.name}.slot"))
                moves.append((None, f"store {value}, ptr {value.name}.slot, align 1"))
        block.instructions = moves
    return start


def _rename_uses(block: BasicBlock, rename: Callable[[str, BasicBlock], str]) -> None:
    for _, edges in block.phis:
        edges[:] = [(replace(x, name=rename(x.name, source)), source) for x, source in edges]
    block.instructions = [
        (value, _REGISTER.sub(lambda found: rename(found[0], block), text))
        for value, text in block.instructions
    ]
