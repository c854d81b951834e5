"""The traced value that every language builds on, with Python's operators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np

from accy.ir import (
    AccyError,
    Constant,
    Format,
    FormatLike,
    Number,
    Rounding,
    Shape,
    Type,
    Var,
    as_format,
    f32,
    i1,
    i32,
)
from accy.tracing.trace import Trace, active_trace, step, user_source

V = TypeVar("V", bound="Value")
Operand: TypeAlias = "Value | Number"


def _operator(name: str) -> Callable[[V, Operand], V]:
    return lambda self, other: apply(name, self, other)


def _reflected(name: str) -> Callable[[V, Operand], V]:
    return lambda self, other: apply(name, other, self)


class Value:
    """A handle on an SSA value. A language says how its operands line up by overriding `_align`."""

    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, var: Var) -> None:
        self.trace = trace
        self.var = var

    @property
    def format(self) -> Format:
        return self.var.format

    @property
    def shape(self) -> Shape:
        return self.var.shape

    @property
    def type(self) -> Type:
        return Type(self.format, self.shape)

    def __repr__(self) -> str:
        return f"<traced {self.type}>"

    def like(self, var: Var) -> Self:
        """A value of this language for `var`, which is laid out as this one is."""
        return type(self)(self.trace, var)

    def _meet(self, others: Sequence[object]) -> None:
        """A hook that receives the op's other operands, before this value's format is read."""

    def _align(self, op: str, values: Sequence[Self]) -> Sequence[Self]:
        """Bring the traced operands of `op`, of which this is the first, to one shape."""
        return values

    def emit(self, name: str, /, *operands: Value, **attrs: Any) -> Self:
        """Add an op with one result, laid out as this value is."""
        (result,) = self.trace.emit(name, *(operand.var for operand in operands), **attrs)
        return self.like(result)

    def full(self, number: Number, format: Format | None = None) -> Self:
        """A constant of this value's shape, and by default of its format."""
        type = Type(format or self.format, self.shape)
        return self.emit("constant", value=Constant.full(type, number))

    @step
    def astype(
        self, format: FormatLike, *, rounding: Rounding = "nearest_even", saturate: bool = False
    ) -> Self:
        """Convert. `saturate` turns overflow and infinity into a float's largest finite value."""
        to = as_format(format)
        if to is self.format and not saturate and rounding == "nearest_even":
            return self
        return apply("convert", self, to=to, rounding=rounding, saturate=saturate)

    @step
    def bitcast(self, format: FormatLike) -> Self:
        """The same bits, read in another format of the same width."""
        to = as_format(format)
        return self if to is self.format else apply("bitcast", self, to=to)

    def __bool__(self) -> NoReturn:
        raise AccyError(
            "traced_bool",
            "a traced value has no truth value yet. Choose with select(p, a, b), "
            "and combine conditions with & | ~.",
            user_source(),
        )

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __and__, __rand__ = _operator("and"), _reflected("and")
    __or__, __ror__ = _operator("or"), _reflected("or")
    __xor__, __rxor__ = _operator("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operator("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _operator("shr"), _reflected("shr")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")

    def __eq__(self, other: Operand) -> Self:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Self:  # type: ignore[override]
        return apply("ne", self, other)

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Self:
        return apply("neg", self)

    def __abs__(self) -> Self:
        return apply("abs", self)

    def __invert__(self) -> Self:
        return apply("not", self)

    def __truediv__(self, other: Operand) -> Self:
        return _true_divide(self, other)

    def __rtruediv__(self, other: Operand) -> Self:
        return _true_divide(other, self)

    def __floordiv__(self, other: Operand) -> Self:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Self:
        return _floor_divide(other, self)

    def __mod__(self, other: Operand) -> Self:
        return _modulo(self, other)

    def __rmod__(self, other: Operand) -> Self:
        return _modulo(other, self)

    def __divmod__(self, other: Operand) -> tuple[Self, Self]:
        return self // other, self % other

    def __pow__(self, other: Operand) -> Self:
        return _power(self, other)

    def __rpow__(self, other: Operand) -> Self:
        return apply("pow", other, self)


class NonValue(ABC):
    """An object of a language, such as a pointer, that users may mistake for a value."""

    __array_ufunc__ = None

    @abstractmethod
    def refuse(self) -> NoReturn:
        """Say what to write instead."""


def as_number(operand: object) -> Number:
    """`operand` as a Python number, which a NumPy scalar may stand for."""
    number = operand.item() if isinstance(operand, np.generic) else operand
    if not isinstance(number, int | float):
        if isinstance(operand, NonValue):
            operand.refuse()
        is_tile = (trace := active_trace()) is not None and trace.dialect == "tile"
        wrapped = "t.constant(array)" if is_tile else "accy.constant(array, *axes)"
        cure = f" Wrap an array: {wrapped}." if isinstance(operand, np.ndarray) else ""
        raise AccyError(
            "bad_operand", f"a {type(operand).__name__} is not a traced value or a number.{cure}"
        )
    return number


def natural_format(numbers: Sequence[object]) -> Format:
    """The format of Python numbers that meet no traced value: i1, i32 or f32."""
    kinds = {type(as_number(number)) for number in numbers}
    return i1 if kinds == {bool} else i32 if kinds <= {bool, int} else f32


def common_format(operands: Sequence[Operand]) -> Format:
    """The format of the first traced operand, which Python numbers beside it take."""
    formats = [operand.format for operand in operands if isinstance(operand, Value)]
    return formats[0] if formats else natural_format(operands)


def lift(op: str, operands: Sequence[V | Operand]) -> list[V]:
    """The operands of an elementwise op as traced values of one shape."""
    traced: list[Any] = [operand for operand in operands if isinstance(operand, Value)]
    if not traced:
        for operand in operands:
            as_number(operand)
        raise AccyError("bad_operand", f"{op} needs at least one traced value, not only numbers")
    alike = operands[1:] if op == "select" else operands
    for operand in alike:
        if isinstance(operand, Value):
            operand._meet(alike)
    first = traced[0]
    (active_trace() or first.trace).check([value.var for value in traced])
    if len(traced) > 1:
        traced = list(first._align(op, traced))
    model, aligned = traced[0], iter(traced)
    formats = [model.format] * len(operands)
    if op == "select":
        chosen = common_format(alike)
        formats = [i1, chosen, chosen]
    return [
        next(aligned) if isinstance(operand, Value) else model.full(as_number(operand), format)
        for operand, format in zip(operands, formats, strict=True)
    ]


@step
def apply(op: str, *operands: V | Operand, **attrs: Any) -> V:
    """Add an elementwise op. A Python number takes the format of the other operands."""
    values: list[V] = lift(op, operands)
    return values[0].emit(op, *values, **attrs)


@step
def _true_divide(a: V | Operand, b: V | Operand) -> V:
    if any(isinstance(x, Value) and not x.format.is_float for x in (a, b)):
        raise AccyError(
            "bad_format", "/ is for floats. Use // on integers, or convert: x.astype(accy.f32)."
        )
    return apply("div", a, b)


def _rounds_the_wrong_way(remainder: V, divisor: V) -> V:
    """Where truncating and flooring division differ."""
    return ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))


