"""A launch as plain data, and how to time it. The baseline's emulator runs this file too."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import accy
from accy.ir import Array


@dataclass(frozen=True)
class Workload:
    """The first of `args` is the output. No element may be further than `bound` from `expected`."""

    text: str = field(repr=False)
    entry: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    args: tuple[Any, ...] = field(repr=False)
    expected: Array = field(repr=False)
    bound: Array | float = field(default=0.0, repr=False)
    # The constexpr values of a Triton kernel; None for CUDA C.
    constants: dict[str, int] | None = None

    def check(self, out: Array) -> None:
        is_close = abs(out.reshape(self.expected.shape) - self.expected) <= self.bound
        if not is_close.all():
            wrong = f"{np.count_nonzero(~is_close):,} of {is_close.size:,}"
            raise AssertionError(f"{self.entry} gave {wrong} wrong elements")


class Emulation:
    """A workload whose inputs are on `emu`, and whose PTX is loaded."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.device = workload, accy.device("emu")
        self.inputs = [self._upload(x) if x.ndim else x for x in workload.args[1:]]
        start = time.perf_counter()
        self.module = self.device.load(workload.text, entry=workload.entry)
        self.load_seconds = time.perf_counter() - start

    def _upload(self, array: Array) -> Any:
        buffer = self.device.alloc(array.dtype, array.size)
        self.device.upload(buffer, array)
        return buffer

    def launch(self) -> float:
        """The seconds of one launch into a new, uninitialised buffer."""
        work, device = self.workload, self.device
        self.out = device.alloc(work.args[0].dtype, work.args[0].size)
        args, shared = [self.out, *self.inputs], work.shared_bytes
        start = time.perf_counter()
        device.launch(self.module, grid=work.grid, block=work.block, args=args, shared_bytes=shared)
        device.synchronize()
        return time.perf_counter() - start

    def check(self) -> None:
        """Check the last launch's output, and free it."""
        self.workload.check(self.device.download(self.out))
        self.device.free(self.out)

    def checked_launch(self) -> float:
        seconds = self.launch()
        self.check()
        return seconds


def run(workload: Workload) -> float:
    """Load, launch and check. Gives the seconds of the launch."""
    return Emulation(workload).checked_launch()
