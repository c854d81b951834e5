"""The one address space of all GPUs, in which an allocation keeps its address."""

from __future__ import annotations

import itertools
import mmap
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from accy.ir import Array
from accy.sanitizer import Storage, new_storage, storage_over
from fakegpu.driver.calls import Refused, demand

Kind: TypeAlias = Literal["device", "variable", "pinned", "registered", "managed"]

# Device memory lies far apart, past all of the host's, and its addresses are not used again. So a
# stray or stale pointer hits nothing.
DEVICE_MEMORY = 1 << 48
_SPACING = (1 << 36) + 1021 * 1024
_ADDRESSES = itertools.count(DEVICE_MEMORY, _SPACING)
_END = 1 << 60


@dataclass(eq=False)
class HeapBlock:
    """An allocation. All but device memory and variables lie at the host's own address."""

    address: int
    storage: Storage
    kind: Kind
    owner: object
    gpu: int
    flags: int = 0

    @property
    def is_on_host(self) -> bool:
        return self.address < DEVICE_MEMORY

    def holds(self, address: int) -> bool:
        return 0 <= address - self.address < self.storage.nbytes


class Heap:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks: dict[int, HeapBlock] = {}

    def room(self, gpu: int) -> int:
        used = (b for b in list(self.blocks.values()) if b.gpu == gpu and not b.is_on_host)
        return self.capacity - sum(block.storage.nbytes for block in used)

    def place(self, storage: Storage, kind: Kind, owner: object, gpu: int) -> HeapBlock:
        is_on_device = kind in ("device", "variable")
        address = _device_address(storage.nbytes) if is_on_device else storage.data.ctypes.data
        demand(address < _END, "OUT_OF_MEMORY", "the stand-in driver has run out of addresses")
        block = self.blocks[address] = HeapBlock(address, storage, kind, owner, gpu)
        return block

    def allocate(self, nbytes: int, kind: Kind, owner: object, gpu: int) -> HeapBlock:
        demand(nbytes)
        demand(nbytes <= (self.room(gpu) if kind == "device" else self.capacity), "OUT_OF_MEMORY")
        try:
            storage = (
                new_storage(nbytes) if kind == "device" else storage_over(_pages(nbytes), nbytes)
            )
        except MemoryError:
            raise Refused("OUT_OF_MEMORY") from None
        return self.place(storage, kind, owner, gpu)

    def free(self, address: int, *kinds: Kind, error: str = "INVALID_VALUE") -> None:
        demand(address in self.blocks and self.blocks[address].kind in kinds, error)
        del self.blocks[address]

    def free_all(self, owner: object) -> None:
        for block in list(self.blocks.values()):
            if block.owner is owner:
                del self.blocks[block.address]

    def holding(self, address: int) -> HeapBlock | None:
        blocks = list(self.blocks.values())
        return self.blocks.get(address) or next((b for b in blocks if b.holds(address)), None)

    def on_host(self, storage: Storage) -> HeapBlock | None:
        """The pinned, registered or managed block that has this storage."""
        block = self.blocks.get(storage.data.ctypes.data)
        return block if block and block.storage is storage else None

    def span(self, address: int, nbytes: int) -> tuple[Storage, int]:
        """The storage and the offset of a range, which must lie in one allocation."""
        block = self.holding(address)
        if block is None or address + nbytes > block.address + block.storage.nbytes:
            raise Refused("INVALID_VALUE")
        return block.storage, address - block.address

    def storages(self) -> dict[int, Storage]:
        """Every allocation, by its address."""
        return {block.address: block.storage for block in list(self.blocks.values())}


def _device_address(nbytes: int) -> int:
    """A large allocation takes more slots, so that the gap after it is at least its size."""
    address, *_ = itertools.islice(_ADDRESSES, 1 + 2 * nbytes // _SPACING)
    return address


def _pages(nbytes: int) -> Array:
    """Pages that hold nothing else, so that they can be protected."""
    try:
        pages = mmap.mmap(-1, nbytes + -nbytes % 16, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
    return np.frombuffer(pages, np.uint8)
