"""Where each register and constant lies in a warp's frame."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from accy.ir import WARP, Array
from fakegpu.emulator.execution.frames import Frame
from fakegpu.emulator.instructions.operands import Input
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.native.values import Untraceable
from fakegpu.emulator.parsing.syntax import Register

_LINE = 64


def bits_of(operand: Register | Input) -> int:
    """Those of each lane in its slot."""
    if isinstance(operand, Register):
        return operand.bits
    if isinstance(operand.key, Register):
        return operand.key.bits
    return 1 if operand.dtype == bool else 8 * operand.dtype.itemsize


def _lifetimes(program: Program) -> Iterator[tuple[int, int, Register]]:
    """The first and the last instruction at which each register may hold a value."""
    first, last = dict.fromkeys(program.undefined, -1), dict.fromkeys(program.undefined, 0)
    for i, (_, _, operands) in enumerate(program.code):
        for register in (*operands.reads, *operands.writes):
            first.setdefault(register, i)
            last[register] = i
    for body, live in program.loops.items():
        for register in live:
            first[register] = min(first[register], body.start)
            last[register] = max(last[register], body.stop - 1)
    return ((first[register], last[register], register) for register in first)


class Slots:
    """Registers of one width share a slot if they never hold values at once.

    Lanes may be at different instructions, so registers of different widths never do.
    """

    def __init__(self, program: Program) -> None:
        self.frame_bytes = 0
        self._masks_end = 0
        self._words: dict[Register | Input, int] = {}
        self._constants: list[Input] = []
        busy: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for first, last, register in sorted(_lifetimes(program), key=lambda each: each[0]):
            own = busy[register.bits]
            word = heapq.heappop(own)[1] if own and own[0][0] < first else self._new(register.bits)
            self._words[register] = word
            heapq.heappush(own, (last, word))

    def word(self, operand: Register | Input) -> int:
        """The offset of its values, with that of its taint in the upper half."""
        if isinstance(operand, Register):
            return self._words[operand]
        if isinstance(operand.key, Register):
            return self._words[operand.key]
        constant = operand._replace(is_negated=False)
        if constant not in self._words:
            self._words[constant] = self._new(bits_of(constant))
            self._constants.append(constant)
        return self._words[constant]

    def frames(self, frame: Frame) -> Array:
        """Those of a block's warps, with the constants that `frame` has for the block's threads."""
        threads = len(frame.lanes)
        warps = -(-threads // WARP)
        frames = np.zeros((warps, self.frame_bytes), np.uint8)
        for constant in self._constants:
            value, start = constant.read(frame), self._words[constant] % 2**32
            if value.ndim:
                value = np.resize(value, (warps, WARP))
            if value.dtype == bool:
                frames[:, start : start + 4] = 255 * value
            else:
                frames[:, start : start + WARP * value.itemsize].view(value.dtype)[:] = value
        return frames

    def _new(self, bits: int) -> int:
        if bits > 64:
            raise Untraceable(f"a register of {bits} bits")
        values = self._mask() if bits == 1 else self._lines(WARP * bits // 8)
        return self._mask() << 32 | values

    def _mask(self) -> int:
        if self._masks_end % _LINE == 0:
            self._masks_end = self._lines(_LINE)
        self._masks_end += 4
        return self._masks_end - 4

    def _lines(self, nbytes: int) -> int:
        start = self.frame_bytes
        self.frame_bytes += nbytes + -nbytes % _LINE
        return start
