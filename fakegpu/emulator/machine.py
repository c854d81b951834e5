"""One batch of blocks, run to its end.

Each lane has its own place in the program, and the lanes at the lowest place always go next, so
those that part at a branch meet again after it. A loop that waits on memory rests to let others by.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from accy.backends.interp.loops import Loop, Verdict, Watch
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.threads import Access, at
from accy.ir import AccyError, Array, Source
from fakegpu.emulator.decoder import Control, Program, Straight, read_guard
from fakegpu.emulator.flow import Cycle
from fakegpu.emulator.frames import Context, Frame
from fakegpu.emulator.meetings import join
from fakegpu.emulator.operands import Exchange, Input, Meeting
from fakegpu.emulator.syntax import Register

# The most backward jumps in a batch. Nearly every endless loop is recognised long before.
_STEP_BUDGET = 1 << 26
_UNDEFINED_BITS = 0xCDCD_CDCD_CDCD_CDCD


class _Rest(NamedTuple):
    """Lanes that yield. With a `version`, they have no hope until the memory's differs."""

    place: int
    lanes: Array
    site: Source
    version: int | None


class _View:
    """The lanes in a loop, as the watch that the interpreter also keeps wants to see them."""

    def __init__(self, machine: Machine, frame: Frame) -> None:
        self.mask = frame.lanes
        self._machine, self._frame = machine, frame

    def active(self, var: Any) -> Lanes:
        if isinstance(var, Register):
            return self._frame[var]
        operand: Input = var
        is_set = not isinstance(operand.key, Register) or self._frame.holds(operand.key)
        return operand.read(self._frame) if is_set else np.zeros((), operand.dtype)

    def version(self, loop: Loop) -> int:
        return self._machine.version() if loop.buffers else 0


