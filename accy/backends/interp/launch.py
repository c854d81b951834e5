"""A launch: its memories, and its blocks run batch by batch."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.backends.interp.control import timeout
from accy.backends.interp.exemptions import Doubts
from accy.backends.interp.machine import Context, Machine
from accy.backends.interp.marks import UNDECIDED
from accy.backends.interp.memory import Memory
from accy.backends.interp.routine import Routine
from accy.backends.interp.storage import Storage
from accy.backends.interp.threads import Batch, Grid
from accy.ir import BufferType, Dim3, Op, Var

# Few enough lanes for a value to stay in the processor's cache, yet enough to hide Python's cost.
_BATCH_LANES = 1 << 14
_BATCH_BYTES = 1 << 25
# Marks and shadow state, for each byte of shared memory.
_SHADOW_FACTOR = 8
# How many times waiting batches take turns before the next is let in, if they are not stuck.
_TURNS = 4


@dataclass(frozen=True)
class Launch:
    """`arguments` has storage for each buffer, and `globals` for each module global by name."""

    routine: Routine
    grid: Dim3
    block: Dim3
    arguments: Sequence[Storage | np.generic]
    globals: Mapping[str, Storage]
    shared_bytes: int = 0


def run(launch: Launch, tracks_exemptions: bool = False) -> None:
    """Run to the end, or raise the first fault. Either way, what the kernel printed comes out."""
    attempt = _Attempt(launch, tracks_exemptions)
    try:
        with np.errstate(all="ignore"):
            if attempt.doubts:
                _settle(attempt)
            else:
                attempt.run()
    finally:
        sys.stdout.write("".join(attempt.context.printed))


def _settle(attempt: _Attempt) -> None:
    """Run until the doubts are known from the start: an atomic cannot tell who comes after it."""
    doubts, launch = attempt.doubts, attempt.launch
    assert doubts
    written = [attempt.storages[var] for var in attempt.written & attempt.storages.keys()]
    saved = copy.deepcopy(written) if launch.routine.updates else []
    while True:
        known = doubts.count
        attempt.run()
        if not launch.routine.updates or doubts.count == known:
            break
        attempt.context.printed.clear()
        for storage, original in zip(written, saved, strict=True):
            storage.copy_from(original, 0, 0, storage.nbytes)
    for var in doubts.undecided & attempt.storages.keys():
        storage = attempt.storages[var]
        storage.all_marks()[: storage.nbytes] = UNDECIDED


class _Attempt:
    def __init__(self, launch: Launch, tracks_exemptions: bool) -> None:
        routine = launch.routine
        self.launch = launch
        self.routine = routine
        params = routine.kernel.body.params
        self.given: dict[Var, Any] = dict(zip(params, launch.arguments, strict=True))
        self.names = dict(zip(params, routine.kernel.param_names, strict=True))
        for op in routine.listing.fixed:
            if op.name == "global":
                self.given[op.result] = launch.globals[op.attrs["name"]]
                self.names[op.result] = op.attrs["name"]
        self.storages = {var: x for var, x in self.given.items() if isinstance(x, Storage)}
        self.owners = self._owners()
        self.written = {self.owners[var] for var in routine.written}
        self.doubts = Doubts(self.owners, routine.updates) if tracks_exemptions else None
        self.context = Context(routine.target, self.doubts)

    def _owners(self) -> dict[Var, Var]:
        """For each buffer, the first that has the same bytes."""
        places: dict[Var, object] = dict(self.storages)
        for op in self.routine.listing.fixed:
            if isinstance(op.result.type, BufferType) and op.result not in places:
                places[op.result] = op.name if op.name == "dynamic_shared" else op
        first: dict[object, Var] = {}
        return {var: first.setdefault(place, var) for var, place in places.items()}

    def run(self) -> None:
        grid = Grid(self.routine.kernel.name, self.launch.grid, self.launch.block)
        values = self._launch_values()
        size = self._batch_size(grid)
        starts = iter(range(0, grid.block_count, size))
        alive: list[Machine] = []
        turn = 0
        while True:
            turn += 1
            is_stuck = all(each.is_stuck(rest) for each in alive for rest in each.resting)
            start = next(starts, None) if is_stuck or turn % _TURNS == 0 else None
            if start is not None:
                batch = Batch(grid, start, min(size, grid.block_count - start))
                alive.append(self._machine(batch, values))
            elif not alive:
                return
            elif is_stuck:
                rest = alive[0].resting[0]
                reason = "its state repeats, and no other thread will change what it reads"
                raise timeout(alive[0], rest.mask, rest.op, reason)
            for machine in alive:
                machine.run()
                self._learn(machine)
            alive = [machine for machine in alive if machine.resting]

    def _batch_size(self, grid: Grid) -> int:
        sizes = {"shared": self.launch.shared_bytes, "scratch": 0}
        for op in self.routine.listing.fixed:
            if op.name in sizes:
                sizes[op.name] += _nbytes(op)
        thread = self.routine.register_bytes + 2 * sizes["scratch"] + 1
        block = grid.block_threads * thread + _SHADOW_FACTOR * sizes["shared"]
        return max(min(_BATCH_LANES // grid.block_threads, _BATCH_BYTES // block), 1)

    def _launch_values(self) -> list[Any]:
        """The registers as every batch starts with them."""
        registers = self.routine.listing.registers
        values: list[Any] = [None] * (max(registers.values(), default=0) + 1)
        for var, value in self.given.items():
            if var in self.storages and self.owners[var] is var:
                is_constant = var not in self.written
                value = Memory.of(self.names[var], value, var.format.dtype, read_only=is_constant)
            elif var in self.storages:
                value = values[registers[self.owners[var]]].renamed(self.names[var])
            values[registers[var]] = value
        for op in self.routine.listing.fixed:
            if op.name == "constant":
                constant = op.attrs["value"]
                array = np.frombuffer(constant.data, constant.type.format.dtype)
                values[registers[op.result]] = array[0] if constant.is_uniform else array[:, None]
        return values

    def _machine(self, batch: Batch, launch_values: list[Any]) -> Machine:
        registers, values = self.routine.listing.registers, launch_values.copy()
        dynamic = Memory.shared("", self.launch.shared_bytes, batch).allocation
        ids: dict[object, Any] = {}
        for op in self.routine.listing.fixed:
            attrs, dtype, register = op.attrs, op.result.format.dtype, registers[op.result]
            if op.name in ("shared", "scratch"):
                make = Memory.shared if op.name == "shared" else Memory.private
                values[register] = make(attrs["name"], _nbytes(op), batch, dtype)
            elif op.name == "dynamic_shared":
                values[register] = Memory(attrs["name"], dynamic, dtype, attrs["offset"])
            elif "axis" in attrs:
                if (op.name, attrs) not in ids:
                    ids[op.name, attrs] = _id(op.name, "xyz".index(attrs["axis"]), batch)
                values[register] = ids[op.name, attrs]
            if "align" in attrs:
                values[register].allocation.alignment = attrs["align"]
        for var in self.owners:
            allocation = values[registers[var]].allocation
            allocation.is_watched |= var in self.routine.watched
            allocation.weighs_atomics = self.doubts is not None
        return Machine(batch, self.routine.blocks, registers, values, self.context)

    def _learn(self, machine: Machine) -> None:
        if not self.doubts:
            return
        for var in self.written:
            shadow = machine.values[self.routine.listing.registers[var]].allocation.shadow
            if shadow and shadow.is_contended:
                self.doubts.contended.add(var)
            if shadow and shadow.is_handed_over:
                self.doubts.undecided.add(var)


def _nbytes(op: Op) -> int:
    return int(op.attrs["size"]) * op.result.format.nbytes


def _id(name: str, axis: int, batch: Batch) -> Any:
    if name in ("thread_id", "block_id"):
        return getattr(batch, name)(axis)
    return np.uint32((batch.grid.block if name == "block_size" else batch.grid.blocks)[axis])
