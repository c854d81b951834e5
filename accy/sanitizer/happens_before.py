"""The happens-before order that fences and atomics create between threads.

What a thread has learnt from others is a node of a graph that only grows. Vector clocks would
cost a thread's worth of memory for every thread; the graph is searched only for the accesses that
barriers leave unordered, and only as far back as they lie.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP, Array

NOTHING = 0
_VISITS_KEPT = 1 << 20
_DIRECT_STEPS = 6


class Kind(IntEnum):
    JOIN = 0
    RELEASE = 1
    ACQUIRE = 2
    # A cluster's vector clock. `thread` is the cluster's number, and `offered` the clock's.
    CLOCK = 3


class Reach(IntEnum):
    """The scope of a fence."""

    BLOCK = 0
    CLUSTER = 1
    DEVICE = 2


def later(a: Array, b: Array) -> Array:
    """The join of two vector clocks. The shorter has zeros for the times that it lacks."""
    short, long = sorted((a, b), key=len)
    joined = long.copy()
    np.maximum(joined[: len(short)], short, out=joined[: len(short)])
    return joined


class Node(NamedTuple):
    """A fence, or with `Kind.JOIN` the union of two nodes. Times are event numbers.

    `known` is what the thread knew at its fence. `offered` is its earlier releases, or for an
    acquire the releases that its atomics had seen; scopes decide which of those count.
    """

    kind: Lanes
    known: Lanes
    offered: Lanes
    time: Lanes
    thread: Lanes = 0
    reach: Lanes = Reach.BLOCK
    block_time: Lanes = 0
    warp_time: Lanes = 0


_KIND, _OFFERED, _TIME = map(Node._fields.index, ("kind", "offered", "time"))


class Graph:
    def __init__(self, block_threads: int, cluster_size: int = 1) -> None:
        self.block_threads, self.cluster_size = block_threads, cluster_size
        self.clocks: list[Array] = []
        self.has_narrow_fences = False
        self.visits = 0
        self._nodes = np.zeros((64, len(Node._fields)), np.int32)
        self._count = 1
        self._searches: dict[int, _Search] = {}

    def __getitem__(self, number: int) -> Node:
        return Node(*self._nodes[number].tolist())

    def gather(self, numbers: Array) -> Node:
        """Many nodes, with an array in each field."""
        return Node(*np.moveaxis(self._nodes[numbers].astype(np.int64), -1, 0))

    def add(self, nodes: Node) -> Array:
        """Add a node for each element of `nodes.known`, and give their numbers."""
        start, self._count = self._count, self._count + len(nodes.known)
        if self._count > len(self._nodes):
            self._nodes = np.pad(self._nodes, ((0, self._count), (0, 0)))
        for column, field in enumerate(nodes):
            self._nodes[start : self._count, column] = field
        return np.arange(start, self._count)

    def add_clock(self, cluster: int, clock: Array, known: int, time: int) -> Array:
        self.clocks.append(clock)
        return self.add(Node(Kind.CLOCK, np.array([known]), len(self.clocks) - 1, time, cluster))

    def join(self, a: Array, b: Array) -> Array:
        joined: Array = np.maximum(a, b)
        # A thread that polls sees the same release again and again.
        is_held = (self._nodes[a, _KIND] == Kind.JOIN) & (self._nodes[a, _OFFERED] == b)
        is_new = (a != NOTHING) & (b != NOTHING) & (a != b) & ~is_held
        if is_new.any():
            pairs, which = np.unique(a[is_new] << 32 | b[is_new], return_inverse=True)
            a, b = pairs >> 32, pairs & 0xFFFFFFFF
            time = np.maximum(self._nodes[a, _TIME], self._nodes[b, _TIME])
            joined[is_new] = self.add(Node(Kind.JOIN, a, b, time))[which]
        return joined

    def join_runs(self, nodes: Array, starts: Array) -> Array:
        """For each node, the union of those from `starts` at its position up to itself."""
        positions = np.arange(len(nodes))
        latest = np.maximum.accumulate(np.where(nodes != NOTHING, positions, -1))
        before = np.concatenate(([-1], latest[:-1]))
        follows = (before >= starts) & (nodes != NOTHING) & (nodes != nodes[before])
        first = (before < starts) & (nodes != NOTHING)
        joined = nodes.copy()
        joined[follows] = np.arange(self._count, self._count + np.count_nonzero(follows))
        latest = np.maximum.accumulate(np.where(follows | first, positions, -1))
        times = np.maximum.accumulate(self._nodes[nodes, _TIME])
        earlier = joined[latest[positions[follows] - 1]]
        self.add(Node(Kind.JOIN, earlier, nodes[follows], times[follows]))
        return np.where(latest >= starts, joined[latest], NOTHING)

    def orders_directly(self, known: Array, threads: Array, events: Array) -> Array:
        """Like `orders` for many accesses at once, but it tries only the latest device fences."""
        is_ordered = np.zeros(len(known), bool)
        blocks, ranks = np.divmod(threads, self.block_threads)
        for _ in range(_DIRECT_STEPS):
            node = self.gather(known)
            is_open = (node.kind == Kind.JOIN) | (node.reach == Reach.DEVICE)
            block, rank = np.divmod(node.thread, self.block_threads)
            time = np.where(rank // WARP == ranks // WARP, node.warp_time, 0)
            time = np.where(rank == ranks, node.time, np.maximum(time, node.block_time))
            is_ordered |= (
                is_open & (node.kind == Kind.RELEASE) & (block == blocks) & (events < time)
            )
            known = np.where(is_open & ~is_ordered, node.offered, NOTHING)
            if not known.any():
                break
        return is_ordered

    def orders(self, known: int, thread: int, event: int) -> bool:
        """Whether an access by `thread` comes before those of a thread that knows `known`."""
        return self._search(known).covers(thread, event)

    def clock(self, known: int, cluster: int, since: int) -> Array:
        """The join of a cluster's clocks that `known` leads to, for events from `since` on."""
        return self._search(known).clock(cluster, since)

    def _search(self, known: int) -> _Search:
        if known not in self._searches:
            if self.visits > _VISITS_KEPT:
                self._searches, self.visits = {}, 0
            self._searches[known] = _Search(self, known)
        return self._searches[known]