class Machine:
    """An accy kernel is structured, and keeps its language's rule for barriers and warp ops:
    every thread that exists must come, and on the same trip of each loop. Otherwise it is PTX's
    rule, which excuses the threads that have exited."""

    def __init__(self, program: Program, context: Context) -> None:
        self.threads = context.batch.size
        self.resting: list[_Rest] = []
        self._nodes, self._opcodes = program.nodes, program.opcodes
        self._context = context
        self._is_structured = self._is_in_step = program.dialect == "accy"
        self._root = root = Frame(context)
        self._ready: dict[int, list[Array]] = {0: [root.lanes]}
        self._waiting: dict[int, Array] = {}
        self._watches: dict[Cycle, Watch] = {}
        self._steps = 0
        self._allocations = context.spaces.allocations()
        for allocation in self._allocations:
            allocation.is_watched = program.waits_on_memory
        for register in program.undefined:
            dtype = f"u{register.bits // 8}" if register.bits > 1 else "bool"
            bits = np.uint64(_UNDEFINED_BITS).astype(dtype)
            root.write(register, bits, context.undefined(None, register.name, np.int64(0)))

    def version(self) -> int:
        return sum(allocation.version for allocation in self._allocations)

    @property
    def is_stuck(self) -> bool:
        version = self.version()
        return all(rest.version == version for rest in self.resting)

    def timeout(self, nobody: str) -> AccyError:
        _, lanes, site, _ = self.resting[0]
        return self._endless(lanes, site, f"{nobody} will change what it reads")

    def run(self) -> None:
        """Go on until every lane has finished, or rests, or waits for one that rests."""
        version, rested, self.resting = self.version(), self.resting, []
        for rest in rested:
            if rest.version == version:
                self.resting.append(rest)
            else:
                self._queue(rest.place, rest.lanes)
        while self._ready or self._wake():
            place = min(self._ready)
            groups = self._ready.pop(place)
            if place in self._waiting:
                groups.append(self._waiting.pop(place))
            frame = self._frame(groups)
            self._advance(frame, place)
            frame.close()
        if self._waiting and not self.resting:
            place = min(self._waiting)
            raise self._divergence(place, self._frame([self._waiting[place]]))

    def _wake(self) -> bool:
        """Make ready the lanes that wait for others who have come to other instructions."""
        if self._is_structured:
            return False
        parties: dict[str, dict[int, tuple[Exchange, Array]]] = defaultdict(dict)
        for place, lanes in self._waiting.items():
            meeting = cast(Meeting, cast(Control, self._nodes[place]).action)
            absent = meeting.absent(self._frame([lanes]))
            if absent is None or (absent < 0).any():
                self._ready[place] = []
            elif meeting.exchange:
                parties[meeting.exchange.opcode][place] = meeting.exchange, lanes
        for alike in () if self._ready else parties.values():
            site = cast(Control, self._nodes[min(alike)]).site
            met = join(self._root, [*alike.values()], site)
            for place, (_, lanes) in alike.items():
                if (has_met := np.isin(lanes, met)).any():
                    self._queue(place + 1, lanes[has_met])
                    self._waiting[place] = lanes[~has_met]
                    if counts := self._context.counts:
                        counts.issue(self._opcodes[place], self._frame([lanes[has_met]]).warp_count)
        self._waiting = {place: lanes for place, lanes in self._waiting.items() if lanes.size}
        return bool(self._ready)

    def _frame(self, groups: Sequence[Array]) -> Frame:
        if sum(map(len, groups)) == len(self._root.lanes):
            return self._root
        lanes = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups), kind="stable")
        return self._root.part(lanes)

    def _queue(self, place: int, lanes: Array) -> None:
        self._ready.setdefault(place, []).append(lanes)

    def _advance(self, frame: Frame, place: int) -> None:
        """Run these lanes until they part, stop, or catch up with others."""
        forget, counts = frame.pop, self._context.counts
        while True:
            node = self._nodes[place]
            if counts and not (isinstance(node, Control) and isinstance(node.action, Meeting)):
                counts.issue(self._opcodes[place], frame.warp_count)
            if isinstance(node, Straight):
                for step, dying in node.steps:
                    step(frame)
                    for register in dying:
                        forget(register, None)
                    if frame.marks:
                        for register in dying:
                            frame.marks.pop(register, None)
                place += 1
            elif (following := self._steer(frame, place, node)) is None:
                return
            else:
                place = following
            if place in self._waiting or (self._ready and place >= min(self._ready)):
                self._queue(place, frame.lanes)
                return

    def _steer(self, frame: Frame, place: int, node: Control) -> int | None:
        """Where all of these lanes go next, or None if they have been sent their several ways."""
        holds = True if node.guard is None else read_guard(frame, node.guard, node.site)
        action, (left_behind, left_by_jump) = node.action, node.leaves
        if left_behind and holds is not True:
            self._leave(left_behind)
        if holds is False:
            return place + 1
        if left_by_jump:
            self._leave(left_by_jump)
        if holds is not True:
            self._queue(place + 1, frame.lanes[~holds])
            self._send(frame.lanes[holds], place if isinstance(action, Meeting) else action.target)
        elif isinstance(action, Meeting):
            return self._meet(frame, place, action)
        elif action.target is None:
            self._send(frame.lanes, None)
        elif not (node.loop and self._rests(frame, node.loop, action.target, node.site)):
            return action.target
        return None

    def _leave(self, cycles: Sequence[Cycle]) -> None:
        for cycle in cycles:
            self._watches.pop(cycle, None)

    def _send(self, lanes: Array, place: int | None) -> None:
        """To a place, or out of the kernel, which may be all that others were waiting for."""
        if place is not None:
            self._queue(place, lanes)
        elif not self._is_structured:
            self._context.awaited[lanes] = False
            for waited_at in self._waiting:
                self._ready.setdefault(waited_at, [])

    def _meet(self, frame: Frame, place: int, meeting: Meeting) -> int | None:
        absent = meeting.absent(frame)
        if absent is None:
            self._hold(meeting, frame, place)
            return place + 1
        if self._is_in_step:
            raise self._divergence(place, frame)
        # Those that are all here go on by themselves, before any other lane can join them.
        self._waiting[place] = frame.lanes[absent >= 0]
        if (complete := np.flatnonzero(absent < 0)).size:
            part = frame.part(complete)
            self._hold(meeting, part, place)
            part.close()
            self._queue(place + 1, part.lanes)
        return None

    def _hold(self, meeting: Meeting, frame: Frame, place: int) -> None:
        meeting.step(frame)
        if counts := self._context.counts:
            counts.issue(self._opcodes[place], frame.warp_count)

    def _rests(self, frame: Frame, cycle: Cycle, place: int, site: Source) -> bool:
        if cycle not in self._watches:
            buffers = (cycle,) * cycle.reads_memory
            parts: Any = cycle.state, buffers, cycle.polls, cycle.gauges, cycle.only_counts
            self._watches[cycle] = Watch(Loop(*parts))
        verdict = self._watches[cycle].trip(_View(self, frame))
        self._steps += 1
        if verdict is Verdict.ENDLESS or self._steps > _STEP_BUDGET:
            raise self._endless(frame.lanes, site, "no end is in sight")
        if verdict is Verdict.GO_ON:
            return False
        version = self.version() if verdict is Verdict.STUCK else None
        self.resting.append(_Rest(place, frame.lanes, site, version))
        self._is_in_step &= frame is self._root
        return True

    def _endless(self, lanes: Array, site: Source, reason: str) -> AccyError:
        who = Access(self._context.batch, lanes, site)
        return who.fault("timeout", lanes[0], "never leaves the loop", f": {reason}.")

    def _divergence(self, place: int, frame: Frame) -> AccyError:
        node = cast(Control, self._nodes[place])
        meeting, who = cast(Meeting, node.action), frame.access(node.site)
        absent = meeting.absent(frame)
        assert absent is not None
        lane, other = who.first(absent >= 0, absent)
        detail = f", but {who.batch.thread_name(other)} does not."
        for there, lanes in self._waiting.items():
            if other in lanes:
                detail += f" It waits{at(cast(Control, self._nodes[there]).site)}."
        return who.fault("divergent_barrier", lane, f"reaches {meeting.what}", detail)
