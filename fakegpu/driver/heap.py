"""The one address space of all GPUs, in which an allocation keeps its address."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from accy.backends.interp.memory import Memory
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.storage import Storage
from accy.backends.interp.threads import Access
from accy.ir import Array
from accy.ir.memory import require_free
from fakegpu.driver.calls import Refused, demand
from fakegpu.emulator.spaces import Piece, Region, Space

Kind: TypeAlias = Literal["device", "variable", "pinned", "registered", "managed"]

_ALIGNMENT = 256
# Device memory lies far apart, past all of the host's, and its addresses are not used again. So a
# stray or stale pointer hits nothing.
DEVICE_MEMORY = 1 << 48
_ADDRESSES = itertools.count(DEVICE_MEMORY, (1 << 36) + 1021 * 1024)
_END = 1 << 60


@dataclass(eq=False)
class Block:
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


class Heap:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks: dict[int, Block] = {}

    def room(self, gpu: int) -> int:
        used = (b for b in list(self.blocks.values()) if b.gpu == gpu and not b.is_on_host)
        return self.capacity - sum(block.storage.nbytes for block in used)

    def place(self, storage: Storage, kind: Kind, owner: object, gpu: int) -> Block:
        is_on_device = kind in ("device", "variable")
        address = next(_ADDRESSES) if is_on_device else storage.data.ctypes.data
        demand(address < _END, "OUT_OF_MEMORY", "the stand-in driver has run out of addresses")
        block = self.blocks[address] = Block(address, storage, kind, owner, gpu)
        return block

    def allocate(self, nbytes: int, kind: Kind, owner: object, gpu: int) -> Block:
        demand(nbytes)
        demand(nbytes <= (self.room(gpu) if kind == "device" else self.capacity), "OUT_OF_MEMORY")
        try:
            require_free(2 * nbytes)  # with a mark for each byte
            storage = (
                Storage(nbytes) if kind == "device" else host_storage(_aligned(nbytes), nbytes)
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

    def holding(self, address: int) -> Block | None:
        return self.blocks.get(address) or next(
            (b for b in list(self.blocks.values()) if 0 <= address - b.address < b.storage.nbytes),
            None,
        )

    def span(self, address: int, nbytes: int) -> tuple[Storage, int]:
        """The storage and the offset of a range, which must lie in one allocation."""
        block = self.holding(address)
        if block is None or address + nbytes > block.address + block.storage.nbytes:
            raise Refused("INVALID_VALUE")
        return block.storage, address - block.address

    def space(self, names: Mapping[Block, str]) -> Space:
        """Global memory as one launch sees it."""
        blocks = sorted(self.blocks.values(), key=lambda block: block.address)
        return _Mapped(blocks, names)


def host_storage(data: Array, nbytes: int) -> Storage:
    """Storage in the host's bytes. The host writes them unseen, so all count as initialised."""
    storage = Storage(0)
    storage.nbytes, storage.stride, storage.data, storage.marks = nbytes, data.size, data, None
    return storage


def _aligned(nbytes: int) -> Array:
    padded = nbytes + -nbytes % 16
    data = np.zeros(padded + _ALIGNMENT, np.uint8)
    return data[-data.ctypes.data % _ALIGNMENT :][:padded]


class _Mapped(Space):
    """An address belongs to the nearest allocation, so a stray one is reported against that."""

    def __init__(self, blocks: list[Block], names: Mapping[Block, str]) -> None:
        regions = [
            Region(Memory.of(names.get(b, f"the memory at {b.address:#x}"), b.storage), 0)
            for b in blocks
        ]
        self.name, self.regions, self.bases = "global", regions, [b.address for b in blocks]
        self._borders = np.array(
            [
                (a.address + a.storage.nbytes + b.address) // 2
                for a, b in itertools.pairwise(blocks)
            ],
            np.int64,
        )

    def pieces(self, who: Access, addresses: Lanes) -> Iterator[Piece]:
        if not self.regions:
            yield from super().pieces(who, addresses)
        low, high = self._borders.searchsorted([addresses.min(), addresses.max()], "right")
        if low == high:
            yield Piece(self.name, self.regions[low], None, addresses - self.bases[low])
            return
        yield from self._split(addresses, self._borders.searchsorted(addresses, "right"))
