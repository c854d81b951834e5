"""Running the steps of a plan on a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from accy.passes.plan import Branch, Copy, Launch, Loop, Slot, Step, slots_of
from accy.runtime.device import Buffer, Device, Module


@dataclass(frozen=True)
class Run:
    """A plan's kernels and buffers on one device. Each launch runs inside `watch(launch)`."""

    device: Device
    modules: Mapping[Launch, Module]
    buffers: Mapping[Slot, Buffer]
    watch: Callable[[Launch], AbstractContextManager[None]] = lambda launch: nullcontext()

    def steps(self, steps: Sequence[Step], trip: int = 0) -> None:
        for step in steps:
            match step:
                case Launch():
                    with self.watch(step):
                        self.launch(step)
                case Copy():
                    self._copy(step, trip)
                case Loop(body, trips, reverse, flag=None):
                    for each in reversed(range(trips)) if reverse else range(trips):
                        self.steps(body, each)
                case Loop(body, test=test, flag=Slot() as flag):
                    self.steps(test)
                    while self._is_set(flag):
                        self.steps(body + test)
                case Branch(flag, if_true, if_false):
                    self.steps(if_true if self._is_set(flag) else if_false)

    def launch(self, launch: Launch) -> None:
        device, buffers = self.device, self.buffers
        for slot in launch.workspace:
            device.upload(buffers[slot], np.zeros(slot.count, slot.format.dtype))
        if launch.updates:
            device.copy(buffers[launch.writes[0]], buffers[launch.reads[0]])
        args = [*(buffers[slot] for slot in slots_of(launch)), *launch.scalars]
        device.launch(self.modules[launch], grid=launch.grid, block=launch.block, args=args)

    def _copy(self, copy: Copy, trip: int) -> None:
        count = copy.source.count if copy.stacked is copy.to else copy.to.count
        at, start = (trip * count * (slot is copy.stacked) for slot in (copy.to, copy.source))
        self.device.copy(
            self.buffers[copy.to], self.buffers[copy.source], count, at=at, start=start
        )

    def _is_set(self, flag: Slot) -> bool:
        return bool(self.device.download(self.buffers[flag])[0])
