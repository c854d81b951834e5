"""The fifteen element formats, and how a Python number becomes one of their values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from accy.errors import AccyError
from accy.host.float_mode import in_default_mode

Array: TypeAlias = NDArray[Any]
Number: TypeAlias = bool | int | float
Kind: TypeAlias = Literal["bool", "signed", "unsigned", "float"]


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """An element format. There is one instance of each, so `is` compares them."""

    name: str
    kind: Kind
    bits: int
    dtype: np.dtype[Any]
    fraction_bits: int = 0
    has_infinity: bool = False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_format, (self.name,)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        """Signed or unsigned; `i1` is neither."""
        return self.kind in ("signed", "unsigned")

    @property
    def is_signed(self) -> bool:
        """A signed integer; floats are not."""
        return self.kind == "signed"

    @property
    def is_narrow(self) -> bool:
        """An 8- or 16-bit float."""
        return self.is_float and self.bits < 32

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize

    @property
    def unsigned(self) -> Format:
        """The unsigned format of the same size in memory."""
        return FORMATS[f"u{8 * self.nbytes}"]

    @property
    def signed(self) -> Format:
        """The signed integer format of the same size in memory."""
        return FORMATS[f"i{8 * self.nbytes}"]

    @property
    def exponent_bits(self) -> int:
        return self.bits - 1 - self.fraction_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def min_exponent(self) -> int:
        """The least normal value is two to this power."""
        return 1 - self.bias

    @cached_property
    def max(self) -> Number:
        """The largest finite value."""
        if self.is_float:
            return float(ml_dtypes.finfo(self.dtype).max)  # type: ignore[no-untyped-call]
        return (1 << (self.bits - self.is_signed)) - 1

    @cached_property
    def min(self) -> Number:
        """The most negative finite value."""
        if self.is_float:
            return -self.max
        return -self.max - 1 if self.is_signed else 0

    def holds(self, other: Format) -> bool:
        """Whether every value of `other`, a format of the same family, is a value of this one."""
        if self.is_float != other.is_float:
            return False
        covers = self.min <= other.min and other.max <= self.max
        return covers and self.fraction_bits >= other.fraction_bits

    @in_default_mode
    def encode(self, number: Number) -> int:
        """The bits of `number` in this format, rounded once; refused if it does not fit."""
        if self.is_float:
            return int(np.array(self._round(number)).astype(self.dtype).view(self.unsigned.dtype))
        if isinstance(number, float):
            raise AccyError(
                "bad_number",
                f"{number!r} is a float, but the format is {self}. "
                "Write an integer, or convert the other operand with astype.",
            )
        if not self.min <= number <= self.max:
            raise self._out_of_range(number)
        return int(number) & ((1 << self.bits) - 1)

    def _round(self, number: Number) -> float:
        if isinstance(number, float) and not math.isfinite(number):
            if math.isinf(number) and not self.has_infinity:
                raise self._out_of_range(number)
            return number
        if number == 0:
            return float(number)
        exact = Fraction(number)
        exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
        spacing = Fraction(2) ** (max(exponent, self.min_exponent) - self.fraction_bits)
        rounded = round(exact / spacing) * spacing
        if abs(rounded) > self.max:
            raise self._out_of_range(number)
        return math.copysign(rounded, -1 if number < 0 else 1)

    def _out_of_range(self, number: Number) -> AccyError:
        huge = isinstance(number, int) and number.bit_length() > 128
        shown = "this integer" if huge else repr(number)
        return AccyError(
            "bad_number", f"{shown} does not fit {self}, whose range is {self.min} to {self.max}"
        )


FormatLike: TypeAlias = Format | DTypeLike

i1 = Format("i1", "bool", 1, np.dtype(np.bool_))
i8 = Format("i8", "signed", 8, np.dtype(np.int8))
i16 = Format("i16", "signed", 16, np.dtype(np.int16))
i32 = Format("i32", "signed", 32, np.dtype(np.int32))
i64 = Format("i64", "signed", 64, np.dtype(np.int64))
u8 = Format("u8", "unsigned", 8, np.dtype(np.uint8))
u16 = Format("u16", "unsigned", 16, np.dtype(np.uint16))
u32 = Format("u32", "unsigned", 32, np.dtype(np.uint32))
u64 = Format("u64", "unsigned", 64, np.dtype(np.uint64))
f8e4m3 = Format("f8e4m3", "float", 8, np.dtype(ml_dtypes.float8_e4m3fn), 3)
f8e5m2 = Format("f8e5m2", "float", 8, np.dtype(ml_dtypes.float8_e5m2), 2, has_infinity=True)
f16 = Format("f16", "float", 16, np.dtype(np.float16), 10, has_infinity=True)
bf16 = Format("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16), 7, has_infinity=True)
f32 = Format("f32", "float", 32, np.dtype(np.float32), 23, has_infinity=True)
f64 = Format("f64", "float", 64, np.dtype(np.float64), 52, has_infinity=True)
index = u32

INTEGERS = (i8, i16, i32, i64, u8, u16, u32, u64)
FLOATS = (f8e4m3, f8e5m2, f16, bf16, f32, f64)
FORMATS = {format.name: format for format in (i1, *INTEGERS, *FLOATS)}

_BY_NAME = {**FORMATS, "index": index}
_BY_DTYPE = {format.dtype: format for format in FORMATS.values()}


def as_format(format: FormatLike) -> Format:
    """The format that a `Format`, its name or a NumPy dtype stands for."""
    if isinstance(format, Format):
        return format
    try:
        if isinstance(format, str) or format is None:
            return _BY_NAME[str(format)]
        return _BY_DTYPE[np.dtype(format).newbyteorder("=")]
    except (KeyError, TypeError, ValueError):
        raise AccyError(
            "unsupported_dtype", f"{format!r} is not a format. Use one of: {' '.join(FORMATS)}."
        ) from None
