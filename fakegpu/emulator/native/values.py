"""LLVM values that act as NumPy arrays do, so that a function on arrays emits its own code.

A function's shortcuts are never taken: `any` is always true of a value, and `all` always false.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from accy.ir import FORMATS, Format, bf16, f16

if TYPE_CHECKING:
    from fakegpu.emulator.native.builder import Builder

_NARROW = {format.dtype: format for format in FORMATS.values() if format.is_narrow}
_F32, _F64 = np.dtype(np.float32), np.dtype(np.float64)
# Those of `ufuncs`, which is built on this module.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Untraceable(Exception):
    """A function does something to an array that a `Value` cannot do."""


def llvm_type(dtype: np.dtype[Any], lanes: int = 0) -> str:
    """A narrow float is held as its bits."""
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    element = {_F32: "float", _F64: "double"}.get(dtype, f"i{bits}")
    return f"<{lanes} x {element}>" if lanes else element


def is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype in _NARROW


class Value(NDArrayOperatorsMixin):
    """A vector of `lanes` elements, or a scalar if that is 0."""

    ndim = 1

    def __init__(self, builder: Builder, name: str, dtype: np.dtype[Any], lanes: int = 0) -> None:
        self.builder, self.name, self.dtype, self.lanes = builder, name, dtype, lanes
        self.itemsize = dtype.itemsize
        self.type = llvm_type(dtype, lanes)
        self.typed = f"{self.type} {name}"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        if ufunc not in FUNCTIONS or method != "__call__":
            raise Untraceable(ufunc.__name__)
        return FUNCTIONS[ufunc](*operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function not in FUNCTIONS or options:
            raise Untraceable(function.__name__)
        return FUNCTIONS[function](*operands)

    def _refuse(self, *_: Any, **options: Any) -> NoReturn:
        raise Untraceable("the elements of a value")

    __array__ = __bool__ = byteswap = _refuse

    def __getitem__(self, index: tuple[()]) -> Value:
        return self if index == () else self._refuse()

    def any(self) -> bool:
        return True

    def all(self) -> bool:
        return False

    def clip(self, low: Any, high: Any) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def view(self, dtype: DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        return self._converted("bitcast", dtype, self.lanes * self.itemsize // dtype.itemsize)

    def astype(self, dtype: DTypeLike) -> Any:
        to, own = np.dtype(dtype), self.dtype
        if to == own:
            return self
        if is_narrow(own):
            return self._widened(_NARROW[own]).astype(to)
        if is_narrow(to):
            return self._narrowed(_NARROW[to]).view(to)
        if to.kind == "b":
            return self != 0
        is_wider, sign = to.itemsize > own.itemsize or own.kind == "b", "su"[own.kind != "i"]
        if to.kind == "f":
            resize = "fpext" if is_wider else "fptrunc"
            return self._converted(resize if own.kind == "f" else f"{sign}itofp", to, self.lanes)
        if own.kind == "f":
            whole = self._converted(f"fpto{'su'[to.kind != 'i']}i", to, self.lanes)
            return whole.instruction("freeze")
        extend = "sext" if own.kind == "i" else "zext"
        return self._converted(extend if is_wider else "trunc", to, self.lanes)

    def instruction(self, name: str, *others: Value, dtype: DTypeLike | None = None) -> Value:
        operands = ", ".join([self.typed, *(each.name for each in others)])
        return self.builder.emit(f"{name} {operands}", dtype or self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Value) -> Value:
        element = f"{'if'[self.dtype.kind == 'f']}{8 * self.itemsize}"
        suffix = f"v{self.lanes}{element}" if self.lanes else element
        return self.builder.intrinsic(f"llvm.{name}.{suffix}", self, *others)

    def spread(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        single = self._converted("bitcast", self.dtype, 1)
        return single.shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int]) -> Value:
        indices = self.builder.constant(order, np.int32)
        operands = f"{self.typed}, {self.type} poison, {indices.typed}"
        return self.builder.emit(f"shufflevector {operands}", self.dtype, len(order))

    def packed(self) -> Value:
        """A vector of flags as the bits of an integer."""
        return self._converted("bitcast", np.dtype(f"u{self.lanes // 8}"), 0)

    def is_any(self) -> Value:
        """Whether any of a vector's flags is set."""
        if not self.lanes:
            return self
        bits = self.builder.emit(f"bitcast {self.typed} to i{self.lanes}", bool).name
        return self.builder.emit(f"icmp ne i{self.lanes} {bits}, 0", bool)

    def unpacked(self) -> Value:
        return self._converted("bitcast", np.dtype(bool), 8 * self.itemsize)

    def lowest_bit(self) -> Any:
        return self.intrinsic("cttz", self.builder.constant(True, bool)).astype(np.int64)

    def _converted(self, how: str, dtype: np.dtype[Any], lanes: int) -> Value:
        type = llvm_type(dtype, lanes)
        if type == self.type:
            return Value(self.builder, self.name, dtype, lanes)
        return self.builder.emit(f"{how} {self.typed} to {type}", dtype, lanes)

    def _widened(self, format: Format) -> Any:
        """As f32."""
        if format is f16:
            half = self.type.replace("i16", "half")
            name = self.builder.emit(f"bitcast {self.typed} to {half}", self.dtype).name
            wide = llvm_type(_F32, self.lanes)
            return self.builder.emit(f"fpext {half} {name} to {wide}", _F32, self.lanes)
        bits = self.view(format.unsigned.dtype).astype(np.uint32)
        if format is bf16:
            return (bits << 16).view(_F32)
        values = np.arange(256, dtype=np.uint8).view(format.dtype).astype(_F32)
        largest = int(np.flatnonzero(np.isfinite(values[:128]))[-1])
        magnitude = bits & 127
        scaled = (magnitude << 23 - format.fraction_bits).view(_F32)
        special = np.where(magnitude == largest + 1, values[largest + 1], np.float32(np.nan))
        finite = scaled * 2.0 ** (126 + format.min_exponent)
        unsigned: Any = np.where(magnitude > largest, special, finite)
        return (unsigned.view(np.uint32) | bits >> 7 << 31).view(_F32)

    def _narrowed(self, format: Format) -> Any:
        """As bits. Only f16 is rounded: NumPy's other conversions are given exact values."""
        single: Any = self.astype(_F32)
        bits = single.view(np.uint32)
        if format is f16:
            if self.dtype == _F64:
                # Rounding to odd first makes the second rounding the only one.
                back = single.astype(_F64)
                odd = (bits - (abs(back) > abs(self))) | (abs(back - self) > 0)
                single = odd.view(_F32)
            half = llvm_type(f16.dtype, self.lanes).replace("i16", "half")
            name = self.builder.emit(f"fptrunc {single.typed} to {half}", f16.dtype).name
            integers = half.replace("half", "i16")
            return self.builder.emit(f"bitcast {half} {name} to {integers}", np.uint16, self.lanes)
        unsigned = format.unsigned.dtype
        nan, infinity = np.array([np.nan, np.inf], _F32).astype(format.dtype).view(unsigned)
        scaled = abs(single) * 2.0 ** (-126 - format.min_exponent)
        finite = (scaled.view(np.uint32) >> 23 - format.fraction_bits).astype(unsigned)
        magnitude = np.where(single != single, nan, np.where(np.isinf(single), infinity, finite))
        return magnitude | (bits >> 31 << format.bits - 1).astype(unsigned)
