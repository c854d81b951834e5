"""Entry points: launching kernels."""

from __future__ import annotations

import ctypes
import math
import sys
from typing import NamedTuple

from cuda.bindings.driver import CUlaunchAttributeID

from accy.ir import AccyError, Dim3, require
from accy.ir.launches import as_block, as_grid
from fakegpu.driver.calls import Refused, demand, entry, explain, host_bytes, missing, read
from fakegpu.driver.functions import Function, resident_blocks
from fakegpu.driver.state import Driver
from fakegpu.driver.streams import find_stream
from fakegpu.emulator.execution.launch import cluster_of
from fakegpu.emulator.instructions.calls import TrapError
from fakegpu.session.callers import libc
from fakegpu.session.calls import Call
from fakegpu.session.launches import launch

# A trap is LAUNCH_FAILED, and so is what no GPU would notice, such as a divergent barrier.
_FAULTS = {
    "out_of_bounds": "ILLEGAL_ADDRESS",
    "misaligned": "MISALIGNED_ADDRESS",
    "assertion": "ASSERT",
    "timeout": "LAUNCH_TIMEOUT",
}
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
_ATTRIBUTE_BYTES = 72
_ATTRIBUTES = {int(a): a.name.removeprefix("CU_LAUNCH_ATTRIBUTE_") for a in CUlaunchAttributeID}
_HINTS = (
    "IGNORE", "ACCESS_POLICY_WINDOW", "SYNCHRONIZATION_POLICY", "PRIORITY",
    "CLUSTER_SCHEDULING_POLICY_PREFERENCE",
)  # fmt: skip


class LaunchAttributes(NamedTuple):
    is_dependent: bool = False
    is_cooperative: bool = False
    cluster: Dim3 | None = None


class LaunchConfig(ctypes.Structure):
    """A CUlaunchConfig. `shape` is the grid, the block and the shared bytes."""

    _fields_ = (
        ("shape", ctypes.c_uint * 7),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.c_uint64),
        ("attribute_count", ctypes.c_uint),
    )


@entry("cuLaunchKernel", "", "puuuuuuuppp")
def _launch(driver: Driver, handle: int, *rest: int, given: LaunchAttributes | None = None) -> None:
    given = given or LaunchAttributes()
    *shape, shared, stream_handle, pointers, extra = rest
    stream, function = find_stream(driver, stream_handle), driver.find(Function, handle)
    context, code = stream.context, function.code
    demand(function.context is context, "INVALID_HANDLE")
    grid, block = _checked_shape(function, shape, shared)
    _check_cluster(driver, function, grid, given.cluster)
    if given.is_cooperative:
        room = resident_blocks(driver, handle, math.prod(block), shared)
        if math.prod(grid) > room:
            reason = f"a cooperative launch may have {room} of its blocks here, not grid={grid}"
            raise Refused("COOPERATIVE_LAUNCH_TOO_LARGE", reason, f"kernel {function.source.name}")
    args = tuple(_arguments(function, pointers, extra))

    def has(kind: str) -> bool:
        opcodes = driver.machine.opcodes(kind)
        return bool(opcodes) and any(x.opcode.startswith(opcodes) for x in code.instructions)

    context.is_hung |= has("hang")
    if has("address"):
        context.fault = "ILLEGAL_ADDRESS"
    if context.is_hung or context.fault:
        return
    variables = {each.name: block.address for each, block in function.variables.items()}
    call = Call(
        function.source,
        grid,
        block,
        shared,
        args,
        variables,
        cluster=given.cluster,
        is_cooperative=given.is_cooperative,
    )
    try:
        libc().fflush(None)  # so that what a kernel prints follows what the program has
        with driver.watch.paused():
            work = launch(driver.emulator, function.kernel, call, driver.heap.storages())
        driver.submit(stream, work, is_dependent=given.is_dependent)
    except AccyError as error:
        # What the emulator lacks is no fault of the kernel's, and leaves the context sound.
        demand(error.kind != "unsupported", "NOT_SUPPORTED", str(error))
        # A launch does not wait, so it is the next call that fails.
        kind = "trap" if isinstance(error, TrapError) else error.kind
        context.fault = _FAULTS.get(kind, "LAUNCH_FAILED")
        explain(f"{error.kind}: {error}")
    finally:
        sys.stdout.flush()


