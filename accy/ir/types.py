"""The types of SSA values, and literal contents for them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from accy import limits
from accy.errors import AccyError
from accy.ir.formats import Array, Format, Number, as_format

Shape: TypeAlias = tuple[int, ...]
Space: TypeAlias = Literal["global", "shared", "scratch"]


def check_shape(shape: Shape) -> None:
    """Refuse a shape that no value can have."""
    limits.check("axes", len(shape), limits.RANK)
    if min(shape, default=0) < 0:
        raise AccyError("bad_shape", f"{list(shape)} has a negative extent")
    # An empty tensor still has strides, which must fit an offset.
    limits.check("elements", math.prod(filter(None, shape)), limits.ELEMENTS)


@dataclass(frozen=True, slots=True, repr=False)
class Type:
    """A scalar, a kernel's vector, a tile, or a graph's tensor."""

    format: Format
    shape: Shape = ()

    def __repr__(self) -> str:
        return f"{self.format}{list(self.shape) if self.shape else ''}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, slots=True, repr=False)
class BufferType:
    """Flat memory that a kernel indexes. A `size` of None is known only at launch."""

    format: Format
    size: int | None = None
    space: Space = "global"

    def __repr__(self) -> str:
        return f"{self.space}<{self.format}{'' if self.size is None else f', {self.size}'}>"


@dataclass(frozen=True, slots=True)
class Constant:
    """The bits of a value: every element in C order, or one that all elements share."""

    type: Type
    data: bytes

    @staticmethod
    def full(type: Type, number: Number) -> Constant:
        return Constant.from_bits(type, type.format.encode(number))

    @staticmethod
    def from_bits(type: Type, bits: int) -> Constant:
        return Constant(type, bits.to_bytes(type.format.nbytes, "little"))

    @staticmethod
    def of(array: Array | np.generic) -> Constant:
        format = as_format(array.dtype)
        is_broadcast = not any(array.strides)
        stored = np.asarray(array).flat[:1] if is_broadcast else array
        limits.check("bytes in a constant", stored.nbytes, limits.CONSTANT_BYTES)
        data = np.asarray(stored, format.dtype).tobytes()
        first = data[: format.nbytes] or bytes(format.nbytes)
        is_uniform = data.endswith(first) and data == first * stored.size
        return Constant(Type(format, array.shape), first if is_uniform else data)

    @property
    def is_uniform(self) -> bool:
        return len(self.data) == self.type.format.nbytes

    @property
    def bits(self) -> int:
        """The bits of the first element."""
        return int.from_bytes(self.data[: self.type.format.nbytes], "little")

    @property
    def array(self) -> Array:
        """A read-only array; a uniform constant takes no memory."""
        stored = np.frombuffer(self.data, self.type.format.dtype)
        if self.is_uniform:
            return np.broadcast_to(stored.reshape(()), self.type.shape)
        return stored.reshape(self.type.shape)
