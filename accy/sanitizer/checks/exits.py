"""Accesses to the shared memory of a block that may have exited."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from accy.ir import Array
from accy.sanitizer.checks.races import report_race
from accy.sanitizer.clocks import Agent, by_group
from accy.sanitizer.threads import EVENT_MASK, THREAD_SHIFT, Access, Batch, at

_REMOTE = "The block must outlive the access: put a cluster barrier between them."


class Exits:
    """A block's shared memory lasts until its last thread exits.

    So an access by another block, or by an agent, must happen before the exit of some thread of the
    block. A lane learns nothing once it has exited, so all are checked when the batch has ended.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        # The latest stamps of each place and set of accessors, and the block that each reached.
        self._visits: dict[Hashable, tuple[Array, Array]] = {}
        self._last_exits: dict[int, tuple[int, Hashable]] = {}

    def visit(self, who: Access, buffer: str, blocks: Array) -> None:
        """Lanes access the memory of other `blocks` of the batch."""
        event = self._batch.grid.event(who.site, "accesses", buffer)
        key = who.site, who.lanes.tobytes(), blocks.tobytes()
        self._visits[key] = self._batch.stamps[who.lanes] | event, blocks

    def visit_asynchronously(self, agent: Agent, event: int, block: int) -> None:
        stamp = agent.thread << THREAD_SHIFT | event
        self._visits[agent.thread, block] = np.array([stamp]), np.array([block])

    def leave(self, who: Access) -> None:
        for block, lanes in by_group(who.lanes, self._batch.block_of[who.lanes]):
            self._last_exits[block] = int(lanes[0]), who.site

    def check(self) -> None:
        batch, threads = self._batch, self._batch.grid.block_threads
        assert batch.clocks
        for all_stamps, blocks in self._visits.values():
            for block, stamps in by_group(all_stamps, blocks):
                own = batch.lanes[block * threads : (block + 1) * threads]
                for lane in batch.clocks.representatives(own).tolist():
                    if stamps.size:
                        stamps = stamps[batch.unordered(stamps, np.full(len(stamps), lane))]
                if stamps.size:
                    self._report(block, int(stamps[0]))

    def _report(self, block: int, stamp: int) -> None:
        grid, thread = self._batch.grid, stamp >> THREAD_SHIFT
        (lane, site), (there, verb, buffer) = (
            self._last_exits[block],
            grid.events[stamp & EVENT_MASK],
        )
        other = f"{grid.thread_name(thread)} {verb} that block's {buffer}{at(there)}"
        agent = grid.agent(thread)
        detail = (
            f", the last of its block, in a race: {other}. {agent.advice if agent else _REMOTE}"
        )
        who = Access(self._batch, np.array([lane]), site)
        report_race(who, buffer, there, who.fault("race", lane, "exits", detail))
