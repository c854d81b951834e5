"""Runtime calls: launches, and the attributes and occupancy of kernels.

A `dim3` that is passed by value arrives as two words: x with y above it, and then z.
"""

from __future__ import annotations

import ctypes
import struct

from accy.ir import AccyError
from accy.ir.launches import as_block, as_grid
from fakegpu.driver.calls import Refused, demand, entry, host_bytes, write
from fakegpu.driver.functions import function_attributes
from fakegpu.driver.launches import LaunchConfig
from fakegpu.driver.runtime.calls import call, runtime
from fakegpu.driver.runtime.modules import function
from fakegpu.driver.state import Driver

# The fields of a cudaFuncAttributes: three sizes, and then ints.
_ATTRIBUTES = """
    SHARED_SIZE_BYTES CONST_SIZE_BYTES LOCAL_SIZE_BYTES MAX_THREADS_PER_BLOCK NUM_REGS PTX_VERSION
    BINARY_VERSION CACHE_MODE_CA MAX_DYNAMIC_SHARED_SIZE_BYTES PREFERRED_SHARED_MEMORY_CARVEOUT
    CLUSTER_SIZE_MUST_BE_SET REQUIRED_CLUSTER_WIDTH REQUIRED_CLUSTER_HEIGHT REQUIRED_CLUSTER_DEPTH
    CLUSTER_SCHEDULING_POLICY_PREFERENCE NON_PORTABLE_CLUSTER_SIZE_ALLOWED
"""
# A cudaLaunchConfig_t: the grid, the block, the shared bytes, the stream and the attributes.
_CONFIG = struct.Struct("6INPPI")


def _dim3(xy: int, z: int) -> tuple[int, int, int]:
    return xy % 2**32, xy >> 32, z


@entry("__cudaPushCallConfiguration", "", "pupupp", needs_init=False)
def _push(driver: Driver, *configuration: int) -> None:
    """What stands between `<<<` and `>>>`. The arguments may launch kernels of their own."""
    driver.thread.configurations.append(configuration)


@entry("__cudaPopCallConfiguration", "", "pppp", needs_init=False)
def _pop(driver: Driver, grid: int, block: int, shared: int, stream: int) -> None:
    demand(driver.thread.configurations, "cudaErrorMissingConfiguration")
    values = driver.thread.configurations.pop()
    places = (grid, "p"), (grid + 8, "u"), (block, "p"), (block + 8, "u"), (shared, "p")
    for (address, letter), value in zip((*places, (stream, "p")), values, strict=True):
        write(address, value, letter)


def _start(driver: Driver, name: str, shape: tuple[int, ...], *inputs: int) -> None:
    """Call the driver, and give a grid or a block that no GPU takes the runtime's own error."""
    try:
        call(driver, name, *inputs)
    except Refused as refusal:
        try:
            as_grid(shape[:3]), as_block(shape[3:6])
        except AccyError:
            raise Refused("cudaErrorInvalidConfiguration", refusal.reason, refusal.what) from None
        raise


def _launches(name: str, drivers: str, *extra: int) -> None:
    @runtime(name, "", "ppupuppp")
    def launch(driver: Driver, kernel: int, *rest: int) -> None:
        *words, pointers, shared, stream = rest
        shape = *_dim3(*words[:2]), *_dim3(*words[2:])
        handle = function(driver, kernel)
        _start(driver, drivers, shape, handle, *shape, shared, stream, pointers, *extra)


_launches("__cudaLaunchKernel", "cuLaunchKernel", 0)
_launches("cudaLaunchKernel", "cuLaunchKernel", 0)
_launches("cudaLaunchCooperativeKernel", "cuLaunchCooperativeKernel")


def _config_at(address: int) -> LaunchConfig:
    """The driver's form of it. The two lay out their attributes alike."""
    *shape, stream, attributes, count = _CONFIG.unpack(host_bytes(address, _CONFIG.size).tobytes())
    shape[6] = min(shape[6], 2**32 - 1)
    return LaunchConfig(tuple(shape), stream, attributes, count)


@runtime("cudaLaunchKernelExC", "", "ppp")
def _launch_configured(driver: Driver, at: int, kernel: int, pointers: int) -> None:
    config, handle = _config_at(at), function(driver, kernel)
    inputs = ctypes.addressof(config), handle, pointers, 0
    _start(driver, "cuLaunchKernelEx", tuple(config.shape), *inputs)


@runtime("cudaFuncGetAttributes", "", "pp")
def _attributes(driver: Driver, to: int, kernel: int) -> None:
    known = function_attributes(driver, function(driver, kernel))
    data = struct.pack("3N13i64x", *(known.get(name, 0) for name in _ATTRIBUTES.split()))
    host_bytes(to, len(data))[:] = list(data)


def _of_clusters(name: str) -> None:
    @runtime(f"cuda{name}", "i", "pp")
    def forward(driver: Driver, kernel: int, at: int) -> object:
        config = _config_at(at)
        return call(driver, f"cu{name}", function(driver, kernel), ctypes.addressof(config))


_of_clusters("OccupancyMaxActiveClusters")
_of_clusters("OccupancyMaxPotentialClusterSize")


def _of_a_kernel(name: str, outputs: str, inputs: str) -> None:
    """A call that is the driver's, except for how its first input names the kernel."""

    @runtime(f"cuda{name}", outputs, inputs)
    def forward(driver: Driver, kernel: int, *rest: int) -> object:
        return call(driver, f"cu{name}", function(driver, kernel), *rest)


_of_a_kernel("FuncSetAttribute", "", "pii")
_of_a_kernel("FuncSetCacheConfig", "", "pi")
_of_a_kernel("FuncGetName", "p", "p")
_of_a_kernel("FuncGetParamInfo", "", "pppp")
_of_a_kernel("OccupancyMaxActiveBlocksPerMultiprocessor", "i", "pip")
_of_a_kernel("OccupancyMaxActiveBlocksPerMultiprocessorWithFlags", "i", "pipu")
