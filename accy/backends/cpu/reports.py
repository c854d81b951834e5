"""What a running kernel tells the host: lines to print, and faults."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from accy.backends.cpu.abi import WORD
from accy.backends.cpu.warps import SHORT_WARP
from accy.ir import AccyError, Dim3, Op, Var
from accy.ir.kernel_ops import PRINTF_FLOATS


@dataclass
class Reports:
    """Collects one launch's reports by block, so their order does not depend on the threads."""

    kernel: str
    ops: Sequence[Op]
    grid: Dim3
    block: Dim3
    lines: list[tuple[Dim3, str]] = field(default_factory=list)
    faults: list[tuple[Dim3, AccyError]] = field(default_factory=list)

    def receive(self, site: int, x: int, y: int, z: int, rank: int, words: int) -> None:
        op = self.ops[site - 1]
        if op.name == "print":
            self.lines.append(((z, y, x), _line(op, words)))
            return
        width, height, _ = self.block
        thread = rank % width, rank // width % height, rank // (width * height)
        who = f"thread {_position(thread, self.block)} of block {_position((x, y, z), self.grid)}"
        kind, action = _fault(op)
        error = AccyError(kind, f"in kernel {self.kernel!r}, {who} {action}", op.source)
        self.faults.append(((z, y, x), error))

    def deliver(self) -> None:
        """Print the lines, and raise the fault of the earliest block that had one."""
        for _, line in sorted(self.lines, key=lambda entry: entry[0]):
            print(line)
        if self.faults:
            raise min(self.faults, key=lambda entry: entry[0])[1]


def _position(ids: Dim3, extents: Dim3) -> str:
    return str(ids[0] if extents[1:] == (1, 1) else ids)


def _fault(op: Op) -> tuple[str, str]:
    """The kind of error, and what the thread did."""
    if op.name == "barrier":
        return "divergent_barrier", "reaches a barrier, but not every thread of its block does"
    if op.name == "warp_barrier":
        return "divergent_barrier", "reaches a warp op, but not every lane of its warp does"
    if op.attrs["message"] == SHORT_WARP:
        return "divergent_barrier", SHORT_WARP
    return "assertion", f"fails an assertion: {op.attrs['message']}"


def _line(op: Op, words: int) -> str:
    first, *pieces = op.attrs["pieces"]
    shown = (_shown(var, words + WORD * position) for position, var in enumerate(op.operands))
    return str(first) + "".join(text + piece for text, piece in zip(shown, pieces, strict=True))


def _shown(var: Var, address: int) -> str:
    word = ctypes.string_at(address, WORD)
    if var.format.is_float:
        return PRINTF_FLOATS[var.format] % struct.unpack("d", word)
    return str(int.from_bytes(word, "little", signed=var.format.is_signed))
