"""How a GPU block multiplies two shared tiles: with each thread's own FMAs, or with `mma`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from accy import kernel as k
from accy.ir import WARP, Format, GpuTarget, Op, bf16, f16, f32, i32
from accy.kernel import Value
from accy.schedules.codegen.loops import fold
from accy.schedules.codegen.writer import Writer
from accy.schedules.gpu.tiles import CHUNK_BYTES, Swizzle, Tiles, is_read_by_term
from accy.schedules.indexing.addressing import widen
from accy.schedules.indexing.index import Index, lanes
from accy.schedules.portable.matmul import Operand, multiply_add
from accy.tracing.elementwise import select, tf32_round

Sums: TypeAlias = list[Value]
Cell: TypeAlias = tuple[Index, Index]


@dataclass(frozen=True)
class Multiplier(ABC):
    """The threads of a block, sharing out `rows` × `columns` sums of `format`."""

    writer: Writer
    thread: Index
    format: Format
    rows: int
    columns: int

    @abstractmethod
    def cells(self) -> list[Cell]:
        """The row, and the vector of columns, that each of this thread's sums stands for."""

    @abstractmethod
    def swizzle(self, operand: Operand, *, is_left: bool) -> Swizzle:
        """What lets this read an operand's tiles with no bank conflict."""

    @abstractmethod
    def add(self, sums: Sums, a: Tiles, b: Tiles, stage: Index) -> Sums:
        """`sums` plus the product of one stage's tiles."""

    def zeros(self) -> Sums:
        return [widen(k.constant(self.format, 0), column.lane) for _, column in self.cells()]

    def in_runs(self, sums: Sums, width: int) -> list[tuple[Cell, Value]]:
        """The sums with their cells, in vectors of up to `width` adjacent columns if need be."""
        return list(zip(self.cells(), sums, strict=True))


