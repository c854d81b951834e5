"""The threads of a launch, in batches of blocks, and what orders their accesses.

An access is remembered as a *stamp*: its thread's number in the grid, then its event's number.
Events are numbered in time, so a barrier orders all of its block's events below some number.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from accy.backends.interp.handoffs import NOTHING, Graph, Kind, Node
from accy.backends.interp.marks import UNINITIALIZED
from accy.backends.interp.rounding import Lanes
from accy.ir import WARP, AccyError, Array, Dim3, Source
from accy.ir.kernel_ops import Scope

THREAD_SHIFT = 32
EVENT_MASK = (1 << THREAD_SHIFT) - 1
_MAX_THREADS = 2**31


class Event(NamedTuple):
    """Accesses of one kind, made at one place in the source with no barrier between them."""

    site: Hashable
    verb: str
    buffer: str


class Grid:
    """One launch: its shape, its events, and the wording of its faults."""

    def __init__(self, kernel: str, blocks: Dim3, block: Dim3) -> None:
        self.kernel = kernel
        self.blocks = blocks
        self.block = block
        self.block_count = math.prod(blocks)
        self.block_threads = math.prod(block)
        if self.block_count * self.block_threads > _MAX_THREADS:
            raise AccyError("limit", f"a sanitized launch has at most {_MAX_THREADS:,} threads")
        self.events = [Event(None, "", "")]
        self.handoffs = Graph(self.block_threads)
        self._recent: dict[tuple[Hashable, str, str], int] = {}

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

    def thread_name(self, thread: int) -> str:
        block, rank = divmod(int(thread), self.block_threads)
        return f"thread {_position(rank, self.block)} of block {_position(block, self.blocks)}"

    def fault(self, kind: str, message: str, site: Hashable) -> AccyError:
        source = site if isinstance(site, Source) else None
        return AccyError(kind, f"in kernel {self.kernel!r}, {message}", source)

    def describe(self, stamp: int, what: str) -> str:
        """An access in words: who did what to `what`, and where."""
        site, verb, _ = self.events[stamp & EVENT_MASK]
        return f"{self.thread_name(stamp >> THREAD_SHIFT)} {verb} {what}{at(site)}"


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
        self._block_time = np.zeros(block_count, np.int64)
        self._warp_time = np.zeros(self.warp_of[-1] + 1, np.int64)
        # Nodes of the hand-off graph: what each lane has acquired, has released, and has seen.
        self._nodes = np.zeros((3, self.size), np.int64)
        self.known, self.released, self.seen = self._nodes
        self._has_nodes = False

    def thread_id(self, axis: int) -> Lanes:
        return _coordinate(self.rank_of, self.grid.block, axis)

    def block_id(self, axis: int) -> Lanes:
        blocks = np.arange(self.first_block, self.first_block + self.block_count)
        ids = _coordinate(blocks, self.grid.blocks, axis)
        if ids.ndim and (ids != ids[0]).any():
            return ids.repeat(self.grid.block_threads)
        return ids.flat[0]

    def thread_name(self, lane: int) -> str:
        return self.grid.thread_name(self.first_thread + lane)

    def barrier(self, lanes: Array) -> None:
        """Order all accesses so far in each block that has one of `lanes`."""
        self._block_time[self._groups(self.block_of, lanes)] = self.grid.tick()
        self.settled = int(self._block_time.min())
        self.has_barriers = True
        if self._has_nodes:
            self._merge_releases(lanes)
        self._share(lanes, self.block_of)

    def warp_barrier(self, lanes: Array) -> None:
        """Order all accesses so far in each warp that has one of `lanes`."""
        self._warp_time[self._groups(self.warp_of, lanes)] = self.grid.tick()
        self.has_barriers = True
        self._share(lanes, self.warp_of)

    def meet(self, lanes: Array, groups: Array) -> None:
        """A barrier for part of a warp or block: the lanes whose `groups` are equal meet."""
        self.accept(lanes, groups, self.offer(lanes), np.True_)

    def offer(self, lanes: Array) -> Array:
        """The first half of a meeting, after which a lane that will not wait may go on."""
        return self._fence(Kind.RELEASE, lanes, np.zeros_like(lanes), True)

    def accept(self, lanes: Array, groups: Array, offered: Array, has_waited: Lanes) -> None:
        """The lanes that have waited come after all that their groups have offered."""
        order = np.argsort(groups, kind="stable")
        joined = self._join(offered[order], groups[order])
        has_waited = np.broadcast_to(has_waited, order.shape)[order]
        if (takers := lanes[order][has_waited]).size:
            self.known[takers] = self._fence(Kind.ACQUIRE, takers, joined[has_waited], True)

    def fence(
        self, lanes: Array, scope: Scope = "device", *, acquire: bool = True, release: bool = True
    ) -> None:
        """Take in what these lanes' atomics have seen, and offer their past to later atomics."""
        is_device_wide = scope != "block"
        self.grid.handoffs.has_block_fences |= not is_device_wide
        if acquire and (takers := lanes[self.seen[lanes] != NOTHING]).size:
            # Neighbours that learn the same share a node, and so share its search.
            cases = np.stack([self.known[takers], self.seen[takers], self.block_of[takers]])
            is_new = np.append(True, (cases[:, 1:] != cases[:, :-1]).any(axis=0))
            nodes = self._fence(Kind.ACQUIRE, takers[is_new], cases[1, is_new], is_device_wide)
            self.known[takers] = nodes[np.cumsum(is_new) - 1]
            if is_device_wide:
                self.seen[takers] = NOTHING
        if release:
            earlier = self.released[lanes]
            self.released[lanes] = self._fence(Kind.RELEASE, lanes, earlier, is_device_wide)

    def observe(self, lanes: Array, releases: Array) -> None:
        """Note the releases that atomics have read, for the lanes' next fence."""
        self._has_nodes = True
        self.seen[lanes] = self.grid.handoffs.join(self.seen[lanes], releases)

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

    def first_unordered(self, stamps: Array, lanes: Array) -> int | None:
        """The position of an access that no hand-off puts before what its lane does now."""
        known = self.known[lanes]
        if not known.all():
            return int(np.argmin(known != NOTHING))
        graph, threads, events = self.grid.handoffs, stamps >> THREAD_SHIFT, stamps & EVENT_MASK
        rest = np.flatnonzero(~graph.orders_directly(known, threads, events))
        cases = np.stack([known[rest], threads[rest], events[rest]], axis=1)
        cases, positions = np.unique(cases, axis=0, return_index=True)
        for case, position in zip(cases.tolist(), rest[positions].tolist(), strict=True):
            if not graph.orders(*case):
                return int(position)
        return None

    def _groups(self, group_of: Array, lanes: Array) -> Array | slice:
        return slice(None) if len(lanes) == self.size else group_of[lanes]

    def _fence(self, kind: Kind, lanes: Array, offered: Array, is_device_wide: bool) -> Array:
        self._has_nodes = True
        now, threads = self.grid.tick(), lanes + self.first_thread
        barriers = self._block_time[self.block_of[lanes]], self._warp_time[self.warp_of[lanes]]
        nodes = Node(kind, self.known[lanes], offered, now, threads, is_device_wide, *barriers)
        return self.grid.handoffs.add(nodes)

    def _merge_releases(self, lanes: Array) -> None:
        """Where a whole block made one fence together, a single release can stand for all."""
        graph, threads = self.grid.handoffs, self.grid.block_threads
        lanes = lanes[np.bincount(self.block_of[lanes])[self.block_of[lanes]] == threads]
        lanes = lanes.reshape(-1, threads)
        nodes = graph.gather(self.released[lanes])
        is_alike = (nodes.kind == Kind.RELEASE) & (nodes.time == nodes.time[:, :1])
        is_alike &= (nodes.thread == lanes + self.first_thread) & (nodes.is_device_wide != 0)
        if (is_whole := is_alike.all(axis=1)).any():
            lanes, nodes = lanes[is_whole], Node(*(field[is_whole] for field in nodes))
            known, offered = (
                self._join(field.ravel(), self.block_of[lanes.ravel()])[::threads]
                for field in (nodes.known, nodes.offered)
            )
            time = nodes.time[:, 0]
            merged = Node(Kind.RELEASE, known, offered, time, nodes.thread[:, 0], True, time)
            self.released[lanes] = graph.add(merged)[:, None]

    def _share(self, lanes: Array, group_of: Array) -> None:
        """After a barrier one thread's fence serves another's atomic, as it does on a GPU."""
        if self._has_nodes:
            for nodes in self._nodes:
                nodes[lanes] = self._join(nodes[lanes], group_of[lanes])

    def _join(self, nodes: Array, groups: Array) -> Array:
        """For each node, the union of its group's. `groups` ascend."""
        if not ((nodes[1:] != nodes[:-1]) & (groups[1:] == groups[:-1])).any():
            return nodes
        starts, ends = (np.searchsorted(groups, groups, side) for side in ("left", "right"))
        joined: Array = self.grid.handoffs.join_runs(nodes, starts)[ends - 1]
        return joined


