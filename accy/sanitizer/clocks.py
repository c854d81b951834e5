"""Vector clocks: the order among the threads of a cluster and their asynchronous operations.

An asynchronous copy or matmul is not in its thread's program order. Its accesses are stamped as an
*agent's*: a thread that runs no code and reaches no barrier. Only a wait for the operation tells a
thread the agent's time, and barriers, mbarriers and fences then pass that on like any other.

A clock has a time for each thread of the cluster and for each agent, and covers the events below
that time. It has another for each thread and proxy, which covers the events that a proxy fence has
followed. Order between clusters is left to the happens-before graph, which can hold clocks too.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from accy.ir import Array
from accy.sanitizer.happens_before import NOTHING, later

if TYPE_CHECKING:
    from accy.sanitizer.threads import Batch

_SPARE_ROWS = 64
_SPARE_COLUMNS = 32


class Proxy(IntEnum):
    """The way by which an access reaches memory. Fences name the async proxy by state space."""

    GENERIC = 0
    ASYNC_SHARED = 1
    ASYNC_GLOBAL = 2
    TENSOR_MAP = 3
    # The rest are no proxies, but likewise order only some accesses: loads that have their values
    # before a copy overwrites them, writes before other blocks' reads of them, and `mbarrier.init`
    # before uses of the barrier.
    FINISHED_LOADS = 4
    CLUSTER_WRITES = 5
    MBARRIER_INIT = 6


class Agent(NamedTuple):
    """`thread` follows the grid's own. Reports use `name`, and `advice` says how to wait for it."""

    thread: int
    column: int
    name: str
    advice: str


class Release(NamedTuple):
    """What arrivals pass on to those who wait for them.

    `known` has a node of the graph for each proxy, and `offered` the releases of earlier fences.
    """

    clock: Array
    known: Array
    offered: Array


NO_RELEASE = Release(np.zeros(0, np.int32), np.zeros(len(Proxy), np.int64), np.zeros(1, np.int64))


def by_group(lanes: Array, groups: Array) -> Iterator[tuple[int, Array]]:
    """Each value in `groups`, and the lanes that have it."""
    if (groups == groups[0]).all():
        yield int(groups[0]), lanes
        return
    order = np.argsort(groups, kind="stable")
    for part in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        yield int(groups[part[0]]), lanes[part]


