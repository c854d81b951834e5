"""Entry points: streams and events. Events tell the emulator's time, not a GPU's."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from time import perf_counter

from cuda.bindings.driver import CUevent_flags

from fakegpu.driver.calls import demand, entry, read, write
from fakegpu.driver.state import CudaContext, Driver, Resource, Stream
from fakegpu.emulator.ordering import Clock

_LEGACY, _PER_THREAD = 1, 2
_UNTIMED = int(CUevent_flags.CU_EVENT_DISABLE_TIMING)
_INTERPROCESS = int(CUevent_flags.CU_EVENT_INTERPROCESS)


@dataclass(eq=False)
class _Event(Resource):
    flags: int
    seconds: float | None = None
    is_pending: bool = False
    clock: Clock = field(default_factory=dict)


def find_stream(driver: Driver, handle: int) -> Stream:
    if handle not in (0, _LEGACY, _PER_THREAD):
        return driver.find(Stream, handle)
    context, thread = driver.current(), driver.thread
    if handle == _LEGACY or not (handle or thread.is_per_thread):
        return context.default_stream
    if context not in thread.streams:
        thread.streams[context] = driver.new_stream(context, 0, "a thread's default stream")
    return thread.streams[context]


def context_of(driver: Driver, stream: int) -> CudaContext:
    return find_stream(driver, stream).context


@entry("cuStreamCreate", "p", "u")
@entry("cuStreamCreateWithPriority", "p", "ui")
def _create_stream(driver: Driver, flags: int, priority: int = 0) -> int:
    context = driver.current()
    demand(flags in (0, 1))
    return driver.keep(driver.new_stream(context, flags))


@entry("cuStreamDestroy", "", "p")
def _destroy_stream(driver: Driver, handle: int) -> None:
    driver.find(Stream, handle)
    del driver.resources[handle]


@entry("cuStreamSynchronize", "", "p")
def _synchronize_stream(driver: Driver, handle: int) -> None:
    driver.finish(find_stream(driver, handle))


@entry("cuStreamQuery", "", "p")
def _query_stream(driver: Driver, handle: int) -> None:
    demand(not context_of(driver, handle).is_hung, "NOT_READY")
    driver.finish(find_stream(driver, handle))


@entry("cuLaunchHostFunc", "", "ppp")
def _call_host(driver: Driver, handle: int, function: int, *arguments: int) -> None:
    """The function may tell other threads that the stream has come this far."""
    demand(function)
    stream = find_stream(driver, handle)
    if not stream.context.is_hung:
        driver.finish(stream)
        with driver.unlocked():
            ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * len(arguments))(function)(*arguments)


@entry("cuStreamAddCallback", "", "pppu")
def _add_callback(driver: Driver, handle: int, function: int, data: int, flags: int) -> None:
    demand(not flags)
    _call_host(driver, handle, function, handle, 0, data)


@entry("cuStreamSetAttribute", "", "p")
@entry("cuStreamAttachMemAsync", "", "p")
def _hint(driver: Driver, handle: int) -> None:
    find_stream(driver, handle)


@entry("cuStreamGetId", "", "pp")
def _stream_id(driver: Driver, handle: int, to: int) -> None:
    write(to, id(find_stream(driver, handle)))


@entry("cuStreamGetDevice", "", "pp")
def _stream_device(driver: Driver, handle: int, to: int) -> None:
    write(to, context_of(driver, handle).gpu, "i")


@entry("cuStreamGetFlags", "", "pp")
def _stream_flags(driver: Driver, handle: int, to: int) -> None:
    write(to, find_stream(driver, handle).flags, "u")


@entry("cuStreamGetCtx", "", "pp")
@entry("cuStreamGetCtx", "", "ppp", since=12_050)
def _stream_context(driver: Driver, handle: int, to: int, green: int = 0) -> None:
    write(to, context_of(driver, handle).handle)
    write(green, 0)


@entry("cuCtxGetStreamPriorityRange", "ii")
def _priorities(driver: Driver) -> tuple[int, int]:
    driver.current()
    return 0, 0


@entry("cuStreamGetPriority", "", "pp")
@entry("cuStreamIsCapturing", "", "pp")
@entry("cuStreamGetCaptureInfo", "", "pp")
def _zero(driver: Driver, handle: int, to: int) -> None:
    """There is one priority, and nothing is ever captured."""
    find_stream(driver, handle)
    write(to, 0, "i")


@entry("cuThreadExchangeStreamCaptureMode", "", "p")
def _exchange_capture_mode(driver: Driver, at: int) -> None:
    thread, mode = driver.thread, read(at, "i")
    write(at, thread.capture_mode, "i")
    thread.capture_mode = mode


@entry("cuStreamWaitEvent", "", "ppu")
def _wait_for_event(driver: Driver, stream: int, event: int, flags: int) -> None:
    order, clock = find_stream(driver, stream).order, driver.find(_Event, event).clock
    demand(flags in (0, 1))
    driver.timeline.wait(order, clock)


@entry("cuEventCreate", "p", "u")
def _create_event(driver: Driver, flags: int) -> int:
    context = driver.current()
    demand(flags < 2 * _INTERPROCESS and (flags & _UNTIMED or not flags & _INTERPROCESS))
    return driver.keep(_Event(context, flags))


@entry("cuEventDestroy", "", "p")
def _destroy_event(driver: Driver, handle: int) -> None:
    driver.find(_Event, handle)
    del driver.resources[handle]


@entry("cuEventRecord", "", "pp")
@entry("cuEventRecordWithFlags", "", "ppu")
def _record(driver: Driver, handle: int, stream: int, flags: int = 0) -> None:
    event = driver.find(_Event, handle)
    demand(event.context is context_of(driver, stream), "INVALID_HANDLE")
    event.seconds, event.is_pending = perf_counter(), event.context.is_hung
    event.clock = driver.timeline.record(find_stream(driver, stream).order)


@entry("cuEventQuery", "", "p")
def _query_event(driver: Driver, handle: int) -> None:
    demand(not driver.find(_Event, handle).is_pending, "NOT_READY")
    _synchronize_event(driver, handle)


@entry("cuEventSynchronize", "", "p")
def _synchronize_event(driver: Driver, handle: int) -> None:
    event = driver.find(_Event, handle)
    if event.is_pending:
        driver.wait(event.context)
    driver.synchronize(event.clock)


@entry("cuEventElapsedTime", "f", "pp")
def _elapsed(driver: Driver, first: int, last: int) -> float:
    events = [driver.find(_Event, handle) for handle in (first, last)]
    times = [e.seconds for e in events if e.seconds is not None and not e.flags & _UNTIMED]
    demand(len(times) == 2 and events[0].context is events[1].context, "INVALID_HANDLE")
    demand(not any(event.is_pending for event in events), "NOT_READY")
    for event in events:  # since success says that both have happened
        driver.synchronize(event.clock)
    return 1000 * (times[1] - times[0])
