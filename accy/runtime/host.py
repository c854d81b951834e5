"""Running a plan on `cpu` straight on NumPy arrays, with each launch checked only once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from accy.ir import Array, Op, Shape
from accy.passes.plan import Copy, Launch, Plan, Slot, slots_of
from accy.runtime.cpu import Chain, CpuDevice, Launcher
from accy.runtime.handles import Buffer, Module
from accy.runtime.host_memory import aligned_empty
from accy.runtime.steps import Stepper, spans

# Waking another thread takes about as long as this many ops on one element each.
_WORK_WORTH_SHARING = 2**16
_PRODUCTS_PER_OP = 8
# Finding an aligned address takes longer than a few split cache lines do.
_BYTES_WORTH_ALIGNING = 2**15


class HostPlan:
    """A plan bound to the `cpu` device. Any number of threads may call its methods."""

    def __init__(self, plan: Plan, device: CpuDevice, modules: Mapping[Launch, Module]) -> None:
        slots = plan.buffers
        self.device = device
        self._steps = plan.steps
        self._inner = slots[len(plan.inputs) + len(plan.outputs) :]
        self._constants = {slot: _filled(slot) for slot in self._inner if slot.contents}
        self._places = {slot: place for place, slot in enumerate(slots)}
        self._launches = {
            launch: (_bind(device, launch, module), [self._places[s] for s in slots_of(launch)])
            for launch, module in modules.items()
        }
        self._chain = self._chained()
        pairs = zip(plan.outputs, plan.program.outputs, strict=True)
        self._makers = [_maker(slot, port.shape) for slot, port in pairs]
        self._idle: list[_Run] = []

    def _chained(self) -> tuple[Chain, list[int]] | None:
        """Join a plan of small launches into one native call, if it has no other steps."""
        launchers, places = [], []
        for step in self._steps:
            if not isinstance(step, Launch) or step.workspace or step.updates:
                return None
            launcher, own = self._launches[step]
            if not launcher.can_be_chained:
                return None
            launchers.append(launcher)
            places += own
        return (Chain(launchers, len(places)), places) if launchers else None

    def outputs(self) -> list[Array]:
        return [make() for make in self._makers]

    def stepper(self, ports: Sequence[Array]) -> _Run:
        """The plan on these inputs and outputs, with temporaries of its own."""
        inner = [
            self._constants[s] if s.contents else aligned_empty(s.format, s.count)
            for s in self._inner
        ]
        return _Run(self._places, self._launches, [*ports, *inner])

    def run(self, ports: Sequence[Array]) -> None:
        """`ports` are the inputs and then the outputs: C-contiguous, aligned and the right size."""
        try:
            run = self._idle.pop()
        except IndexError:
            run = self.stepper(())
        run.arrays[:0] = ports
        try:
            if self._chain:
                chain, places = self._chain
                chain(*map(run.arrays.__getitem__, places))
            else:
                run.steps(self._steps)
        finally:
            del run.arrays[: len(ports)]
            self._idle.append(run)


@dataclass
class _Run(Stepper):
    """One call's arrays, in the order of the plan's buffers."""

    places: Mapping[Slot, int]
    launches: Mapping[Launch, tuple[Launcher, list[int]]]
    arrays: list[Array]

    def flat(self, slot: Slot) -> Array:
        return self.arrays[self.places[slot]].reshape(-1)

    def launch(self, launch: Launch) -> None:
        for slot in launch.workspace:
            self.flat(slot).fill(0)
        if launch.updates:
            self.flat(launch.writes[0])[...] = self.flat(launch.reads[0])
        launcher, places = self.launches[launch]
        launcher(*map(self.arrays.__getitem__, places))

    def copy(self, copy: Copy, trip: int) -> None:
        count, at, start = spans(copy, trip)
        self.flat(copy.to)[at : at + count] = self.flat(copy.source)[start : start + count]

    def is_set(self, flag: Slot) -> bool:
        return bool(self.flat(flag)[0])


def _filled(slot: Slot) -> Array:
    assert slot.contents
    array = aligned_empty(slot.format, slot.count)
    array[...] = slot.contents.array.reshape(-1)
    return array


def _maker(slot: Slot, shape: Shape) -> Callable[[], Array]:
    if slot.count * slot.format.nbytes < _BYTES_WORTH_ALIGNING:
        return partial(np.empty, shape, slot.format.dtype)
    return lambda: aligned_empty(slot.format, slot.count).reshape(shape)


def _bind(device: CpuDevice, launch: Launch, module: Module) -> Launcher:
    stand_ins = (Buffer(device, slot.format, slot.count, None) for slot in slots_of(launch))
    dispatch = device.prepare(module, launch.grid, launch.block, [*stand_ins, *launch.scalars])
    is_small = sum(map(_work, launch.graph.body.ops)) < _WORK_WORTH_SHARING
    return Launcher(dispatch, 1 if is_small else device.threads)


def _work(op: Op) -> float:
    """Estimate the time of `op`, in units of one op on one element."""
    if op.name == "custom_call":
        return math.inf
    elements = max(var.size for var in (*op.results, *op.operands[:1]))
    if op.name == "dot":
        return op.result.size * op.operands[0].shape[-1] / _PRODUCTS_PER_OP
    if op.name == "iterate":
        return float(elements * op.attrs["max_steps"] * len(op.regions[0].ops))
    return elements
