"""Which element of a matrix each lane of a warp holds, and moves between the two forms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.ir import WARP, Array, f8e4m3, f8e5m2, f32
from fakegpu.emulator.execution.frames import Frame, by_byte
from fakegpu.emulator.instructions.operands import Input, format_of
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Register

ELEMENT_BITS = {**TYPE_BITS, "b1": 1, "u4": 4, "s4": 4, "e4m3": 8, "e5m2": 8}
_FORMATS = {"tf32": f32, "e4m3": f8e4m3, "e5m2": f8e5m2}
_LANES = np.arange(WARP)[:, None]


def element_dtype(type: str) -> np.dtype[Any]:
    return (_FORMATS.get(type) or format_of(type)).dtype


@dataclass(frozen=True, eq=False)
class Layout:
    """`cells[lane, i]` is the flat position, in a stack of matrices, of a fragment's element."""

    type: str
    shape: tuple[int, int, int]
    cells: Array

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.type]

    @property
    def word(self) -> str:
        """The type of a fragment's registers."""
        return "b64" if self.bits == 64 else "b32"

    @property
    def registers(self) -> int:
        return int(self.cells.shape[1]) * self.bits // TYPE_BITS[self.word]

    @functools.cached_property
    def _holders(self) -> Array:
        return np.unique(self.cells, return_index=True)[1]

    def read(self, frame: Frame, fragment: Sequence[Input]) -> Array:
        """The matrices of all the warps of `frame`."""
        words = read_bytes(frame, fragment)[0].view(fragment[0].dtype)
        if self.bits >= 8:
            return self._matrices(words.view(element_dtype(self.type)))
        ends = np.arange(self.bits, 33, self.bits, dtype=np.uint32)
        raised = (words[..., None] << 32 - ends).view(np.int32 if self.type == "s4" else np.uint32)
        return self._matrices(raised >> 32 - self.bits)

    def taint(self, frame: Frame, fragment: Sequence[Input]) -> Array:
        """As `read`, for the elements' taint."""
        lanes, (data, taint) = len(frame.lanes), read_bytes(frame, fragment)
        taint = np.zeros(data.shape, np.int64) if taint is None else taint
        if self.bits < 8:
            return self._matrices(taint.repeat(8 // self.bits, axis=1))
        return self._matrices(taint.reshape(lanes, -1, self.bits // 8).max(axis=2))

    def write(
        self, frame: Frame, fragment: Sequence[Register], matrices: Array, taint: Array | None
    ) -> None:
        data = self._fragments(matrices).view(np.uint8)
        spread = None if taint is None else self._fragments(taint).repeat(self.bits // 8, axis=1)
        write_bytes(frame, fragment, data, spread)

    def _matrices(self, elements: Array) -> Array:
        by_warp = elements.reshape(-1, self.cells.size)
        return by_warp.take(self._holders, axis=1).reshape(-1, *self.shape[1:])

    def _fragments(self, matrices: Array) -> Array:
        by_warp = matrices.reshape(-1, len(self._holders))
        return by_warp.take(self.cells.ravel(), axis=1).reshape(-1, self.cells.shape[1])


def read_bytes(frame: Frame, fragment: Sequence[Input]) -> tuple[Array, Array | None]:
    """The bytes of registers and their taint, both of shape (lanes, bytes)."""
    words = np.empty((len(frame.lanes), len(fragment)), fragment[0].dtype)
    for i, register in enumerate(fragment):
        words[:, i] = register.read(frame)
    if not any(each.key in frame.taint for each in fragment):
        return words.view(np.uint8), None
    taint = [by_byte(frame.taint.get(each.key), words.itemsize, len(words)) for each in fragment]
    return words.view(np.uint8), np.concatenate(taint).T


def write_bytes(
    frame: Frame, fragment: Sequence[Register], data: Array, taint: Array | None
) -> None:
    """The reverse of `read_bytes`."""
    size = fragment[0].bits // 8
    words = np.ascontiguousarray(np.ascontiguousarray(data).view(f"u{size}").T)
    for i, register in enumerate(fragment):
        own = None if taint is None else taint[:, i * size : (i + 1) * size].T
        frame.write(register, words[i], own)


@functools.cache
def tiled(operand: str, type: str, rows: int, columns: int, elements: int = 0) -> Layout:
    """The layout of `mma`, for an operand "a", "b" or "c". More `elements` than fit are repeats.

    Four lanes share a row of a tile of 8 rows, and tiles go down before they go across. A lane
    has a word of an operand's tile, and two elements of the accumulator's. `b` is transposed.
    """
    run = 2 if operand == "c" else max(32 // ELEMENT_BITS[type], 1)
    height, width = (columns, rows) if operand == "b" else (rows, columns)
    distinct = rows * columns // WARP
    tile, within = np.divmod(np.arange(elements or distinct) % distinct, run)
    across, down = np.divmod(tile, height // 8)
    row, column = 8 * down + _LANES // 4, (4 * across + _LANES % 4) * run + within
    cells = column * height + row if operand == "b" else row * width + column
    return Layout(type, (1, rows, columns), cells)


@functools.cache
def quartered(operand: str, type: str, is_by_row: bool) -> Layout:
    """The layout of m8n8k4 on f16, in which each eight lanes compute their own matmul."""
    own, upper, i = _LANES % 4, 4 * (_LANES // 16), np.arange(8 if operand == "c" else 4)
    row, column = (own, i) if is_by_row else (i, own)
    if type == "f32":
        row, column = (own & 1) + (i & 2), (own & 2) + (i & 5)
    row, column = (row, column + upper) if operand == "b" else (row + upper, column)
    rows, columns = {"a": (8, 4), "b": (4, 8), "c": (8, 8)}[operand]
    return Layout(type, (4, rows, columns), (_LANES // 4 % 4 * rows + row) * columns + column)
