"""Uses of uninitialised values.

Loading one is not a fault: the value is tainted with where it was read. The fault is to branch on
it, use it as an address, or store it.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from accy.arithmetic import Lanes
from accy.sanitizer.findings import FaultKey, SanitizerError
from accy.sanitizer.taint import DECIDED, RACY, UNINITIALIZED
from accy.sanitizer.threads import EVENT_MASK, THREAD_SHIFT, Access, Grid, at

if TYPE_CHECKING:
    from accy.sanitizer.memory import Memory


def undefined(grid: Grid, site: Hashable, name: str, index: Lanes) -> Lanes:
    """The taint of a value that was read at `site` from `name[index]` before any write."""
    return grid.event(site, "reads", name) << THREAD_SHIFT | index


def on_load(memory: Memory, who: Access, elements: Lanes) -> Lanes | None:
    """Return the taint of the loaded values."""
    storage, grid = memory.allocation.storage, who.batch.grid
    taint = None if storage.taint is None else storage.read_taint(elements, memory.itemsize)
    if taint is None or (who.site, memory.name) in grid.checker.ignored:
        return _cleared(taint)
    index = memory.index_at(elements * memory.itemsize) & EVENT_MASK
    return np.where(taint == UNINITIALIZED, undefined(grid, who.site, memory.name, index), taint)


def on_store(memory: Memory, who: Access, elements: Lanes, taint: Lanes | None) -> Lanes | None:
    """Check values that are about to be stored, and return the taint to store with them."""
    if taint is None or not np.any(taint >= UNINITIALIZED):
        return taint
    _, element = who.first(taint >= UNINITIALIZED, elements)
    index = memory.index_at(element * memory.itemsize)
    return require_initialized(who, taint, f"stores to {memory.name}[{index}]")


def on_copy(who: Access, taint: Lanes | None) -> Lanes | None:
    """Like `on_store`, for values that may stay uninitialised, such as padding."""
    if taint is None:
        return None
    # Memory cannot hold the taint of a racy value, so storing one counts as using it.
    who.batch.grid.checker.confirm(np.asarray(taint))
    return np.where(taint >= RACY, DECIDED, np.minimum(taint, UNINITIALIZED))


def require_initialized(who: Access, taint: Lanes | None, action: str) -> Lanes | None:
    """Report a use of values that are uninitialised or racy, and return the taint that is left.

    `action` completes "thread 0 ... an uninitialised value", as "branches on" does.
    """
    if taint is None or not np.any(taint >= UNINITIALIZED):
        return taint
    grid = who.batch.grid
    grid.checker.confirm(np.asarray(taint))
    is_left = (taint >= UNINITIALIZED) & (taint < RACY)
    while is_left.any():
        lane, first = who.first(is_left, taint)
        is_left = is_left & (taint >> THREAD_SHIFT != first >> THREAD_SHIFT)
        site, _, buffer = grid.events[first >> THREAD_SHIFT]
        detail = f". It comes from {buffer}[{first & EVENT_MASK}], read{at(site)} before any write."
        plain = who.fault("uninitialized", lane, f"{action} an uninitialised value", detail)
        key = FaultKey.of(grid.kernel, "uninitialized", buffer, [site, who.site])
        grid.checker.report_uninitialized(SanitizerError.of(key, plain), site)
    return _cleared(taint)


def _cleared(taint: Lanes | None) -> Lanes | None:
    """A reported value counts as initialised, so that one fault does not cause more."""
    return None if taint is None else np.where(taint >= UNINITIALIZED, DECIDED, taint)
