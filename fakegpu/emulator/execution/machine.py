"""One batch of blocks, run to its end.

Each lane has its own program counter, and the lanes with the lowest always run next, so lanes that
diverge at a branch reconverge after it. A loop that spins on memory is suspended to let others run.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import AccyError, Array, Source
from accy.sanitizer import Access, Loop, LoopMonitor, Verdict, Wait, at
from fakegpu.emulator.execution.engines import Forecast
from fakegpu.emulator.execution.frames import Context, Frame
from fakegpu.emulator.execution.spins import Spin
from fakegpu.emulator.execution.warp_sync import join
from fakegpu.emulator.instructions.operands import Exchange, Input, Jump, SyncPoint
from fakegpu.emulator.linking.decoder import Control, Program, Straight, read_guard
from fakegpu.emulator.linking.flow import Cycle
from fakegpu.emulator.parsing.syntax import Register

# The most backward jumps in a batch. Nearly every endless loop is recognised long before.
_STEP_BUDGET = 1 << 26
# A loop that waits for an mbarrier may also count its tries, or read a clock. It is taken to be
# stuck after this many trips in which no memory has changed.
_IDLE_TRIPS = 1 << 11
_FORECAST_EVERY = 64
_MOST_WAITS_LISTED = 4
_UNDEFINED_BITS = 0xCDCD_CDCD_CDCD_CDCD


def undefined_bits(bits: int) -> Lanes:
    """What a register of that width holds before it is written."""
    return np.uint64(_UNDEFINED_BITS).astype(f"u{bits // 8}" if bits > 1 else "bool")


class _Suspended(NamedTuple):
    """Lanes that yield. With a `version`, they wait until the memory's version changes.

    With a `wait`, only a change to the bytes that it awaits can let them leave their loop.
    """

    pc: int
    lanes: Array
    site: Source
    version: int | None
    awaits_mbarrier: bool = False
    wait: Wait | None = None


class _View:
    """The lanes in a loop, as a `LoopMonitor` sees them."""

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
    every thread of the block must arrive, and on the same trip of each loop. Otherwise it is PTX's
    rule, which excuses the threads that have exited."""

    def __init__(self, program: Program, context: Context, forecast: Forecast | None) -> None:
        self.batch = context.batch
        self._forecast, self._loops = forecast, program.loops
        if forecast:
            forecast.start_batch(self.batch)
        self.suspended: list[_Suspended] = []
        self.idle_trips = 0
        self._nodes = program.traced_nodes() if context.is_traced else program.nodes
        self._opcodes = program.opcodes
        self._context = context
        self._is_structured = self._is_converged = not program.policy.allows_unstructured_sync
        self._root = root = Frame(context)
        self._ready: dict[int, list[Array]] = {0: [root.lanes]}
        self._waiting: dict[int, Array] = {}
        self._monitors: dict[Cycle, LoopMonitor] = {}
        self._spins: dict[Cycle, Spin] = {}
        # The lanes of each stuck loop that has a barrier or a warp op, and the loops of those
        # that are still needed: other lanes have passed one since their last trip.
        self._stuck: dict[Cycle, Array] = {}
        self._needed: set[Cycle] = set()
        # How often lanes have been suspended, and the trips of idle loops since the last time.
        self._turn = self._idled = 0
        self._steps = 0
        self._allocations = context.spaces.allocations()
        for allocation in self._allocations:
            allocation.is_watched = program.waits_on_memory
        for register in program.undefined:
            bits = undefined_bits(register.bits)
            taint = context.undefined(None, register.name, np.int64(0))
            root.write(register, bits, None if register in program.filler else taint)

    def version(self) -> int:
        return sum(allocation.version for allocation in self._allocations)

    def is_finished(self) -> bool:
        return not self.suspended

    def live_blocks(self) -> int:
        """How many of its blocks have a thread that has not exited."""
        is_live = np.zeros(self.batch.block_count, bool)
        for lanes in (*(rest.lanes for rest in self.suspended), *self._waiting.values()):
            is_live[self.batch.block_of[lanes]] = True
        return int(is_live.sum())

    def is_stuck(self) -> bool:
        version = self.version()
        return all(rest.version == version for rest in self.suspended)

    def waits(self) -> list[Wait | None]:
        return [rest.wait for rest in self.suspended]

    def deadlock(self, reason: str) -> AccyError:
        blocked = [rest for rest in self.suspended if rest.awaits_mbarrier]
        _, lanes, site, *_ = (blocked or self.suspended)[0]
        return Access(self.batch, lanes, site).timeout(self._waits(blocked) if blocked else reason)

    def _waits(self, blocked: Sequence[_Suspended]) -> str:
        """Who waits for what, in the cluster of the first lane."""
        batch, waits = self.batch, []
        for rest in blocked:
            for lane, barrier in self._context.mbarriers.awaited_by(rest.lanes):
                waits.append((lane, f"{at(rest.site)} for {barrier.name}: {barrier.describe()}"))
        for pc, lanes in self._waiting.items():
            node = cast(Control, self._nodes[pc])
            waits.append((int(lanes[0]), f"{at(node.site)} at {cast(SyncPoint, node.action).what}"))
        threads = batch.grid.cluster_threads
        near = [each for each in waits if each[0] // threads == waits[0][0] // threads]
        told = (f"T{batch.thread_name(lane)[1:]} waits{what}" for lane, what in near)
        return ". ".join(["it is in a deadlock", *itertools.islice(told, _MOST_WAITS_LISTED)])

    def run(self) -> None:
        """Run until every lane has finished, is suspended, or waits for a suspended lane."""
        version, earlier, self.suspended = self.version(), self.suspended, []
        for rest in earlier:
            if rest.version == version or (not self.idle_trips and rest.wait and rest.wait.holds()):
                self.suspended.append(rest)
            else:
                self._queue(rest.pc, rest.lanes)
        while self._ready or self._wake() or self._resume():
            pc = min(self._ready)
            groups = self._ready.pop(pc)
            if pc in self._waiting:
                groups.append(self._waiting.pop(pc))
            frame = self._frame(groups)
            self._advance(frame, pc)
            frame.close()
        if self._waiting and not self.suspended:
            pc = min(self._waiting)
            raise self._divergence(pc, self._frame([self._waiting[pc]]))
        if self.batch.clocks and not self.suspended:
            self.batch.exits.check()

    def _resume(self) -> bool:
        """Queue the lanes whose mbarriers have completed a phase, without giving up the turn."""
        earlier, self.suspended = self.suspended, []
        for rest in earlier:
            if rest.awaits_mbarrier and not self._context.mbarriers.are_blocked(rest.lanes):
                self._queue(rest.pc, rest.lanes)
            else:
                self.suspended.append(rest)
        return bool(self._ready)

    def _wake(self) -> bool:
        """Wake the lanes whose partners have exited, or wait at another instruction."""
        if self._is_structured:
            return False
        parties: dict[str, dict[int, tuple[Exchange, Array]]] = defaultdict(dict)
        for pc, lanes in self._waiting.items():
            sync = cast(SyncPoint, cast(Control, self._nodes[pc]).action)
            absent = sync.absent(self._frame([lanes]))
            if absent is None or (absent < 0).any():
                self._ready[pc] = []
            elif sync.exchange:
                parties[sync.exchange.opcode][pc] = sync.exchange, lanes
        for alike in () if self._ready else parties.values():
            site = cast(Control, self._nodes[min(alike)]).site
            met = join(self._root, [*alike.values()], site)
            for pc, (_, lanes) in alike.items():
                if (has_met := np.isin(lanes, met)).any():
                    self._queue(pc + 1, lanes[has_met])
                    self._waiting[pc] = lanes[~has_met]
                    if counts := self._context.counts:
                        counts.issue(self._opcodes[pc], self._frame([lanes[has_met]]).warp_count)
        self._waiting = {pc: lanes for pc, lanes in self._waiting.items() if lanes.size}
        return bool(self._ready)

    def _frame(self, groups: Sequence[Array]) -> Frame:
        if sum(map(len, groups)) == len(self._root.lanes):
            return self._root
        lanes = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups), kind="stable")
        return self._root.part(lanes)

    def _queue(self, pc: int, lanes: Array) -> None:
        self._ready.setdefault(pc, []).append(lanes)

    def _advance(self, frame: Frame, pc: int) -> None:
        """Run these lanes until they diverge, stop, or catch up with others."""
        forget, counts = frame.pop, self._context.counts
        while True:
            node = self._nodes[pc]
            if counts and not (isinstance(node, Control) and isinstance(node.action, SyncPoint)):
                counts.issue(self._opcodes[pc], frame.warp_count)
            if isinstance(node, Straight):
                for step, dying in node.steps:
                    step(frame)
                    for register in dying:
                        forget(register, None)
                    if frame.taint:
                        for register in dying:
                            frame.taint.pop(register, None)
                pc += 1
            elif (following := self._control(frame, pc, node)) is None:
                return
            else:
                pc = following
            if pc in self._waiting or (self._ready and pc >= min(self._ready)):
                self._queue(pc, frame.lanes)
                return

    def _control(self, frame: Frame, pc: int, node: Control) -> int | None:
        """Where all of these lanes go next, or None if they have been queued or have exited."""
        holds = True if node.guard is None else read_guard(frame, node.guard, node.site)
        action, (left_behind, left_by_jump) = node.action, node.leaves
        if left_behind and holds is not True:
            self._leave(left_behind)
        if holds is False:
            return pc + 1
        if left_by_jump:
            self._leave(left_by_jump)
        if self.batch.clocks and isinstance(action, Jump) and action.target is None:
            leaving = frame.lanes if holds is True else frame.lanes[holds]
            self.batch.exits.leave(Access(self.batch, leaving, node.site))
        if holds is not True:
            self._queue(pc + 1, frame.lanes[~holds])
            self._send(frame.lanes[holds], pc if isinstance(action, SyncPoint) else action.target)
        elif isinstance(action, SyncPoint):
            return self._synchronize(frame, pc, action)
        elif action.target is None:
            self._send(frame.lanes, None)
        elif not (node.loop and self._suspends(frame, node.loop, action.target, node.site)):
            return action.target
        return None

    def _leave(self, cycles: Sequence[Cycle]) -> None:
        for cycle in cycles:
            self._monitors.pop(cycle, None)
            self._spins.pop(cycle, None)
            self._stuck.pop(cycle, None)

    def _send(self, lanes: Array, pc: int | None) -> None:
        """Queue lanes at `pc`. With None they exit, which may complete a barrier."""
        if pc is not None:
            self._queue(pc, lanes)
        elif not self._is_structured:
            self._context.awaited[lanes] = False
            for waited_at in self._waiting:
                self._ready.setdefault(waited_at, [])

    def _synchronize(self, frame: Frame, pc: int, sync: SyncPoint) -> int | None:
        absent = sync.absent(frame)
        if absent is None:
            self._complete(sync, frame, pc)
            return pc + 1
        if self._is_converged:
            raise self._divergence(pc, frame)
        # Complete groups continue by themselves, before any other lane can join them.
        self._waiting[pc] = frame.lanes[absent >= 0]
        if (complete := np.flatnonzero(absent < 0)).size:
            part = frame.part(complete)
            self._complete(sync, part, pc)
            part.close()
            self._queue(pc + 1, part.lanes)
        return None

    def _complete(self, sync: SyncPoint, frame: Frame, pc: int) -> None:
        sync.step(frame)
        if self._stuck and not np.isin(frame.lanes, np.concatenate([*self._stuck.values()])).all():
            self._needed.update(self._stuck)
            for i, rest in enumerate(self.suspended):
                if any(rest.lanes is lanes for lanes in self._stuck.values()):
                    self.suspended[i] = rest._replace(version=None)
        if counts := self._context.counts:
            counts.issue(self._opcodes[pc], frame.warp_count)

    def _suspends(self, frame: Frame, cycle: Cycle, pc: int, site: Source) -> bool:
        if cycle.tests_mbarrier and self._context.mbarriers.are_blocked(frame.lanes):
            trips = self._context.mbarriers.idle_trips(frame.lanes, now := self.version())
            is_stuck = trips > (_IDLE_TRIPS if cycle.state else 1)
            self._suspend(_Suspended(pc, frame.lanes, site, now if is_stuck else None, True))
            return True
        if cycle not in self._monitors:
            buffers = (cycle,) * cycle.reads_memory
            loop = Loop(cycle.state, buffers, cycle.polls, cycle.gauges, cycle.only_counts)
            self._monitors[cycle] = LoopMonitor(loop)
        monitor = self._monitors[cycle]
        verdict = monitor.trip(view := _View(self, frame))
        if self._forecast and (
            monitor.trips.bit_count() == 1 or self._steps % _FORECAST_EVERY == 0
        ):
            is_inner = any(cycle.body.start in body[1:] for body in self._loops)
            self._forecast.trip(cycle, None if is_inner else lambda: monitor.gaps(view))
        self._steps += 1
        if verdict is Verdict.ENDLESS or self._steps > _STEP_BUDGET:
            raise frame.access(site).timeout("no end is in sight")
        if verdict is Verdict.STUCK and cycle.slicer.meets and frame is not self._root:
            if cycle in self._needed or cycle not in self._stuck:
                verdict = Verdict.YIELD
            self._stuck[cycle] = frame.lanes
            self._needed.discard(cycle)
        wait = self._wait(frame, cycle, verdict) if monitor.is_worth_a_look else None
        if verdict is Verdict.GO_ON:
            self._idled += wait is not None
            if wait is None or self._idled <= self.idle_trips:
                return False
        version = self.version() if verdict is Verdict.STUCK else None
        self._suspend(_Suspended(pc, frame.lanes, site, version, wait=wait))
        self._is_converged &= frame is self._root
        return True

    def _suspend(self, rest: _Suspended) -> None:
        self.suspended.append(rest)
        self._turn, self._idled = self._turn + 1, 0

    def _wait(self, frame: Frame, cycle: Cycle, verdict: Verdict) -> Wait | None:
        """What these lanes wait for, if that is known, and they are stuck or idle."""
        spin = self._spins.get(cycle)
        if spin is None or spin.lanes.tobytes() != frame.lanes.tobytes():
            spin = self._spins[cycle] = Spin(cycle.slicer, frame.lanes)
        is_idle = spin.is_idle(frame, self._turn)
        return spin.wait if is_idle or verdict is Verdict.STUCK else None

    def _divergence(self, pc: int, frame: Frame) -> AccyError:
        node = cast(Control, self._nodes[pc])
        sync, who = cast(SyncPoint, node.action), frame.access(node.site)
        absent = sync.absent(frame)
        assert absent is not None
        lane, other = who.first(absent >= 0, absent)
        detail = f", but {who.batch.thread_name(other)} does not."
        for there, lanes in self._waiting.items():
            if other in lanes:
                detail += f" It waits{at(cast(Control, self._nodes[there]).site)}."
        return who.fault("divergent_barrier", lane, f"reaches {sync.what}", detail)
