"""Runtime calls: errors, versions, and devices with their properties."""

from __future__ import annotations

import struct

from cuda.bindings.runtime import cudaError_t

from accy.runtime.driver import STAND_IN
from fakegpu.driver.calls import VERSION, demand, entry, host_bytes, lasting
from fakegpu.driver.devices import attributes
from fakegpu.driver.runtime.calls import call, runtime, same_as, use_device
from fakegpu.driver.state import Driver

_ERRORS = {int(error): error.name for error in cudaError_t}
# Programs and people know these by the real runtime's words. Others are spelt from their names.
_WORDS = {
    "cudaSuccess": "no error",
    "cudaErrorInvalidValue": "invalid argument",
    "cudaErrorMemoryAllocation": "out of memory",
    "cudaErrorInvalidConfiguration": "invalid configuration argument",
    "cudaErrorInvalidDevice": "invalid device ordinal",
    "cudaErrorNoDevice": "no CUDA-capable device is detected",
    "cudaErrorIllegalAddress": "an illegal memory access was encountered",
    "cudaErrorAssert": "device-side assert triggered",
    "cudaErrorLaunchFailure": "unspecified launch failure",
    "cudaErrorNotSupported": "operation not supported",
}
_UNKNOWN = "unrecognized error code"

# CUDA 13's cudaDeviceProp after its name, its UUID and its LUID. A field is an int that holds the
# attribute of that name, unless a `struct` code follows: N for a size, or x for bytes left as 0.
_PROPERTIES = """
    TOTAL_MEMORY:N MAX_SHARED_MEMORY_PER_BLOCK:N MAX_REGISTERS_PER_BLOCK WARP_SIZE MAX_PITCH:N
    MAX_THREADS_PER_BLOCK MAX_BLOCK_DIM_X MAX_BLOCK_DIM_Y MAX_BLOCK_DIM_Z MAX_GRID_DIM_X
    MAX_GRID_DIM_Y MAX_GRID_DIM_Z TOTAL_CONSTANT_MEMORY:N COMPUTE_CAPABILITY_MAJOR
    COMPUTE_CAPABILITY_MINOR TEXTURE_ALIGNMENT:N TEXTURE_PITCH_ALIGNMENT:N MULTIPROCESSOR_COUNT
    INTEGRATED CAN_MAP_HOST_MEMORY :156x SURFACE_ALIGNMENT:N CONCURRENT_KERNELS ECC_ENABLED
    PCI_BUS_ID PCI_DEVICE_ID PCI_DOMAIN_ID TCC_DRIVER ASYNC_ENGINE_COUNT UNIFIED_ADDRESSING
    GLOBAL_MEMORY_BUS_WIDTH L2_CACHE_SIZE MAX_PERSISTING_L2_CACHE_SIZE
    MAX_THREADS_PER_MULTIPROCESSOR STREAM_PRIORITIES_SUPPORTED GLOBAL_L1_CACHE_SUPPORTED
    LOCAL_L1_CACHE_SUPPORTED MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:N MAX_REGISTERS_PER_MULTIPROCESSOR
    MANAGED_MEMORY MULTI_GPU_BOARD MULTI_GPU_BOARD_GROUP_ID HOST_NATIVE_ATOMIC_SUPPORTED
    PAGEABLE_MEMORY_ACCESS CONCURRENT_MANAGED_ACCESS COMPUTE_PREEMPTION_SUPPORTED
    CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM COOPERATIVE_LAUNCH MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:N
    PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES DIRECT_MANAGED_MEM_ACCESS_FROM_HOST
    MAX_BLOCKS_PER_MULTIPROCESSOR MAX_ACCESS_POLICY_WINDOW_SIZE RESERVED_SHARED_MEMORY_PER_BLOCK:N
    HOST_REGISTER_SUPPORTED :12x MEMORY_POOLS_SUPPORTED :24x CLUSTER_LAUNCH :256x
"""

