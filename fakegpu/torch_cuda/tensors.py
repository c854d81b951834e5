"""Which storages count as a GPU's, their addresses there, and which of their bytes were written."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch

from accy.host.memory import LAZY_BYTES, lazy_zeros
from accy.sanitizer import Storage, storage_over
from fakegpu.driver.calls import host_bytes
from fakegpu.driver.heap import HeapBlock
from fakegpu.session.gpu import driver

Tensor: TypeAlias = Any
# A GPU's ordinal; or the host, whose memory a kernel can reach only if it is pinned.
Place: TypeAlias = int
HOST, PINNED = -1, -2
_ATTRIBUTE = "_accy_memory"
# As floats these bytes are NaNs, so an output that is never written cannot be right by chance.
_POISON = 0xFF


class _Memory:
    """It is an attribute of a storage, which all views share, and dies with that."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.block: HeapBlock | None = None
        self._extent = 0, 0
        self._heap = driver().heap

    def mapped(self, storage: Any) -> HeapBlock:
        """A storage that was resized or moved gets a new address, as it would on a GPU."""
        start, nbytes = extent = storage.data_ptr(), storage.nbytes()
        if self.block is None or extent != self._extent:
            self.__del__()
            # The emulator views whole 16-byte cells, but changes nothing past `nbytes`.
            contents = storage_over(host_bytes(start, nbytes + -nbytes % 16), nbytes)
            self.block = self._heap.place(contents, "device", None, max(self.place, 0))
            self._extent = extent
        return self.block

    def __del__(self) -> None:
        if self.block:
            self._heap.blocks.pop(self.block.address, None)


def storage_of(tensor: Tensor) -> Any:
    """None for a tensor that has no bytes on the host, such as a sparse or a meta one."""
    with torch._C.DisableTorchFunction():
        has_bytes = tensor.is_cpu and torch._C._has_storage(tensor)
        return tensor.untyped_storage() if has_bytes else None


def place_of_storage(storage: Any) -> Place:
    memory: _Memory | None = getattr(storage, _ATTRIBUTE, None)
    return memory.place if memory else HOST


def place_of(tensor: Tensor) -> Place:
    return place_of_storage(storage_of(tensor))


def put(storage: Any, place: Place) -> None:
    if storage is not None and place_of_storage(storage) != place:
        setattr(storage, _ATTRIBUTE, None if place == HOST else _Memory(place))


def address_of(tensor: Tensor) -> int:
    """Far from every other allocation, so that a stray access lands in no other tensor."""
    storage = storage_of(tensor)
    with torch._C.DisableTorchFunction():
        if not tensor.numel():
            return 0
        offset: int = tensor.storage_offset() * tensor.element_size()
    block: HeapBlock = getattr(storage, _ATTRIBUTE).mapped(storage)
    return block.address + offset


def mark_uninitialized(tensor: Tensor) -> None:
    storage = storage_of(tensor)
    if storage.nbytes():
        contents: Storage = getattr(storage, _ATTRIBUTE).mapped(storage).storage
        contents.mark_uninitialized()
        if contents.nbytes < LAZY_BYTES:
            contents.data[: contents.nbytes] = _POISON


def mark_written(tensor: Tensor) -> None:
    """Every element of this view counts, even if an op such as `scatter_` wrote only some."""
    storage = storage_of(tensor)
    memory: _Memory | None = getattr(storage, _ATTRIBUTE, None)
    if memory is None or memory.block is None or not tensor.numel():
        return
    contents, size = memory.mapped(storage).storage, tensor.element_size()
    start = tensor.storage_offset() * size
    if tensor.is_contiguous():
        contents.set_taint(slice(start, start + tensor.numel() * size), None)
    else:
        strides = [*(stride * size for stride in tensor.stride()), 1]
        contents.mark_written(start, [*tensor.shape, size], strides)


def lazily_committed(meta: Tensor) -> Tensor:
    """Zeros in the layout of a meta tensor, which take memory only where they are written."""
    pages = torch.from_numpy(lazy_zeros(meta.untyped_storage().nbytes(), np.uint8))
    tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
    tensor.set_(pages.untyped_storage(), 0, meta.shape, meta.stride())
    return tensor.requires_grad_(meta.requires_grad)
