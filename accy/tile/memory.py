"""Memory as a tile kernel sees it: tiles of pointers, and parameters that are cut into cells."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, TypeAlias

from accy import kernel as k
from accy.ir import AccyError, Array, Format, FormatLike, Shape, Var, i1, i64, require
from accy.ir.kernel_ops import Axis
from accy.kernel.values import plain
from accy.tile.values import (
    Operand,
    Tile,
    as_integer,
    as_tile,
    block_id,
    common_shape,
    iota,
)
from accy.tracing import current_trace, step
from accy.tracing.elementwise import ult
from accy.tracing.value import NonValue

# How busy memory will be, from 1 to 10, on each of some GPUs: {"sm_86": 3}.
Latency: TypeAlias = Mapping[str, int] | None

_GRID_AXES: tuple[Axis, ...] = ("x", "y", "z")


class Memory(NonValue):
    """A parameter or a pointer. It refuses the operators of a tile, as it is none until loaded."""

    @step
    def _misuse(self, *_: object) -> NoReturn:
        self.refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _misuse
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _misuse
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _misuse
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = __invert__ = _misuse
    __bool__ = __getitem__ = __setitem__ = _misuse


@dataclass(frozen=True, eq=False)
class Pointer(Memory):
    """A tile of addresses in one buffer. Adding integers moves them by as many elements."""

    buffer: Var
    name: str
    read_only: bool = False
    offsets: Tile | None = None

    @property
    def format(self) -> Format:
        return self.buffer.format

    @property
    def shape(self) -> Shape:
        return common_shape(self.offsets)

    def __repr__(self) -> str:
        return f"<pointers into {self.name}: {self.format}{list(self.shape)}>"

    def refuse(self) -> NoReturn:
        raise AccyError(
            "bad_parameter", f"{self.name} is a pointer. Read what it points to with .load()."
        )

    @step
    def __add__(self, offsets: Operand) -> Pointer:  # type: ignore[override]
        moved = as_integer(offsets, i64)
        return replace(self, offsets=moved if self.offsets is None else self.offsets + moved)

    __radd__ = __add__  # type: ignore[assignment]

    @step
    def __sub__(self, offsets: Operand) -> Pointer:  # type: ignore[override]
        return self + -as_integer(offsets, i64)

    def distances(self, shape: Shape | None = None) -> Tile:
        """How many elements each address is from the buffer's start."""
        return as_tile(0 if self.offsets is None else self.offsets, i64, shape)

    @step
    def load(
        self, *index: object, mask: Tile | None = None, other: Operand = 0, latency: Latency = None
    ) -> Tile:
        """What is at each address. Where `mask` is false nothing is read, and `other` stands in."""
        if index:
            self._refuse_cells()
        shape = common_shape(self.offsets, mask)
        guard = [] if mask is None else [_as_mask(mask, shape), as_tile(other, self.format, shape)]
        (result,) = self._access("read", latency, self.distances(shape), *guard)
        return result

    @step
    def store(
        self, value: Operand, *index: object, mask: Tile | None = None, latency: Latency = None
    ) -> None:
        """Write `value`, which broadcasts to the pointers' shape, where `mask` is true."""
        if index:
            self._refuse_cells()
        require(not self.read_only, "read_only", f"{self.name} is declared read_only")
        stored = as_tile(value, self.format, self.shape)
        if stored.format is not self.format:
            raise AccyError(
                "format_mismatch",
                f"{self.name} holds {self.format}, not {stored.format}. "
                f"Convert the value: x.astype(accy.{self.format}).",
            )
        guard = [] if mask is None else [_as_mask(mask, self.shape)]
        self._access("write", latency, self.distances(), stored, *guard)

    @step
    def _refuse_cells(self, *_: object) -> NoReturn:
        raise AccyError(
            "bad_parameter",
            f"{self.name} is a pointer, and has no cells. "
            f"Add offsets, as in ({self.name} + t.iota(accy.i32, 8)).load(), or use t.cells.",
        )

    __getitem__ = __setitem__ = count = _refuse_cells
    length = property(_refuse_cells)

    def _access(self, name: str, latency: Latency, *operands: Tile) -> list[Tile]:
        is_table = latency is None or isinstance(latency, Mapping)
        require(is_table, "bad_attribute", 'latency is by architecture, as in {"sm_86": 3}')
        on = tuple(sorted(latency or {}, key=str))
        hints = tuple(plain(latency[each]) for each in on) if latency else ()
        trace = current_trace("tile")
        results = trace.emit(
            name, self.buffer, *(each.var for each in operands), on=on, latency=hints
        )
        return [Tile(trace, result) for result in results]


