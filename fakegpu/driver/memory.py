"""Entry points: allocating device, pinned and managed memory, and asking about pointers."""

from __future__ import annotations

import numpy as np
from cuda.bindings.driver import CUmemorytype, CUmemPool_attribute, CUpointer_attribute

from accy.sanitizer import Ranges, Use, storage_over
from fakegpu.driver.calls import Refused, demand, entry, host_bytes, read, write
from fakegpu.driver.heap import HeapBlock, Kind
from fakegpu.driver.state import CudaContext, Driver
from fakegpu.driver.streams import context_of, find_stream
from fakegpu.emulator.ordering import Work
from fakegpu.session.callers import Caller

_PITCH = 512
_NULLABLE = (
    "CONTEXT", "MEMORY_TYPE", "DEVICE_POINTER", "HOST_POINTER", "IS_MANAGED", "RANGE_START_ADDR",
    "RANGE_SIZE", "MEMPOOL_HANDLE",
)  # fmt: skip
_ATTRIBUTES = {int(a): a.name.removeprefix("CU_POINTER_ATTRIBUTE_") for a in CUpointer_attribute}


def _allocate(driver: Driver, nbytes: int, kind: Kind, flags: int = 0) -> int:
    context = driver.current()
    block = driver.heap.allocate(nbytes, kind, context, context.gpu)
    block.flags = flags
    return block.address


def _block(driver: Driver, address: int, error: str = "INVALID_VALUE") -> HeapBlock:
    if block := driver.heap.holding(address):
        return block
    raise Refused(error)


@entry("cuMemAlloc", "p", "p")
@entry("cuMemAllocAsync", "p", "pp")
def _alloc(driver: Driver, nbytes: int, stream: int = 0) -> int:
    context_of(driver, stream)
    return _allocate(driver, nbytes, "device")


@entry("cuMemAllocPitch", "pp", "ppu")
def _alloc_pitch(driver: Driver, width: int, height: int, element: int) -> tuple[int, int]:
    demand(element in (4, 8, 16))
    pitch = width + -width % _PITCH
    return _allocate(driver, pitch * height, "device"), pitch


@entry("cuMemAllocManaged", "p", "pu")
def _alloc_managed(driver: Driver, nbytes: int, flags: int) -> int:
    demand(flags in (1, 2))
    return _allocate(driver, nbytes, "managed")


# Their last arguments say where the memory should live, which changes no result.
@entry("cuMemPrefetchAsync", "", "pp")
@entry("cuMemAdvise", "", "pp")
def _advise(driver: Driver, address: int, nbytes: int) -> None:
    driver.current()
    driver.heap.span(address, nbytes)
    demand(_block(driver, address).kind == "managed")


@entry("cuMemAllocHost", "p", "p")
@entry("cuMemHostAlloc", "p", "pu")
def _alloc_host(driver: Driver, nbytes: int, flags: int = 0) -> int:
    demand(flags < 8)
    return _allocate(driver, nbytes, "pinned", flags)


def _release(driver: Driver, address: int, *kinds: Kind, error: str = "INVALID_VALUE") -> None:
    """Freeing memory first waits for the GPU."""
    driver.finish_all(driver.current())
    driver.heap.free(address, *kinds, error=error)
    driver.watch.refresh()


@entry("cuMemFree", "", "p")
def _free(driver: Driver, address: int) -> None:
    driver.current()
    if address:
        _release(driver, address, "device", "managed")


@entry("cuMemFreeAsync", "", "pp")
def _free_in_order(driver: Driver, address: int, handle: int) -> None:
    """The memory may be given out again, so this counts as a write to all of it."""
    stream = find_stream(driver, handle)
    if address:
        storage = _block(driver, address).storage
        driver.heap.free(address, "device", "managed")
        whole = Ranges(np.array([0]), np.array([storage.nbytes]))
        driver.submit(stream, Work("a call", {storage: {Use(Caller.now(), "frees", ""): whole}}))


@entry("cuMemFreeHost", "", "p")
def _free_host(driver: Driver, address: int) -> None:
    driver.current()
    if address:
        _release(driver, address, "pinned")


@entry("cuDeviceGetDefaultMemPool", "p", "i")
@entry("cuDeviceGetMemPool", "p", "i")
def _pool(driver: Driver, gpu: int) -> int:
    """A GPU has one pool, which keeps nothing. It goes by the handle of the primary context."""
    return driver.primaries[driver.gpu(gpu)].handle


