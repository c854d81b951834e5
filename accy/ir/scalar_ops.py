"""Scalar ops. Each is declared once, and applies lane by lane to values of any shape."""

from __future__ import annotations

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from accy.errors import AccyError, require
from accy.ir.formats import FLOATS, FORMATS, INTEGERS, Format, f32, i1
from accy.ir.freedoms import APPROX_BOUNDS
from accy.ir.table import define
from accy.ir.types import Constant, Type

Rounding: TypeAlias = Literal["nearest_even", "toward_zero", "down", "up"]
ROUNDINGS: tuple[Rounding, ...] = typing.get_args(Rounding)

_ALL = tuple(FORMATS.values())
_NUMBERS = (*INTEGERS, *FLOATS)
_BITS = (i1, *INTEGERS)
# For each op that can round a result up to the least normal, the operands to double in order to
# double that result. A sum that small is exact, and a root is never that small.
DOUBLED_OPERANDS = {"mul": (0,), "div": (0,), "fma": (0, 2), "convert": (0,)}


@dataclass(frozen=True)
class ScalarOp:
    """An op whose operands all have one type. `convert`, `bitcast` and `select` stand apart.

    An op that `rounds` or is `elementary` has the attributes `rounding`, `approx` and `flush`.
    The last two are f32 freedoms, spent: `approx` allows any result within the op's entry in
    `APPROX_BOUNDS`, and `flush` allows a subnormal operand or result to be a zero of its sign.
    """

    name: str
    arity: int
    formats: tuple[Format, ...]
    rounds: bool = False
    elementary: bool = False
    predicate: bool = False
    kernel_only: bool = False


def _rows(names: str, arity: int, formats: tuple[Format, ...], **flags: bool) -> list[ScalarOp]:
    return [ScalarOp(name, arity, formats, **flags) for name in names.split()]


SCALAR_OPS = {
    row.name: row
    for row in (
        *_rows("add sub mul div", 2, _NUMBERS, rounds=True),
        *_rows("sqrt", 1, FLOATS, rounds=True),
        *_rows("fma", 3, FLOATS, rounds=True),
        *_rows("neg abs", 1, _NUMBERS),
        *_rows("rem", 2, _NUMBERS),
        *_rows("floor ceil trunc round round_even", 1, FLOATS),
        *_rows("copysign", 2, FLOATS),
        *_rows("fmin fmax minimum maximum", 2, _ALL),
        *_rows("eq ne lt le gt ge", 2, _ALL, predicate=True),
        *_rows("ult ule ugt uge", 2, INTEGERS, predicate=True, kernel_only=True),
        *_rows("isnan", 1, FLOATS, predicate=True),
        *_rows("tf32_round", 1, (f32,)),
        *_rows("exp exp2 expm1 log log2 log1p", 1, FLOATS, elementary=True),
        *_rows("tanh erf sin cos tan rsqrt", 1, FLOATS, elementary=True),
        *_rows("pow atan2", 2, FLOATS, elementary=True),
        *_rows("shl shr ushr umulhi", 2, INTEGERS),
        *_rows("and or xor", 2, _BITS),
        *_rows("not", 1, _BITS),
        *_rows("popcount clz", 1, INTEGERS),
    )
}
ELEMENTWISE = frozenset({*SCALAR_OPS, "convert", "bitcast", "select"})


def same_type(first: Type, *others: Type) -> Type:
    for other in others:
        if other.format is not first.format:
            raise AccyError(
                "format_mismatch",
                f"the operands are {first.format} and {other.format}. "
                f"Convert one: x.astype(accy.{first.format}).",
            )
        if other.shape != first.shape:
            raise AccyError("shape_mismatch", f"the operands are {first} and {other}")
    return first


def _rule(row: ScalarOp) -> Callable[..., Type]:
    def exact(*operands: Type) -> Type:
        if len(operands) != row.arity:
            raise AccyError("bad_arity", f"it takes {row.arity} operands, not {len(operands)}")
        type = same_type(*operands)
        if type.format not in row.formats:
            raise AccyError(
                "bad_format",
                f"it takes {' '.join(map(str, row.formats))}, not {type.format}. "
                "Convert the operands with astype.",
            )
        return Type(i1, type.shape) if row.predicate else type

    def inexact(
        *operands: Type,
        rounding: Rounding = "nearest_even",
        approx: bool = False,
        flush: bool = False,
    ) -> Type:
        type = exact(*operands)
        if rounding != "nearest_even" and (approx or not (row.rounds and type.format.is_float)):
            raise AccyError("bad_attribute", f"it takes no rounding mode here, on {type.format}")
        require(not approx or row.name in APPROX_BOUNDS, "bad_attribute", "it has no approx form")
        if (approx or flush) and type.format is not f32:
            raise AccyError("bad_attribute", "approx and flush need f32")
        return type

    return inexact if row.rounds or row.elementary else exact


for _row in SCALAR_OPS.values():
    define(_row.name, *(() if _row.kernel_only else ("graph",)), "kernel", "tile")(_rule(_row))


@define("constant", "graph", "kernel", "tile")
def constant_type(*, value: Constant) -> Type:
    format, count = value.type.format, value.type.size
    if len(value.data) not in (format.nbytes, count * format.nbytes):
        held = len(value.data) // format.nbytes
        raise AccyError("constant_size", f"{value.type} has {count} elements, not {held}")
    require(format is not i1 or max(value.data, default=0) <= 1, "bad_number", "an i1 is 0 or 1")
    return value.type


@define("convert", "graph", "kernel", "tile")
def _convert(
    x: Type, *, to: Format, rounding: Rounding = "nearest_even", saturate: bool = False
) -> Type:
    if not to.is_float and (saturate or rounding != "nearest_even"):
        raise AccyError("bad_attribute", f"rounding and saturate are for floats, not for {to}")
    return Type(to, x.shape)


@define("bitcast", "graph", "kernel", "tile")
def _bitcast(x: Type, *, to: Format) -> Type:
    if to.bits != x.format.bits:
        raise AccyError("bad_format", f"{x.format} has {x.format.bits} bits and {to} has {to.bits}")
    return Type(to, x.shape)


@define("select", "graph", "kernel", "tile")
def _select(predicate: Type, if_true: Type, if_false: Type) -> Type:
    if predicate.format is not i1:
        raise AccyError(
            "bad_format", f"the predicate is {predicate.format}, not i1. Compare it: x != 0."
        )
    same_type(predicate, Type(i1, if_true.shape))
    return same_type(if_true, if_false)
