"""Entry points: streams and events. Events tell the emulator's time, not a GPU's."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter

from cuda.bindings.driver import CUevent_flags

from fakegpu.driver.calls import demand, entry, write
from fakegpu.driver.state import Context, Driver, Resource

# The null stream, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
_DEFAULT_STREAMS = (0, 1, 2)
_UNTIMED = int(CUevent_flags.CU_EVENT_DISABLE_TIMING)
_INTERPROCESS = int(CUevent_flags.CU_EVENT_INTERPROCESS)


@dataclass(eq=False)
class _Stream(Resource):
    flags: int


@dataclass(eq=False)
class _Event(Resource):
    flags: int
    seconds: float | None = None
    is_pending: bool = False


def _stream(driver: Driver, handle: int) -> _Stream:
    is_default = handle in _DEFAULT_STREAMS
    return _Stream(driver.current(), 0) if is_default else driver.find(_Stream, handle)


def context_of(driver: Driver, stream: int) -> Context:
    return _stream(driver, stream).context


@entry("cuStreamCreate", "p", "u")
@entry("cuStreamCreateWithPriority", "p", "ui")
def _create_stream(driver: Driver, flags: int, priority: int = 0) -> int:
    context = driver.current()
    demand(flags in (0, 1))
    return driver.keep(_Stream(context, flags))


@entry("cuStreamDestroy", "", "p")
def _destroy_stream(driver: Driver, handle: int) -> None:
    driver.find(_Stream, handle)
    del driver.resources[handle]


@entry("cuStreamSynchronize", "", "p")
def _synchronize_stream(driver: Driver, handle: int) -> None:
    driver.wait(context_of(driver, handle))


@entry("cuStreamQuery", "", "p")
def _query_stream(driver: Driver, handle: int) -> None:
    demand(not context_of(driver, handle).is_hung, "NOT_READY")


@entry("cuStreamGetFlags", "", "pp")
def _stream_flags(driver: Driver, handle: int, to: int) -> None:
    write(to, _stream(driver, handle).flags, "u")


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
def _zero(driver: Driver, handle: int, to: int) -> None:
    """There is one priority, and nothing is ever captured."""
    _stream(driver, handle)
    write(to, 0, "i")


@entry("cuStreamWaitEvent", "", "ppu")
def _wait_for_event(driver: Driver, stream: int, event: int, flags: int) -> None:
    _stream(driver, stream)
    driver.find(_Event, event)
    demand(flags in (0, 1))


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


@entry("cuEventQuery", "", "p")
def _query_event(driver: Driver, handle: int) -> None:
    demand(not driver.find(_Event, handle).is_pending, "NOT_READY")


@entry("cuEventSynchronize", "", "p")
def _synchronize_event(driver: Driver, handle: int) -> None:
    event = driver.find(_Event, handle)
    if event.is_pending:
        driver.wait(event.context)


@entry("cuEventElapsedTime", "f", "pp")
def _elapsed(driver: Driver, first: int, last: int) -> float:
    events = [driver.find(_Event, handle) for handle in (first, last)]
    times = [e.seconds for e in events if e.seconds is not None and not e.flags & _UNTIMED]
    demand(len(times) == 2 and events[0].context is events[1].context, "INVALID_HANDLE")
    demand(not any(event.is_pending for event in events), "NOT_READY")
    return 1000 * (times[1] - times[0])
