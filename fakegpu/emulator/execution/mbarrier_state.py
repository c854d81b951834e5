"""The mbarriers of a batch: their phases and counts, and the lanes that wait for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from accy.sanitizer import NO_RELEASE, Access, Agent, Batch, Memory, at, by_group

MOST_COUNTED = 2**20 - 1
PHASE_SHIFT = 32
# An mbarrier's eight bytes hold this plus its number, so a store to them destroys it.
_TAG = 0x6D62_6172 << 32


class Order(NamedTuple):
    """An operation's semantics and scope. The defaults are PTX's."""

    is_relaxed: bool = False
    spans_cluster: bool = False


class MBarrier:
    """Asynchronous operations run as soon as they are issued, so their bytes count at once."""

    def __init__(self, who: Access, memory: Memory, index: int, count: int, number: int) -> None:
        assert who.batch.clocks
        self._batch, self._clocks, self._lane = who.batch, who.batch.clocks, int(who.lanes[0])
        self.block, self.index, self.number = int(who.batch.block_of[self._lane]), index, number
        self.allocation, self._made_at = memory.allocation, who.site
        block = who.batch.thread_name(self._lane).partition(" of ")[2]
        self.name = f"the mbarrier at byte {8 * index} of {memory.name} in {block}"
        self.phase, self._count, self._expected = 0, count, count
        self._gathered = self._completed = NO_RELEASE
        # Stamps of some of what made up the last complete phase, and who was told to try again.
        self._last_stamps = np.zeros(0, np.int64)
        self._has_polled = np.zeros(who.batch.grid.block_threads, bool)
        # Whether a wait has seen the last phase complete, and an arrival that came before one had.
        self._is_seen, self._surplus = True, ""
        self._start_phase()

    @cached_property
    def agent(self) -> Agent:
        """It makes the accesses of the operations that signal this barrier."""
        advice = (
            f"The copy may be unfinished: first wait until mbarrier.try_wait succeeds on its phase "
            f"of {self.name}, whose expect_tx must count the copy's bytes."
        )
        return self._clocks.new_agent(self._lane, "an asynchronous operation", advice)

    def arrive(
        self, who: Access, counts: Array, nbytes: Array, order: Order, *, drops: bool = False
    ) -> Array:
        """Each lane expects `nbytes` and then arrives. Returns the state that each found."""
        states, start = np.empty(len(counts), np.uint64), 0
        while start < len(counts):
            totals = counts[start:].cumsum()
            stop = start + int(np.searchsorted(totals, self._pending, "right"))
            if stop == start:
                detail = f", which awaits only {self._pending} more: {self.describe()}."
                action = f"makes {counts[start]} arrivals at {self.name}"
                raise who.fault("divergent_barrier", who.lanes[start], action, detail)
            part, totals = who._replace(lanes=who.lanes[start:stop]), totals[: stop - start]
            if not (self._is_seen or self._surplus):
                self._surplus = (
                    f"{who.batch.thread_name(part.lanes[0])} arrived{at(who.site)} in phase "
                    f"{self.phase} before any wait had seen phase {self.phase - 1} complete"
                )
            found = self._pending - totals + counts[start:stop]
            states[start:stop] = self.phase << PHASE_SHIFT | found
            self._count_bytes(part, "expected", int(nbytes[start:stop].sum()))
            self._pending -= int(totals[-1])
            self._expected -= int(totals[-1]) * drops
            self._sites["arrived"][who.site] = None
            self.pass_on(part, order)
            self._complete()
            start = stop
        return states

    def pass_on(self, who: Access, order: Order) -> None:
        """Release what these lanes know to those who wait for this phase or a later one."""
        event = self._batch.grid.event(who.site, "arrives at", self.name)
        first, last = (self._batch.stamps[who.lanes[[0, -1]]] | event).tolist()
        self._stamps.setdefault("first", first)
        self._stamps["last"] = last
        for block, lanes in by_group(who.lanes, self._batch.block_of[who.lanes]):
            release = self._clocks.release(lanes, is_relaxed=order.is_relaxed)
            if block != self.block and not order.spans_cluster:
                release = self._clocks.narrowed(release)
            self._gathered = self._clocks.join(self._gathered, release)

    def expect(self, who: Access, nbytes: int) -> None:
        self._count_bytes(who, "expected", nbytes)
        self._complete()

    def receive(self, who: Access, nbytes: int) -> None:
        """An operation of `agent` has finished, and has moved `nbytes`."""
        self._count_bytes(who, "received", nbytes)
        event = self._batch.grid.event(who.site, "signals", self.name)
        self._stamps["copy"] = self.agent.thread << 32 | event
        self._complete()

    def test(self, lanes: Array, parities: Array, is_relaxed: bool) -> tuple[Array, Array]:
        """Which lanes see their phase complete and acquire it, and whose phase is incomplete.

        A lane's first test fails unless it already knows that the phase is complete, as it could on
        a GPU. So code that does not test again is caught.
        """
        ranks, is_incomplete = self._batch.rank_of[lanes], parities == self.phase % 2
        passes = ~is_incomplete
        if (
            self._last_stamps.size
            and (new := np.flatnonzero(passes & ~self._has_polled[ranks])).size
        ):
            count = len(self._last_stamps)
            stamps = np.tile(self._last_stamps, len(new))
            early = new[self._batch.concurrent(stamps, lanes[new].repeat(count)) // count]
            passes[early] = False
            self.allocation.version += bool(early.size)
        self._has_polled[ranks] = ~passes
        if self.phase and passes.any():
            self._is_seen = True
            self._clocks.acquire(lanes[passes], self._completed, is_relaxed=is_relaxed)
        return passes, is_incomplete

    def require_no_surplus(self, who: Access) -> None:
        """The ISA lets nobody arrive in a phase until some wait has seen the one before it end."""
        if self._surplus:
            detail = (
                f", which has had too many arrivals: {self._surplus}. Either the count of "
                f"{self._count} that mbarrier.init{at(self._made_at)} gives is too low, or that "
                "thread must wait first."
            )
            raise who.fault("divergent_barrier", who.lanes[0], f"waits for {self.name}", detail)

    def describe(self) -> str:
        """The counts of the current phase, with the lines that made them."""

        def places(what: str) -> str:
            sites = [at(site).strip() for site in self._sites[what]]
            return f" ({' and '.join(sites)})" if sites else ""

        counts = (
            f"its phase {self.phase} has had {self._awaited - self._pending}{places('arrived')} of "
            f"the {self._awaited} arrivals that mbarrier.init{at(self._made_at)} asks for"
        )
        if any(self._bytes.values()):
            received, expected = (
                f"{self._bytes[x]:,} bytes{places(x)}" for x in ("received", "expected")
            )
            counts += f", and threads have copied {received} where it expects {expected}"
        return counts

    def _count_bytes(self, who: Access, what: str, nbytes: int) -> None:
        if nbytes:
            self._bytes[what] += nbytes
            self._sites[what][who.site] = None
        if abs(self._bytes["expected"] - self._bytes["received"]) > MOST_COUNTED:
            action = f"takes the byte count of {self.name} past {MOST_COUNTED:,}"
            raise who.fault("divergent_barrier", who.lanes[0], action)

    def _complete(self) -> None:
        if self._pending or self._bytes["expected"] != self._bytes["received"]:
            return
        if "copy" in self._stamps:
            finished = self._clocks.finished(self.agent, self._batch.grid.tick())
            self._gathered = self._clocks.join(self._gathered, finished)
        self._completed, self._last_stamps = self._gathered, np.array([*self._stamps.values()])
        self.phase, self._is_seen = self.phase + 1, False
        self.allocation.version += 1
        self._start_phase()

    def _start_phase(self) -> None:
        self._pending = self._awaited = self._expected
        self._bytes = {"expected": 0, "received": 0}
        self._sites: dict[str, dict[Hashable, None]] = defaultdict(dict)
        self._stamps: dict[str, int] = {}


class MBarriers:
    """`memory` is always a view of 64-bit elements."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._all: list[MBarrier] = []
        # For each lane whose last test found an incomplete phase: the barrier, and that phase.
        self._barrier_of, self._phase_of = np.full((2, batch.size), -1)
        # How many trips of its loop each has made since memory last changed, at `_version`.
        self._idle_trips, self._version = np.zeros((2, batch.size), np.int64)

    def create(self, who: Access, memory: Memory, index: Lanes, counts: Lanes) -> None:
        """Lanes of one instruction that initialise the same barrier count as one."""
        index, counts, _ = np.broadcast_arrays(index, counts, who.lanes)
        places = self._batch.block_of[who.lanes] << 32 | index
        chosen = np.sort(np.unique(places, return_index=True)[1])
        who, tags = who._replace(lanes=who.lanes[chosen]), _TAG + len(self._all)
        memory.store(who, index[chosen], np.arange(tags, tags + len(chosen), dtype=np.uint64))
        for i, (place, count) in enumerate(zip(index[chosen], counts[chosen], strict=True)):
            maker = who._replace(lanes=who.lanes[i : i + 1])
            self._all.append(MBarrier(maker, memory, int(place), int(count), len(self._all)))

    def destroy(self, who: Access, memory: Memory, index: Lanes) -> None:
        for barrier, positions in self.find(who, memory, index):
            one = who._replace(lanes=who.lanes[positions[:1]])
            memory.store(one, np.int64(barrier.index), np.uint64(0))

    def find(self, who: Access, memory: Memory, index: Lanes) -> Iterator[tuple[MBarrier, Array]]:
        """Each barrier that the lanes name, and their positions. A use must follow the `init`."""
        assert memory.owners is not None
        tags = memory.use_mbarrier(who, index).view(np.int64)
        index = np.broadcast_to(index, tags.shape)
        for number, positions in by_group(np.arange(len(tags)), tags - _TAG):
            lane, place = who.lanes[positions[0]], index[positions[0]]
            barrier = self._all[number] if 0 <= number < len(self._all) else None
            if not barrier or (barrier.block, barrier.index) != (memory.owners[lane], place):
                action = f"uses byte {8 * place} of {memory.name} as an mbarrier"
                detail = ", but it holds none: mbarrier.init and then a barrier must come first."
                raise who.fault("uninitialized", lane, action, detail)
            yield barrier, positions

    def test(self, who: Access, barrier: MBarrier, parities: Array, is_relaxed: bool) -> Array:
        barrier.require_no_surplus(who)
        passes, is_incomplete = barrier.test(who.lanes, parities, is_relaxed)
        self._barrier_of[who.lanes] = np.where(is_incomplete, barrier.number, -1)
        self._phase_of[who.lanes] = barrier.phase
        return passes

    def are_blocked(self, lanes: Array) -> bool:
        """Whether each lane's last test was of a phase that is still incomplete."""
        numbers = self._barrier_of[lanes]
        return bool((numbers >= 0).all()) and all(
            (self._phase_of[own] == self._all[number].phase).all()
            for number, own in by_group(lanes, numbers)
        )

    def idle_trips(self, lanes: Array, version: int) -> int:
        """Count a trip of these blocked lanes. Returns how many saw memory at this `version`."""
        trips = np.where(self._version[lanes] == version, self._idle_trips[lanes], 0) + 1
        self._idle_trips[lanes], self._version[lanes] = trips, version
        return int(trips.min())

    def awaited_by(self, lanes: Array) -> Iterator[tuple[int, MBarrier]]:
        """Each barrier that these blocked lanes wait for, after the first lane that does."""
        for number, own in by_group(lanes, self._barrier_of[lanes]):
            yield int(own[0]), self._all[number]
