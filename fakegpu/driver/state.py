"""What a driver keeps: its contexts, the things in them, and each thread's stack."""

from __future__ import annotations

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from accy.sanitizer import SanitizerError
from fakegpu.driver.calls import Refused, demand, explain
from fakegpu.driver.heap import Heap
from fakegpu.driver.host_watch import HostWatch
from fakegpu.driver.machine import Machine
from fakegpu.emulator import EmulatedDevice, ordering
from fakegpu.emulator.ordering import Clock, Timeline, Work
from fakegpu.session.launches import report_race

# No handle is used twice, so a stale one is always noticed.
_HANDLES = itertools.count(0x1000, 0x10)


@dataclass(eq=False)
class CudaContext:
    """`fault` is the error of a kernel that failed, which every later call returns."""

    gpu: int
    flags: int = 0
    handle: int = field(default_factory=_HANDLES.__next__)
    is_alive: bool = True
    retained: int = 0
    limits: dict[int, int] = field(default_factory=dict)
    fault: str | None = None
    is_hung: bool = False
    # Whether the runtime has retained it, and the module of each fatbin that that has loaded.
    is_runtimes: bool = False
    fatbins: dict[int, int] = field(default_factory=dict)
    default_stream: Stream = field(init=False)

    def __post_init__(self) -> None:
        name = "the default stream" + (f" of GPU {self.gpu}" if self.gpu else "")
        self.default_stream = Stream(self, 0, ordering.Stream(name, owner=self))


@dataclass(eq=False)
class Resource:
    """Something that has a handle, and goes with its context."""

    context: CudaContext


@dataclass(eq=False)
class Stream(Resource):
    """`order` is what the timeline knows of it."""

    flags: int
    order: ordering.Stream


@dataclass
class Thread:
    """What the driver and the runtime keep for one of the host's threads."""

    stack: list[CudaContext] = field(default_factory=list)
    streams: dict[CudaContext, Stream] = field(default_factory=dict)
    # Whether, in the call that it is making, stream 0 is its own and not the legacy stream.
    is_per_thread: bool = False
    last_error: int = 0
    capture_mode: int = 0
    configurations: list[tuple[int, ...]] = field(default_factory=list)


_Resource = TypeVar("_Resource", bound=Resource)


class Driver:
    """Work is done as it is queued, which is one of the orders that streams allow.

    The `timeline` and the `watch` find the races that another order would show.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.emulator = EmulatedDevice(machine.target)
        self.heap = Heap(machine.memory)
        self.primaries = [CudaContext(gpu, is_alive=False) for gpu in range(machine.gpus)]
        self.contexts = {context.handle: context for context in self.primaries}
        self.resources: dict[int, Resource] = {}
        # A finalizer may call the driver in the middle of another call.
        self.lock = threading.RLock()
        self.process: int | None = None
        self.timeline = Timeline()
        self.watch = HostWatch(self.heap, self.timeline, self._report, self.lock)
        self._stream_numbers = itertools.count(1)
        # A thread that Python did not start would lose a `threading.local` after each call.
        self._threads = defaultdict[int, Thread](Thread)

    @property
    def is_initialized(self) -> bool:
        """Not so in the child of a fork, as with the real one."""
        return self.process == os.getpid()

    @property
    def thread(self) -> Thread:
        return self._threads[threading.get_native_id()]

    @property
    def stack(self) -> list[CudaContext]:
        return self.thread.stack

    def gpu(self, ordinal: int) -> int:
        demand(0 <= ordinal < self.machine.gpus, "INVALID_DEVICE")
        return ordinal

    def context(self, handle: int = 0) -> CudaContext:
        """That of the handle, or else the calling thread's."""
        demand(handle in self.contexts if handle else self.stack, "INVALID_CONTEXT")
        context = self.contexts[handle] if handle else self.stack[-1]
        demand(context.is_alive, "CONTEXT_IS_DESTROYED")
        return context

    def current(self) -> CudaContext:
        """The calling thread's context, fit for work."""
        return _sound(self.context())

    def wait(self, context: CudaContext) -> None:
        """Until all of its work is done. Other threads go on meanwhile."""
        if _sound(context).is_hung:
            with self.unlocked():
                threading.Event().wait()

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    def new_stream(self, context: CudaContext, flags: int, name: str = "") -> Stream:
        """`flags` are 1 if it does not block. Reports number streams in the order of creation."""
        legacy = None if flags else context.default_stream.order
        name = name or f"stream {next(self._stream_numbers)}"
        return Stream(context, flags, ordering.Stream(name, legacy, context))

    def stream_on(self, gpu: int, handle: int) -> Stream:
        """For a caller that has a GPU and no context."""
        return self.find(Stream, handle) if handle else self.primaries[gpu].default_stream

    def submit(self, stream: Stream, work: Work, *, is_dependent: bool = False) -> None:
        """Note work that has just run, and report its races with other work."""
        for race in self.timeline.submit(stream.order, work, is_dependent=is_dependent):
            self._report(race, stream.context)
        self.watch.add(work)

    def synchronize(self, clock: Clock) -> None:
        if self.timeline.synchronize(clock):
            self.watch.refresh()

    def finish(self, stream: Stream) -> None:
        """The host waits for all that `stream` has queued."""
        self.wait(stream.context)
        self.synchronize(self.timeline.record(stream.order))

    def finish_all(self, context: CudaContext) -> None:
        self.wait(context)
        self.synchronize(self.timeline.latest(context))

    def _report(self, race: SanitizerError, context: CudaContext | None = None) -> None:
        """With no journal to take it, a race fails the context as a kernel's own does."""
        if not report_race(race):
            explain(f"race: {race}")
            for each in [context] if context else self.stack[-1:]:
                each.fault = "LAUNCH_FAILED"

    def keep(self, resource: Resource) -> int:
        handle = next(_HANDLES)
        self.resources[handle] = resource
        return handle

    def find(self, kind: type[_Resource], handle: int) -> _Resource:
        resource = self.resources.get(handle)
        if not isinstance(resource, kind):
            raise Refused("INVALID_HANDLE")
        _sound(resource.context)
        return resource

    def destroy(self, context: CudaContext) -> None:
        for handle, resource in list(self.resources.items()):
            if resource.context is context:
                del self.resources[handle]
        self.synchronize(self.timeline.latest(context))
        self.heap.free_all(context)
        self.watch.refresh()
        context.fatbins.clear()
        context.is_alive, context.fault, context.is_hung = False, None, False


def _sound(context: CudaContext) -> CudaContext:
    if context.fault:
        raise Refused(context.fault)
    return context
