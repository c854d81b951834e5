"""Runtime calls: streams and events, whose handles are the driver's."""

from __future__ import annotations

from fakegpu.driver.runtime.calls import call, runtime, same_as
from fakegpu.driver.state import Driver

_NAMED_ALIKE = """
    StreamCreateWithPriority StreamDestroy StreamSynchronize StreamQuery StreamGetFlags StreamGetId
    StreamGetDevice StreamGetPriority StreamIsCapturing StreamWaitEvent StreamAddCallback
    StreamSetAttribute StreamAttachMemAsync LaunchHostFunc EventDestroy EventRecord
    EventRecordWithFlags EventQuery EventSynchronize EventElapsedTime StreamGetCaptureInfo
    ThreadExchangeStreamCaptureMode
"""

same_as({f"cuda{name}": f"cu{name}" for name in _NAMED_ALIKE.split()})
same_as({f"cuda{x}CreateWithFlags": f"cu{x}Create" for x in ("Stream", "Event")})


@runtime("cudaStreamCreate", "p")
def _create_stream(driver: Driver) -> int:
    return int(call(driver, "cuStreamCreate", 0))


@runtime("cudaEventCreate", "p")
def _create_event(driver: Driver) -> int:
    return int(call(driver, "cuEventCreate", 0))