class _Fma(Multiplier):
    """Threads lie in a grid. Each has runs of up to four rows, and of as many columns."""

    @property
    def _run(self) -> int:
        return min(CHUNK_BYTES // self.format.nbytes, 4)

    def _lines(self) -> tuple[list[Index], list[Index]]:
        def runs(place: Index, lines: int) -> list[Index]:
            count = place.high + 1
            run = min(lines // count, self._run)
            return [place * run + lanes(run) + start for start in range(0, lines, count * run)]

        down, across = divmod(self.thread, min(self.columns // 4, 16))
        return runs(down, self.rows), runs(across, self.columns)

    def cells(self) -> list[Cell]:
        rows, columns = self._lines()
        return [(row, column) for run in rows for row in _each(run) for column in columns]

    def swizzle(self, operand: Operand, *, is_left: bool) -> Swizzle:
        """Neighbouring threads share their rows, and have neighbouring runs of columns."""
        return Swizzle(self._run, int(is_read_by_term(operand) and not is_left))

    def add(self, sums: Sums, a: Tiles, b: Tiles, stage: Index) -> Sums:
        (rows, columns), depth = self._lines(), min(a.chunk, 4)

        def read(tiles: Tiles, run: Index, first: Index) -> list[Value]:
            """The run's elements, for each of `depth` terms."""
            if not tiles.by_term:
                return [tiles.read(stage, run, first + term) for term in range(depth)]
            lines = [tiles.read(stage, line, first + lanes(depth)) for line in _each(run)]
            return [_join([line[term] for line in lines]) for term in range(depth)]

        def step(trip: Index, sums: Sums) -> Sums:
            lefts = [read(a, run, trip * depth) for run in rows]
            rights = [read(b, run, trip * depth) for run in columns]
            for term in range(depth):
                xs, ys = ([run[term].astype(self.format) for run in x] for x in (lefts, rights))
                before = iter(sums)
                sums = [multiply_add(x, y, next(before)) for run in xs for x in run for y in ys]
            return sums

        return fold(self.writer.format, a.terms // depth, sums, step)


class _Mma(Multiplier):
    """Two warps lie along a row, each with tiles of 16 × 8. A sum is half of a fragment."""

    def _lines(self) -> tuple[list[Index], list[Index]]:
        down, across = divmod(self.thread // WARP, 2)
        height, span = self.rows // (down.high + 1), self.columns // 2
        tops = [down * height + top for top in range(0, height, 16)]
        return tops, [across * span + left for left in range(0, span, 8)]

    def cells(self) -> list[Cell]:
        (tops, lefts), (group, member) = self._lines(), divmod(self.thread % WARP, 4)
        return [
            (top + group + half, left + member * 2 + lanes(2))
            for top in tops
            for left in lefts
            for half in (0, 8)
        ]

    def swizzle(self, operand: Operand, *, is_left: bool) -> Swizzle:
        return Swizzle(1, 2 if operand.var.format is f32 and not is_read_by_term(operand) else 1)

    def add(self, sums: Sums, a: Tiles, b: Tiles, stage: Index) -> Sums:
        (tops, lefts), depth = self._lines(), 2 * a.chunk

        def step(trip: Index, sums: Sums) -> Sums:
            first, each = trip * depth, a.chunk // 2
            xs = [self._read(a, stage, top, first, is_by_line=True) for top in tops]
            pairs = (self._read(b, stage, left, first, is_by_line=False) for left in lefts[::2])
            ys = [k.permute(pair, range(i, i + each)) for pair in pairs for i in (0, each)]
            before, after = iter(sums), []
            for x in xs:
                for y in ys:
                    total = k.mma(x, y, _join([next(before), next(before)]))
                    after += [k.permute(total, (0, 1)), k.permute(total, (2, 3))]
            return after

        return fold(self.writer.format, a.terms // depth, sums, step, unroll=2)

    def _read(
        self, tiles: Tiles, stage: Index, line: Index, term: Index, *, is_by_line: bool
    ) -> Value:
        """This lane's part of 16 lines by two chunks of terms, as four quarters.

        The second quarter has the next 8 lines if `is_by_line`, and else the next terms.
        """

        def corner(quarter: Index) -> Cell:
            slow, fast = divmod(quarter, 2)
            down, along = (fast, slow) if is_by_line else (slow, fast)
            return line + down * 8, term + along * tiles.chunk

        if tiles.buffer.format is f32:
            group, member = divmod(self.thread % WARP, 4)
            corners = (corner(Index(quarter)) for quarter in range(4))
            words = [tiles.read(stage, top + group, first + member) for top, first in corners]
            rounded: Value = tf32_round(k.pack(*words))
            return rounded
        quarter, run = divmod(self.thread % WARP, 8)
        top, first = corner(quarter)
        start = tiles.offset(stage, top + run * tiles.by_term, first + run * (not tiles.by_term))
        index = self.writer.address.value(start).astype(i32)
        trace, is_transposed = self.writer.trace, not tiles.by_term
        return Value(
            trace, *trace.emit("load_matrix", tiles.buffer.var, index.var, turned=is_transposed)
        )

    def in_runs(self, sums: Sums, width: int) -> list[tuple[Cell, Value]]:
        """The four threads of a row trade sums, so that each has a whole run of one tile."""
        (tops, lefts), (group, member) = self._lines(), divmod(self.thread % WARP, 4)
        count = min(max(width // 2, 1), len(lefts))  # so many tiles trade among so many threads
        runs = []
        for i, top in enumerate(tops):
            for half in (0, 1):
                row = sums[2 * i * len(lefts) + half :: 2][: len(lefts)]
                for j in range(0, len(lefts), count):
                    column = lefts[j] + member % count * 8 + member // count * 2 * count
                    cell = top + group + 8 * half, column + lanes(2 * count)
                    runs.append((cell, _join(self._exchanged(row[j : j + count], member))))
        return runs

    def _exchanged(self, pairs: Sums, member: Index) -> Sums:
        """Transpose a square of pairs, whose rows are threads."""
        for bit in (1, 2)[: len(pairs).bit_length() - 1]:
            is_high = self.writer.address.value(member // bit % 2) == 1
            for low in (i for i in range(len(pairs)) if not i & bit):
                sent = select(is_high, pairs[low], pairs[low + bit])
                got = k.pack(*(k.shuffle("xor", each, bit) for each in sent))
                pairs[low] = select(is_high, got, pairs[low])
                pairs[low + bit] = select(is_high, pairs[low + bit], got)
        return pairs


def _each(run: Index) -> list[Index]:
    lane = run.lane
    return [run - Index.of(lane) + i for i in range(lane.extent)] if lane else [run]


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
