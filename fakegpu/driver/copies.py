"""Entry points: copies and fills, in one dimension and in two.

A call with no stream uses the default one. Which calls also make the host wait is as in "API
synchronization behavior" in NVIDIA's reference.
"""

from __future__ import annotations

import itertools
import struct
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from accy.sanitizer import Ranges, Storage, Use, storage_over
from fakegpu.driver.calls import demand, entry, host_bytes
from fakegpu.driver.heap import DEVICE_MEMORY
from fakegpu.driver.state import Driver
from fakegpu.driver.streams import find_stream
from fakegpu.emulator.ordering import Work
from fakegpu.session.callers import Caller

Side: TypeAlias = Literal["host", "device", "either"]

# Half of a CUDA_MEMCPY2D: x, y, the memory's type, its host and device addresses, and the pitch.
_HALF = "NNiPP8xN"
_SIDES: dict[int, Side] = {1: "host", 2: "device", 4: "either"}
_FILL_BYTES = 1 << 24
_STAGED = (
    "A copy from pageable memory may return before its data is on the GPU, and a non-blocking "
    "stream does not wait for it: copy on the stream that uses the data, or synchronize first."
)


class Rows(NamedTuple):
    """Rows of bytes that start `pitch` apart, and where the call says that they lie."""

    address: int
    pitch: int
    side: Side


class _Found(NamedTuple):
    """`starts` has the offset of each row in `storage`."""

    storage: Storage
    starts: range
    width: int
    is_on_host: bool
    is_pageable: bool

    def ranges(self) -> Ranges:
        starts = np.array(self.starts)
        return Ranges.covering(starts, starts + self.width)


def _find(driver: Driver, rows: Rows, width: int, height: int) -> _Found:
    address, pitch, side = rows
    demand(height == 1 or pitch >= width)
    pitch = max(pitch, width)
    nbytes, is_on_host = pitch * (height - 1) + width, address < DEVICE_MEMORY
    demand(is_on_host or side != "host")
    block = driver.heap.holding(address)
    # The program may have registered only the start of its array.
    is_partly = block and block.kind == "registered" and not block.holds(address + nbytes - 1)
    is_pageable = is_on_host and side != "device" and bool(is_partly or not block)
    if is_pageable:
        storage, start = storage_over(host_bytes(address, nbytes), nbytes), 0
    else:
        storage, start = driver.heap.span(address, nbytes)
    starts = range(start, start + pitch * height, pitch)
    return _Found(storage, starts, width, is_on_host, is_pageable)


def _work(name: str, *ends: tuple[str, _Found]) -> Work:
    """The driver is done with pageable memory by the time that the call returns."""
    uses: dict[Storage, dict[Use, Ranges]] = {}
    caller = Caller.now()
    for verb, end in ends:
        if not end.is_pageable:
            uses.setdefault(end.storage, {})[Use(caller, verb, "")] = end.ranges()
    return Work(name, uses)


def copy(
    driver: Driver, to: Rows, source: Rows, width: int, height: int, handle: int | None
) -> None:
    """`handle` is the stream of an asynchronous copy."""
    stream = find_stream(driver, handle or 0)
    if handle is None:
        driver.wait(stream.context)
    if not width * height:
        return
    into, out_of = _find(driver, to, width, height), _find(driver, source, width, height)
    if handle is None and out_of.is_pageable:
        driver.finish(stream)
    data = out_of.storage
    if into.is_on_host:  # the host's memory keeps no taint
        data = storage_over(data.data, data.nbytes)
    with driver.watch.paused():
        for at, start in zip(into.starts, out_of.starts, strict=True):
            into.storage.copy_from(data, at, start, width)
    work = _work("a copy", ("writes", into), ("reads", out_of))
    if handle is None and out_of.is_pageable:
        work.advice = _STAGED
    driver.submit(stream, work)
    if handle is None:
        waits = into.is_on_host or (out_of.is_on_host and not out_of.is_pageable)
    else:
        is_between_hosts = all(each.is_on_host for each in (into, out_of)) and not any(
            (block := driver.heap.on_host(each.storage)) and block.kind == "managed"
            for each in (into, out_of)
        )
        waits = into.is_pageable or is_between_hosts
    if waits:
        driver.finish(stream)


