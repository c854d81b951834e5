"""Running the steps of a plan."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from accy.passes.plan import Branch, Copy, Launch, Loop, Slot, Step, slots_of
from accy.runtime.device import Device
from accy.runtime.handles import Buffer, Module


class Stepper(ABC):
    """Follows a plan's loops and branches."""

    def steps(self, steps: Sequence[Step], trip: int = 0) -> None:
        for step in steps:
            match step:
                case Launch():
                    self.launch(step)
                case Copy():
                    self.copy(step, trip)
                case Loop(body, trips, reverse, flag=None):
                    for each in reversed(range(trips)) if reverse else range(trips):
                        self.steps(body, each)
                case Loop(body, test=test, flag=Slot() as flag):
                    self.steps(test)
                    while self.is_set(flag):
                        self.steps(body + test)
                case Branch(flag, if_true, if_false):
                    self.steps(if_true if self.is_set(flag) else if_false)

    @abstractmethod
    def launch(self, launch: Launch) -> None: ...

    @abstractmethod
    def copy(self, copy: Copy, trip: int) -> None: ...

    @abstractmethod
    def is_set(self, flag: Slot) -> bool: ...


def spans(copy: Copy, trip: int) -> tuple[int, int, int]:
    """How many elements a copy moves on this trip, to where, and from where."""
    if copy.stacked is copy.to:
        return copy.source.count, trip * copy.source.count, 0
    return copy.to.count, 0, trip * copy.to.count if copy.stacked is copy.source else 0


@dataclass(frozen=True)
class Run(Stepper):
    """A plan's kernels and buffers on one device. Each launch runs inside `watch(launch)`."""

    device: Device
    modules: Mapping[Launch, Module]
    buffers: Mapping[Slot, Buffer]
    watch: Callable[[Launch], AbstractContextManager[None]] = lambda launch: nullcontext()

    def launch(self, launch: Launch) -> None:
        device, buffers, module = self.device, self.buffers, self.modules[launch]
        with self.watch(launch):
            for slot in launch.workspace:
                device.clear(buffers[slot])
            if launch.updates:
                device.copy(buffers[launch.writes[0]], buffers[launch.reads[0]])
            args = [*(buffers[slot] for slot in slots_of(launch)), *launch.scalars]
            device.launch(module, grid=launch.grid, block=launch.block, args=args)

    def copy(self, copy: Copy, trip: int) -> None:
        count, at, start = spans(copy, trip)
        to, source = self.buffers[copy.to], self.buffers[copy.source]
        self.device.copy(to, source, count, at=at, start=start)

    def is_set(self, flag: Slot) -> bool:
        return bool(self.device.download(self.buffers[flag])[0])
