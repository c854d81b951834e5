"""Entry points: initialisation, errors, and devices with their attributes."""

from __future__ import annotations

import os

from cuda.bindings.driver import CUdevice_attribute, CUresult

from accy.ir.launches import MAX_BLOCK, MAX_GRID, MAX_THREADS
from accy.ir.targets import MAX_STATIC_SHARED_BYTES, WARP
from accy.runtime.driver import STAND_IN
from fakegpu.driver.calls import VERSION, demand, entry, host_bytes, lasting, write, write_text
from fakegpu.driver.machine import Machine
from fakegpu.driver.state import Driver

_ERRORS = {int(error): error.name for error in CUresult}
_ATTRIBUTES = {int(a): a.name.removeprefix("CU_DEVICE_ATTRIBUTE_") for a in CUdevice_attribute}


def attributes(machine: Machine) -> dict[str, int]:
    """Any other is 0, which says that the GPU lacks the feature."""
    is_turing = machine.sm < 80
    reserved = 0 if is_turing else 1024
    return {
        "COMPUTE_CAPABILITY_MAJOR": machine.sm // 10,
        "COMPUTE_CAPABILITY_MINOR": machine.sm % 10,
        "MAX_THREADS_PER_BLOCK": MAX_THREADS,
        **{f"MAX_BLOCK_DIM_{axis}": most for axis, most in zip("XYZ", MAX_BLOCK, strict=True)},
        **{f"MAX_GRID_DIM_{axis}": most for axis, most in zip("XYZ", MAX_GRID, strict=True)},
        "WARP_SIZE": WARP,
        "MAX_SHARED_MEMORY_PER_BLOCK": MAX_STATIC_SHARED_BYTES,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": machine.shared_bytes,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": reserved,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": machine.shared_bytes + reserved,
        "TOTAL_CONSTANT_MEMORY": 65_536,
        "MAX_REGISTERS_PER_BLOCK": 65_536,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 65_536,
        "MAX_THREADS_PER_MULTIPROCESSOR": 1024 if is_turing else 2048,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": 16 if is_turing else 32,
        # Few, since programs size their grids by it.
        "MULTIPROCESSOR_COUNT": 4,
        "COOPERATIVE_LAUNCH": 1,
        **dict.fromkeys(("CLUSTER_LAUNCH", "TENSOR_MAP_ACCESS_SUPPORTED"), machine.sm >= 90),
        "MAX_PITCH": 2**31 - 1,
        "TEXTURE_ALIGNMENT": 512,
        "TEXTURE_PITCH_ALIGNMENT": 32,
        "CLOCK_RATE": 1_000_000,
        "MEMORY_CLOCK_RATE": 1_000_000,
        "GLOBAL_MEMORY_BUS_WIDTH": 256,
        "L2_CACHE_SIZE": 4 << 20,
        **dict.fromkeys(("UNIFIED_ADDRESSING", "CAN_MAP_HOST_MEMORY", "MANAGED_MEMORY"), 1),
        **dict.fromkeys(("CONCURRENT_MANAGED_ACCESS", "MEMORY_POOLS_SUPPORTED"), 1),
        **dict.fromkeys(("GPU_OVERLAP", "ASYNC_ENGINE_COUNT", "CONCURRENT_KERNELS"), 1),
        **dict.fromkeys(("HOST_REGISTER_SUPPORTED", "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"), 1),
    }


@entry("cuInit", "", "u", needs_init=False)
def _init(driver: Driver, flags: int) -> None:
    demand(flags == 0)
    demand(driver.machine.gpus, "NO_DEVICE")
    driver.process = driver.process or os.getpid()
    demand(driver.is_initialized, "NOT_INITIALIZED")


@entry("cuDriverGetVersion", "i", needs_init=False)
def _version(driver: Driver) -> int:
    return VERSION


@entry("cuGetErrorName", "", "ip", needs_init=False)
def _error_name(driver: Driver, error: int, to: int) -> None:
    _give_text(to, _ERRORS.get(error))


@entry("cuGetErrorString", "", "ip", needs_init=False)
def _error_string(driver: Driver, error: int, to: int) -> None:
    words = _ERRORS.get(error, "").removeprefix("CUDA_ERROR_").replace("_", " ").lower()
    _give_text(to, words if error else "no error")


def _give_text(to: int, text: str | None) -> None:
    write(to, lasting(text) if text else 0)
    demand(to and text)


@entry("cuDeviceGetCount", "i")
def _count(driver: Driver) -> int:
    return driver.machine.gpus


@entry("cuDeviceGet", "i", "i")
def _get(driver: Driver, ordinal: int) -> int:
    return driver.gpu(ordinal)


@entry("cuDeviceGetName", "", "pii")
def _name(driver: Driver, to: int, room: int, gpu: int) -> None:
    driver.gpu(gpu)
    demand(room > 0)
    write_text(to, room, STAND_IN)


@entry("cuDeviceGetPCIBusId", "", "pii")
def _bus(driver: Driver, to: int, room: int, gpu: int) -> None:
    demand(room > 0)
    write_text(to, room, f"0000:{driver.gpu(gpu):02x}:00.0")


@entry("cuDeviceGetUuid", "", "pi")
def _uuid(driver: Driver, to: int, gpu: int) -> None:
    host_bytes(to, 16)[:] = [*b"accy stand-in #", driver.gpu(gpu)]


@entry("cuDeviceTotalMem", "p", "i")
def _total_memory(driver: Driver, gpu: int) -> int:
    driver.gpu(gpu)
    return driver.machine.memory


@entry("cuDeviceComputeCapability", "ii", "i")
def _capability(driver: Driver, gpu: int) -> tuple[int, int]:
    driver.gpu(gpu)
    return divmod(driver.machine.sm, 10)


@entry("cuDeviceGetAttribute", "i", "ii")
def _attribute(driver: Driver, attribute: int, gpu: int) -> int:
    name = _ATTRIBUTES.get(attribute, "MAX")
    demand(name != "MAX")
    return {**attributes(driver.machine), "PCI_BUS_ID": driver.gpu(gpu)}.get(name, 0)


@entry("cuDeviceCanAccessPeer", "i", "ii")
def _can_access_peer(driver: Driver, gpu: int, peer: int) -> int:
    driver.gpu(gpu)
    driver.gpu(peer)
    return 0
