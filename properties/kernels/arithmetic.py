"""Statements that compute: scalar ops, vector ops and ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import accy
from accy import kernel as k
from accy.ir import FORMATS, ROUNDINGS, SCALAR_OPS, Format, Shape, Type
from accy.ir.kernel_ops import ID_OPS
from accy.kernel.values import emit
from properties.choices import T
from properties.kernels.writer import Statement, Writer, without_nan


class _Supply(Protocol):
    """What the statements that serve thread kernels and tile kernels alike ask of a writer."""

    def chance(self, probability: float) -> bool: ...
    def pick(self, options: Sequence[T]) -> T: ...
    def weighted(self, options: Sequence[T], weights: Sequence[float]) -> T: ...
    def format(self) -> Format: ...
    def type(self) -> Type: ...
    def value(self, type: Type) -> k.Value: ...
    def flag(self, shape: Shape) -> k.Value: ...
    def keep(self, *made: Any) -> None: ...


def scalar_op(writer: _Supply) -> None:
    type = writer.type()
    rows = [row for row in SCALAR_OPS.values() if type.format in row.formats]
    # An elementary function expands to hundreds of ops, and the ops suite has covered it.
    rarely = 0.1 / min(type.size, 16)
    weights = [rarely if row.elementary else 4 if row.rounds else 1 for row in rows]
    row = writer.weighted(rows, weights)
    operands = [writer.value(type) for _ in range(row.arity)]
    if row.name == "copysign":
        operands[1] = without_nan(operands[1])
    is_directed = row.rounds and type.format.is_float and writer.chance(0.15)
    options = {"rounding": writer.pick(ROUNDINGS)} if is_directed else {}
    writer.keep(operands[0].emit(row.name, *operands, **options))


def convert(writer: _Supply) -> None:
    to = writer.format()
    options: dict[str, Any] = {}
    if to.is_float and writer.chance(0.3):
        options = {"rounding": writer.pick(ROUNDINGS), "saturate": writer.chance(0.5)}
    writer.keep(writer.value(writer.type()).astype(to, **options))


def bitcast(writer: _Supply) -> None:
    value = without_nan(writer.value(writer.type()))
    alike = [format for format in FORMATS.values() if format.bits == value.format.bits]
    writer.keep(value.bitcast(writer.pick(alike)))


def select(writer: _Supply) -> None:
    type = writer.type()
    flag = writer.flag(writer.pick((type.shape, ())))
    writer.keep(accy.select(flag, writer.value(type), writer.value(type)))


def _vector_op(writer: Writer) -> None:
    format, lanes = writer.format(), writer.recipe.lanes or 2
    scalar, vector, lane = Type(format), Type(format, (lanes,)), writer.between(0, lanes - 1)
    match writer.pick(("splat", "pack", "extract", "insert", "permute")):
        case "splat":
            made = k.splat(writer.value(scalar), lanes)
        case "pack":
            parts = [writer.value(scalar) for _ in range(3)]
            made = k.pack(*(writer.pick(parts) for _ in range(lanes)))
        case "extract":
            made = writer.value(vector)[lane]
        case "insert":
            made = k.insert(writer.value(vector), lane, writer.value(scalar))
        case _:
            count = writer.pick((lanes, lanes, writer.between(1, 5)))
            chosen = [writer.between(0, 2 * lanes - 1) for _ in range(count)]
            made = k.permute(writer.value(vector), chosen, writer.value(vector))
    writer.keep(made)


def _identify(writer: Writer) -> None:
    writer.keep(emit(writer.pick(ID_OPS), axis=writer.pick("xyz")))


STATEMENTS = (
    Statement(scalar_op, 9),
    Statement(convert, 2),
    Statement(bitcast, 0.7),
    Statement(select, 1),
    Statement(_vector_op, 1.5),
    Statement(_identify, 0.5),
)
