"""What the matrix schedules share: a matmul's two operands, and how a term is added."""

from __future__ import annotations

from dataclasses import dataclass

from accy.ir import Op, Var
from accy.kernel import Value
from accy.schedules.codegen.writer import Writer
from accy.schedules.indexing.access import SOURCES
from accy.schedules.indexing.index import Axis, Index, Point, ravel
from accy.tracing.elementwise import fma


@dataclass(frozen=True)
class Operand:
    """One operand of a matmul. A line is a row of the left one or a column of the right one."""

    writer: Writer
    var: Var
    batch: Point
    is_left: bool

    @property
    def terms(self) -> int:
        return self.var.shape[-1 if self.is_left else -2]

    @property
    def lines(self) -> int:
        return self.var.shape[-2 if self.is_left else -1]

    def point(self, line: Index, term: Index) -> Point:
        return (*self.batch, line, term) if self.is_left else (*self.batch, term, line)

    def at(self, line: Index, term: Index) -> Value:
        return self.writer.elements.at(self.var, self.point(line, term))

    @property
    def source(self) -> tuple[Var, Index]:
        """The memory that it chiefly comes from, and the offset there of any term of any line."""
        producers, term = self.writer.group.producers, Index.of(Axis(0, self.terms))
        var, point = self.var, self.point(Index.of(Axis(1, self.lines)), term)
        while var in producers and producers[var].name in SOURCES and producers[var].operands:
            op = producers[var]
            var, point = SOURCES[op.name](op, point)[-1 if op.name == "gather" else 0]
        return var, ravel(point, var.shape)

    @property
    def runs_along_terms(self) -> bool:
        """Whether a line's terms are adjacent in that memory."""
        return self.source[1].stride(Axis(0, self.terms)) == 1


def operands_of(writer: Writer, op: Op, batch: Point) -> tuple[Operand, Operand]:
    a, b = op.operands
    return Operand(writer, a, batch, is_left=True), Operand(writer, b, batch, is_left=False)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """Only f32 and f64 may be fused: a narrow accumulator rounds each product."""
    fuses = total.format.is_float and not total.format.is_narrow
    return fma(a, b, total) if fuses else total + a * b
