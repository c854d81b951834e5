"""The unfinished `wgmma`s of each warpgroup, and the registers that they use.

PTX registers are virtual, and the assembler removes most copies between them. So a `mov` is no
access here: its result takes over the state of its source.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from accy.ir import WARP, Array
from accy.sanitizer import Access, Batch, Groups, at, report_race
from fakegpu.emulator.parsing.syntax import Register

WARPGROUP = 4 * WARP
# For each register and warp: the events of the last wgmma that accumulates in it and of the last
# that reads it, those of the last ordinary write and access, and the last wgmma's shape.
_ACCUMULATES, _MULTIPLIES, _WRITTEN, _ACCESSED, _SHAPE = range(5)
_UNFINISHED = "The wgmma may be unfinished: wgmma.commit_group and wgmma.wait_group must come first"
_UNFENCED = "Put wgmma.fence between them."


class Warpgroups:
    """`registers` are all that a `wgmma` uses, and their copies. Arguments number them."""

    def __init__(self, batch: Batch, registers: Sequence[Register]) -> None:
        assert batch.clocks
        self._batch, self._clocks, self._registers = batch, batch.clocks, registers
        warps = int(batch.warp_of[-1]) + 1
        self._state = np.zeros((5, len(registers), warps), np.int64)
        self._fenced, self._finished = np.zeros((2, warps), np.int64)
        self._groups: dict[int, Groups] = {}
        # When each warpgroup started its unfinished wgmmas from registers, which needed its loads.
        self._fed: dict[int, list[int]] = defaultdict(list)

    def groups_of(self, lane: int) -> Groups:
        """Those of the warpgroup that starts at `lane`."""
        if lane not in self._groups:
            name = f"a wgmma by the warpgroup of {self._batch.thread_name(lane)}"
            advice = f"{_UNFINISHED}, and then a barrier or an mbarrier if this is another thread."
            self._groups[lane] = Groups((self._clocks.new_agent(lane, name, advice),))
        return self._groups[lane]

    def fence(self, lanes: Array) -> None:
        self._fenced[self._batch.warp_of[lanes]] = self._batch.grid.tick()

    def commit(self, lanes: Array) -> None:
        for lane in lanes[::WARPGROUP].tolist():
            self.groups_of(lane).commit(self._batch.grid.tick())

    def wait(self, lanes: Array, pending: int) -> None:
        for own in lanes.reshape(-1, WARPGROUP):
            groups, warps = self.groups_of(int(own[0])), self._batch.warp_of[own[::WARP]]
            if (time := groups.finished_before(pending)) > self._finished[warps[0]]:
                self._finished[warps] = time
                self._clocks.learn(own, groups.agents[0], time)
                starts = self._fed[int(own[0])]
                if count := bisect_left(starts, time):
                    self._clocks.learn_loads(own, starts[count - 1])
                    del starts[:count]

    def multiply(self, who: Access, sums: Array, factors: Array, shape: int) -> None:
        """A `wgmma` starts, with its accumulators and the registers of its left operand."""
        warps = self._batch.warp_of[who.lanes[::WARP]]
        fenced, verb = self._fenced[warps], "starts a wgmma on"
        if not fenced.all():
            lane = who.lanes[WARP * int(np.argmin(fenced))]
            plain = who.fault(
                "race", lane, "starts its first wgmma", ", with no wgmma.fence before."
            )
            report_race(who, "registers", None, plain)
        state = self._state[:, :, warps]
        self._require_finished(who, warps, factors, state[_ACCUMULATES, factors], verb)
        self._require_finished(who, warps, sums, state[_MULTIPLIES, sums], verb)
        is_reshaped = state[_SHAPE, sums] != shape
        for numbers, events in [
            (factors, state[_WRITTEN, factors]),
            (sums, state[_ACCESSED, sums]),
            (sums, state[_ACCUMULATES, sums] * is_reshaped),
        ]:
            self._require_before(who, warps, numbers, events, fenced, verb, _UNFENCED)
        if factors.size:
            now = self._batch.grid.tick()
            self._clocks.finish_loads(who.lanes)
            for lane in who.lanes[::WARPGROUP].tolist():
                self._fed[lane].append(now)
        event = self._batch.grid.event(who.site, verb, "")
        self._state[_ACCUMULATES, sums[:, None], warps] = event
        self._state[_SHAPE, sums[:, None], warps] = shape
        self._state[_MULTIPLIES, factors[:, None], warps] = event

    def access(self, who: Access, warps: Array, reads: Array, writes: Array) -> None:
        """An ordinary instruction uses registers."""
        for numbers, verb, rows in (reads, "reads", 1), (writes, "writes", 2):
            if numbers.size:
                cells = numbers[:, None], warps
                busy = self._state[:rows, *cells].max(axis=0)
                self._require_finished(who, warps, numbers, busy, verb)
                event = self._batch.grid.event(who.site, verb, "")
                self._state[_ACCESSED + 1 - rows : _ACCESSED + 1, *cells] = event

    def move(self, who: Access, warps: Array, reads: Array, writes: Array) -> None:
        """A `mov` may overwrite a busy register only with the accumulator that it stands for."""
        cells = writes[:, None], warps
        state = self._state[:, *cells]
        moved = self._state[:, reads[:, None], warps].max(axis=1, initial=0, keepdims=True)
        is_same = moved[_ACCUMULATES] >= np.maximum(self._finished[warps], 1)
        self._require_finished(who, warps, writes, state[:2].max(axis=0) * ~is_same, "writes")
        state[[_ACCUMULATES, _SHAPE]] = moved[[_ACCUMULATES, _SHAPE]]
        state[_WRITTEN:_SHAPE] = np.maximum(state, moved)[_WRITTEN:_SHAPE]
        self._state[:, *cells] = state

    def _require_finished(
        self, who: Access, warps: Array, numbers: Array, events: Array, verb: str
    ) -> None:
        times = self._finished[warps]
        self._require_before(who, warps, numbers, events, times, verb, f"{_UNFINISHED}.")

    def _require_before(
        self,
        who: Access,
        warps: Array,
        numbers: Array,
        events: Array,
        times: Array,
        verb: str,
        advice: str,
    ) -> None:
        """`events` has a row for each register, and must be below each warp's time."""
        is_late = events >= np.maximum(times, 1)
        if not is_late.any():
            return
        row, column = np.argwhere(is_late)[0]
        site, other, _ = self._batch.grid.events[events[row, column]]
        lane = who.first(self._batch.warp_of[who.lanes] == warps[column])[0]
        action = f"{verb} the register {self._registers[numbers[row]].name}"
        detail = f", in a race: it {other} that register{at(site)}. {advice}"
        report_race(who, "registers", site, who.fault("race", lane, action, detail))
