"""Entry points: tensor maps, and how many clusters fit a GPU."""

from __future__ import annotations

import math

from fakegpu.driver.calls import demand, entry, host_bytes, read
from fakegpu.driver.functions import Function, resident_blocks
from fakegpu.driver.launches import LaunchConfig, launch_attributes
from fakegpu.driver.state import Driver
from fakegpu.emulator import tensor_maps
from fakegpu.emulator.tensor_maps import TensorMap


def _store(driver: Driver, at: int, tensor: TensorMap) -> None:
    """The reference wants `at` aligned to 64 bytes, but cuda-bindings does not align its own."""
    demand(driver.machine.sm >= 90, "NOT_SUPPORTED")
    problem = tensor.problem()
    demand(not problem, reason=f"a tensor map is not valid: {problem}")
    host_bytes(at, tensor_maps.NBYTES)[:] = list(tensor.to_bytes())


@entry("cuTensorMapEncodeTiled", "", "piupppppiiii")
def _encode(driver: Driver, at: int, type: int, rank: int, address: int, *rest: int) -> None:
    extents, strides, box, steps, interleave, swizzle, promotion, fill = rest
    demand(1 <= rank <= tensor_maps.MOST_DIMENSIONS and 0 <= promotion <= 3)
    arrays = (extents, "p", rank), (strides, "p", rank - 1), (box, "u", rank), (steps, "u", rank)
    a, b, c, d = ([read(start, letter, i) for i in range(count)] for start, letter, count in arrays)
    elemtype = tensor_maps.driver_type(type)
    _store(driver, at, TensorMap(address, elemtype, a, b, c, d, interleave, swizzle, fill))


@entry("cuTensorMapReplaceAddress", "", "pp")
def _replace_address(driver: Driver, at: int, address: int) -> None:
    tensor = TensorMap.read(host_bytes(at, tensor_maps.NBYTES).tobytes())
    _store(driver, at, tensor._replace(address=address))


def _room(driver: Driver, handle: int, at: int) -> int:
    demand(at)
    shape = LaunchConfig.from_address(at).shape
    return resident_blocks(driver, handle, math.prod(shape[3:6]), shape[6])


@entry("cuOccupancyMaxActiveClusters", "i", "pp")
def _active_clusters(driver: Driver, handle: int, at: int) -> int:
    function = driver.find(Function, handle)
    room, given = _room(driver, handle, at), launch_attributes(LaunchConfig.from_address(at))
    cluster = function.code.required_cluster or given.cluster
    size = math.prod(cluster) if cluster else 0
    demand(0 < size <= function.most_blocks, "INVALID_CLUSTER_SIZE")
    # The stand-in has few multiprocessors, but runs any cluster that an H100 would.
    return room and max(room // size, 1)


@entry("cuOccupancyMaxPotentialClusterSize", "i", "pp")
def _largest_cluster(driver: Driver, handle: int, at: int) -> int:
    function = driver.find(Function, handle)
    required = function.code.required_cluster
    size = math.prod(required) if required else function.most_blocks
    return size if _room(driver, handle, at) else 0
