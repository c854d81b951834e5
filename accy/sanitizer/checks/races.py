"""Data races: each access is recorded in its allocation's shadow, and conflicts are reported."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import AccyError, Array
from accy.sanitizer.async_shadow import Effect
from accy.sanitizer.findings import FaultKey, SanitizerError
from accy.sanitizer.full_shadow import FullShadow
from accy.sanitizer.shadow import UNORDERED, Footprint, Races
from accy.sanitizer.threads import EVENT_MASK, THREAD_SHIFT, Access, at

if TYPE_CHECKING:
    from accy.sanitizer.memory import Memory

_UNRELEASED = (
    "Nothing orders the two: that thread must first arrive at an mbarrier that this one waits for, "
    "or both must pass a barrier."
)
# The methods of `Shadow` that take an access.
Operation = Literal[
    "read", "write", "atomic_read", "update", "confine", "start_copy", "finish_copy",
    "require_unwritten", "require_constant", "precede", "note_atomic_read",
]  # fmt: skip
# What those that are new accesses do, as asynchronous operations see it.
_EFFECTS: dict[Operation, Effect] = {
    "read": "read",
    "write": "write",
    "start_copy": "write",
    "atomic_read": "atomic_read",
    "update": "update",
}


def on_load(memory: Memory, who: Access, elements: Lanes) -> Lanes | None:
    """Return the taint of values that an earlier run found to be racy."""
    checker = who.batch.grid.checker
    load = checker.step() if checker.is_replay and checker.allows_benign else 0
    record(memory, who, elements, "reads", "read", load=load)
    if not load:
        return None
    return checker.racy_taint(load, lambda: _read_ids(who.lanes + who.batch.first_thread, elements))


def on_store(memory: Memory, who: Access, elements: Lanes, hashes: Array | None) -> None:
    if memory.allocation.takes_replicas:
        elements = np.broadcast_arrays(elements, who.lanes)[0]
        kept = np.sort(np.unique(np.atleast_2d(elements)[0], return_index=True)[1])
        who, elements = who._replace(lanes=who.lanes[kept]), elements[..., kept]
        hashes = None if hashes is None else hashes[..., kept]
    record(memory, who, elements, "writes", "write", hashes=hashes)


def record(
    memory: Memory,
    who: Access,
    elements: Lanes,
    verb: str,
    operation: Operation,
    *arguments: Any,
    load: int = 0,
    hashes: Array | None = None,
    size: int = 0,
    effect: Effect | None = None,
) -> Footprint | None:
    """Pass an access to the shadow, if there is one. `verb` describes it in reports.

    An agent's access has its `effect`, and the `size` of its elements.
    """
    shadow, grid = memory.allocation.shadow, who.batch.grid
    if shadow is None:
        return None
    if grid.checker.is_replay and not isinstance(shadow, FullShadow):
        shadow = FullShadow(shadow.nbytes, shadow.home, warps_in_step=shadow.warps_in_step)
        memory.allocation.shadow = shadow
    event = grid.event(who.site, verb, memory.name)
    access = Footprint(who, elements, size or memory.itemsize, event, load, hashes)
    getattr(shadow, operation)(access, *arguments)
    found, shadow.races = shadow.races, []
    if memory.allocation.asynchronous and (effect := effect or _EFFECTS.get(operation)):
        found += memory.allocation.asynchronous.races(access, effect)
    if operation == "precede":
        found = [x._replace(advice=_UNRELEASED) if x.advice == UNORDERED else x for x in found]
    report(memory, access, found)
    return access


def report_race(who: Access, buffer: str, earlier: Hashable, plain: AccyError) -> None:
    """For a race that no shadow finds. `earlier` is the other place in the source."""
    grid = who.batch.grid
    key = FaultKey.of(grid.kernel, "race", buffer, [who.site, earlier])
    grid.checker.report(SanitizerError.of(key, plain))


def report(memory: Memory, access: Footprint, found: Iterable[Races]) -> None:
    grid = access.who.batch.grid
    for races in found:
        if not grid.checker.is_replay:
            raise _error(memory, access, races, 0)
        events = races.earlier & EVENT_MASK
        for first in np.sort(np.unique(events, return_index=True)[1]).tolist():
            _report(memory, access, races, first, events == events[first])


def _report(memory: Memory, access: Footprint, races: Races, first: int, chosen: Array) -> None:
    """Report the `chosen` races, which are all with the same earlier event as the `first`."""
    batch, grid = access.who.batch, access.who.batch.grid
    earlier = grid.events[races.earlier[first] & EVENT_MASK]
    key = grid.race_key(access.event, earlier)
    if grid.checker.is_known(key):
        return
    if races.verdict == "fault":
        grid.checker.report(_error(memory, access, races, first))
    elif races.verdict == "same value":
        places = " and ".join(map(str, dict.fromkeys(key.places)))
        grid.checker.benign[f"threads store the same value to {key.buffer} at {places}"] = None
    else:
        load = races.load
        assert load
        if load is access:
            threads, writer = races.lanes + batch.first_thread, earlier.site
        else:
            threads, writer = races.earlier >> THREAD_SHIFT, access.who.site
        description = (
            f"a read of {key.buffer} at {load.who.site} races with a write at {writer}, "
            "but its value is never used"
        )
        reads = _read_ids(threads, races.bytes // load.size)[chosen]
        grid.checker.suspect(_error(memory, access, races, first), description, load.load, reads)


def _error(memory: Memory, access: Footprint, races: Races, i: int) -> SanitizerError:
    grid, stamp = access.who.batch.grid, int(races.earlier[i])
    event = grid.events[stamp & EVENT_MASK]
    what = "it" if event.buffer == memory.name else f"it, as {event.buffer},"
    other = f"{grid.thread_name(stamp >> THREAD_SHIFT)} {event.verb} {what}{at(event.site)}"
    action = f"{grid.events[access.event].verb} {memory.name}[{memory.index_at(races.bytes[i])}]"
    agent = grid.agent(stamp >> THREAD_SHIFT)
    detail = f", in a race: {other}. {agent.advice if agent else races.advice}"
    plain = access.who.fault("race", races.lanes[i], action, detail)
    return SanitizerError.of(grid.race_key(access.event, event), plain)


def _read_ids(threads: Array, elements: Lanes) -> Lanes:
    """One number for each pair of a thread and an element that it reads."""
    return threads << THREAD_SHIFT ^ elements
