"""Finds the `Wait` of lanes that spin in a loop which may also write, such as a count of its tries.

That takes the bytes that each access can touch, whether or not it has run yet. An access whose
address varies from trip to trip may touch any byte of the buffer that its pointer is in.
"""

from __future__ import annotations

import contextlib
import re
from typing import cast

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import AccyError, Array
from accy.sanitizer import Bytes, Repeats, Wait, contents_of, overlap
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.instructions.operands import Input, Operands, Pointer
from fakegpu.emulator.linking.flow import Slicer
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Address, Register

_PLAIN_ACCESS = re.compile(r"(ldu?|st|atom|red)\.")
_SPACE = re.compile(r"\.(global|shared|local|const)\b")
# No buffer has a lower address, so a smaller number is an offset.
_LEAST_POINTER = 1 << 36
# Most waits end, or are found to be stuck, before their exit's state has repeated this often.
_REPEATS_BEFORE_SEARCH = 2


class Spin:
    """Follows one set of lanes through one loop."""

    def __init__(self, slicer: Slicer, lanes: Array) -> None:
        self.lanes = lanes
        # What the lanes wait for, if the loop is stuck at the latest look.
        self.wait: Wait | None = None
        self._slicer = slicer
        self._slice = slicer.exit
        self._repeats, self._count = Repeats(), 0

    def is_idle(self, frame: Frame, turn: int) -> bool:
        """Whether the state has repeated within this `turn`, in which no other lanes have run."""
        if self.wait:
            self.wait = self.wait._replace(contents=contents_of(self.wait.awaited))
            return self._repeats.sees((turn, self.wait.contents), self._state(frame))
        if self._count < _REPEATS_BEFORE_SEARCH:
            self._count += self._repeats.sees(None, self._state(frame))
            if self._count == _REPEATS_BEFORE_SEARCH:
                # A bad address is no fault until some lane uses it.
                with contextlib.suppress(AccyError):
                    self._search(frame)
                return self.is_idle(frame, turn)
        return False

    def _state(self, frame: Frame) -> list[bytes]:
        return [frame[register].tobytes() for register in self._slice.state]

    def _search(self, frame: Frame) -> None:
        """A write to bytes that decide the loop decides it too, as a broadcast of a flag does."""
        slicer, deciding = self._slicer, self._slicer.exit
        if slicer.is_asynchronous or not self._meets_no_others(frame):
            return
        places: dict[Operands, list[Bytes]] = {}
        roots: list[Operands] = []
        while True:
            for access in {*deciding.accesses, *slicer.writes} - places.keys():
                if (found := self._place(frame, access)) is None:
                    return
                places[access] = found
            awaited = [each for access in deciding.accesses for each in places[access]]
            others = [each for each in slicer.writes if each not in deciding.accesses]
            if not (more := [each for each in others if overlap(places[each], awaited)]):
                written = [each for access in others for each in places[access]]
                self._slice, self.wait = deciding, Wait(awaited, (), written)
                return
            roots += more
            deciding = slicer.slice(roots)

    def _meets_no_others(self, frame: Frame) -> bool:
        """Lanes outside the loop may need it to go on arriving at its barriers."""
        if not self._slicer.meets:
            return True
        batch, others = frame.context.batch, frame.context.awaited.copy()
        group_of = batch.block_of if self._slicer.meets == "block" else batch.warp_of
        others[frame.lanes] = False
        return not np.isin(group_of[others], group_of[frame.lanes]).any()

    def _place(self, frame: Frame, access: Operands) -> list[Bytes] | None:
        """The bytes that these lanes can touch with `access`, if they are known."""
        address, opcode = next(x for x in access.all if type(x) is Address), access.opcode
        space = match[1] if (match := _SPACE.search(opcode)) else None
        may_be_remote = space is None and frame.context.batch.grid.cluster_size > 1
        if may_be_remote or not _PLAIN_ACCESS.match(opcode):
            return None
        base, who = address.base, frame.access(access.site)
        if isinstance(base, Register) and self._slicer.invariant(base) is None:
            return self._buffers(frame, access, space, base)
        pointer = Operands(access.instruction, access.site, access.around).pointer(address, space)
        if (addresses := self._read(frame, access, pointer._replace(scaled=None))) is None:
            return None
        found = (
            piece.region.memory.bytes_at(piece.part_of(who), piece.offsets, _width(opcode))
            for piece in frame.context.spaces.pieces(who, space, addresses)
        )
        return [each for each in found if each.at is None or each.at.size]

    def _buffers(
        self, frame: Frame, access: Operands, space: str | None, base: Register
    ) -> list[Bytes] | None:
        spaces, who = frame.context.spaces, frame.access(access.site)
        if space in ("shared", "local"):
            return [Bytes(each.memory.allocation, None) for each in spaces.regions_in(space)]
        found = []
        for register in self._slicer.pointers(base) or ():
            values = self._read(frame, access, Pointer(Input(register, np.dtype(np.int64)), 0))
            if values is None:
                return None
            if (abs(values) >= _LEAST_POINTER).any():
                pieces = spaces.pieces(who, space, values)
                found += [Bytes(each.region.memory.allocation, None) for each in pieces]
        return found or None

    def _read(self, frame: Frame, access: Operands, pointer: Pointer) -> Lanes | None:
        """An invariant or carried pointer, unless it is uninitialised."""
        # This frame is never closed, so the lanes' own registers stay as they are.
        scratch, key = frame.part(np.arange(len(frame.lanes))), pointer.base.key
        for step in (isinstance(key, Register) and self._slicer.invariant(key)) or ():
            cast(Step, step)(scratch)
        pointer.base.read(scratch)
        return None if key in scratch.taint else pointer.read(scratch, access.site)


def _width(opcode: str) -> int:
    words = opcode.split(".")
    count = next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), 1)
    return count * max(TYPE_BITS.get(word, 0) for word in words) // 8
