"""Arrays as they lie in memory, which is how another compiler's kernel must get them.

Such a kernel takes a bare pointer and, as further arguments, the strides that the caller knows.
So each array keeps its strides and its alignment, and views of one array share one allocation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from accy.host.memory import room_for
from accy.ir import AccyError, Array, as_format, require
from accy.tensor.arrays import admit
from accy.tensor.concrete import Concrete
from accy.tensor.dlpack import HOST, GpuArray, is_torch_tensor, take

# CUDA starts every allocation at a multiple of this.
_ALIGNMENT = 256
# The bytes between a view's elements are not the kernel's to use. As floats, these are NaNs.
_GAP = 0xFF


class Layout(NamedTuple):
    """Which allocation an array is in, the byte at which it starts, and its strides in bytes."""

    allocation: int
    offset: int
    strides: tuple[int, ...]


def in_place(arg: Any) -> Any:
    """A plain array over the memory of `arg`, if that is an array or a tensor; else `arg`."""
    if isinstance(arg, np.ndarray):
        return admit(arg)
    if isinstance(arg, Concrete):
        is_reachable = isinstance(arg.contents, np.ndarray | GpuArray)
        require(is_reachable, "bad_operand", "this tensor is on a device. Pass x.numpy().")
        return arg.contents
    if not hasattr(arg, "__dlpack__"):
        return arg
    if is_torch_tensor(arg):
        require(not arg.is_neg(), "bad_operand", "it is a negated view. Pass x.resolve_neg().")
    array = take(arg, in_any_layout=True)
    if isinstance(array, GpuArray):
        return array
    require(tuple(arg.__dlpack_device__()) == HOST, "bad_operand", "copy it to the host first")
    # DLPack forgets which tensor the memory belongs to, and `_origin` needs to know.
    format = as_format(array.dtype)
    interface = array.view(format.unsigned.dtype).__array_interface__
    owner = SimpleNamespace(__array_interface__=interface, base=arg, keeps=array)
    return np.asarray(owner).view(format.dtype)


def layouts_of(args: Sequence[Any]) -> list[Layout | None]:
    """None stands for an argument that is no array, or that needs only a buffer of its own."""
    layouts: list[Layout | None] = [None] * len(args)
    arrays = {at: x for at, x in enumerate(args) if _is_addressable(x)}
    for positions in _sharing(arrays):
        lowest = min(byte_bounds(arrays[at])[0] for at in positions)
        origin = min(_origin(arrays[at]) for at in positions)
        # The whole array may itself start at an address that does not suit its views' elements.
        if any((arrays[at].ctypes.data - origin) % arrays[at].itemsize for at in positions):
            origin -= origin % 16
        start, first = lowest - (lowest - origin) % _ALIGNMENT, arrays[positions[0]]
        if len(positions) > 1 or start != lowest or not first.flags.c_contiguous:
            for at in positions:
                layouts[at] = Layout(
                    positions[0], arrays[at].ctypes.data - start, arrays[at].strides
                )
    return layouts


def _is_addressable(x: object) -> bool:
    """A GPU has no unaligned or byte-swapped arrays, so those are passed by their values."""
    return isinstance(x, np.ndarray) and x.size > 0 and x.flags.aligned and x.dtype.isnative


def _origin(array: Array) -> int:
    """The address at which the whole of the array that this is a view of starts."""
    origin = byte_bounds(array)[0]
    owner: Any = array.base
    while owner is not None:
        if is_torch_tensor(owner):
            return int(owner.untyped_storage().data_ptr())
        if isinstance(owner, np.ndarray) and owner.size:
            origin = min(origin, byte_bounds(owner)[0])
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return int(origin)


def _sharing(arrays: dict[int, Array]) -> Iterator[list[int]]:
    """The positions of each set of arrays that overlap, or that are views of the same array."""
    spans = sorted((_origin(x), byte_bounds(x)[1], at) for at, x in arrays.items())
    positions, reach = list[int](), 0
    for start, end, at in spans:
        if positions and start >= reach:
            yield sorted(positions)
            positions = []
        positions.append(at)
        reach = max(reach, end)
    if positions:
        yield sorted(positions)


def laid_out(args: Sequence[Any], layouts: Sequence[Layout | None]) -> list[Any]:
    """`args`, with a copy in its layout in place of each array that has one."""
    copies = list(args)
    for allocation in allocations(args, layouts):
        for at, copy in allocation.views(allocation.filled()).items():
            copies[at] = copy
    return copies


def allocations(args: Sequence[Any], layouts: Sequence[Layout | None]) -> list[Allocation]:
    found: dict[int, Allocation] = {}
    for at, layout in enumerate(layouts):
        if layout is not None:
            found.setdefault(layout.allocation, Allocation()).add(at, args[at], layout)
    return list(found.values())


class Allocation:
    """The arrays that share one piece of a device's memory, by their positions as arguments."""

    def __init__(self) -> None:
        self.arrays: dict[int, tuple[Array, Layout]] = {}
        self.nbytes = 0

    def add(self, position: int, array: Array, layout: Layout) -> None:
        fits = len(layout.strides) == array.ndim and array.size
        reaches = [step * (n - 1) for step, n in zip(layout.strides, array.shape, strict=False)]
        if not fits or layout.offset + sum(x for x in reaches if x < 0) < 0:
            raise AccyError("bad_operand", f"an array of shape {array.shape} cannot have {layout}")
        end = layout.offset + sum(x for x in reaches if x > 0) + array.itemsize
        self.arrays[position], self.nbytes = (array, layout), max(self.nbytes, end)

    def views(self, memory: Array) -> dict[int, Array]:
        """Each array's place in `memory`, which has the allocation's bytes."""
        return {
            at: np.ndarray(array.shape, array.dtype, memory, layout.offset, layout.strides)
            for at, (array, layout) in self.arrays.items()
        }

    def filled(self) -> Array:
        """The allocation's bytes before a launch."""
        with room_for("the memory that a view spans", self.nbytes):
            memory = np.full(self.nbytes, _GAP, np.uint8)
        for at, view in self.views(memory).items():
            view[...] = self.arrays[at][0]
        return memory

    def covered(self, positions: Sequence[int]) -> Array:
        """For each byte, whether it is in an element of one of these arrays."""
        memory = np.zeros(self.nbytes, np.uint8)
        views = self.views(memory)
        for at in positions:
            views[at].view(f"u{views[at].itemsize}")[...] = 256 ** views[at].itemsize - 1
        return memory.astype(bool)

    def changes(self, after: Array, names: Sequence[str]) -> list[tuple[Array, Array]]:
        """Each array that the launch changed, with its new values. `names` are for errors."""
        is_changed = after != self.filled()
        writable = [at for at, (array, _) in self.arrays.items() if array.flags.writeable]
        is_lost = is_changed & ~self.covered(writable)
        if is_lost.any():
            for at in self.arrays:
                message = f"argument {names[at]} is written, but is read-only. Pass a copy of it."
                require(not (is_lost & self.covered([at])).any(), "read_only", message)
            name = names[min(self.arrays)]
            raise AccyError("out_of_bounds", f"argument {name} is written outside its elements")
        results, flags = self.views(after), self.views(is_changed.view(np.uint8))
        return [
            (self.arrays[at][0], results[at])
            for at in writable
            if flags[at].view(f"u{flags[at].itemsize}").any()
        ]
