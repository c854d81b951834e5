"""State spaces: the address of each variable and buffer, and the memory at each address.

Allocations lie far apart, so a stray access falls outside all of them, and is reported against the
nearest. Global addresses are generic ones, and the other spaces have a window each among them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.backends.ptx.symbols import user_name
from accy.ir import Array
from accy.sanitizer import Access, Allocation, Batch, Memory, Storage
from fakegpu.emulator import limits
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Variable
from fakegpu.emulator.policy import Policy

WINDOWS = {"global": 0, "local": 1 << 61, "shared": 2 << 61, "const": 3 << 61, "param": -(1 << 61)}
_NAMES = {base: name for name, base in WINDOWS.items()}
_GLOBAL_BITS = 60
# A shared or local address fits a 32-bit register, even a signed one.
_WINDOW_BITS = 31
# Without this, an index that is a large power of two would land on the next allocation.
_SKEW = 1021 * 1024


class Region(NamedTuple):
    """`itemsize` is that of the elements that reports count, or 0 for each access's own."""

    memory: Memory
    itemsize: int


class Piece(NamedTuple):
    """The lanes of an access that fall in one region. `at` is None if they all do."""

    space: str
    region: Region
    at: Array | None
    offsets: Lanes

    @property
    def rows(self) -> Array | slice:
        """Its part of an array that has a row for each lane of the access."""
        return slice(None) if self.at is None else self.at

    def part_of(self, who: Access) -> Access:
        return who if self.at is None else who._replace(lanes=who.lanes[self.at])