def fill(
    driver: Driver, to: Rows, element: bytes, count: int, height: int, handle: int | None
) -> None:
    """Fill `count` elements in each row."""
    stream, width = find_stream(driver, handle or 0), count * len(element)
    if not width * height:
        return
    demand(to.address % len(element) == 0 and (height == 1 or to.pitch % len(element) == 0))
    into = _find(driver, to, width, height)
    data = np.frombuffer(element * (min(width, _FILL_BYTES) // len(element)), np.uint8)
    pattern = storage_over(data, data.size)
    with driver.watch.paused():
        if width == into.storage.nbytes and not any(element):
            into.storage.clear()  # which commits no page of a huge buffer
        else:
            for start, done in itertools.product(into.starts, range(0, width, data.size)):
                into.storage.copy_from(pattern, start + done, 0, min(data.size, width - done))
    driver.submit(stream, _work("a memset", ("writes", into)))
    if handle is None and into.is_on_host:
        driver.finish(stream)


def _copies(name: str, into: Side, out_of: Side) -> None:
    @entry(name, "", "ppp")
    @entry(f"{name}Async", "", "pppp")
    def flat(driver: Driver, to: int, source: int, nbytes: int, stream: int | None = None) -> None:
        copy(driver, Rows(to, 0, into), Rows(source, 0, out_of), nbytes, 1, stream)


@entry("cuMemcpyPeer", "", "ppppp")
@entry("cuMemcpyPeerAsync", "", "pppppp")
def _copy_peer(
    driver: Driver, to: int, into: int, source: int, out_of: int, nbytes: int, *stream: int
) -> None:
    """With no stream, it is ordered with all the work of both GPUs."""
    ends = Rows(to, 0, "device"), Rows(source, 0, "device")
    if stream:
        copy(driver, *ends, nbytes, 1, *stream)
        return
    demand(into in driver.contexts and out_of in driver.contexts, "INVALID_CONTEXT")
    for context in driver.contexts[into], driver.contexts[out_of], driver.current():
        driver.finish_all(context)
    copy(driver, *ends, nbytes, 1, None)
    driver.finish_all(driver.current())


@entry("cuMemcpy2D", "", "p")
@entry("cuMemcpy2DUnaligned", "", "p")
@entry("cuMemcpy2DAsync", "", "pp")
def _copy_rows(driver: Driver, at: int, stream: int | None = None) -> None:
    layout = struct.Struct(2 * _HALF + "NN")
    *halves, width, height = layout.unpack(host_bytes(at, layout.size).tobytes())
    copy(driver, _rows(*halves[6:]), _rows(*halves[:6]), width, height, stream)


def _rows(x: int, y: int, type: int, host: int, device: int, pitch: int) -> Rows:
    demand(type in _SIDES)
    return Rows((host if _SIDES[type] == "host" else device) + y * pitch + x, pitch, _SIDES[type])


def _fills(size: int) -> None:
    @entry(f"cuMemsetD2D{8 * size}", "", "ppupp")
    @entry(f"cuMemsetD2D{8 * size}Async", "", "ppuppp")
    def rows(
        driver: Driver, to: int, pitch: int, value: int, count: int, height: int, *stream: int
    ) -> None:
        element = (value % 256**size).to_bytes(size, "little")
        fill(driver, Rows(to, pitch, "device"), element, count, height, *stream or (None,))

    @entry(f"cuMemsetD{8 * size}", "", "pup")
    @entry(f"cuMemsetD{8 * size}Async", "", "pupp")
    def flat(driver: Driver, to: int, value: int, count: int, *stream: int) -> None:
        rows(driver, to, 0, value, count, 1, *stream)


_copies("cuMemcpy", "either", "either")
_copies("cuMemcpyHtoD", "device", "host")
_copies("cuMemcpyDtoH", "host", "device")
_copies("cuMemcpyDtoD", "device", "device")
for _size in (1, 2, 4):
    _fills(_size)