@dataclass(frozen=True, eq=False, repr=False)
class Cells(Memory):
    """An array in C order, cut into cells of one shape. Those at its edges are masked.

    Its first extent is None if the argument's length decides it. An index counts cells, one
    number for each axis, and is by default the block's id on x, y and z.
    """

    start: Pointer
    cell: Shape
    extents: tuple[int | None, ...]

    def __repr__(self) -> str:
        return f"<{self.start.name} in cells of {self.start.format}{list(self.cell)}>"

    @step
    def load(
        self, *index: Operand, mask: Tile | None = None, other: Operand = 0, latency: Latency = None
    ) -> Tile:
        """A cell. Beyond the array, and where `mask` is false, it holds `other`."""
        pointer, inside = self._place(index, mask)
        return pointer.load(mask=inside, other=other, latency=latency)

    @step
    def store(
        self, value: Operand, *index: Operand, mask: Tile | None = None, latency: Latency = None
    ) -> None:
        """Write a cell, or a scalar to all of it, as far as the array and `mask` go."""
        if common_shape(value) not in ((), self.cell):
            raise AccyError(
                "shape_mismatch",
                f"{self.start.name} is cut into cells of {list(self.cell)}, "
                f"not of {list(common_shape(value))}",
            )
        pointer, inside = self._place(index, mask)
        pointer.store(value, mask=inside, latency=latency)

    @step
    def count(self, axis: int = 0) -> Tile:
        """The number of cells along an axis, as an i64."""
        require(axis in range(len(self.cell)), "unknown_axis", f"{self!r} has no axis {axis!r}")
        if (extent := self.extents[axis]) is not None:
            return as_tile(-(-extent // self.cell[axis]), i64)
        span = self.cell[0] * self._stride(0)
        return (self.length + (span - 1)) // span

    @property
    @step
    def length(self) -> Tile:
        """The number of elements in the whole argument, as an i64."""
        if self.extents[0] is not None:
            return as_tile(self.extents[0] * self._stride(0), i64)
        trace = current_trace("tile")
        return Tile(trace, *trace.emit("length", self.start.buffer))

    def refuse(self) -> NoReturn:
        raise AccyError(
            "bad_parameter",
            f"{self.start.name} is cut into cells. Read one with {self.start.name}.load(), "
            "or declare it with t.pointer to add offsets.",
        )

    def _stride(self, axis: int) -> int:
        return math.prod(extent or 1 for extent in self.extents[axis + 1 :])

    def _place(self, index: Sequence[Operand], mask: Tile | None) -> tuple[Pointer, Tile]:
        rank = len(self.cell)
        if index and (len(index) != rank or common_shape(*index)):
            raise AccyError("bad_parameter", f"{self!r} takes {rank} scalar indices, or none")
        pointer, flags = self.start, [] if mask is None else [_as_mask(mask, self.cell)]
        for axis, (count, extent) in enumerate(zip(self.cell, self.extents, strict=True)):
            number = as_integer(index[axis] if index else block_id(_GRID_AXES[axis]), i64)
            along = (number * count + iota(i64, count)).reshape(count, *[1] * (rank - axis - 1))
            pointer += along if axis == rank - 1 else along * self._stride(axis)
            if index:
                # Also below 0, and where the index is so large that `along` wraps.
                flags.append(ult(number, self.length if extent is None else extent))
            if extent is not None:
                flags.append(along < extent)
        if self.extents[0] is None:
            flags.append(pointer.distances() < self.length)
        return pointer, functools.reduce(operator.and_, flags)


def _as_mask(mask: Tile, shape: Shape) -> Tile:
    flags = as_tile(mask, i1, shape)
    cure = f"the mask is {flags.format}, not i1. Compare it: x != 0."
    require(flags.format is i1, "format_mismatch", cure)
    return flags


@step
def module_global(name: str, contents: Array, *, align: int = 16) -> Pointer:
    """Global memory that starts as `contents` when the kernel is loaded, and outlasts launches."""
    current_trace("tile")
    return Pointer(k.module_global(name, contents, align=align).var, name)


@step
def scratch(format: FormatLike, size: int, *, name: str = "scratch", align: int = 16) -> Pointer:
    """Uninitialised memory that is private to the block. Its size need not be a power of two."""
    current_trace("tile")
    return Pointer(k.shared(format, size, name=name, align=align).var, name)
