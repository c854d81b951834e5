"""A GPU block's tiles in shared memory, and how a factor's elements get into them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from accy import kernel as k
from accy.ir import GpuTarget
from accy.kernel import Buffer, Value
from accy.schedules.addressing import adjacent, both
from accy.schedules.index import Axis, Index, lanes
from accy.schedules.loops import ceil_div, fold, where
from accy.schedules.products import Factor
from accy.tracing.elementwise import select

_COPY_BYTES = (16, 8, 4)


@dataclass(frozen=True)
class Tiles:
    """`stages` tiles of a factor, each of `lines` × `terms`, in the order that its memory has."""

    factor: Factor
    buffer: Buffer
    lines: int
    terms: int
    by_term: bool
    stride: int

    @staticmethod
    def of(factor: Factor, lines: int, terms: int, stages: int) -> Tiles:
        format, by_term = factor.var.format, factor.runs_along_terms
        runs, length = (lines, terms) if by_term else (terms, lines)
        stride = length + 16 // format.nbytes  # staggers the banks, and keeps runs aligned
        name = "left" if factor.is_left else "right"
        buffer = k.shared(format, stages * runs * stride, name=name)
        return Tiles(factor, buffer, lines, terms, by_term, stride)

    def offset(self, stage: Index, line: Index, term: Index) -> Index:
        if self.by_term:
            return (stage * self.lines + line) * self.stride + term
        return (stage * self.terms + term) * self.stride + line

    def read(self, stage: Index, line: Index, term: Index) -> Value:
        return self.factor.writer.address.load(self.buffer, self.offset(stage, line, term))

    def fill(self, thread: Index, stage: Index, first_line: Index, first_term: Index) -> None:
        """Start to fill a tile. Terms past the end are zero, and lines past it are anything."""
        writer, threads = self.factor.writer, thread.high + 1
        count = self._copy_width(first_line, first_term)
        width = count or 1
        runs, length = (self.lines, self.terms) if self.by_term else (self.terms, self.lines)
        pieces = runs * length // width

        def move(trip: Index, _: None) -> None:
            piece = trip * threads + thread
            run, along = divmod(piece * width, length)
            line, term = (run, along) if self.by_term else (along, run)
            with where(writer.address.inside(piece, pieces)):
                offset = self.offset(stage, line, term)
                if count:
                    self._copy(offset, first_line + line, first_term + term, count)
                else:
                    self._compute(offset, first_line + line, first_term + term)

        fold(writer.format, ceil_div(pieces, threads), None, move, unroll=2)

    def _copy_width(self, first_line: Index, first_term: Index) -> int:
        """How many elements an asynchronous copy can move at once; 0 if none can."""
        writer, nbytes = self.factor.writer, self.factor.var.format.nbytes
        assert isinstance(writer.target, GpuTarget)
        widths = [size // nbytes for size in _COPY_BYTES if size >= nbytes]
        for width in widths if writer.target.has_async_copy else ():
            length = self.terms if self.by_term else self.lines
            run = Index.of(Axis(0, self.lines if self.by_term else self.terms))
            along = Index.of(Axis(1, length // width)) * width + lanes(width)
            line, term = (run, along) if self.by_term else (along, run)
            point = self.factor.point(first_line + line, first_term + term)
            origin = writer.elements.origin(self.factor.var, point)
            if origin is None:
                break
            start = adjacent(origin[1]) if width > 1 else origin[1]
            ends = math.prod(origin[0].shape), self.factor.terms if self.by_term else 0
            if start is not None and start.is_multiple(width) and math.gcd(*ends) % width == 0:
                return width
        return 0

    def _copy(self, offset: Index, line: Index, term: Index, count: int) -> None:
        writer, address = self.factor.writer, self.factor.writer.address
        origin = writer.elements.origin(self.factor.var, self.factor.point(line, term))
        assert origin is not None
        var, start = origin
        exists = address.inside(start, math.prod(var.shape))
        mask = both(exists, address.inside(term, self.factor.terms))
        source, to = writer.elements.inputs[var], address.value(offset)
        is_read = True if mask is None else mask
        k.copy_async(self.buffer, to, source, address.value(start), count, mask=is_read)

    def _compute(self, offset: Index, line: Index, term: Index) -> None:
        address, value = self.factor.writer.address, self.factor.at(line, term)
        is_term = address.inside(term, self.factor.terms)
        address.store(self.buffer, offset, value if is_term is None else select(is_term, value, 0))