def _checked_shape(function: Function, shape: list[int], shared: int) -> tuple[Dim3, Dim3]:
    """A program may ignore the error, so it is reported, unless the grid is only empty."""
    demand(all(shape[:3]))
    most, required = function.most_threads, function.code.required_block
    try:
        grid, block = as_grid(shape[:3]), as_block(shape[3:])
        require(math.prod(block) <= most, "bad_launch", f"it takes at most {most} threads")
        require(required in (None, block), "bad_launch", f"it takes a block of {required}")
        room = function.most_dynamic_shared
        advice = f"it may have {room:,} bytes of dynamic shared memory, not {shared:,}"
        require(shared <= room, "bad_launch", advice)
    except AccyError as error:
        reason = f"a GPU would refuse its launch: {error}"
        raise Refused("INVALID_VALUE", reason, f"kernel {function.source.name}") from None
    return grid, block


def _check_cluster(driver: Driver, function: Function, grid: Dim3, given: Dim3 | None) -> None:
    try:
        size = math.prod(cluster_of(function.code, grid, given and as_grid(given)) or ())
        most = function.most_blocks if driver.machine.sm >= 90 else 1
        require(size <= most, "bad_launch", f"its clusters may have {most} blocks, not {size}")
    except AccyError as error:
        reason = f"a GPU would refuse its launch: {error}"
        raise Refused("INVALID_CLUSTER_SIZE", reason, f"kernel {function.source.name}") from None


@entry("cuLaunchCooperativeKernel", "", "puuuuuuupp")
def _launch_cooperative(driver: Driver, handle: int, *rest: int) -> None:
    _launch(driver, handle, *rest, 0, given=LaunchAttributes(is_cooperative=True))


@entry("cuLaunchKernelEx", "", "pppp")
def _launch_configured(driver: Driver, at: int, handle: int, pointers: int, extra: int) -> None:
    demand(at)
    config = LaunchConfig.from_address(at)
    inputs = *config.shape, config.stream, pointers, extra
    _launch(driver, handle, *inputs, given=launch_attributes(config))


def launch_attributes(config: LaunchConfig) -> LaunchAttributes:
    given = LaunchAttributes()
    for i in range(config.attribute_count):
        start = config.attributes + i * _ATTRIBUTE_BYTES
        attribute, (x, y, z) = read(start, "i"), (read(start + 8, "u", j) for j in range(3))
        match name := _ATTRIBUTES.get(attribute, attribute):
            case "PROGRAMMATIC_STREAM_SERIALIZATION":
                given = given._replace(is_dependent=bool(x))
            case "COOPERATIVE":
                given = given._replace(is_cooperative=bool(x))
            case "CLUSTER_DIMENSION":
                given = given._replace(cluster=(x, y, z))
            case _ if name not in _HINTS:
                raise missing(f"launch attribute {attribute}")
    return given


def _arguments(function: Function, pointers: int, extra: int) -> list[bytes]:
    """Parameters carry no sizes, so those come from the PTX."""
    demand(not (pointers and extra))
    params = function.params
    if not (extra and params):
        return [
            host_bytes(read(pointers, index=i), size).tobytes()
            for i, (_, size) in enumerate(params)
        ]
    settings = {}
    while key := read(extra):
        demand(key in (_BUFFER_POINTER, _BUFFER_SIZE))
        settings[key] = read(extra, index=1)
        extra += 16
    demand(len(settings) == 2 and read(settings[_BUFFER_SIZE]) >= sum(params[-1]))
    packed = host_bytes(settings[_BUFFER_POINTER], sum(params[-1])).tobytes()
    return [packed[start : start + size] for start, size in params]
