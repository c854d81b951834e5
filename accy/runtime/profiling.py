"""The time that each kernel of a plan takes, with the ops and source lines that it holds."""

from __future__ import annotations

import numbers
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from accy import kernel as k
from accy.errors import Source
from accy.ir import AccyError, Op, f32, i32
from accy.passes.plan import Copy, Launch, Plan, Slot
from accy.runtime.cuda import CudaDevice
from accy.runtime.device import Device
from accy.runtime.steps import Stepper
from accy.schedules.indexing.access import VIEWS
from accy.tracing.elementwise import fma

Timer: TypeAlias = Callable[[Callable[[], object]], float]

_MOST_REPEATS, _ENOUGH_SECONDS = 25, 1
# About half a millisecond, in which Python queues a launch and the events around it.
_DELAY_TRIPS = 2**18
# A kernel's shape is that of the first of these that it holds.
_MAIN_OPS = ("dot", "reduce", "cumsum", "scatter")
_SHOWN_OPS, _SHOWN_LINES = 6, 4


@dataclass(frozen=True)
class KernelTime:
    """A kernel's part of one call: it was launched `calls` times, which took `seconds` in all."""

    launch: Launch = field(repr=False)
    calls: int
    seconds: float
    share: float

    @property
    def ops(self) -> dict[str, int]:
        """How many of each op it holds, without views and constants unless it has no others."""
        return dict(Counter(op.name for op in _working_ops(self.launch)))

    @property
    def lines(self) -> list[Source]:
        """The lines that those ops were traced from."""
        return sorted({op.source for op in _working_ops(self.launch) if op.source})


@dataclass(frozen=True)
class Profile:
    """The times of one call. `kernels` are in the order of the executable's."""

    title: str
    kernels: list[KernelTime]
    copy_seconds: float

    @property
    def seconds(self) -> float:
        return self.copy_seconds + sum(each.seconds for each in self.kernels)

    def table(self, top: int | None = None) -> str:
        """The kernels from the slowest down. Those after the `top` ones share a row."""
        if top is not None:
            _require_positive("top", top)
        ranked = sorted(enumerate(self.kernels), key=lambda pair: -pair[1].seconds)
        shown = ranked[:top]
        rows = [["share", "ms", "calls", "kernel", "schedule", "shape", "ops", "lines"]]
        rows += [[*self._time(each.seconds), *_describe(at, each)] for at, each in shown]
        if rest := [each.seconds for _, each in ranked[len(shown) :]]:
            rows.append([*self._time(sum(rest)), "", "", f"{len(rest)} more", "", "", ""])
        if self.copy_seconds:
            rows.append([*self._time(self.copy_seconds), "", "", "copies", "", "", ""])
        count = f"{len(ranked)} kernel{'s' * (len(ranked) != 1)}"
        return "\n".join([f"{self.title}: {1e3 * self.seconds:.3f} ms in {count}", *_aligned(rows)])

    def __str__(self) -> str:
        return self.table()

    def _time(self, seconds: float) -> list[str]:
        return [f"{_share(seconds, self.seconds):.1%}", f"{1e3 * seconds:.3f}"]


def _share(seconds: float, total: float) -> float:
    return seconds / total if total else 0.0


def _working_ops(launch: Launch) -> list[Op]:
    ops = list(launch.graph.body.walk())
    return [op for op in ops if op.name not in VIEWS and op.name != "constant"] or ops


def _describe(position: int, kernel: KernelTime) -> list[str]:
    launch = kernel.launch
    ranked = sorted(kernel.ops.items(), key=lambda pair: pair[0] not in _MAIN_OPS)
    ops = [name if count == 1 else f"{count} {name}" for name, count in ranked]
    lines = list(map(str, kernel.lines))
    texts = _few(ops, _SHOWN_OPS), _few(lines, _SHOWN_LINES)
    return [str(kernel.calls), str(position), launch.schedule, _shape(launch), *texts]


def _shape(launch: Launch) -> str:
    """The operands of a matmul, the operand of a reduction, or else the first result."""
    body = launch.graph.body
    main = next((op for name in _MAIN_OPS for op in body.ops if op.name == name), None)
    vars = main.operands[: 1 + (main.name == "dot")] if main else body.yields[:1]
    return " @ ".join("x".join(map(str, var.shape)) or "scalar" for var in vars)


def _few(words: Sequence[str], most: int) -> str:
    return ", ".join([*words[:most], *["..."] * (len(words) > most)])


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        figures, words = map(str.rjust, row[:4], widths), map(str.ljust, row[4:], widths[4:])
        yield "  ".join([*figures, *words]).rstrip()


def _require_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise AccyError("bad_operand", f"{name} must be a positive int, not {value!r}")


@dataclass
class _Timed(Stepper):
    """Times each launch and copy of another stepper. The copies' key is None."""

    inner: Stepper
    timer: Timer
    times: dict[Launch | None, list[float]]

    def launch(self, launch: Launch) -> None:
        self.times[launch].append(self.timer(partial(self.inner.launch, launch)))

    def copy(self, copy: Copy, trip: int) -> None:
        self.times[None].append(self.timer(partial(self.inner.copy, copy, trip)))

    def is_set(self, flag: Slot) -> bool:
        return self.inner.is_set(flag)


def measure(plan: Plan, device: Device, stepper: Stepper, repeats: int | None) -> Profile:
    """Each kernel's median over runs of the whole plan, so that the caches are as in a call."""
    if repeats is not None:
        _require_positive("repeats", repeats)
    runs: list[dict[Launch | None, list[float]]] = []
    with timer_for(device) as timer:
        for _ in range(repeats) if repeats else _while_time_is_left():
            runs.append(defaultdict(list))
            _Timed(stepper, timer, runs[-1]).steps(plan.steps)
            device.synchronize()
    keys = [*plan.launches, None]
    # The first run also maps the buffers' pages, and starts the threads.
    seconds = {key: statistics.median(sum(run[key]) for run in runs[1:] or runs) for key in keys}
    total = sum(seconds.values())
    kernels = [
        KernelTime(each, len(runs[-1][each]), seconds[each], _share(seconds[each], total))
        for each in plan.launches
    ]
    return Profile(f"{plan.program.name} on {device.name}", kernels, seconds[None])


def _while_time_is_left() -> Iterable[int]:
    end = time.perf_counter() + _ENOUGH_SECONDS
    for count in range(_MOST_REPEATS):
        if count < 2 or time.perf_counter() < end:
            yield count


@contextmanager
def timer_for(device: Device, delay_trips: int = _DELAY_TRIPS) -> Iterator[Timer]:
    """A function that gives the seconds of the launches that its argument makes.

    Python takes longer to launch most kernels than a GPU does to run them, so there they queue
    behind a kernel that only waits. The other devices have finished when a launch returns.
    """
    if not isinstance(device, CudaDevice):
        yield _wall_seconds
        return

    @k.define(k.buffer(f32, 1), k.scalar(i32), grid=1, block=1)
    def delay(cell: k.Buffer, trips: k.Value) -> None:
        cell[0] = k.for_loop(0, trips, 1, k.constant(f32, 2), lambda _, x: fma(x, x, -1))

    def gpu_seconds(work: Callable[[], object]) -> float:
        device.launch(module, args=[cell, delay_trips if device.gpu.is_real else 1])
        return device.time(work)

    module, cell = device.load(delay), device.alloc(f32, 1)
    try:
        yield gpu_seconds
    finally:
        device.free(cell)


def _wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
