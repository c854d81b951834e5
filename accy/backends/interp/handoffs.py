"""The order that fences and atomics make between threads.

What a thread has learnt from others is a node of a graph that only grows. Vector clocks would
cost a thread's worth of memory for every thread; the graph is searched only for the accesses that
barriers leave unordered, and only as far back as they lie.
"""

from __future__ import annotations

import heapq
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from accy.backends.interp.rounding import Lanes
from accy.ir import WARP, Array

NOTHING = 0
_VISITS_KEPT = 1 << 20
_DIRECT_STEPS = 6


class Kind(IntEnum):
    JOIN = 0
    RELEASE = 1
    ACQUIRE = 2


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
    is_device_wide: Lanes = False
    block_time: Lanes = 0
    warp_time: Lanes = 0


_KIND, _OFFERED, _TIME = map(Node._fields.index, ("kind", "offered", "time"))


class Graph:
    def __init__(self, block_threads: int) -> None:
        self.block_threads = block_threads
        self.has_block_fences = False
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
            is_open = (node.kind == Kind.JOIN) | (node.is_device_wide != 0)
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
        if known not in self._searches:
            if self.visits > _VISITS_KEPT:
                self._searches, self.visits = {}, 0
            self._searches[known] = _Search(self, known)
        return self._searches[known].covers(thread, event)


class _Search:
    """The releases that one node leads to, found from the latest back and only on demand."""

    def __init__(self, graph: Graph, start: int) -> None:
        self._graph = graph
        self._times: dict[tuple[int, ...], int] = {}
        self._seen: set[tuple[int, int, bool]] = set()
        self._frontier: list[tuple[int, int, int, bool]] = []
        self._reach(start, 0, True)

    def covers(self, thread: int, event: int) -> bool:
        circles = self._circles(thread)
        while all(self._times.get(circle, 0) <= event for circle in circles):
            if not self._frontier or -self._frontier[0][0] <= event:
                return False
            _, number, block, is_device_wide = heapq.heappop(self._frontier)
            self._visit(self._graph[-number], block, is_device_wide)
        return True

    def _circles(self, thread: int) -> tuple[tuple[int, ...], ...]:
        block, rank = divmod(thread, self._graph.block_threads)
        return (block,), (block, rank // WARP), (block, rank // WARP, rank)

    def _visit(self, node: Node, block: int, is_device_wide: bool) -> None:
        """`block` and `is_device_wide` describe the fence that would acquire `node`."""
        its_block = node.thread // self._graph.block_threads
        if node.kind == Kind.JOIN:
            self._reach(node.known, block, is_device_wide)
            self._reach(node.offered, block, is_device_wide)
        elif node.kind == Kind.ACQUIRE:
            self._reach(node.known, 0, True)
            # Where the block cannot matter, leaving it out lets all acquirers share one visit.
            matters = self._graph.has_block_fences
            self._reach(node.offered, its_block if matters else 0, bool(node.is_device_wide))
        elif its_block == block or (is_device_wide and node.is_device_wide):
            times = node.block_time, node.warp_time, node.time
            for circle, time in zip(self._circles(node.thread), times, strict=True):
                self._times[circle] = max(self._times.get(circle, 0), time)
            self._reach(node.known, 0, True)
            self._reach(node.offered, block, is_device_wide)
        else:
            self._reach(node.offered, block, is_device_wide)

    def _reach(self, number: int, block: int, is_device_wide: bool) -> None:
        if number != NOTHING and (number, block, is_device_wide) not in self._seen:
            self._seen.add((number, block, is_device_wide))
            self._graph.visits += 1
            entry = -self._graph[number].time, -number, block, is_device_wide
            heapq.heappush(self._frontier, entry)
