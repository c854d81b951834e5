"""What a driver keeps: its contexts, the things in them, and each thread's stack."""

from __future__ import annotations

import itertools
import os
import threading
from dataclasses import dataclass, field
from typing import TypeVar

from fakegpu.driver.calls import Refused, demand
from fakegpu.driver.heap import Heap
from fakegpu.driver.machine import Machine
from fakegpu.emulator import EmulatedDevice

# No handle is used twice, so a stale one is always noticed.
_HANDLES = itertools.count(0x1000, 0x10)


@dataclass(eq=False)
class Context:
    """`fault` is the error of a kernel that failed, which every later call returns."""

    gpu: int
    flags: int = 0
    handle: int = field(default_factory=_HANDLES.__next__)
    is_alive: bool = True
    retained: int = 0
    limits: dict[int, int] = field(default_factory=dict)
    fault: str | None = None
    is_hung: bool = False


@dataclass(eq=False)
class Resource:
    """Something that has a handle, and goes with its context."""

    context: Context


_Resource = TypeVar("_Resource", bound=Resource)


class Driver:
    """Work is done as it is queued, which is one of the orders that streams allow."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.emulator = EmulatedDevice(machine.target)
        self.heap = Heap(machine.memory)
        self.primaries = [Context(gpu, is_alive=False) for gpu in range(machine.gpus)]
        self.contexts = {context.handle: context for context in self.primaries}
        self.resources: dict[int, Resource] = {}
        # A finalizer may call the driver in the middle of another call.
        self.lock = threading.RLock()
        self.process: int | None = None
        self._local = threading.local()

    @property
    def is_initialized(self) -> bool:
        """Not so in the child of a fork, as with the real one."""
        return self.process == os.getpid()

    @property
    def stack(self) -> list[Context]:
        stack: list[Context] = vars(self._local).setdefault("stack", [])
        return stack

    def gpu(self, ordinal: int) -> int:
        demand(0 <= ordinal < self.machine.gpus, "INVALID_DEVICE")
        return ordinal

    def context(self, handle: int = 0) -> Context:
        """That of the handle, or else the calling thread's."""
        demand(handle in self.contexts if handle else self.stack, "INVALID_CONTEXT")
        context = self.contexts[handle] if handle else self.stack[-1]
        demand(context.is_alive, "CONTEXT_IS_DESTROYED")
        return context

    def current(self) -> Context:
        """The calling thread's context, fit for work."""
        return _sound(self.context())

    def wait(self, context: Context) -> None:
        """Until all of its work is done. Other threads go on meanwhile."""
        if _sound(context).is_hung:
            self.lock.release()
            try:
                threading.Event().wait()
            finally:
                self.lock.acquire()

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

    def destroy(self, context: Context) -> None:
        for handle, resource in list(self.resources.items()):
            if resource.context is context:
                del self.resources[handle]
        self.heap.free_all(context)
        context.is_alive, context.fault, context.is_hung = False, None, False


def _sound(context: Context) -> Context:
    if context.fault:
        raise Refused(context.fault)
    return context
