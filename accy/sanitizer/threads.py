"""The threads of a launch, in batches of blocks, and what orders their accesses.

An access is remembered as a *stamp*: its thread's number in the grid, then its event's number.
Events are numbered in time, so a barrier orders all of its block's events below some number.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP, AccyError, Array, Dim3, Source
from accy.ir.kernel_ops import Scope
from accy.sanitizer.checker import Checker
from accy.sanitizer.clocks import Agent, Clocks, Proxy, by_group
from accy.sanitizer.findings import FaultKey
from accy.sanitizer.happens_before import NOTHING, Graph, Kind, Node, Reach

if TYPE_CHECKING:
    from accy.sanitizer.checks.exits import Exits

FenceScope: TypeAlias = Scope | Literal["cluster"]

THREAD_SHIFT = 32
EVENT_MASK = (1 << THREAD_SHIFT) - 1
_MAX_THREADS = 2**31
_REACHES = {"block": Reach.BLOCK, "cluster": Reach.CLUSTER}
# A block's progress in a dependent launch: it has waited for the launch before its own, or has
# let the next one start.
WAITED, TRIGGERED = 1, 2


class Event(NamedTuple):
    """Accesses of one kind, made at one place in the source with no barrier between them."""

    site: Hashable
    verb: str
    buffer: str


class Grid:
    """One launch: its shape, its events, and the order between them.

    With a `sample`, only the blocks of those numbers run. Their threads are numbered with no gaps.
    Blocks are numbered cluster by cluster, and a sample grows to whole clusters. A launch that has
    clusters or `is_asynchronous` keeps vector clocks.
    """

    def __init__(
        self,
        kernel: str,
        blocks: Dim3,
        block: Dim3,
        checker: Checker | None = None,
        sample: Sequence[int] = (),
        *,
        cluster: Dim3 | None = None,
        is_asynchronous: bool = False,
    ) -> None:
        self.kernel = kernel
        self.checker = checker or Checker()
        self.blocks = blocks
        self.block = block
        self.has_clusters, self.cluster = cluster is not None, cluster or (1, 1, 1)
        self.cluster_size = size = math.prod(self.cluster)
        self.has_clocks = is_asynchronous or size > 1
        self.sample = sorted({each - each % size + i for each in sample for i in range(size)})
        self.block_count = len(self.sample) or math.prod(blocks)
        self.block_threads = math.prod(block)
        self.cluster_threads = size * self.block_threads
        self.thread_count = self.block_count * self.block_threads
        self.agents: list[Agent] = []
        # For each agent, its cluster and its column in that cluster's clocks.
        self.agent_places = np.zeros((0, 2), np.int64)
        if self.thread_count > _MAX_THREADS:
            raise AccyError("limit", f"a sanitized launch has at most {_MAX_THREADS:,} threads")
        self.events = [Event(None, "", "")]
        self.happens_before = Graph(self.block_threads, size)
        self.waits_before_trigger = False
        self._recent: dict[tuple[Hashable, str, str], int] = {}

    def batches(self, blocks_each: int) -> Iterator[Batch]:
        blocks_each = max(blocks_each // self.cluster_size, 1) * self.cluster_size
        for first in range(0, self.block_count, blocks_each):
            yield Batch(self, first, min(blocks_each, self.block_count - first))

    def event(self, site: Hashable, verb: str, buffer: str) -> int:
        key = site, verb, buffer
        number = self._recent.get(key)
        if number is None:
            number = self._recent[key] = len(self.events)
            self.events.append(Event(*key))
        return number

    def tick(self) -> int:
        """A time that is above every event so far, and not above any later one."""
        self._recent.clear()
        return len(self.events)

    def add_agent(self, agent: Agent, cluster: int) -> None:
        if (count := len(self.agents)) == len(self.agent_places):
            self.agent_places = np.pad(self.agent_places, ((0, count + 16), (0, 0)))
        self.agent_places[count] = cluster, agent.column
        self.agents.append(agent)

    def agent(self, thread: int) -> Agent | None:
        return self.agents[thread - self.thread_count] if thread >= self.thread_count else None

    def positions(self, blocks: Array) -> Array:
        """The numbers that these blocks have when the whole grid is counted along x first."""
        blocks = np.take(self.sample, blocks) if self.sample else blocks
        if self.cluster_size == 1:
            return blocks
        clusters, ranks = np.divmod(blocks, self.cluster_size)
        outer = np.unravel_index(clusters, np.floor_divide(self.blocks, self.cluster), order="F")
        inner = np.unravel_index(ranks, self.cluster, order="F")
        places = [a * size + b for a, size, b in zip(outer, self.cluster, inner, strict=True)]
        return np.ravel_multi_index(places, self.blocks, order="F")

    def thread_name(self, thread: int) -> str:
        if agent := self.agent(int(thread)):
            return agent.name
        block, rank = divmod(int(thread), self.block_threads)
        block = int(self.positions(np.array([block]))[0])
        return f"thread {_position(rank, self.block)} of block {_position(block, self.blocks)}"

    def race_key(self, event: int, other: Event) -> FaultKey:
        """Where one buffer has two names, the fault goes by the first in the alphabet."""
        site, _, buffer = self.events[event]
        return FaultKey.of(self.kernel, "race", min(buffer, other.buffer), [site, other.site])


def at(site: Hashable) -> str:
    return "" if site is None else f" at {site}"


def _position(number: int, extents: Dim3) -> str:
    if extents[1:] == (1, 1):
        return str(number)
    return str(tuple(int(i) for i in np.unravel_index(number, extents, order="F")))


class Batch:
    """Consecutive blocks that run together. A *lane* is a thread's number within the batch."""

    def __init__(self, grid: Grid, first_block: int, block_count: int) -> None:
        threads = grid.block_threads
        self.grid = grid
        self.block_count = block_count
        self.size = block_count * threads
        self.first_block = first_block
        self.first_thread = first_block * threads
        self.lanes = np.arange(self.size)
        self.block_of = self.lanes // threads
        self.rank_of = self.lanes - self.block_of * threads
        self.warp_of = self.block_of * -(-threads // WARP) + self.rank_of // WARP
        self.stamps = (self.lanes + self.first_thread) << THREAD_SHIFT
        # Every block has passed a barrier since the events below this.
        self.settled = 0
        self.has_barriers = False
        # For each block, `WAITED` and `TRIGGERED`; or None until a block has either.
        self.phases: Array | None = None
        self._block_time = np.zeros(block_count, np.int64)
        self._warp_time = np.zeros(self.warp_of[-1] + 1, np.int64)
        # Nodes of the happens-before graph: what each lane has acquired, released and seen.
        # For each proxy but the generic one, it also has what was acquired at the last proxy fence.
        self._nodes = np.zeros((2 + (len(Proxy) if grid.has_clocks else 1), self.size), np.int64)
        self.released, self.seen, self.known = self._nodes[:3]
        self.known_by_proxy = self._nodes[2:]
        self._has_nodes = False
        self.clocks = Clocks(self) if grid.has_clocks else None

    @cached_property
    def exits(self) -> Exits:
        from accy.sanitizer.checks.exits import Exits

        return Exits(self)

    def thread_id(self, axis: int) -> Lanes:
        return _coordinate(self.rank_of, self.grid.block, axis)

    def block_id(self, axis: int) -> Lanes:
        blocks = self.grid.positions(self.first_block + np.arange(self.block_count))
        ids = _coordinate(blocks, self.grid.blocks, axis)
        if ids.ndim and (ids != ids[0]).any():
            return ids.repeat(self.grid.block_threads)
        return ids.flat[0]

    def thread_name(self, lane: int) -> str:
        return self.grid.thread_name(self.first_thread + lane)

    def enter_phase(self, lanes: Array, phase: int) -> None:
        """One thread does it for its block, whose others may learn of it in many ways."""
        if self.phases is None:
            self.phases = np.zeros(self.block_count, np.uint8)
        blocks = self.block_of[lanes]
        self.phases[blocks] |= phase
        self.grid.waits_before_trigger |= bool((self.phases[blocks] == WAITED).any())

    def barrier(self, lanes: Array) -> None:
        """Order all accesses so far in each block that has one of `lanes`."""
        self._block_time[self._groups(self.block_of, lanes)] = self.grid.tick()
        self.finish_loads(lanes)
        if self.grid.cluster_size == 1:
            self.settled = int(self._block_time.min())
        self.has_barriers = True
        if self._has_nodes:
            self._merge_releases(lanes)
        self._share(lanes, self.block_of)

    def finish_loads(self, lanes: Array) -> None:
        if self.clocks:
            self.clocks.finish_loads(lanes)

    def warp_barrier(self, lanes: Array) -> None:
        """Order all accesses so far in each warp that has one of `lanes`."""
        self._warp_time[self._groups(self.warp_of, lanes)] = self.grid.tick()
        self.has_barriers = True
        self._share(lanes, self.warp_of)

    def partial_barrier(self, lanes: Array, groups: Array) -> None:
        """A barrier for part of a warp or block: lanes with equal `groups` synchronise."""
        if self.clocks:
            for _, own in by_group(lanes, groups):
                self.clocks.acquire(own, self.clocks.release(own))
        else:
            self.depart(lanes, groups, self.arrive(lanes), np.True_)

    def arrive(self, lanes: Array) -> Array:
        """Arrive at a partial barrier, and return the releases to pass to `depart`."""
        if self.clocks:
            return self.clocks.arrive(lanes)
        return self._fence(Kind.RELEASE, lanes, np.zeros_like(lanes), Reach.DEVICE)

    def depart(self, lanes: Array, groups: Array, offered: Array, has_waited: Lanes) -> None:
        """Order the lanes that have waited after all the arrivals of their group."""
        if self.clocks:
            self.clocks.depart(lanes, groups, offered, np.broadcast_to(has_waited, lanes.shape))
            return
        order = np.argsort(groups, kind="stable")
        joined = self._join(offered[order], groups[order])
        has_waited = np.broadcast_to(has_waited, order.shape)[order]
        if (takers := lanes[order][has_waited]).size:
            self.known[takers] = self._fence(Kind.ACQUIRE, takers, joined[has_waited], Reach.DEVICE)

    def acquire(self, lanes: Array, known: Array, offered: Array) -> None:
        """Lanes learn a node for each proxy, and acquire a release that one fence or more made."""
        self._has_nodes = True
        for own, node in zip(self.known_by_proxy, known, strict=True):
            own[lanes] = self.grid.happens_before.join(own[lanes], node.repeat(len(lanes)))
        if offered[0]:
            self._acquire(lanes, offered.repeat(len(lanes)), Reach.CLUSTER)

    def fence(
        self,
        lanes: Array,
        scope: FenceScope = "device",
        *,
        acquire: bool = True,
        release: bool = True,
    ) -> None:
        """Acquire what these lanes' atomics have seen, and release their earlier accesses."""
        reach = _REACHES.get(scope, Reach.DEVICE)
        self.grid.happens_before.has_narrow_fences |= reach < Reach.DEVICE
        if acquire and (takers := lanes[self.seen[lanes] != NOTHING]).size:
            self._acquire(takers, self.seen[takers], reach)
            if reach == Reach.DEVICE:
                self.seen[takers] = NOTHING
        if release:
            self.finish_loads(lanes)
            earlier = self.released[lanes]
            self.released[lanes] = self._fence(Kind.RELEASE, lanes, earlier, reach)

    def observe(self, lanes: Array, releases: Array) -> None:
        """Note the releases that atomics have read, for the lanes' next fence."""
        self._has_nodes = True
        self.seen[lanes] = self.grid.happens_before.join(self.seen[lanes], releases)

    def past_barriers(self, stamps: Array, lanes: Array) -> Array:
        """The positions of the accesses that neither program order nor a barrier puts before
        what `lanes` do now. A stamp of 0 is no access."""
        suspects = np.flatnonzero((stamps != 0) & ((stamps ^ self.stamps[lanes]) > EVENT_MASK))
        if not suspects.size:
            return suspects
        stamps, lanes = stamps[suspects], lanes[suspects]
        others, events = (stamps >> THREAD_SHIFT) - self.first_thread, stamps & EVENT_MASK
        is_ordered = np.zeros(len(lanes), bool)
        for group_of, time in (self.block_of, self._block_time), (self.warp_of, self._warp_time):
            group = group_of[lanes]
            is_ordered |= (group_of.take(others, mode="clip") == group) & (events < time[group])
        is_ordered &= (others >= 0) & (others < self.size)
        return suspects[~is_ordered]

    def barrier_times(self, lanes: Array, first: int, count: int) -> Array:
        """For `count` lanes from `first`, the time of their last barrier with one of `lanes`."""
        times = np.zeros(count, np.int64)
        for group_of, time in (self.block_of, self._block_time), (self.warp_of, self._warp_time):
            shared = np.zeros_like(time)
            shared[group_of[lanes]] = time[group_of[lanes]]
            np.maximum(times, shared[group_of[first : first + count]], out=times)
        return times

    def concurrent(self, stamps: Array, lanes: Array) -> Array:
        """The positions of the accesses that do not happen before what their lanes do now."""
        suspects = self.past_barriers(stamps, lanes)
        found: Array = suspects[self.unordered(stamps[suspects], lanes[suspects])]
        return found

    def unordered(self, stamps: Array, lanes: Array, proxy: Proxy = Proxy.GENERIC) -> Array:
        """The positions of the accesses that no fences or waits order before what their lanes do
        now. For a use of another proxy, one of its fences must lie between."""
        threads, events = stamps >> THREAD_SHIFT, stamps & EVENT_MASK
        if not self.clocks:
            return self._unordered_in_graph(self.known[lanes], threads, events)
        at = np.flatnonzero(~self.clocks.covers(lanes, threads, events, proxy))
        if at.size and proxy == Proxy.GENERIC:
            at = at[~self.clocks.covers_loads(lanes[at], threads[at], events[at])]
        if not (at.size and self._has_nodes):
            return at
        known = self.known_by_proxy[proxy, lanes]
        at = at[self._unordered_in_graph(known[at], threads[at], events[at])]
        # A clock in the graph may hold the proxy fence, or may have been acquired before one.
        for nodes, column in (self.known[lanes], proxy), (known, Proxy.GENERIC):
            if at.size and self.grid.happens_before.clocks:
                at = at[~self.clocks.covers_by_graph(nodes[at], threads[at], events[at], column)]
        return at

    def out_of_scope(self, stamps: Array, lanes: Array) -> Array:
        """The positions of other blocks' writes that only releases of `.cta` scope have ordered."""
        assert self.clocks
        threads, events = stamps >> THREAD_SHIFT, stamps & EVENT_MASK
        is_narrow = threads // self.grid.block_threads != self.first_block + self.block_of[lanes]
        is_narrow &= self.clocks.covers(lanes, threads, events, Proxy.GENERIC)
        at = np.flatnonzero(is_narrow)
        at = at[self.unordered(stamps[at], lanes[at], Proxy.CLUSTER_WRITES)]
        found: Array = at[self._unordered_in_graph(self.known[lanes[at]], threads[at], events[at])]
        return found

    def _unordered_in_graph(self, known: Array, threads: Array, events: Array) -> Array:
        if not known.any():
            return np.arange(len(known))
        graph = self.grid.happens_before
        is_unordered = ~graph.orders_directly(known, threads, events)
        rest = np.flatnonzero(is_unordered & (known != NOTHING))
        cases = np.stack([known[rest], threads[rest], events[rest]], axis=1)
        cases, which = np.unique(cases, axis=0, return_inverse=True)
        answers = np.array([not graph.orders(*case) for case in cases.tolist()], bool)
        is_unordered[rest] = answers[which.ravel()]
        return np.flatnonzero(is_unordered)

    def _groups(self, group_of: Array, lanes: Array) -> Array | slice:
        return slice(None) if len(lanes) == self.size else group_of[lanes]

    def _acquire(self, lanes: Array, offered: Array, reach: Reach) -> None:
        """Neighbours that learn the same share a node, and so share its search."""
        cases = np.stack([self.known[lanes], offered, self.block_of[lanes]])
        is_new = np.append(True, (cases[:, 1:] != cases[:, :-1]).any(axis=0))
        nodes = self._fence(Kind.ACQUIRE, lanes[is_new], offered[is_new], reach)
        self.known[lanes] = nodes[np.cumsum(is_new) - 1]

    def _fence(self, kind: Kind, lanes: Array, offered: Array, reach: Reach) -> Array:
        self._has_nodes, known = True, self.known[lanes]
        if self.clocks and kind == Kind.RELEASE:
            known = self.grid.happens_before.join(known, self.clocks.as_nodes(lanes))
        now, threads = self.grid.tick(), lanes + self.first_thread
        barriers = self._block_time[self.block_of[lanes]], self._warp_time[self.warp_of[lanes]]
        nodes = Node(kind, known, offered, now, threads, reach, *barriers)
        return self.grid.happens_before.add(nodes)

    def _merge_releases(self, lanes: Array) -> None:
        """Where a whole block made one fence together, a single release can stand for all."""
        graph, threads = self.grid.happens_before, self.grid.block_threads
        lanes = lanes[np.bincount(self.block_of[lanes])[self.block_of[lanes]] == threads]
        lanes = lanes.reshape(-1, threads)
        nodes = graph.gather(self.released[lanes])
        is_alike = (nodes.kind == Kind.RELEASE) & (nodes.time == nodes.time[:, :1])
        is_alike &= (nodes.thread == lanes + self.first_thread) & (nodes.reach == Reach.DEVICE)
        if (is_whole := is_alike.all(axis=1)).any():
            lanes, nodes = lanes[is_whole], Node(*(field[is_whole] for field in nodes))
            known, offered = (
                self._join(field.ravel(), self.block_of[lanes.ravel()])[::threads]
                for field in (nodes.known, nodes.offered)
            )
            time = nodes.time[:, 0]
            merged = Node(
                Kind.RELEASE, known, offered, time, nodes.thread[:, 0], Reach.DEVICE, time
            )
            self.released[lanes] = graph.add(merged)[:, None]

    def _share(self, lanes: Array, group_of: Array) -> None:
        """After a barrier, one thread's fence pairs with another's atomic, as on a GPU."""
        if self.clocks:
            self.clocks.share(lanes, group_of[lanes])
        if self._has_nodes:
            for nodes in self._nodes:
                nodes[lanes] = self._join(nodes[lanes], group_of[lanes])

    def _join(self, nodes: Array, groups: Array) -> Array:
        """For each node, the union of its group's. `groups` ascend."""
        if not ((nodes[1:] != nodes[:-1]) & (groups[1:] == groups[:-1])).any():
            return nodes
        starts, ends = (np.searchsorted(groups, groups, side) for side in ("left", "right"))
        joined: Array = self.grid.happens_before.join_runs(nodes, starts)[ends - 1]
        return joined


def _coordinate(numbers: Array, extents: Dim3, axis: int) -> Lanes:
    if extents[axis] == 1:
        return np.uint32(0)
    return (numbers // math.prod(extents[:axis]) % extents[axis]).astype(np.uint32)


class Access(NamedTuple):
    """Who acts, and where: ascending lanes of a batch, and a `Source` or any printable place."""

    batch: Batch
    lanes: Array
    site: Hashable
    # Whether it is a load that ends before any later store by a lane of the same warp.
    precedes_warp: bool = False

    def pick(self, values: Array) -> Array:
        """These lanes' entries in an array that has one for each lane of the batch."""
        return values if self.lanes is self.batch.lanes else values[self.lanes]

    def first(self, flags: Lanes, *values: Lanes) -> tuple[int, ...]:
        """The lowest lane that has a flag set, then each of `values` at that flag."""
        flags, *columns = np.broadcast_arrays(flags, self.lanes, *values)
        position = np.argmax(flags.T)
        return tuple(int(column.T.flat[position]) for column in columns)

    def fault(self, kind: str, lane: int, action: str, detail: str = "") -> AccyError:
        message = f"{self.batch.thread_name(lane)} {action}{at(self.site)}{detail}"
        source = self.site if isinstance(self.site, Source) else None
        return AccyError(kind, f"in kernel {self.batch.grid.kernel!r}, {message}", source)

    def timeout(self, reason: str) -> AccyError:
        return self.fault("timeout", self.lanes[0], "never leaves the loop", f": {reason}.")
