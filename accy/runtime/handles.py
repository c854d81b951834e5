"""What a device hands out and is handed: buffers, modules and checked launches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from accy.ir import AccyError, Array, BufferType, Dim3, Format, Type
from accy.ptx_kernel import Descriptor, PtxKernel

if TYPE_CHECKING:
    from accy.runtime.device import Device


class View(NamedTuple):
    """A pointer `offset` bytes into a buffer. A kernel may use only the `covered` bytes of that."""

    whole: Buffer
    offset: int
    covered: Array


@dataclass(eq=False)
class Buffer:
    """A handle on device memory. Only the device interprets `storage`."""

    device: Device = field(repr=False)
    format: Format
    count: int
    storage: Any = field(repr=False)
    is_live: bool = True
    is_borrowed: bool = False
    view: View | None = field(default=None, repr=False)

    @property
    def offset(self) -> int:
        """The byte of `storage` at which a kernel's pointer points."""
        return self.view.offset if self.view else 0

    @property
    def nbytes(self) -> int:
        return self.count * self.format.nbytes


@dataclass(frozen=True)
class Param:
    """A kernel's parameter. Foreign code gives no type: any buffer or NumPy scalar may fit."""

    name: str
    type: Type | BufferType | None


@dataclass(frozen=True, eq=False)
class Module:
    """A loaded kernel. Only the device interprets `loaded`.

    Its last `params` take the lengths of the arguments at the `measured` positions.
    """

    device: Device = field(repr=False)
    name: str
    params: tuple[Param, ...]
    loaded: Any = field(repr=False)
    globals: Mapping[str, Buffer] = field(default_factory=dict)
    grid: Dim3 | None = None
    block: Dim3 | None = None
    static_shared_bytes: int = 0
    foreign: PtxKernel | None = field(default=None, repr=False)
    measured: tuple[int, ...] = ()
    is_tile: bool = False


@dataclass(frozen=True)
class Dispatch:
    """A checked launch. Its scalars are NumPy scalars of their parameters' formats."""

    module: Module
    grid: Dim3
    block: Dim3
    args: tuple[Buffer | np.generic, ...]
    shared_bytes: int = 0

    @property
    def descriptors(self) -> tuple[Descriptor, ...]:
        descriptors = self.module.foreign.descriptors if self.module.foreign else ()
        if not all(isinstance(self.args[each.at], Buffer) for each in descriptors):
            raise AccyError("bad_operand", "a tensor descriptor takes an array, not a null pointer")
        return descriptors
