"""The state of one batch of blocks as it runs a kernel.

A register holds a NumPy scalar, or an array that broadcasts to (vector elements, lanes). Ops run
on all lanes; the mask says whose results and accesses count. When lanes diverge, those earliest
in the kernel run first, so all reconverge where their regions end.

While that order holds, no op overwrites what a waiting lane needs. A loop that waits for another
thread breaks it: the batch then runs out of order, and every write to a register is masked.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from accy.arithmetic import Lanes
from accy.backends.interp.nondeterminism import Nondeterminism
from accy.ir import WARP, AccyError, Array, Op, Target, Var
from accy.sanitizer import Access, Batch, Copies, Loop, LoopMonitor, Wait

Step: TypeAlias = Callable[["Machine"], None]
# Gives the next block for the lanes that are still active, or None if none is.
Exit: TypeAlias = Callable[["Machine"], int | None]


class Block(NamedTuple):
    steps: Sequence[Step]
    exit: Exit | None


class Suspended(NamedTuple):
    """Lanes that yield in a loop. With a `version`, they wait until its buffers change."""

    block: int
    mask: Array
    op: Op
    loop: Loop
    version: int | None


class Machine:
    def __init__(
        self,
        batch: Batch,
        blocks: Sequence[Block],
        registers: Mapping[Var, int],
        values: list[Any],
        target: Target,
        nondeterminism: Nondeterminism | None,
    ) -> None:
        self.batch = batch
        self.target = target
        self.nondeterminism = nondeterminism
        self.values = values
        self.taint: list[Lanes | None] = [None] * len(values)
        self.copies = Copies(batch)
        self.monitors: dict[Op, LoopMonitor] = {}
        self.idle_trips = 0
        self.is_out_of_order = False
        # False while nothing is tainted or needs a mask, so that ops can take a fast path.
        self.is_slow = self.nondeterminism is not None
        self.mask = np.ones(batch.size, bool)
        self.is_full = True
        self.waiting: dict[int, Array] = {0: self.mask}
        self.suspended: list[Suspended] = []
        self.gathering: dict[int, tuple[Array, Op]] = {}
        self._lanes: Array | None = batch.lanes
        self._blocks = blocks
        self._registers = registers

    def run(self) -> None:
        """Run until every lane has finished, is suspended, or waits for a suspended lane."""
        suspended, self.suspended = self.suspended, []
        for rest in suspended:
            if rest.version == self.version(rest.loop):
                self.suspended.append(rest)
            else:
                self.send(rest.mask, rest.block)
        blocks, waiting = self._blocks, self.waiting
        while waiting:
            at: int | None = min(waiting)
            self.activate(waiting.pop(at))  # type: ignore[arg-type]
            if not (waiting or self.suspended or self.gathering):
                self.is_out_of_order = False
            while at is not None and at < len(blocks):
                steps, exit = blocks[at]
                for step in steps:
                    step(self)
                at = at + 1 if exit is None else exit(self)
                if waiting and at is not None and at >= min(waiting):
                    self.send(self.mask, at)
                    break
        if self.gathering and not self.suspended:
            raise self.divergence(*next(iter(self.gathering.values())))

    def is_finished(self) -> bool:
        return not self.suspended

    def is_stuck(self) -> bool:
        return all(rest.version == self.version(rest.loop) for rest in self.suspended)

    def waits(self) -> list[Wait | None]:
        return [None] * len(self.suspended)

    def deadlock(self, reason: str) -> AccyError:
        first = self.suspended[0]
        who = Access(self.batch, np.flatnonzero(first.mask), first.op.source)
        return who.timeout(f"its state repeats, and {reason}")

    def activate(self, mask: Array) -> None:
        self.mask = mask
        self.is_full = np.count_nonzero(mask) == len(mask)
        self._lanes = self.batch.lanes if self.is_full else None

    def send(self, mask: Array, block: int) -> None:
        self.waiting[block] = self.waiting[block] | mask if block in self.waiting else mask

    def leave_order(self) -> None:
        self.is_out_of_order = self.is_slow = True

    @property
    def lanes(self) -> Array:
        if self._lanes is None:
            self._lanes = np.flatnonzero(self.mask)
        return self._lanes

    def who(self, op: Op) -> Access:
        return Access(self.batch, self.lanes, op.source)

    def pick(self, value: Lanes | None) -> Any:
        """The active lanes of a value."""
        if self.is_full or value is None or not value.ndim or value.shape[-1] == 1:
            return value
        return value.take(self.lanes, axis=-1)

    def spread(self, value: Lanes | None) -> Any:
        """The inverse of `pick`."""
        if self.is_full or value is None or not value.ndim or value.shape[-1] == 1:
            return value
        whole = np.zeros((*value.shape[:-1], self.batch.size), value.dtype)
        if value.ndim == 1:
            whole[self.lanes] = value
        else:
            whole[:, self.lanes] = value
        return whole

    def assign(
        self, register: int, value: Lanes, taint: Lanes | None = None, mask: Array | None = None
    ) -> None:
        """Set a register: in the lanes of `mask` only, if one is given."""
        if mask is None and self.is_out_of_order and not self.is_full:
            mask = self.mask
        if mask is not None and (held := self.values[register]) is not None:
            value = value if value is held else np.where(mask, value, held)
            before = self.taint[register]
            if taint is not None or before is not None:
                taint = np.where(mask, *(0 if each is None else each for each in (taint, before)))
        if taint is not None:
            self.is_slow = True
        self.values[register], self.taint[register] = value, taint

    def active(self, var: Var) -> Lanes:
        return self.pick(self.values[self._registers[var]])

    def version(self, loop: Loop) -> int:
        memories = (self.values[self._registers[var]] for var in loop.buffers)
        return sum(memory.allocation.version for memory in memories)

    def groups(self, op: Op) -> Array:
        """For each lane, the block or warp that must reach the collective `op` with it."""
        return self.batch.block_of if op.name == "barrier" else self.batch.warp_of

    def incomplete(self, mask: Array, op: Op) -> Array:
        """The lanes of `mask` whose block or warp is not all in it."""
        groups = self.groups(op)
        has_absentee = np.zeros(groups[-1] + 1, bool)
        has_absentee[groups[~mask]] = True
        lanes: Array = mask & has_absentee[groups]
        return lanes

    def divergence(self, mask: Array, op: Op) -> AccyError:
        groups, lane = self.groups(op), int(np.argmax(mask))
        absent = int(np.argmax((groups == groups[lane]) & ~mask))
        group = "block" if op.name == "barrier" else f"warp of {WARP}"
        elsewhere = [
            f" It waits at the {other.name} at {other.source}."
            for held, other in self.gathering.values()
            if held[absent]
        ]
        detail = (
            f", but {self.batch.thread_name(absent)} does not. "
            f"Every thread of the {group} must reach it together.{''.join(elsewhere)}"
        )
        return self.who(op).fault("divergent_barrier", lane, f"reaches the {op.name}", detail)
