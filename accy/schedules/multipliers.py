"""How a GPU block multiplies two shared tiles: with each thread's own FMAs, or with `mma`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from accy import kernel as k
from accy.ir import WARP, Format, GpuTarget, Op, bf16, f16, f32
from accy.kernel import Value
from accy.schedules.addressing import widen
from accy.schedules.index import Index, lanes
from accy.schedules.loops import fold
from accy.schedules.products import multiply_add
from accy.schedules.tiles import Tiles
from accy.schedules.writer import Writer
from accy.tracing.elementwise import tf32_round

Sums: TypeAlias = list[Value]
Cell: TypeAlias = tuple[Index, Index]


@dataclass(frozen=True)
class Multiplier(ABC):
    """The threads of a block, sharing out `rows` × `columns` sums in the format `format`."""

    writer: Writer
    thread: Index
    format: Format
    rows: int
    columns: int

    @abstractmethod
    def cells(self) -> list[Cell]:
        """The row, and the vector of columns, that each of this thread's sums stands for."""

    @abstractmethod
    def add(self, sums: Sums, a: Tiles, b: Tiles, stage: Index) -> Sums:
        """`sums` plus the product of one stage's tiles."""

    def zeros(self) -> Sums:
        return [widen(k.constant(self.format, 0), column.lane) for _, column in self.cells()]


class _Fma(Multiplier):
    """Sixteen threads lie along a row, each with vectors of up to four columns."""

    def _lines(self) -> tuple[list[Index], list[Index]]:
        down, across = divmod(self.thread, 16)
        width = min(self.columns // 16, 4)
        rows = [down + row for row in range(0, self.rows, down.high + 1)]
        starts = range(0, self.columns, 16 * width)
        return rows, [across * width + lanes(width) + start for start in starts]

    def cells(self) -> list[Cell]:
        rows, columns = self._lines()
        return [(row, column) for row in rows for column in columns]

    def add(self, sums: Sums, a: Tiles, b: Tiles, stage: Index) -> Sums:
        rows, columns = self._lines()

        def step(term: Index, sums: Sums) -> Sums:
            lefts = [a.read(stage, row, term).astype(self.format) for row in rows]
            rights = [b.read(stage, column, term).astype(self.format) for column in columns]
            before = iter(sums)
            return [multiply_add(x, y, next(before)) for x in lefts for y in rights]

        return fold(self.writer.format, a.terms, sums, step)


class _Mma(Multiplier):
    """Two warps lie along a row, each with tiles of 16 × 8. A sum is half of a fragment."""

    def _lines(self) -> tuple[list[Index], list[Index], Index, Index]:
        warp, lane = divmod(self.thread, WARP)
        down, across = divmod(warp, 2)
        height, span = self.rows // (down.high + 1), self.columns // 2
        tops = [down * height + top for top in range(0, height, 16)]
        lefts = [across * span + left for left in range(0, span, 8)]
        return tops, lefts, *divmod(lane, 4)

    def cells(self) -> list[Cell]:
        tops, lefts, group, member = self._lines()
        return [
            (top + group + half, left + member * 2 + lanes(2))
            for top in tops
            for left in lefts
            for half in (0, 8)
        ]

    def add(self, sums: Sums, a: Tiles, b: Tiles, stage: Index) -> Sums:
        tops, lefts, group, member = self._lines()
        pair = 4 // a.buffer.format.nbytes  # the terms in one register
        depth = 8 * pair

        def fragment(tiles: Tiles, lines: Sequence[Index], first: Index) -> Value:
            terms = [first + member * pair + lanes(pair) + half for half in (0, depth // 2)]
            parts = [tiles.read(stage, line, term) for term in terms for line in lines]
            joined = _join(parts)
            return tf32_round(joined) if joined.format is f32 else joined

        def step(trip: Index, sums: Sums) -> Sums:
            xs = [fragment(a, (top + group, top + group + 8), trip * depth) for top in tops]
            ys = [fragment(b, (left + group,), trip * depth) for left in lefts]
            before, after = iter(sums), []
            for x in xs:
                for y in ys:
                    total = k.mma(x, y, _join([next(before), next(before)]))
                    after += [k.permute(total, (0, 1)), k.permute(total, (2, 3))]
            return after

        return fold(self.writer.format, a.terms // depth, sums, step, unroll=2)


def _join(parts: Sequence[Value]) -> Value:
    if not parts[0].shape:
        return k.pack(*parts)
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [k.permute(low, range(2 * low.type.size), high) for low, high in pairs]
    return parts[0]


def uses_mma(writer: Writer, op: Op) -> bool:
    assert isinstance(writer.target, GpuTarget)
    allowed = (f16, bf16, f32) if "tf32" in writer.group.graph.math else (f16, bf16)
    return writer.target.has_mma and op.result.format is f32 and op.operands[0].format in allowed


def multiplier(writer: Writer, op: Op, thread: Index, rows: int, columns: int) -> Multiplier:
    kind = _Mma if uses_mma(writer, op) else _Fma
    return kind(writer, thread, op.result.format, rows, columns)