same_as(
    {
        "cudaGetDeviceCount": "cuDeviceGetCount",
        "cudaDeviceGetAttribute": "cuDeviceGetAttribute",
        "cudaDeviceGetPCIBusId": "cuDeviceGetPCIBusId",
        "cudaDeviceCanAccessPeer": "cuDeviceCanAccessPeer",
    },
    needs_context=False,
)
same_as(
    {
        "cudaDeviceSynchronize": "cuCtxSynchronize",
        "cudaDeviceGetLimit": "cuCtxGetLimit",
        "cudaDeviceSetLimit": "cuCtxSetLimit",
        "cudaDeviceSetCacheConfig": "cuCtxSetCacheConfig",
        "cudaDeviceGetStreamPriorityRange": "cuCtxGetStreamPriorityRange",
        "cudaCtxResetPersistingL2Cache": "cuCtxResetPersistingL2Cache",
        "cudaGetDeviceFlags": "cuCtxGetFlags",
        "cudaProfilerStart": "cuProfilerStart",
        "cudaProfilerStop": "cuProfilerStop",
    }
)


@entry("cudaDriverGetVersion", "i", needs_init=False)
@entry("cudaRuntimeGetVersion", "i", needs_init=False)
def _version(driver: Driver) -> int:
    return VERSION


@entry("cudaPeekAtLastError", needs_init=False, returns=True)
def _peek(driver: Driver) -> int:
    return driver.thread.last_error


@entry("cudaGetLastError", needs_init=False, returns=True)
def _take_error(driver: Driver) -> int:
    error, driver.thread.last_error = driver.thread.last_error, 0
    return error


@entry("cudaGetErrorName", "", "i", needs_init=False, returns=True)
def _error_name(driver: Driver, error: int) -> int:
    return lasting(_ERRORS.get(error, _UNKNOWN))


@entry("cudaGetErrorString", "", "i", needs_init=False, returns=True)
def _error_string(driver: Driver, error: int) -> int:
    name = _ERRORS.get(error, _UNKNOWN)
    spelt = "".join(f" {x.lower()}" if x.isupper() else x for x in name.removeprefix("cudaError"))
    return lasting(_WORDS.get(name, spelt.strip()))


@runtime("cudaSetDevice", "", "i", needs_context=False)
def _set_device(driver: Driver, gpu: int) -> None:
    use_device(driver, gpu)


@runtime("cudaGetDevice", "i", needs_context=False)
def _device(driver: Driver) -> int:
    return driver.stack[-1].gpu if driver.stack else 0


@runtime("cudaChooseDevice", "i", "p", needs_context=False)
def _choose_device(driver: Driver, wanted: int) -> int:
    """The GPUs are all alike."""
    demand(wanted)
    return 0


@runtime("cudaSetDeviceFlags", "", "u", needs_context=False)
def _set_flags(driver: Driver, flags: int) -> None:
    call(driver, "cuDevicePrimaryCtxSetFlags", _device(driver), flags)


@runtime("cudaDeviceReset", needs_context=False)
def _reset(driver: Driver) -> None:
    call(driver, "cuDevicePrimaryCtxReset", _device(driver))


@runtime("cudaGetDeviceProperties", "", "pi", needs_context=False)
def _properties(driver: Driver, to: int, gpu: int) -> None:
    known = {
        **attributes(driver.machine),
        "TOTAL_MEMORY": driver.machine.memory,
        "PCI_BUS_ID": driver.gpu(gpu),
    }
    fields = [field.partition(":") for field in _PROPERTIES.split()]
    layout = "256s28x" + "".join(code or "i" for _, _, code in fields)
    values = (known.get(name, 0) for name, _, _ in fields if name)
    data = struct.pack(layout, STAND_IN.encode(), *values)
    host_bytes(to, len(data))[:] = list(data)
    call(driver, "cuDeviceGetUuid", to + 256, gpu)


@runtime("cudaGetDriverEntryPoint", "", "pppp", needs_context=False)
def _entry_point(driver: Driver, name: int, to: int, flags: int, status: int) -> None:
    _entry_point_of(driver, name, to, VERSION, flags, status)


@runtime("cudaGetDriverEntryPointByVersion", "", "ppupp", needs_context=False)
def _entry_point_of(driver: Driver, name: int, to: int, version: int, flags: int, at: int) -> None:
    call(
        driver, "cuGetProcAddress", name, to, version, flags or 2 * driver.thread.is_per_thread, at
    )