def _coordinate(numbers: Array, extents: Dim3, axis: int) -> Lanes:
    if extents[axis] == 1:
        return np.uint32(0)
    return (numbers // math.prod(extents[:axis]) % extents[axis]).astype(np.uint32)


class Access(NamedTuple):
    """Who acts and where: ascending lanes of a batch, and a `Source` or any printable place."""

    batch: Batch
    lanes: Array
    site: Hashable

    def pick(self, values: Array) -> Array:
        """These lanes' entries in an array that has one for each lane of the batch."""
        return values if self.lanes is self.batch.lanes else values[self.lanes]

    def first(self, flags: Lanes, *values: Lanes) -> tuple[int, ...]:
        """The lowest lane that has a flag set, then each of `values` at that flag."""
        flags, *columns = np.broadcast_arrays(flags, self.lanes, *values)
        position = np.argmax(flags.T)
        return tuple(int(column.T.flat[position]) for column in columns)

    def fault(self, kind: str, lane: int, deed: str, detail: str = "") -> AccyError:
        message = f"{self.batch.thread_name(lane)} {deed}{at(self.site)}{detail}"
        return self.batch.grid.fault(kind, message, self.site)

    def require_initialized(self, marks: Lanes | None, deed: str) -> None:
        """`deed` completes "thread 0 ... an uninitialised value", as "branches on" does."""
        if marks is None or not np.any(marks >= UNINITIALIZED):
            return
        lane, mark = self.first(marks >= UNINITIALIZED, marks)
        site, _, buffer = self.batch.grid.events[mark >> THREAD_SHIFT]
        origin = f". It comes from {buffer}[{mark & EVENT_MASK}], read{at(site)} before any write."
        raise self.fault("uninitialized", lane, f"{deed} an uninitialised value", origin)
