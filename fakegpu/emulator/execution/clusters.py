"""A cluster's shared memory as an H100 addresses it, and its barrier."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from accy.limits import check
from accy.sanitizer import NO_RELEASE, Access, Batch, Release, by_group
from fakegpu.emulator.execution.spaces import Piece, Region, Space
from fakegpu.emulator.parsing.syntax import Variable

# An address holds an offset, which is all that a matrix descriptor keeps, and its block's rank.
# The bits between hold the variable's number, so that a stray access falls in no other variable.
OFFSET_BITS, RANK_SHIFT = 18, 24
_SLOTS = 1 << (RANK_SHIFT - OFFSET_BITS)
_RESERVED_BYTES = 1024


class SharedWindow(Space):
    """The shared memory of a block, and through `remote` that of its whole cluster."""

    def __init__(self, regions: Sequence[Region], variables: Sequence[Variable], batch: Batch):
        check("shared variables in a kernel that uses Hopper's instructions", len(regions), _SLOTS)
        self.name, self.regions, self.remote = "shared", regions, _Remote(self)
        self._batch, self._size = batch, batch.grid.cluster_size
        self.ranks = batch.block_of % self._size
        self._own = self.ranks << RANK_SHIFT if self._size > 1 else np.int64(0)
        # Whether a thread of each block has waited at the cluster's barrier.
        self.has_met = np.zeros(batch.block_count, bool)
        self._offsets = _packed(variables)
        # Dynamic arrays are one memory, and so have one address.
        dynamic = next((i for i, each in enumerate(variables) if each.count is None), 0)
        slots = [dynamic if each.count is None else i for i, each in enumerate(variables)]
        self.bases = [slot << OFFSET_BITS | self._offsets[slot] for slot in slots]

    def addresses(self) -> list[Lanes]:
        """Each variable's, in each lane's own block."""
        return [self._own + base for base in self.bases]

    def at_offset(self, who: Access, offset: int) -> tuple[Region, int]:
        """The variable in which a descriptor's address lies, and that variable's own offset."""
        self._require_regions(who)
        below = (i for i, start in enumerate(self._offsets) if start <= offset)
        slot = max(below, key=self._offsets.__getitem__, default=0)
        return self.regions[slot], self._offsets[slot]

    def pieces(self, who: Access, addresses: Lanes) -> Iterator[Piece]:
        self._require_regions(who)
        if self._size > 1:
            ranks = who.pick(self.ranks)
            if (is_other := (addresses >> RANK_SHIFT != ranks) & self._is_mapped(addresses)).any():
                detail = ", which is another block's: that needs .shared::cluster."
                lane, address = who.first(is_other, addresses)
                raise who.fault("out_of_bounds", lane, f"uses the address {address:#x}", detail)
            addresses = addresses - (ranks << RANK_SHIFT)
        yield from self._by_variable(addresses)

    def split(self, who: Access, addresses: Lanes) -> Iterator[Piece]:
        """Like `pieces`, for addresses in any block of the cluster."""
        own = who.pick(self.ranks)
        ranks = np.where(self._is_mapped(addresses), addresses >> RANK_SHIFT, own)
        if (ranks == own).all():
            yield from self.pieces(who, addresses)
            return
        self._require_started(who, ranks != own)
        addresses = addresses - (ranks << RANK_SHIFT)
        for rank, at in by_group(np.arange(len(ranks)), ranks):
            owners = self._batch.block_of - self.ranks + rank
            for piece in self._by_variable(addresses[at]):
                region = piece.region._replace(memory=piece.region.memory.of_blocks(owners))
                yield piece._replace(region=region, at=at[piece.rows])

    def _is_mapped(self, addresses: Lanes) -> Lanes:
        return (addresses >= 0) & (addresses >> RANK_SHIFT < self._size)

    def _by_variable(self, addresses: Lanes) -> Iterator[Piece]:
        slots = np.clip(addresses >> OFFSET_BITS, 0, len(self.regions) - 1)
        if (slots == (first := int(slots.flat[0]))).all():
            yield Piece(self.name, self.regions[first], None, addresses - self.bases[first])
        else:
            yield from self._split(addresses, slots)

    def _require_started(self, who: Access, is_remote: Array) -> None:
        """A thread that has synchronised through global memory may know that, too."""
        batch = self._batch
        is_early = (
            is_remote & ~self.has_met[who.pick(batch.block_of)] & (who.pick(batch.known) == 0)
        )
        if is_early.any():
            detail = ", but that block may not have started: put a cluster barrier first."
            action = "accesses the shared memory of another block"
            raise who.fault("race", who.first(is_early)[0], action, detail)


class _Remote(Space):
    """The window as threads' own loads, stores and atomics use it."""

    def __init__(self, window: SharedWindow) -> None:
        self._window = window

    def pieces(self, who: Access, addresses: Lanes) -> Iterator[Piece]:
        for piece in self._window.split(who, addresses):
            if piece.at is not None:
                part, memory = piece.part_of(who), piece.region.memory
                assert memory.owners is not None
                blocks = memory.owners[part.lanes]
                if (is_remote := blocks != who.batch.block_of[part.lanes]).any():
                    visitor = part._replace(lanes=part.lanes[is_remote])
                    who.batch.exits.visit(visitor, memory.name, blocks[is_remote])
            yield piece


