"""The registers of lanes that run together.

A value is a NumPy scalar where all the lanes agree, and otherwise has an element for each; it is
never changed in place. A register that holds something uninitialised also has a *taint*, with an
axis for its bytes and one for the lanes. Either axis may have length 1.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP, Array
from accy.ir.targets import TensorCore
from accy.sanitizer import Access, Batch, Clocks, Copies, Groups, merge, undefined
from fakegpu.emulator.execution.barrier_state import Arrivals
from fakegpu.emulator.execution.clusters import ClusterBarrier, SharedWindow
from fakegpu.emulator.execution.counters import Counts
from fakegpu.emulator.execution.mbarrier_state import MBarriers
from fakegpu.emulator.execution.spaces import Spaces, is_within
from fakegpu.emulator.execution.warpgroups import Warpgroups
from fakegpu.emulator.parsing.syntax import Instruction, Register, Variable


@dataclass(eq=False)
class Context:
    """What the lanes of a batch share. `awaited` are the lanes that barriers still wait for."""

    batch: Batch
    spaces: Spaces
    arguments: Mapping[Variable, bytes]
    tensor_core: TensorCore
    counts: Counts | None
    wgmma_registers: Sequence[Register] = ()
    is_cooperative: bool = False
    # The bulk copies of each lane that has made one.
    bulk_groups: dict[int, Groups] = field(default_factory=dict)
    # Only a batch with clocks has it.
    window: SharedWindow = field(init=False)
    awaited: Array = field(init=False)
    # Whether this run keeps the provenance of each value.
    is_traced: bool = field(init=False)

    def __post_init__(self) -> None:
        self.awaited = np.ones(self.batch.size, bool)
        checker = self.batch.grid.checker
        self.is_traced = checker.is_replay and checker.allows_benign
        if self.batch.clocks:
            variables = [each for each in self.spaces.addresses if each.space == "shared"]
            self.window = SharedWindow(self.spaces.regions_in("shared"), variables, self.batch)
            addresses = dict(zip(variables, self.window.addresses(), strict=True))
            self.spaces.use_cluster(self.window, self.window.remote, addresses)

    @property
    def clocks(self) -> Clocks:
        assert self.batch.clocks
        return self.batch.clocks

    @cached_property
    def mbarriers(self) -> MBarriers:
        return MBarriers(self.batch)

    @cached_property
    def cluster_barrier(self) -> ClusterBarrier:
        return ClusterBarrier(self.batch, self.awaited)

    @cached_property
    def warpgroups(self) -> Warpgroups:
        return Warpgroups(self.batch, self.wgmma_registers)

    @cached_property
    def arrivals(self) -> Arrivals:
        return Arrivals(self.batch, self.awaited)

    @cached_property
    def copies(self) -> Copies:
        return Copies(self.batch)

    @cached_property
    def lane_ids(self) -> Array:
        return (self.batch.rank_of % WARP).astype(np.uint32)

    def undefined(self, site: Hashable, what: str, index: Lanes) -> Array:
        """The taint of a value that the ISA leaves undefined. Reports call it `what[index]`."""
        return np.atleast_2d(undefined(self.batch.grid, site, what, index.astype(np.int64)))


@dataclass(frozen=True, eq=False, slots=True)
class Supplied:
    """An operand that no instruction writes: a literal, an address or a special register."""

    value: Callable[[Context], Lanes]
    # Whether it is sure to be the same for all threads of a launch that has no clusters.
    is_uniform: bool = True


Key: TypeAlias = Register | Supplied
Step: TypeAlias = Callable[["Frame"], None]


class Frame(dict[Key, Lanes]):
    """The root frame has all the lanes of a batch. Any other has some of its parent's: it takes
    each register from there when first read, and gives back those that it wrote on `close`."""

    def __init__(self, context: Context, parent: Frame | None = None, at: Array | None = None):
        self.context = context
        self.taint: dict[Key, Array] = {}
        self.lanes: Array = context.batch.lanes if parent is None else parent.lanes[at]
        # The last member mask that was found to name only lanes of this frame.
        self.met: Lanes | None = None
        self._parent, self._at = parent, at
        self._taken: dict[Key, Lanes] = {}

    def part(self, positions: Array) -> Frame:
        return Frame(self.context, self, positions)

    def access(self, site: Hashable) -> Access:
        return Access(self.context.batch, self.lanes, site)

    def pick(self, values: Array) -> Array:
        """This frame's entries in an array that has one for each lane of the batch."""
        return values if self._parent is None else values[self.lanes]

    def __missing__(self, key: Key) -> Lanes:
        if self._parent is None:
            assert isinstance(key, Supplied)
            value = key.value(self.context)
        else:
            value = self._parent[key]
            value = self._taken[key] = value[self._at] if value.ndim else value
            taint = self._parent.taint.get(key)
            if taint is not None:
                self.set_taint(key, taint if taint.shape[1] == 1 else taint[:, self._at])
        self[key] = value
        return value

    def set_taint(self, key: Key, taint: Lanes | None) -> None:
        if taint is not None and taint.any():
            self.taint[key] = np.atleast_2d(taint)
        elif self.taint:
            self.taint.pop(key, None)

    def write(self, register: Register, value: Lanes, taint: Lanes | None = None) -> None:
        self[register] = value
        self.set_taint(register, taint)

    def taint_of(self, *keys: Key) -> Array | None:
        """For each lane, the highest taint in any byte of operands that have been read."""
        return merge(*(whole(self.taint.get(key)) for key in keys)) if self.taint else None

    def close(self) -> None:
        parent = self._parent
        if parent is None:
            return
        for key, value in self.items():
            is_tainted = key in self.taint or key in parent.taint
            if isinstance(key, Register) and (is_tainted or value is not self._taken.get(key)):
                parent._take_back(key, value, self.taint.get(key), self._at)

    def _take_back(
        self, key: Register, value: Lanes, taint: Array | None, at: Array | None
    ) -> None:
        size = len(self.lanes)
        old = self[key] if self.holds(key) else None
        if old is None and not value.ndim:
            self[key] = value
        elif old is not value:
            merged = np.zeros(size, value.dtype)
            if old is not None:
                merged[:] = old.view(value.dtype)
            merged[at] = value
            self[key] = merged
        old_taint = self.taint.get(key)
        if taint is not None or old_taint is not None:
            rows = max(len(each) for each in (taint, old_taint) if each is not None)
            merged = np.zeros((rows, size), np.int64)
            merged[:] = 0 if old_taint is None else old_taint
            merged[:, at] = 0 if taint is None else taint
            self.set_taint(key, merged)

    def holds(self, key: Key) -> bool:
        return key in self or (self._parent is not None and self._parent.holds(key))

    @cached_property
    def lane_ids(self) -> Array:
        return self.pick(self.context.lane_ids)

    @cached_property
    def _warps(self) -> tuple[Array, Array]:
        starts = np.flatnonzero(np.diff(self.pick(self.context.batch.warp_of), prepend=-1))
        return starts, np.diff(starts, append=len(self.lanes))

    @cached_property
    def warps(self) -> Array:
        """The numbers of the warps that have lanes here."""
        numbers: Array = self.context.batch.warp_of[self.lanes[self._warps[0]]]
        return numbers

    @property
    def warp_count(self) -> int:
        return len(self._warps[0])

    def count(
        self, at: Instruction, space: str | None, addresses: Lanes, width: int, sizes: Lanes = None
    ) -> None:
        """Note an access of `width` bytes a lane, or of only `sizes`, if this launch is counted."""
        if (counts := self.context.counts) is None:
            return
        seats = self.pick(self.context.batch.warp_of) * WARP + self.lane_ids
        sizes = width if sizes is None else sizes
        seats, addresses, sizes = np.broadcast_arrays(seats, addresses, sizes)
        for each in ("global", "shared"):
            is_there = is_within(each, addresses) if space is None else space.startswith(each)
            kept = is_there & (sizes > 0)
            counts.access(at, each, width, seats[kept], addresses[kept], sizes[kept])

    def ballot(self, flags: Lanes) -> Array:
        """For each lane, a bit for every lane of its warp that is here and has its flag set."""
        starts, lengths = self._warps
        bits = flags.astype(np.uint32) << self.lane_ids
        return np.bitwise_or.reduceat(bits, starts).repeat(lengths)

    @cached_property
    def present(self) -> Array:
        return self.ballot(np.True_)

    def positions(self, lanes: Array) -> Array:
        """Where these lanes of the batch are in this frame."""
        return lanes if self._parent is None else np.searchsorted(self.lanes, lanes)


def whole(taint: Array | None) -> Array | None:
    return None if taint is None else taint.max(axis=0)


def by_byte(taint: Array | None, nbytes: int, lanes: int) -> Array:
    """Taint with both axes at full length."""
    return np.broadcast_to(np.int64(0) if taint is None else taint, (nbytes, lanes))
