"""From a Python function and its parameters' declarations to a sealed `TileKernel`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeGuard

from accy import kernel as k
from accy.host.float_mode import in_default_mode
from accy.ir import (
    AccyError,
    BufferType,
    Dim3,
    FormatLike,
    Kernel,
    Math,
    Shape,
    TileRecord,
    Type,
    as_format,
    parser,
    require,
)
from accy.ir.launches import Extents
from accy.ir.table import check_type
from accy.ir.verifier import verify_signature
from accy.kernel.definition import trace_kernel
from accy.tile.lowering import lower
from accy.tile.memory import Cells, Pointer
from accy.tile.nvidia import bytecode, text
from accy.tile.nvidia.translation import translate
from accy.tile.values import Tile, as_shape
from accy.tracing import Trace, step


@dataclass(frozen=True, eq=False, repr=False)
class TileKernel(Kernel):
    """A tile kernel, as the thread kernel that it lowers to. So it runs wherever those do.

    It prints and compares as its `record`. A copy that a pass or the reducer has changed has
    none, and is a thread kernel like any other.
    """

    record: TileRecord | None = field(default=None, init=False)

    @classmethod
    def of(cls, record: TileRecord) -> Self:
        body, threads = lower(record)
        block = threads, 1, 1
        kernel = cls(record.name, body, record.math, record.param_names, record.grid, block)
        verify_signature(kernel)
        object.__setattr__(kernel, "record", record)
        return kernel

    @in_default_mode
    def text(self) -> str:
        """NVIDIA Tile IR, as `tileirdisasm` prints it."""
        return text.print_module(translate(self.traced))

    @in_default_mode
    def bytecode(self) -> bytes:
        """NVIDIA Tile IR, as `tileiras` reads it."""
        return bytecode.encode_module(translate(self.traced))

    @property
    @in_default_mode
    def lowered(self) -> Kernel:
        """The thread kernel alone."""
        return Kernel(self.name, self.body, self.math, self.param_names, self.grid, self.block)

    @property
    def required_block(self) -> Dim3 | None:
        return None if self.record is None else self.block

    def with_math(self, math: Math) -> Self:
        if self.record is None:
            return super().with_math(math)
        return self.of(self.record.with_math(math))

    @cached_property
    def fingerprint(self) -> str:
        return super().fingerprint if self.record is None else self.record.fingerprint

    def __str__(self) -> str:
        return super().__str__() if self.record is None else str(self.record)

    @property
    def traced(self) -> TileRecord:
        """The record, which must still be there."""
        if self.record is None:
            raise AccyError("unsupported", f"{self.name} was changed after it was lowered")
        return self.record


parser.FINISHERS["tile"] = TileKernel.of


def is_tile(kernel: object) -> TypeGuard[TileKernel]:
    """Whether this is a tile kernel as it was traced."""
    return isinstance(kernel, TileKernel) and kernel.record is not None


@dataclass(frozen=True)
class Declaration:
    """A parameter in global memory. It is a plain pointer if it has no `cell`."""

    type: BufferType
    read_only: bool
    cell: Shape = ()
    extents: tuple[int | None, ...] = ()


@step
def cells(
    format: FormatLike,
    *cell: int | Sequence[int],
    shape: Sequence[int | None] | None = None,
    read_only: bool = False,
) -> Declaration:
    """A parameter that is cut into cells of one to three axes.

    `shape` is the whole array's. Its first extent may be None, to follow the argument's length.
    """
    type = Type(as_format(format), as_shape(*cell))
    check_type(type, "tile")
    require(1 <= type.rank <= 3, "bad_shape", "a cell has one to three axes: t.cells(format, 128)")
    given = (None,) if shape is None else shape
    if not isinstance(given, tuple | list) or len(given) != type.rank:
        raise AccyError("bad_shape", f"cells of {list(type.shape)} need a shape= of as many axes")
    is_open = given[0] is None
    known = as_shape(given[is_open:])
    require(all(n > 0 for n in known), "bad_shape", f"shape={shape!r} has an extent below 1")
    whole = BufferType(type.format, None if is_open else math.prod(known))
    return Declaration(whole, read_only, type.shape, (None, *known) if is_open else known)


@step
def pointer(format: FormatLike, size: int | None = None, *, read_only: bool = False) -> Declaration:
    """A parameter that is the address of exactly `size` elements, or of any number."""
    return Declaration(k.buffer(format, size), read_only)


def define(
    *params: Declaration | Type,
    grid: Extents | None = None,
    name: str | None = None,
    math: Math = "strict",
) -> Callable[[Callable[..., object]], TileKernel]:
    """Trace the decorated function, once, into a tile kernel. `grid` is a default."""

    @step
    def seal(function: Callable[..., object]) -> TileKernel:
        record = trace_kernel(
            TileRecord, function, params, _argument, name=name, math=math, grid=grid
        )
        return TileKernel.of(record)

    for param in params:
        if not isinstance(param, Declaration | Type):
            raise AccyError(
                "bad_type", f"{param!r} is not a parameter. Write t.cells, t.pointer or t.scalar."
            )
    return seal


def _argument(trace: Trace, param: Declaration | Type, name: str) -> Tile | Pointer | Cells:
    if isinstance(param, Type):
        return Tile(trace, trace.parameter(param))
    start = Pointer(trace.parameter(param.type), name, param.read_only)
    return Cells(start, param.cell, param.extents) if param.cell else start