def _packed(variables: Sequence[Variable]) -> list[int]:
    """The offset of each: static ones in order, and then the dynamic ones, which share theirs."""
    offsets, end = {}, _RESERVED_BYTES
    for variable in (each for each in variables if each.count is not None):
        offsets[variable] = end = end + -end % max(variable.align, 16)
        end += variable.nbytes
    end += -end % max([16, *(each.align for each in variables if each.count is None)])
    return [offsets.get(variable, end) for variable in variables]


class ClusterBarrier:
    """`awaited` are the lanes that have not exited. A lane arrives and then waits, in turns."""

    def __init__(self, batch: Batch, awaited: Array) -> None:
        assert batch.clocks
        self._batch, self._clocks, self._awaited = batch, batch.clocks, awaited
        self._threads = batch.grid.cluster_threads
        self._arrivals, self._waits = np.zeros((2, batch.size), np.int64)
        # For each cluster and each of the last two rounds, what its arrivals have released.
        self._released: dict[tuple[int, int], Release] = {}

    def arrive(self, who: Access, is_relaxed: bool) -> None:
        if (is_again := self._arrivals[who.lanes] > self._waits[who.lanes]).any():
            action, detail = "arrives at the cluster's barrier again", ", with no wait between."
            raise who.fault("divergent_barrier", who.first(is_again)[0], action, detail)
        if not is_relaxed:
            self._clocks.finish_loads(who.lanes)
        for key, lanes in self._by_round(who.lanes):
            release = self._clocks.release(lanes, is_relaxed=is_relaxed)
            self._released[key] = self._clocks.join(self._released.get(key, NO_RELEASE), release)
            self._released.pop((key[0], key[1] - 2), None)
        self._arrivals[who.lanes] += 1

    def absent(self, lanes: Array) -> Array | None:
        """For each lane that may not leave yet, a lane of its cluster that has not arrived."""
        arrivals = np.where(self._awaited, self._arrivals, np.iinfo(np.int64).max)
        clusters = lanes // self._threads
        slowest = arrivals.reshape(-1, self._threads).argmin(axis=1)[clusters]
        slowest += clusters * self._threads
        must_wait = arrivals[slowest] <= self._waits[lanes]
        return np.where(must_wait, slowest, -1) if must_wait.any() else None

    def wait(self, lanes: Array) -> None:
        for key, own in self._by_round(lanes):
            self._clocks.acquire(own, self._released[key])
        self._waits[lanes] += 1

    def _by_round(self, lanes: Array) -> Iterator[tuple[tuple[int, int], Array]]:
        for key, own in by_group(lanes, lanes // self._threads << 32 | self._waits[lanes]):
            yield divmod(key, 1 << 32), own
