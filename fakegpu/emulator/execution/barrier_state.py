"""The state of the numbered barriers of a batch's blocks: who has arrived, and who may leave."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP, Array
from accy.sanitizer import Access, Batch

BARRIERS = 16
_RUNNING, _RELEASED = -1, -2
_HERE, _FLAG, _TAINT, _OFFER = range(4)


def tally(groups: Array, flags: Lanes, taint: Lanes | None) -> Array:
    """For each lane, three rows: its group's set flags, its size, and its highest taint."""
    totals = np.zeros((3, groups.max() + 1), np.int64)
    np.add.at(totals[0], groups, flags.astype(np.int64))
    np.add.at(totals[1], groups, 1)
    np.maximum.at(totals[2], groups, 0 if taint is None else taint)
    return totals[:, groups]


class Arrivals:
    """`awaited` are the lanes that have not exited. A warp has arrived when all of those have."""

    def __init__(self, batch: Batch, awaited: Array) -> None:
        self._batch, self._awaited = batch, awaited
        self._waits_at = np.full(batch.size, _RUNNING)
        self._outcomes = np.zeros((3, batch.size), np.int64)
        self._records: dict[int, Array] = defaultdict(lambda: np.zeros((4, batch.size), np.int64))
        # For each barrier and block, the warps that it counts; 0 is all of them.
        self._counts = np.zeros((BARRIERS, batch.block_count), np.int64)
        self._warp_starts = np.flatnonzero(batch.rank_of % WARP == 0)

    def arrive(
        self,
        who: Access,
        numbers: Lanes,
        count: Lanes,
        flags: Lanes,
        taint: Lanes | None,
        waits: bool,
    ) -> None:
        """A lane that waits already, or has been released, is not counted again."""
        columns = np.broadcast_arrays(
            who.lanes, numbers, count, flags, 0 if taint is None else taint
        )
        is_new = self._waits_at[who.lanes] == _RUNNING
        for number in np.unique(numbers).tolist():
            is_here = is_new & (columns[1] == number)
            lanes, _, counts, own_flags, own_taint = (column[is_here] for column in columns)
            record = self._records[number]
            if (is_again := record[_HERE, lanes] != 0).any():
                action = f"comes to barrier {number} again"
                detail = ", before that is complete."
                raise who.fault("divergent_barrier", lanes[is_again][0], action, detail)
            record[_HERE, lanes] = 1
            record[_FLAG, lanes], record[_TAINT, lanes] = own_flags, own_taint
            self._counts[number, self._batch.block_of[lanes]] = counts // WARP
            if waits:
                self._waits_at[lanes] = number
            elif lanes.size:
                record[_OFFER, lanes] = self._batch.arrive(lanes)
            while self._complete(number):
                pass

    def absent(self, lanes: Array) -> Array | None:
        """For each lane that may not leave yet, a lane of its block that has not arrived."""
        numbers, batch = self._waits_at[lanes], self._batch
        if (numbers == _RELEASED).all():
            return None
        absent = np.full(len(lanes), -1)
        for number in np.unique(numbers[numbers >= 0]).tolist():
            missing = self._awaited & (self._records[number][_HERE] == 0)
            first = missing.reshape(batch.block_count, -1).argmax(axis=1)[batch.block_of[lanes]]
            absent = np.where(numbers == number, lanes - batch.rank_of[lanes] + first, absent)
        return absent

    def leave(self, lanes: Array) -> Array:
        """The `tally` of the barrier that released these lanes."""
        self._waits_at[lanes] = _RUNNING
        return self._outcomes[:, lanes]

    def _complete(self, number: int) -> bool:
        """Release the warps of each block where enough arrived. Returns whether any did."""
        batch, record = self._batch, self._records[number]
        is_here = record[_HERE] != 0
        has_begun, is_owed = (
            np.logical_or.reduceat(each, self._warp_starts).reshape(batch.block_count, -1)
            for each in (is_here, self._awaited & ~is_here)
        )
        has_come, counts = has_begun & ~is_owed, self._counts[number]
        alive = (has_begun | is_owed).sum(axis=1)
        needed = np.where(counts == 0, alive, np.minimum(counts, alive))[:, None]
        ranks = has_come.cumsum(axis=1)
        goes = has_come & (ranks <= needed) & (ranks[:, -1:] >= needed)
        lanes = np.flatnonzero(goes.ravel()[batch.warp_of] & is_here)
        if not lanes.size:
            return False
        blocks, has_waited = batch.block_of[lanes], self._waits_at[lanes] == number
        waiters, offered = lanes[has_waited], record[_OFFER, lanes]
        if has_waited.all() and (needed[blocks, 0] == alive[blocks]).all():
            batch.barrier(lanes)
        elif waiters.size:
            offered[has_waited] = batch.arrive(waiters)
            batch.depart(lanes, blocks, offered, has_waited)
        outcomes = tally(blocks, record[_FLAG, lanes], record[_TAINT, lanes])
        self._outcomes[:, waiters], self._waits_at[waiters] = outcomes[:, has_waited], _RELEASED
        record[:, lanes] = 0
        return True