class _Search:
    """The releases that one node leads to, found from the latest back and only on demand."""

    def __init__(self, graph: Graph, start: int) -> None:
        self._graph = graph
        self._times: dict[tuple[int, ...], int] = {}
        self._clocks: dict[int, Array] = defaultdict(lambda: np.zeros(0, np.int32))
        self._seen: set[tuple[int, int, int]] = set()
        self._frontier: list[tuple[int, int, int, int]] = []
        self._reach(start)

    def covers(self, thread: int, event: int) -> bool:
        scopes = self._scopes(thread)
        while all(self._times.get(scope, 0) <= event for scope in scopes):
            if not self._advance(event):
                return False
        return True

    def clock(self, cluster: int, since: int) -> Array:
        while self._advance(since):
            pass
        return self._clocks[cluster]

    def _advance(self, event: int) -> bool:
        """Visit the latest node that is left, unless it is no later than `event`."""
        if not self._frontier or -self._frontier[0][0] <= event:
            return False
        _, number, block, reach = heapq.heappop(self._frontier)
        self._visit(self._graph[-number], block, reach)
        return True

    def _scopes(self, thread: int) -> tuple[tuple[int, ...], ...]:
        block, rank = divmod(thread, self._graph.block_threads)
        return (block,), (block, rank // WARP), (block, rank // WARP, rank)

    def _visit(self, node: Node, block: int, reach: int) -> None:
        """`block` and `reach` describe the fence that would acquire `node`."""
        graph, its_block = self._graph, node.thread // self._graph.block_threads
        is_near = its_block // graph.cluster_size == block // graph.cluster_size
        if node.kind == Kind.JOIN:
            self._reach(node.known, block, reach)
            self._reach(node.offered, block, reach)
        elif node.kind == Kind.CLOCK:
            self._clocks[node.thread] = later(self._clocks[node.thread], graph.clocks[node.offered])
            self._reach(node.known)
        elif node.kind == Kind.ACQUIRE:
            self._reach(node.known)
            # Where the block cannot matter, leaving it out lets all acquirers share one visit.
            self._reach(node.offered, its_block if graph.has_narrow_fences else 0, node.reach)
        elif its_block == block or min(reach, node.reach) >= Reach.DEVICE - is_near:
            times = node.block_time, node.warp_time, node.time
            for scope, time in zip(self._scopes(node.thread), times, strict=True):
                self._times[scope] = max(self._times.get(scope, 0), time)
            self._reach(node.known)
            self._reach(node.offered, block, reach)
        else:
            self._reach(node.offered, block, reach)

    def _reach(self, number: int, block: int = 0, reach: int = Reach.DEVICE) -> None:
        if number != NOTHING and (number, block, reach) not in self._seen:
            self._seen.add((number, block, reach))
            self._graph.visits += 1
            heapq.heappush(self._frontier, (-self._graph[number].time, -number, block, reach))