@step
def _modulo(a: V | Operand, b: V | Operand) -> V:
    x: V
    y: V
    x, y = lift("rem", (a, b))
    remainder: V = apply("rem", x, y)
    if x.format.kind == "unsigned":
        return remainder
    floored: V = apply("select", _rounds_the_wrong_way(remainder, y), remainder + y, remainder)
    return apply("copysign", floored, y) if x.format.is_float else floored


@step
def _floor_divide(a: V | Operand, b: V | Operand) -> V:
    x: V
    y: V
    x, y = lift("div", (a, b))
    quotient: V = apply("div", x, y)
    if x.format.kind == "unsigned":
        return quotient
    remainder: V = apply("rem", x, y)
    correction = _rounds_the_wrong_way(remainder, y).astype(x.format)
    if x.format.is_integer:
        return quotient - correction
    # floor(x / y) is one too many where the quotient rounds up to a whole number.
    whole: V = apply("round_even", (x - remainder) / y - correction)
    return apply("select", y == 0, quotient, apply("copysign", whole, quotient))


@step
def _power(base: V, exponent: Operand) -> V:
    if base.format.is_float:
        is_square = not isinstance(exponent, Value) and as_number(exponent) == 2
        return base * base if is_square else apply("pow", base, exponent)
    if not isinstance(exponent, int) or exponent < 0:
        raise AccyError("bad_format", "an integer's exponent must be a Python int, 0 or more")
    result = base.full(1)
    for bit in f"{exponent:b}":
        result = result * result * base if bit == "1" else result * result
    return result