@functools.lru_cache(maxsize=256)
def _bases(count: int, bits: int, room: int) -> Sequence[int]:
    spacing = 1 << (bits - (room + 1).bit_length())
    skew = min(_SKEW, spacing // (8 * room + 1) // 1024 * 1024)
    return tuple((i + 1) * spacing + i * skew for i in range(count))


class Space:
    """Regions spread evenly over addresses of `bits` bits, with places for `room` of them."""

    def __init__(self, name: str, regions: Sequence[Region], bits: int, room: int) -> None:
        self.name = name
        self.regions = regions
        self._shift = bits - (room + 1).bit_length()
        self._mask = (1 << bits) - 1
        self.bases = _bases(len(regions), bits, room)

    def pieces(self, who: Access, addresses: Lanes) -> Iterator[Piece]:
        """`addresses` are int64."""
        self._require_regions(who)
        first = min(max(self._slot(int(addresses.flat[0])), 0), len(self.regions) - 1)
        region, offsets = self.regions[first], addresses - self.bases[first]
        if not (offsets.ndim and np.count_nonzero(offsets >> (self._shift - 2))):
            yield Piece(self.name, region, None, offsets)
            return
        yield from self._split(addresses, np.clip(self._slot(addresses), 0, len(self.regions) - 1))

    def _require_regions(self, who: Access) -> None:
        if not self.regions:
            action = f"uses {self.name} memory"
            raise who.fault("out_of_bounds", who.lanes[0], action, ": it has none.")

    def _split(self, addresses: Lanes, slots: Lanes) -> Iterator[Piece]:
        """`slots` has the number of each address's region."""
        for slot in np.unique(slots).tolist():
            at = np.flatnonzero(slots == slot)
            yield Piece(self.name, self.regions[slot], at, addresses[at] - self.bases[slot])

    def _slot(self, address: Lanes) -> Lanes:
        return (((address + (1 << (self._shift - 1))) & self._mask) >> self._shift) - 1


_EMPTY = {name: Space(name, (), _WINDOW_BITS, 0) for name in ("shared", "local", "param")}


def _window(addresses: Lanes) -> Lanes:
    return (addresses + (1 << _GLOBAL_BITS)) >> 61 << 61


def is_within(space: str, addresses: Lanes) -> Lanes:
    """Which generic addresses lie in the window of `space`."""
    return _window(addresses) == WINDOWS[space]


def global_addresses(count: int) -> Sequence[int]:
    """Those of the first regions of the global space."""
    return _bases(count, _GLOBAL_BITS, limits.REGIONS)


def global_space(regions: Sequence[Region]) -> Space:
    return Space("global", regions, _GLOBAL_BITS, limits.REGIONS)


def variable_region(variable: Variable, memory: Memory) -> Region:
    is_ours = "$$" in variable.name
    if is_ours:
        memory.allocation.alignment = variable.align
    # Other compilers declare every array as bytes.
    is_untyped = variable.type == "b8" and not is_ours
    return Region(memory, 0 if is_untyped else TYPE_BITS[variable.type] // 8)


class Spaces:
    """The memory that one batch sees. `addresses` has each variable's, in its own space."""

    def __init__(
        self,
        batch: Batch,
        global_: Space,
        addresses: Mapping[Variable, int],
        variables: Sequence[Variable],
        arguments: Mapping[Variable, bytes],
        dynamic_bytes: int,
        policy: Policy,
    ) -> None:
        self.addresses: dict[Variable, Lanes] = dict(addresses)
        self.dynamic_bytes, self.global_ = dynamic_bytes, global_
        self._spaces = dict.fromkeys(("global", "const"), global_)
        dynamic: Memory | None = None
        for name in ("shared", "local", "param"):
            declared = [variable for variable in variables if variable.space == name]
            if not declared:
                self._spaces[name] = _EMPTY[name]
                continue
            regions = []
            for variable in declared:
                label = user_name(variable.name)
                if name == "param":
                    storage = Storage(variable.nbytes)
                    storage.upload(np.frombuffer(arguments[variable], np.uint8))
                    memory = Memory.of(label, storage, read_only=True)
                elif variable.count is None:
                    dynamic = dynamic or Memory.shared(label, dynamic_bytes, batch)
                    memory = dynamic.renamed(label)
                else:
                    make = Memory.shared if name == "shared" else Memory.private
                    memory = make(label, variable.nbytes, batch)
                allocation = memory.allocation
                allocation.takes_uninitialized = (
                    name == "local" and policy.allows_uninitialized_locals
                )
                allocation.takes_replicas = variable.name == policy.replicated_scratch
                allocation.takes_unfenced_copies = policy.allows_unfenced_copies
                regions.append(variable_region(variable, memory))
            space = self._spaces[name] = Space(name, regions, _WINDOW_BITS, len(regions))
            self.addresses.update(zip(declared, space.bases, strict=True))
        self._generic = dict(self._spaces)

    def regions_in(self, space: str) -> Sequence[Region]:
        return self._spaces[space].regions

    def use_cluster(self, own: Space, remote: Space, addresses: Mapping[Variable, Lanes]) -> None:
        """Lay out shared memory anew, so that generic addresses reach a cluster's other blocks."""
        self._spaces.update({"shared": own, "shared::cluster": remote})
        self._generic["shared"] = remote
        self.addresses.update(addresses)

    def allocations(self) -> list[Allocation]:
        spaces = (self._spaces[name] for name in ("global", "shared", "local"))
        return [region.memory.allocation for space in spaces for region in space.regions]

    def pieces(self, who: Access, space: str | None, addresses: Lanes) -> list[Piece]:
        """Split an access by region. A `space` of None is generic addressing."""
        if space is not None:
            return list(self._spaces[space].pieces(who, addresses))
        windows = np.broadcast_to(_window(addresses), who.lanes.shape)
        if (windows == windows[0]).all():
            name = _NAMES.get(int(windows[0]), "global")
            found = self._generic[name].pieces(who, addresses - WINDOWS[name])
            return [piece._replace(space=name) for piece in found]
        addresses = np.broadcast_to(addresses, windows.shape)
        pieces = []
        for window in np.unique(windows).tolist():
            at = np.flatnonzero(windows == window)
            name = _NAMES.get(window, "global")
            pieces += [
                piece._replace(space=name, at=at if piece.at is None else at[piece.at])
                for piece in self._generic[name].pieces(who, addresses[at] - WINDOWS[name])
            ]
        return pieces
