"""A launch: its memories, and its blocks run batch by batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.backends.interp.machine import Machine
from accy.backends.interp.nondeterminism import Nondeterminism
from accy.backends.interp.routine import Routine
from accy.ir import BufferType, Dim3, Op, Var
from accy.sanitizer import UNDECIDED, Batch, Checker, Findings, Grid, Memory, Storage, schedule

# Few enough lanes for a value to stay in the processor's cache, yet enough to hide Python's cost.
_BATCH_LANES = 1 << 14
_BATCH_BYTES = 1 << 25
# Taint and shadow state, for each byte of shared memory.
_SHADOW_FACTOR = 8


@dataclass(frozen=True)
class Launch:
    """`arguments` has storage for each buffer, and `globals` for each module global by name."""

    routine: Routine
    grid: Dim3
    block: Dim3
    arguments: Sequence[Storage | np.generic]
    globals: Mapping[str, Storage]
    shared_bytes: int = 0


def run(launch: Launch, tracks_exemptions: bool = False, found: Findings | None = None) -> None:
    """Run to the end, or raise the first fault that `found` does not collect.

    In both cases, what the kernel printed is written out.
    """
    checker = Checker(found)

    def once() -> None:
        attempt = _Attempt(launch, tracks_exemptions, checker)
        if attempt.nondeterminism:
            _run_to_fixed_point(attempt)
        else:
            attempt.run()

    checker.run(once)


def _run_to_fixed_point(attempt: _Attempt) -> None:
    """Rerun until no new buffer is undecided, since an atomic cannot see later accesses."""
    nondeterminism, launch = attempt.nondeterminism, attempt.launch
    assert nondeterminism
    written = [attempt.storages[var] for var in attempt.written & attempt.storages.keys()]
    saved = [each.copy() for each in written] if launch.routine.updates else []
    while True:
        known = nondeterminism.count
        attempt.run()
        if not launch.routine.updates or nondeterminism.count == known:
            break
        attempt.checker.printed.clear()
        for storage, original in zip(written, saved, strict=True):
            storage.copy_from(original, 0, 0, storage.nbytes)
    for var in nondeterminism.undecided & attempt.storages.keys():
        storage = attempt.storages[var]
        storage.all_taint()[: storage.nbytes] = UNDECIDED


class _Attempt:
    def __init__(self, launch: Launch, tracks_exemptions: bool, checker: Checker) -> None:
        routine = launch.routine
        self.checker = checker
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
        tracked = Nondeterminism(self.owners, routine.updates)
        self.nondeterminism = tracked if tracks_exemptions else None

    def _owners(self) -> dict[Var, Var]:
        """For each buffer, the first that has the same bytes."""
        places: dict[Var, object] = dict(self.storages)
        for op in self.routine.listing.fixed:
            if isinstance(op.result.type, BufferType) and op.result not in places:
                places[op.result] = op.name if op.name == "dynamic_shared" else op
        first: dict[object, Var] = {}
        return {var: first.setdefault(place, var) for var, place in places.items()}

    def run(self) -> None:
        grid = Grid(self.routine.kernel.name, self.launch.grid, self.launch.block, self.checker)
        values = self._launch_values()
        batches = grid.batches(self._batch_size(grid))
        for machine in schedule(self._machine(batch, values) for batch in batches):
            machine.run()
            self._note_ordering(machine)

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
            allocation.tracks_contention = self.nondeterminism is not None
        blocks, target = self.routine.blocks, self.routine.target
        return Machine(batch, blocks, registers, values, target, self.nondeterminism)

    def _note_ordering(self, machine: Machine) -> None:
        if not self.nondeterminism:
            return
        for var in self.written:
            shadow = machine.values[self.routine.listing.registers[var]].allocation.shadow
            if shadow and shadow.is_contended:
                self.nondeterminism.contended.add(var)
            if shadow and shadow.needs_fences:
                self.nondeterminism.undecided.add(var)


def _nbytes(op: Op) -> int:
    return int(op.attrs["size"]) * op.result.format.nbytes


def _id(name: str, axis: int, batch: Batch) -> Any:
    if name in ("thread_id", "block_id"):
        return getattr(batch, name)(axis)
    return np.uint32((batch.grid.block if name == "block_size" else batch.grid.blocks)[axis])
