"""PyTorch's streams and events, on the driver's timeline. Only kernels are queued on them."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fakegpu.driver import state as driver_state
from fakegpu.emulator.ordering import Clock, Timeline
from fakegpu.session.gpu import driver

_NON_BLOCKING = 1


class _Current(threading.local):
    gpu = 0

    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


current = _Current()


def _gpu_of(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current.gpu if index is None or index < 0 else int(index)


@contextmanager
def _timeline() -> Iterator[Timeline]:
    with driver().lock:
        yield driver().timeline


class Event:
    """It measures the emulator's time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0
        self.clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        self._time = time.perf_counter()
        with _timeline() as timeline:
            self.clock = timeline.record((stream or current_stream()).own.order)

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end._time - self._time)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        with _timeline():
            driver().synchronize(self.clock)

    def query(self) -> bool:
        self.synchronize()
        return True


class Stream:
    """As in PyTorch, a new one does not take turns with the default stream."""

    priority = 0

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        gpu = driver()
        own = gpu.new_stream(gpu.primaries[_gpu_of(device)], _NON_BLOCKING)
        self._wrap(own, gpu.keep(own))

    def _wrap(self, own: driver_state.Stream, handle: int) -> Stream:
        self.own, self.cuda_stream, self.stream_id = own, handle, handle
        self.device_index = own.context.gpu
        self.device = torch.device("cuda", self.device_index)
        self._outer: list[tuple[int, Stream]] = []
        return self

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        with _timeline() as timeline:
            timeline.wait(self.own.order, event.clock)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()

    def is_capturing(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.own is self.own

    def __hash__(self) -> int:
        return hash(self.own)

    def __enter__(self) -> Stream:
        self._outer.append((current.gpu, current_stream(self.device_index)))
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        current.gpu, current.streams[self.device_index] = self._outer.pop()


def external_stream(stream_ptr: int, device: Any = None) -> Stream:
    own = driver().stream_on(_gpu_of(device), stream_ptr)
    return Stream.__new__(Stream)._wrap(own, stream_ptr)


def default_stream(device: Any = None) -> Stream:
    return external_stream(0, device)


def current_stream(device: Any = None) -> Stream:
    return current.streams.get(_gpu_of(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        current.gpu, current.streams[stream.device_index] = stream.device_index, stream


def synchronize(device: Any = None) -> None:
    with _timeline():
        driver().finish_all(driver().primaries[_gpu_of(device)])


def wait_for_everything() -> None:
    """Order the current stream after all others, as the autograd engine does for those it uses."""
    with _timeline() as timeline:
        for context in driver().primaries:
            timeline.wait(current_stream().own.order, timeline.latest(context))


@functools.cache
def is_waited_for(op: Any) -> bool:
    """Whether the host needs an op's result, or its shape, and so waits for the stream."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags.intersection(getattr(op, "tags", ())))
