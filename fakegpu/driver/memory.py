"""Entry points: device, pinned and managed memory, copies and fills."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from cuda.bindings.driver import CUmemorytype, CUpointer_attribute

from accy.backends.interp.storage import Storage
from fakegpu.driver.calls import Refused, demand, entry, host_bytes, write
from fakegpu.driver.heap import DEVICE_MEMORY, Block, Kind, host_storage
from fakegpu.driver.state import Context, Driver
from fakegpu.driver.streams import context_of

_PITCH = 512
_ATTRIBUTES = {int(a): a.name.removeprefix("CU_POINTER_ATTRIBUTE_") for a in CUpointer_attribute}

# From an address and a length to the storage that holds them, and the offset in it.
_Side: TypeAlias = Callable[[Driver, int, int], tuple[Storage, int]]


def _allocate(driver: Driver, nbytes: int, kind: Kind, flags: int = 0) -> int:
    context = driver.current()
    block = driver.heap.allocate(nbytes, kind, context, context.gpu)
    block.flags = flags
    return block.address


def _block(driver: Driver, address: int, error: str = "INVALID_VALUE") -> Block:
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


@entry("cuMemFree", "", "p")
@entry("cuMemFreeAsync", "", "pp")
def _free(driver: Driver, address: int, stream: int = 0) -> None:
    context_of(driver, stream)
    if address:
        driver.heap.free(address, "device", "managed")


@entry("cuMemFreeHost", "", "p")
def _free_host(driver: Driver, address: int) -> None:
    driver.current()
    if address:
        driver.heap.free(address, "pinned")


@entry("cuMemHostRegister", "", "ppu")
def _register(driver: Driver, address: int, nbytes: int, flags: int) -> None:
    context = driver.current()
    demand(address and nbytes)
    for block in list(driver.heap.blocks.values()):
        is_apart = not -nbytes < address - block.address < block.storage.nbytes
        demand(is_apart, "HOST_MEMORY_ALREADY_REGISTERED")
    # The emulator views whole 16-byte cells, but touches nothing past `nbytes`.
    storage = host_storage(host_bytes(address, nbytes + -nbytes % 16), nbytes)
    driver.heap.place(storage, "registered", context, context.gpu).flags = flags


@entry("cuMemHostUnregister", "", "p")
def _unregister(driver: Driver, address: int) -> None:
    driver.current()
    driver.heap.free(address, "registered", error="HOST_MEMORY_NOT_REGISTERED")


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
    block = _block(driver, address)
    is_host = block.is_on_host and block.kind != "managed"
    type = CUmemorytype.CU_MEMORYTYPE_HOST if is_host else CUmemorytype.CU_MEMORYTYPE_DEVICE
    known = {
        "MEMORY_TYPE": (int(type), "u"),
        "DEVICE_POINTER": (address, "p"),
        "IS_MANAGED": (block.kind == "managed", "u"),
        "DEVICE_ORDINAL": (block.gpu, "i"),
        "RANGE_START_ADDR": (block.address, "p"),
        "RANGE_SIZE": (block.storage.nbytes, "p"),
        **({"HOST_POINTER": (address, "p")} if block.is_on_host else {}),
        **({"CONTEXT": (block.owner.handle, "p")} if isinstance(block.owner, Context) else {}),
    }
    demand(to and _ATTRIBUTES.get(attribute) in known)
    write(to, *known[_ATTRIBUTES[attribute]])


def _on_device(driver: Driver, address: int, nbytes: int) -> tuple[Storage, int]:
    return driver.heap.span(address, nbytes)


def _on_host(driver: Driver, address: int, nbytes: int) -> tuple[Storage, int]:
    demand(address < DEVICE_MEMORY)  # or touching it would kill the process
    return host_storage(host_bytes(address, nbytes), nbytes), 0


def _on_either(driver: Driver, address: int, nbytes: int) -> tuple[Storage, int]:
    return (_on_device if driver.heap.holding(address) else _on_host)(driver, address, nbytes)


def _copies(name: str, destination: _Side, origin: _Side) -> None:
    @entry(f"{name}Async", "", "pppp")
    def queue(driver: Driver, to: int, source: int, nbytes: int, stream: int = 0) -> None:
        context_of(driver, stream)
        if not nbytes:
            return
        into, at = destination(driver, to, nbytes)
        out_of, start = origin(driver, source, nbytes)
        if to < DEVICE_MEMORY:  # the host's memory keeps no marks
            out_of = host_storage(out_of.data, out_of.nbytes)
        into.copy_from(out_of, at, start, nbytes)

    @entry(name, "", "ppp")
    def copy(driver: Driver, to: int, source: int, nbytes: int) -> None:
        driver.wait(driver.context())
        queue(driver, to, source, nbytes)


def _fills(size: int) -> None:
    @entry(f"cuMemsetD{8 * size}", "", "pup")
    @entry(f"cuMemsetD{8 * size}Async", "", "pupp")
    def fill(driver: Driver, to: int, value: int, count: int, stream: int = 0) -> None:
        context_of(driver, stream)
        if count:
            demand(to % size == 0)
            storage, at = driver.heap.span(to, count * size)
            data = np.full(count, value % 256**size, f"u{size}").view(np.uint8)
            storage.copy_from(host_storage(data, data.size), at, 0, data.size)


_copies("cuMemcpy", _on_either, _on_either)
_copies("cuMemcpyHtoD", _on_device, _on_host)
_copies("cuMemcpyDtoH", _on_host, _on_device)
_copies("cuMemcpyDtoD", _on_device, _on_device)
for _size in (1, 2, 4):
    _fills(_size)
