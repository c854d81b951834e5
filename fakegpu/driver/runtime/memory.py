"""Runtime calls: allocations, copies and fills."""

from __future__ import annotations

import struct

from fakegpu.driver import copies
from fakegpu.driver.calls import demand, host_bytes
from fakegpu.driver.copies import Rows, Side
from fakegpu.driver.runtime.calls import call, runtime, same_as
from fakegpu.driver.runtime.modules import symbol
from fakegpu.driver.state import Driver

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _INFERRED = 1, 2, 3, 4
# For each cudaMemcpyKind, where the destination and the source may lie. With unified addressing,
# the runtime takes a device pointer even where the kind says "host".
_SIDES: dict[int, tuple[Side, Side]] = {
    0: ("either", "either"),
    _HOST_TO_DEVICE: ("device", "either"),
    _DEVICE_TO_HOST: ("either", "device"),
    _DEVICE_TO_DEVICE: ("device", "device"),
    _INFERRED: ("either", "either"),
}
_MEMORY_TYPES = {"pinned": 1, "registered": 1, "device": 2, "variable": 2, "managed": 3}

same_as(
    {
        "cudaFree": "cuMemFree",
        "cudaFreeAsync": "cuMemFreeAsync",
        "cudaFreeHost": "cuMemFreeHost",
        "cudaHostRegister": "cuMemHostRegister",
        "cudaHostUnregister": "cuMemHostUnregister",
        "cudaHostGetDevicePointer": "cuMemHostGetDevicePointer",
        "cudaHostGetFlags": "cuMemHostGetFlags",
        "cudaMemGetInfo": "cuMemGetInfo",
        "cudaMemPrefetchAsync": "cuMemPrefetchAsync",
        "cudaMemAdvise": "cuMemAdvise",
        "cudaDeviceGetDefaultMemPool": "cuDeviceGetDefaultMemPool",
        "cudaDeviceGetMemPool": "cuDeviceGetMemPool",
        "cudaMemPoolSetAttribute": "cuMemPoolSetAttribute",
        "cudaMemPoolGetAttribute": "cuMemPoolGetAttribute",
        "cudaMemPoolTrimTo": "cuMemPoolTrimTo",
    }
)


def _allocates(name: str, drivers: str, more: str = "") -> None:
    @runtime(name, "p", f"p{more}")
    def allocate(driver: Driver, nbytes: int, *rest: int) -> int:
        """Unlike the driver, the runtime gives a null pointer for no bytes."""
        return nbytes and int(call(driver, drivers, nbytes, *rest))


_allocates("cudaMalloc", "cuMemAlloc")
_allocates("cudaMallocAsync", "cuMemAllocAsync", "p")
_allocates("cudaMallocFromPoolAsync", "cuMemAllocFromPoolAsync", "pp")
_allocates("cudaMallocManaged", "cuMemAllocManaged", "u")
_allocates("cudaMallocHost", "cuMemAllocHost")
_allocates("cudaHostAlloc", "cuMemHostAlloc", "u")


@runtime("cudaMallocPitch", "pp", "pp")
def _allocate_pitched(driver: Driver, width: int, height: int) -> tuple[int, ...]:
    return tuple(call(driver, "cuMemAllocPitch", width, height, 16)) if width * height else (0, 0)


@runtime("cudaPointerGetAttributes", "", "pp")
def _pointer_attributes(driver: Driver, to: int, address: int) -> None:
    fields = 0, -2, 0, address  # memory that CUDA does not know
    if block := driver.heap.holding(address):
        fields = _MEMORY_TYPES[block.kind], block.gpu, address, address * block.is_on_host
    host_bytes(to, 24)[:] = list(struct.pack("iiPP", *fields))


def _sides(kind: int) -> tuple[Side, Side]:
    demand(kind in _SIDES, "cudaErrorInvalidMemcpyDirection")
    return _SIDES[kind]


@runtime("cudaMemcpy", "", "pppi")
@runtime("cudaMemcpyAsync", "", "pppip")
def _copy(
    driver: Driver, to: int, source: int, nbytes: int, kind: int, stream: int | None = None
) -> None:
    _copy_rows(driver, to, nbytes, source, nbytes, nbytes, 1, kind, stream)


@runtime("cudaMemcpy2D", "", "ppppppi")
@runtime("cudaMemcpy2DAsync", "", "ppppppip")
def _copy_rows(
    driver: Driver,
    to: int,
    to_pitch: int,
    source: int,
    pitch: int,
    width: int,
    height: int,
    kind: int,
    stream: int | None = None,
) -> None:
    into, out_of = _sides(kind)
    demand(width <= min(to_pitch, pitch), "cudaErrorInvalidPitchValue")
    ends = Rows(to, to_pitch, into), Rows(source, pitch, out_of)
    copies.copy(driver, *ends, width, height, stream)


@runtime("cudaMemcpyPeer", "", "pipip")
@runtime("cudaMemcpyPeerAsync", "", "pipipp")
def _copy_peer(
    driver: Driver, to: int, to_gpu: int, source: int, gpu: int, nbytes: int, *stream: int
) -> None:
    contexts = (driver.primaries[driver.gpu(each)].handle for each in (to_gpu, gpu))
    call(driver, "cuMemcpyPeer", to, next(contexts), source, next(contexts), nbytes, *stream)


def _within(driver: Driver, variable: int, nbytes: int, offset: int) -> int:
    address, size = symbol(driver, variable)
    demand(offset + nbytes <= size)
    return address + offset


@runtime("cudaMemcpyToSymbol", "", "ppppi")
@runtime("cudaMemcpyToSymbolAsync", "", "ppppip")
def _to_symbol(
    driver: Driver, variable: int, source: int, nbytes: int, offset: int, kind: int, *stream: int
) -> None:
    demand(kind not in (0, _DEVICE_TO_HOST), "cudaErrorInvalidMemcpyDirection")
    _copy(driver, _within(driver, variable, nbytes, offset), source, nbytes, kind, *stream)


@runtime("cudaMemcpyFromSymbol", "", "ppppi")
@runtime("cudaMemcpyFromSymbolAsync", "", "ppppip")
def _from_symbol(
    driver: Driver, to: int, variable: int, nbytes: int, offset: int, kind: int, *stream: int
) -> None:
    demand(kind not in (0, _HOST_TO_DEVICE), "cudaErrorInvalidMemcpyDirection")
    _copy(driver, to, _within(driver, variable, nbytes, offset), nbytes, kind, *stream)


@runtime("cudaMemset", "", "pup")
@runtime("cudaMemsetAsync", "", "pupp")
def _fill(driver: Driver, to: int, value: int, nbytes: int, stream: int | None = None) -> None:
    _fill_rows(driver, to, nbytes, value, nbytes, 1, stream)


@runtime("cudaMemset2D", "", "ppupp")
@runtime("cudaMemset2DAsync", "", "ppuppp")
def _fill_rows(
    driver: Driver,
    to: int,
    pitch: int,
    value: int,
    width: int,
    height: int,
    stream: int | None = None,
) -> None:
    copies.fill(driver, Rows(to, pitch, "device"), bytes([value % 256]), width, height, stream)
