"""The races of asynchronous operations, and the proxy fences that they need."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from accy.sanitizer.async_shadow import AsyncShadow, Effect
from accy.sanitizer.checks import races
from accy.sanitizer.clocks import Agent, Proxy
from accy.sanitizer.shadow import Footprint, Races
from accy.sanitizer.threads import EVENT_MASK, Access

if TYPE_CHECKING:
    from accy.sanitizer.memory import Memory

USES = "uses an mbarrier at"
_NO_PROXY_FENCE = (
    "This access is in the async proxy, and no proxy fence lies between the two: "
    "put fence.proxy.async after the write, before the barrier that follows it."
)
_LOAD_IN_FLIGHT = (
    "An mbarrier or a warp's barrier does not keep this copy, which is in the async proxy, from "
    "overtaking that read: put fence.proxy.async between the two."
)
_NARROW_SCOPE = (
    "The arrival that orders the two has the scope .cta, which releases no write to another block: "
    "use mbarrier.arrive.release.cluster, and wait with .acquire.cluster."
)
_NO_MAP_FENCES = (
    "A tensor map has its own proxy: follow the write with fence.proxy.tensormap::generic.release "
    "(or use tensormap.cp_fenceproxy), and then fence.proxy.tensormap::generic.acquire of this map."
)


class Operation(NamedTuple):
    """What `agent` does for `who`, after all that happens before each of those lanes."""

    who: Access
    agent: Agent
    verb: str
    uses_async_proxy: bool = True


def on_access(
    memory: Memory, operation: Operation, elements: Array, size: int, effect: Effect
) -> None:
    """Check and record an access to aligned elements of `size` bytes."""
    (who, agent, verb, uses_async_proxy), allocation = operation, memory.allocation
    access = races.record(memory, who, elements, verb, "precede", effect, size=size, effect=effect)
    if access is None:
        return
    assert allocation.shadow
    if uses_async_proxy:
        proxy = Proxy.ASYNC_GLOBAL if allocation.owners is None else Proxy.ASYNC_SHARED
        for writes in allocation.shadow.writes_before(access):
            at = who.batch.unordered(writes.earlier, writes.lanes, proxy)
            if allocation.takes_unfenced_copies:
                at = at[~_are_copies(who, writes.earlier[at] & EVENT_MASK)]
            _report(memory, access, writes, at, _NO_PROXY_FENCE)
        if effect != "read" and proxy == Proxy.ASYNC_SHARED:
            _require_finished_loads(memory, access)
    if effect == "write":
        allocation.shadow.forget(access)
    add(memory, access, effect, agent)
    if memory.owners is not None:
        who.batch.exits.visit_asynchronously(agent, access.event, int(memory.owners[who.lanes[0]]))


def _require_finished_loads(memory: Memory, access: Footprint) -> None:
    shadow, batch = memory.allocation.shadow, access.who.batch
    assert shadow
    assert batch.clocks
    for reads in shadow.reads_before(access):
        at = batch.clocks.unfinished_loads(reads.earlier, reads.lanes)
        at = at[batch.unordered(reads.earlier[at], reads.lanes[at], Proxy.ASYNC_SHARED)]
        _report(memory, access, reads, at, _LOAD_IN_FLIGHT)


def require_cluster_scope(memory: Memory, who: Access, elements: Lanes) -> None:
    """The load just made must not have another block's write from an arrival of `.cta` scope."""
    shadow, event = memory.allocation.shadow, who.batch.grid.event(who.site, "reads", memory.name)
    access = Footprint(who, elements, memory.itemsize, event)
    for writes in shadow.writes_before(access) if shadow else ():
        at = who.batch.out_of_scope(writes.earlier, writes.lanes)
        _report(memory, access, writes, at, _NARROW_SCOPE)


def _report(memory: Memory, access: Footprint, pairs: Races, at: Array, advice: str) -> None:
    if at.size:
        found = Races(pairs.bytes[at], pairs.lanes[at], pairs.earlier[at], advice=advice)
        races.report(memory, access, [found])


def _are_copies(who: Access, events: Array) -> Array:
    """Which events are threads' own copies. Those are counted with the benign races."""
    grid, copies = who.batch.grid, []
    for number in np.unique(events).tolist():
        site, verb, buffer = grid.events[number]
        if verb.startswith("copies"):
            copies.append(number)
            what = f"Triton puts no proxy fence between a copy to {buffer} at {site} and its use"
            grid.checker.benign[what] = None
    return np.isin(events, copies)


def add(memory: Memory, access: Footprint, effect: Effect, agent: Agent) -> None:
    """Record an access that has been checked."""
    allocation = memory.allocation
    if allocation.asynchronous is None:
        allocation.asynchronous = AsyncShadow(allocation.storage.data.size)
    allocation.asynchronous.add(access, effect, agent.thread)


def on_mbarrier_use(memory: Memory, who: Access, elements: Array) -> None:
    """It counts as an atomic read, which `fence.mbarrier_init` is enough to order."""
    shadow, is_fenced = memory.allocation.shadow, np.zeros(len(elements), bool)
    if shadow and shadow.granule <= memory.itemsize:
        for writes in shadow.writes_before(Footprint(who, elements, memory.itemsize, 0))[:1]:
            at = who.batch.unordered(writes.earlier, writes.lanes, Proxy.MBARRIER_INIT)
            is_fenced = ~np.isin(who.lanes, writes.lanes[at])
    if is_fenced.any():
        part = who._replace(lanes=who.lanes[is_fenced])
        races.record(memory, part, elements[is_fenced], USES, "note_atomic_read")
    if not is_fenced.all():
        part = who._replace(lanes=who.lanes[~is_fenced])
        races.record(memory, part, elements[~is_fenced], USES, "atomic_read", False)


def on_map_acquire(memory: Memory, who: Access, elements: Array) -> None:
    """A lane's fence acquires a tensor map if every write to it has been released to that lane."""
    batch, lanes = who.batch, who.lanes
    batch.grid.tick()
    access, writes = _map_writes(memory, who, elements)
    for each in writes:
        unreleased = batch.unordered(each.earlier, each.lanes, Proxy.TENSOR_MAP)
        lanes = np.setdiff1d(lanes, each.lanes[unreleased])
    acquirers = memory.allocation.acquired_maps.setdefault(int(elements.flat[0]), {})
    acquirers.update(dict.fromkeys(batch.stamps[lanes].tolist(), access.event))


def on_map_use(memory: Memory, who: Access, elements: Array) -> None:
    """A tensor map that this launch wrote must have been acquired since, before this lane."""
    access, writes = _map_writes(memory, who, elements)
    acquirers = memory.allocation.acquired_maps.get(int(elements.flat[0]), {})
    stamps = np.array([thread | event for thread, event in acquirers.items()], np.int64)
    stamps[who.batch.concurrent(stamps, who.lanes.repeat(len(stamps)))] = 0
    acquired = (stamps & EVENT_MASK).max(initial=0)
    for each in writes:
        at = np.flatnonzero(each.earlier & EVENT_MASK > acquired)
        _report(memory, access, each, at, _NO_MAP_FENCES)


def _map_writes(memory: Memory, who: Access, elements: Array) -> tuple[Footprint, list[Races]]:
    event = who.batch.grid.event(who.site, "reads a tensor map at", memory.name)
    access, shadow = Footprint(who, elements, memory.itemsize, event), memory.allocation.shadow
    return access, shadow.writes_before(access) if shadow else []