@entry("cuMemPoolSetAttribute", "", "p")
@entry("cuMemPoolTrimTo", "", "p")
def _tune_pool(driver: Driver, pool: int) -> None:
    demand(driver.contexts.get(pool) in driver.primaries)


@entry("cuMemPoolGetAttribute", "", "pip")
def _pool_attribute(driver: Driver, pool: int, attribute: int, to: int) -> None:
    _tune_pool(driver, pool)
    demand(attribute == CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
    write(to, 0)


@entry("cuMemAllocFromPoolAsync", "p", "ppp")
def _alloc_from_pool(driver: Driver, nbytes: int, pool: int, stream: int) -> int:
    _tune_pool(driver, pool)
    return _alloc(driver, nbytes, stream)


@entry("cuMemHostRegister", "", "ppu")
def _register(driver: Driver, address: int, nbytes: int, flags: int) -> None:
    context = driver.current()
    demand(address and nbytes)
    for block in list(driver.heap.blocks.values()):
        is_apart = not -nbytes < address - block.address < block.storage.nbytes
        demand(is_apart, "HOST_MEMORY_ALREADY_REGISTERED")
    # The emulator views whole 16-byte cells, but touches nothing past `nbytes`.
    storage = storage_over(host_bytes(address, nbytes + -nbytes % 16), nbytes)
    driver.heap.place(storage, "registered", context, context.gpu).flags = flags


@entry("cuMemHostUnregister", "", "p")
def _unregister(driver: Driver, address: int) -> None:
    _release(driver, address, "registered", error="HOST_MEMORY_NOT_REGISTERED")


@entry("cuMemHostGetDevicePointer", "p", "pu")
def _device_pointer(driver: Driver, address: int, flags: int) -> int:
    driver.current()
    demand(_block(driver, address).is_on_host and not flags)
    return address


@entry("cuMemHostGetFlags", "u", "p")
def _host_flags(driver: Driver, address: int) -> int:
    driver.current()
    block = _block(driver, address)
    demand(block.is_on_host)
    return block.flags


@entry("cuMemGetInfo", "pp")
def _info(driver: Driver) -> tuple[int, int]:
    return driver.heap.room(driver.current().gpu), driver.machine.memory


@entry("cuMemGetAddressRange", "pp", "p")
def _range(driver: Driver, address: int) -> tuple[int, int]:
    driver.current()
    block = _block(driver, address, "NOT_FOUND")
    return block.address, block.storage.nbytes


@entry("cuPointerGetAttribute", "", "pip")
def _pointer_attribute(driver: Driver, to: int, attribute: int, address: int) -> None:
    known = _attributes(_block(driver, address), address)
    demand(to and _ATTRIBUTES.get(attribute) in known)
    write(to, *known[_ATTRIBUTES[attribute]])


@entry("cuPointerGetAttributes", "", "uppp")
def _pointer_attributes(driver: Driver, count: int, keys: int, values: int, address: int) -> None:
    """For memory that CUDA does not know, this one gives null values and no error."""
    block = driver.heap.holding(address)
    known = _attributes(block, address) if block else {"DEVICE_ORDINAL": (-2, "i")}
    for i in range(count):
        name = _ATTRIBUTES.get(read(keys, "i", i), "")
        null = 0, "u" if name in ("MEMORY_TYPE", "IS_MANAGED") else "p"
        demand(name in known or name in _NULLABLE)
        write(read(values, index=i), *known.get(name, null))


def _attributes(block: HeapBlock, address: int) -> dict[str, tuple[int, str]]:
    is_host = block.is_on_host and block.kind != "managed"
    type = CUmemorytype.CU_MEMORYTYPE_HOST if is_host else CUmemorytype.CU_MEMORYTYPE_DEVICE
    return {
        "MEMORY_TYPE": (int(type), "u"),
        "DEVICE_POINTER": (address, "p"),
        "IS_MANAGED": (block.kind == "managed", "u"),
        "DEVICE_ORDINAL": (block.gpu, "i"),
        "RANGE_START_ADDR": (block.address, "p"),
        "RANGE_SIZE": (block.storage.nbytes, "p"),
        **({"HOST_POINTER": (address, "p")} if block.is_on_host else {}),
        **({"CONTEXT": (block.owner.handle, "p")} if isinstance(block.owner, CudaContext) else {}),
    }
