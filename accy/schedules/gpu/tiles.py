"""A GPU block's tiles in shared memory, and how an operand's elements get into them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from accy import kernel as k
from accy.ir import GpuTarget
from accy.kernel import Buffer, Value
from accy.schedules.codegen.loops import ceil_div, fold, where
from accy.schedules.indexing.addressing import adjacent, both, widen
from accy.schedules.indexing.index import Axis, Index, lanes
from accy.schedules.portable.matmul import Operand
from accy.tracing.elementwise import select

_COPY_BYTES = (16, 8, 4)
_SECTOR_BYTES, _PROBED = 32, 16
CHUNK_BYTES, _CHUNKS = 16, 8  # the banks of shared memory span eight chunks


class Swizzle(NamedTuple):
    """Threads read `chunks` chunks at the same offset of rows that are `runs` apart."""

    runs: int
    chunks: int


def is_read_by_term(operand: Operand) -> bool:
    """Whether adjacent threads should read adjacent terms, and not adjacent lines.

    Windows run along both, so they are read in the direction that meets fewer sectors.
    """
    elements, (var, offset) = operand.writer.elements, operand.source
    axes = Axis(0, operand.terms), Axis(1, operand.lines)
    if all(offset.stride(axis) is not None for axis in axes):
        return operand.runs_along_terms
    if elements.origin(operand.var, operand.point(Index(), Index())) is None:
        return operand.runs_along_terms

    def spread(places: list[tuple[int, int]]) -> float:
        points = (operand.point(Index(line), Index(term)) for line, term in places)
        origins = filter(None, (elements.origin(operand.var, point) for point in points))
        sectors = {at.constant * var.format.nbytes // _SECTOR_BYTES for _, at in origins}
        return len(sectors) / len(places)

    by_term = spread([(0, term) for term in range(min(operand.terms, _PROBED))])
    return by_term < spread([(line, 0) for line in range(min(operand.lines, _PROBED))])


@dataclass(frozen=True)
class Tiles:
    """`stages` tiles of an operand, each of `lines` × `terms`, in the order that its memory has.

    Each span of the banks is rotated, so that what is read together lies in different ones.
    """

    operand: Operand
    buffer: Buffer
    lines: int
    terms: int
    by_term: bool
    swizzle: Swizzle

    @staticmethod
    def of(operand: Operand, lines: int, terms: int, stages: int, swizzle: Swizzle) -> Tiles:
        name = "left" if operand.is_left else "right"
        buffer = k.shared(operand.var.format, stages * lines * terms, name=name, align=128)
        return Tiles(operand, buffer, lines, terms, is_read_by_term(operand), swizzle)

    @property
    def chunk(self) -> int:
        """The elements in 16 bytes. No vector may cross from one such chunk to the next."""
        return CHUNK_BYTES // self.buffer.format.nbytes

    @property
    def _length(self) -> int:
        return self.terms if self.by_term else self.lines

    def offset(self, stage: Index, line: Index, term: Index) -> Index:
        run, along = (line, term) if self.by_term else (term, line)
        offset, span = run * self._length + along, _CHUNKS * self.chunk
        if self.swizzle.chunks:
            number, within = divmod(offset, span)
            steps = number // max(self.swizzle.runs * self._length // span, 1)
            rotation = steps * self.swizzle.chunks
            chunk, rest = divmod(within, self.chunk)
            offset = number * span + (chunk + rotation) % _CHUNKS * self.chunk + rest
        return stage * (self.lines * self.terms) + offset

    def read(self, stage: Index, line: Index, term: Index) -> Value:
        return self.operand.writer.address.load(self.buffer, self.offset(stage, line, term))

    def fill(self, thread: Index, stage: Index, first_line: Index, first_term: Index) -> None:
        """Start to fill a tile. Terms past the end are zero, and lines past it are anything."""
        writer, threads = self.operand.writer, thread.high + 1
        count = self._copy_width(first_line, first_term)
        width = count or self._compute_width()
        pieces = self.lines * self.terms // width

        def move(trip: Index, _: None) -> None:
            piece = trip * threads + thread
            run, along = divmod(piece * width, self._length)
            along += lanes(1 if count else width)
            line, term = (run, along) if self.by_term else (along, run)
            with where(writer.address.inside(piece, pieces)):
                offset = self.offset(stage, line, term)
                if count:
                    self._copy(offset, first_line + line, first_term + term, count)
                else:
                    self._compute(offset, first_line + line, first_term + term)

        fold(writer.format, ceil_div(pieces, threads), None, move, unroll=4 if count else 1)

    def _copy_width(self, first_line: Index, first_term: Index) -> int:
        """How many elements an asynchronous copy can move at once; 0 if none can."""
        writer, nbytes = self.operand.writer, self.operand.var.format.nbytes
        assert isinstance(writer.target, GpuTarget)
        widths = [size // nbytes for size in _COPY_BYTES if size >= nbytes]
        for width in widths if writer.target.has_async_copy else ():
            run = Index.of(Axis(0, self.lines if self.by_term else self.terms))
            along = Index.of(Axis(1, self._length // width)) * width + lanes(width)
            line, term = (run, along) if self.by_term else (along, run)
            point = self.operand.point(first_line + line, first_term + term)
            origin = writer.elements.origin(self.operand.var, point)
            if origin is None:
                break
            start = adjacent(origin[1]) if width > 1 else origin[1]
            ends = origin[0].size, self.operand.terms if self.by_term else 0
            if start is not None and start.is_multiple(width) and math.gcd(*ends) % width == 0:
                return width
        return 0

    def _compute_width(self) -> int:
        """As many elements as make 16 bytes of what they come from, if the runs are aligned."""
        operand, (source, _) = self.operand, self.operand.source
        widest = max(source.format.nbytes, operand.var.format.nbytes, 2)
        return math.gcd(CHUNK_BYTES // widest, operand.terms if self.by_term else operand.lines)

    def _copy(self, offset: Index, line: Index, term: Index, count: int) -> None:
        writer, address = self.operand.writer, self.operand.writer.address
        origin = writer.elements.origin(self.operand.var, self.operand.point(line, term))
        assert origin is not None
        var, start = origin
        exists = address.inside(start, var.size)
        mask = both(exists, address.inside(term, self.operand.terms))
        source, to = writer.elements.inputs[var], address.value(offset)
        is_read = True if mask is None else mask
        k.copy_async(self.buffer, to, source, address.value(start), count, mask=is_read)

    def _compute(self, offset: Index, line: Index, term: Index) -> None:
        address = self.operand.writer.address
        value = widen(self.operand.at(line, term), offset.lane)
        is_term = address.guard(term, self.operand.terms)
        address.store(self.buffer, offset, value if is_term is None else select(is_term, value, 0))