class Clocks:
    """Those of one batch. Lanes that know the same share a row of one table."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._grid = batch, batch.grid
        self._graph = batch.grid.happens_before
        self._threads = batch.grid.cluster_threads
        self._table = np.zeros((_SPARE_ROWS, len(Proxy) * self._threads + _SPARE_COLUMNS), np.int32)
        self._row_count = 1
        self._row_of = np.zeros(batch.size, np.int64)
        self._agent_counts = [0] * (batch.size // self._threads)
        self._arrivals: dict[int, Release] = {}
        self._arrival_count = 0
        self.has_narrow_releases = False
        # For each lane, the time below which its loads have their values.
        self._loaded = np.zeros(batch.size, np.int32)

    def new_agent(self, lane: int, name: str, advice: str) -> Agent:
        """An agent in the cluster of `lane`."""
        grid, cluster = self._grid, lane // self._threads
        column = len(Proxy) * self._threads + self._agent_counts[cluster]
        self._agent_counts[cluster] += 1
        if column >= self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, self._agent_counts[cluster])))
        agent = Agent(grid.thread_count + len(grid.agents), column, name, advice)
        grid.add_agent(agent, (self._batch.first_thread + lane) // self._threads)
        return agent

    def learn(self, lanes: Array, agent: Agent, time: int) -> None:
        """These lanes have waited for all that `agent` began before `time`."""
        self._raise(lanes, self.finished(agent, time).clock)

    def finished(self, agent: Agent, time: int) -> Release:
        clock = np.zeros(agent.column + 1, np.int32)
        clock[-1] = time
        return NO_RELEASE._replace(clock=clock)

    def release(self, lanes: Array, *, is_relaxed: bool = False) -> Release:
        """All that some lanes of one cluster know. If relaxed, only what their fences released."""
        offered = self._union(self._batch.released[lanes])
        if is_relaxed:
            clock = self._merged(lanes)[: len(Proxy) * self._threads]
            clock[: Proxy.MBARRIER_INIT * self._threads] = 0
            return Release(clock, NO_RELEASE.known, offered)
        known = NO_RELEASE.known
        if (nodes := self._batch.known_by_proxy[:, lanes]).any():
            known = np.concatenate([self._union(each) for each in nodes])
        return Release(self._now(lanes), known, offered)

    def narrowed(self, release: Release) -> Release:
        """What another block gets of a release whose scope is only `.cta`: all but the writes."""
        self.has_narrow_releases, clock = True, release.clock.copy()
        clock[Proxy.CLUSTER_WRITES * self._threads :][: self._threads] = 0
        return release._replace(clock=clock)

    def join(self, a: Release, b: Release) -> Release:
        known = self._graph.join(a.known, b.known) if b.known.any() else a.known
        offered = self._graph.join(a.offered, b.offered) if b.offered[0] else a.offered
        return Release(later(a.clock, b.clock), known, offered)

    def acquire(self, lanes: Array, release: Release, *, is_relaxed: bool = False) -> None:
        """If relaxed, the lanes acquire it only at their next fence."""
        batch = self._batch
        if is_relaxed:
            node = self._node(int(lanes[0]), release.clock, int(release.known[Proxy.GENERIC]))
            batch.observe(lanes, self._graph.join(node, release.offered).repeat(len(lanes)))
            return
        self._raise(lanes, release.clock)
        if release.known.any() or release.offered[0]:
            self._graph.has_narrow_fences |= bool(release.offered[0])
            batch.acquire(lanes, release.known, release.offered)

    def arrive(self, lanes: Array) -> Array:
        """For each lane, a number under which its warp's release is kept until `depart`."""
        numbers = np.empty(len(lanes), np.int64)
        self.finish_loads(lanes)
        for _, at in by_group(np.arange(len(lanes)), self._batch.warp_of[lanes]):
            numbers[at] = self._arrival_count = self._arrival_count + 1
            self._arrivals[self._arrival_count] = self.release(lanes[at])
        return numbers

    def depart(self, lanes: Array, groups: Array, numbers: Array, has_waited: Array) -> None:
        for _, at in by_group(np.arange(len(lanes)), groups):
            release = NO_RELEASE
            for number in np.unique(numbers[at]).tolist():
                release = self.join(release, self._arrivals.pop(number))
            if (takers := lanes[at][has_waited[at]]).size:
                self.acquire(takers, release._replace(offered=NO_RELEASE.offered))

    def share(self, lanes: Array, groups: Array) -> None:
        """At a barrier, each lane learns the clocks of its group. `groups` ascend."""
        rows = self._row_of[lanes]
        differs = (rows[1:] != rows[:-1]) & (groups[1:] == groups[:-1])
        for group in np.unique(groups[1:][differs]).tolist():
            own = lanes[groups == group]
            self._set(own, self._merged(own))

    def proxy_fence(self, lanes: Array, proxies: list[Proxy]) -> None:
        """Whatever happens before these lanes is now ordered before later uses of `proxies`."""
        batch, threads = self._batch, self._threads
        for own in self._alike(lanes):
            now, clock = self._now(own), self._merged(own)
            for proxy in proxies:
                clock[proxy * threads : (proxy + 1) * threads] = now[:threads]
            self._set(own, clock)
        for proxy in proxies:
            batch.known_by_proxy[proxy, lanes] = batch.known[lanes]

    def finish_loads(self, lanes: Array) -> None:
        """These lanes do something that waits for the values of their earlier loads."""
        self._loaded[lanes] = len(self._grid.events)

    def learn_loads(self, lanes: Array, time: int) -> None:
        """Each of these lanes of one cluster learns that all their loads before `time` are done."""
        clock = np.zeros((Proxy.FINISHED_LOADS + 1) * self._threads, np.int32)
        clock[Proxy.FINISHED_LOADS * self._threads + lanes % self._threads] = time
        self._raise(lanes, clock)

    def covers_loads(self, lanes: Array, threads: Array, events: Array) -> Array:
        """Whether each event is a load that its lane knows to have finished."""
        covered = self.covers(lanes, threads, events, Proxy.FINISHED_LOADS)
        covered &= threads < self._grid.thread_count
        numbers = np.unique(events[covered]).tolist()
        loads = [each for each in numbers if self._grid.events[each].verb == "reads"]
        return covered & np.isin(events, loads) if numbers else covered

    def unfinished_loads(self, stamps: Array, lanes: Array) -> Array:
        """The positions of the loads that happen before their lanes, but may still be in flight."""
        batch, (threads, events) = self._batch, np.divmod(stamps, 1 << 32)
        is_unfinished = events >= self._loaded[threads - batch.first_thread]
        far = batch.past_barriers(stamps, lanes)
        is_issued, is_finished = (
            self.covers(lanes[far], threads[far], events[far], proxy)
            for proxy in (Proxy.GENERIC, Proxy.FINISHED_LOADS)
        )
        is_unfinished[far] = is_issued & ~is_finished
        return np.flatnonzero(is_unfinished)

    def as_nodes(self, lanes: Array) -> Array:
        """Each lane's clock as a node of the graph, for a fence to release."""
        nodes = np.zeros(self._batch.size, np.int64)
        keys = self._row_of[lanes] * self._batch.size + lanes // self._threads
        for _, own in by_group(lanes, keys):
            if row := self._row_of[own[0]]:
                nodes[own] = self._node(int(own[0]), self._table[row].copy(), NOTHING)
        return nodes[lanes]

    def covers(self, lanes: Array, threads: Array, events: Array, proxy: Proxy) -> Array:
        """Whether each lane's own clock has an event."""
        clusters, columns = self._places(threads, proxy)
        is_near = clusters == (lanes + self._batch.first_thread) // self._threads
        covered: Array = is_near & (events < self._table[self._row_of[lanes], columns * is_near])
        return covered

    def covers_by_graph(self, known: Array, threads: Array, events: Array, proxy: Proxy) -> Array:
        """Whether a clock to which each node of the graph leads has an event."""
        clusters, columns = self._places(threads, proxy)
        covered = np.zeros(len(known), bool)
        for key, at in by_group(np.arange(len(known)), known << 32 | clusters):
            node, cluster = divmod(key, 1 << 32)
            if node != NOTHING:
                clock = self._graph.clock(node, cluster, int(events[at].min()))
                covered[at] = events[at] < np.append(clock, 0).take(columns[at], mode="clip")
        return covered

    def representatives(self, lanes: Array) -> Array:
        """One of `lanes` for each state of knowledge among them."""
        keys = self._batch.known[lanes] << 32 | self._row_of[lanes]
        chosen: Array = lanes[np.unique(keys, return_index=True)[1]]
        return chosen

    def _places(self, threads: Array, proxy: Proxy) -> tuple[Array, Array]:
        """The cluster of each thread or agent, and its column in that cluster's clocks."""
        clusters, columns = np.divmod(threads, self._threads)
        columns += proxy * self._threads
        if (is_agent := threads >= self._grid.thread_count).any():
            places = self._grid.agent_places[threads[is_agent] - self._grid.thread_count]
            clusters[is_agent], columns[is_agent] = places.T
        return clusters, columns

    def _now(self, lanes: Array) -> Array:
        """The lanes' joined clocks, with their own accesses and those before their barriers."""
        clock, first = self._merged(lanes), int(lanes[0]) // self._threads * self._threads
        times = self._batch.barrier_times(lanes, first, self._threads)
        times[lanes - first] = self._grid.tick()
        loaded = np.minimum(times, self._loaded[first : first + self._threads])
        news = {Proxy.GENERIC: times, Proxy.CLUSTER_WRITES: times, Proxy.FINISHED_LOADS: loaded}
        for proxy, new in news.items():
            own = clock[proxy * self._threads :][: self._threads]
            np.maximum(own, new, out=own)
        return clock

    def _alike(self, lanes: Array) -> Iterator[Array]:
        """The lanes of one warp that share a row."""
        for _, own in by_group(lanes, self._batch.warp_of[lanes] << 32 | self._row_of[lanes]):
            yield own

    def _merged(self, lanes: Array) -> Array:
        clock: Array = self._table[np.unique(self._row_of[lanes])].max(axis=0)
        return clock

    def _raise(self, lanes: Array, clock: Array) -> None:
        for _, own in by_group(lanes, self._row_of[lanes]):
            self._set(own, later(self._table[self._row_of[own[0]]], clock))

    def _set(self, lanes: Array, clock: Array) -> None:
        if self._row_count == len(self._table):
            # Row 0 stays the clock that knows nothing.
            kept, self._row_of = np.unique(np.append(self._row_of, 0), return_inverse=True)
            self._row_of, self._row_count = self._row_of[:-1], len(kept)
            self._table = np.pad(self._table[kept], ((0, len(kept) + _SPARE_ROWS), (0, 0)))
        self._table[self._row_count], self._row_of[lanes] = clock, self._row_count
        self._row_count += 1

    def _union(self, nodes: Array) -> Array:
        if not nodes.any():
            return NO_RELEASE.offered
        nodes = np.unique(nodes)
        return self._graph.join_runs(nodes, np.zeros_like(nodes))[-1:]

    def _node(self, lane: int, clock: Array, known: int) -> Array:
        cluster = (self._batch.first_thread + lane) // self._threads
        return self._graph.add_clock(cluster, clock, known, self._grid.tick())
