"""Entry points: launching kernels and host functions."""

from __future__ import annotations

import ctypes
import math
import sys
from dataclasses import replace

import numpy as np
from cuda.bindings.driver import CUlaunchAttributeID

from accy.backends.ptx.symbols import user_name
from accy.ir import AccyError
from accy.ir.launches import as_block, as_grid
from accy.runtime.device import Dispatch
from fakegpu.driver.calls import Refused, demand, entry, explain, host_bytes, read
from fakegpu.driver.functions import Function
from fakegpu.driver.state import Driver
from fakegpu.driver.streams import context_of
from fakegpu.emulator.calls import TrapError
from fakegpu.emulator.spaces import Space
from fakegpu.emulator.syntax import Variable

# A trap is LAUNCH_FAILED, and so is what no GPU would notice, such as a race.
_FAULTS = {
    "out_of_bounds": "ILLEGAL_ADDRESS",
    "misaligned": "MISALIGNED_ADDRESS",
    "assertion": "ASSERT",
    "timeout": "LAUNCH_TIMEOUT",
}
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
_ATTRIBUTE_BYTES = 72
_HINTS = {
    int(getattr(CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}"))
    for name in ("IGNORE", "ACCESS_POLICY_WINDOW", "SYNCHRONIZATION_POLICY", "PRIORITY")
}


class _Config(ctypes.Structure):
    """A CUlaunchConfig. `shape` is the grid, the block and the shared bytes."""

    _fields_ = (
        ("shape", ctypes.c_uint * 7),
        ("stream", ctypes.c_uint64),
        ("attributes", ctypes.c_uint64),
        ("attribute_count", ctypes.c_uint),
    )


@entry("cuLaunchKernel", "", "puuuuuuuppp")
def _launch(driver: Driver, handle: int, *rest: int) -> None:
    *shape, shared, stream, pointers, extra = rest
    context, function = context_of(driver, stream), driver.find(Function, handle)
    demand(function.context is context, "INVALID_HANDLE")
    try:
        grid, block = as_grid(shape[:3]), as_block(shape[3:])
    except AccyError:
        raise Refused("INVALID_VALUE") from None
    code = function.code
    demand(math.prod(block) <= function.most_threads and code.required_block in (None, block))
    demand(shared <= function.most_dynamic_shared)
    args = [np.void(each) for each in _arguments(function, pointers, extra)]

    def has(kind: str) -> bool:
        opcodes = driver.machine.opcodes(kind)
        return bool(opcodes) and any(x.opcode.startswith(opcodes) for x in code.instructions)

    context.is_hung |= has("hang")
    if has("address"):
        context.fault = "ILLEGAL_ADDRESS"
    if context.is_hung or context.fault:
        return
    loaded = replace(function.kernel.loaded, layout=lambda each: _layout(driver, function, each))
    kernel = replace(function.kernel, loaded=loaded)
    try:
        driver.emulator.launch(kernel, grid=grid, block=block, args=args, shared_bytes=shared)
    except AccyError as error:
        # What the emulator lacks is no fault of the kernel's, and leaves the context sound.
        demand(error.kind != "unsupported", "NOT_SUPPORTED", str(error))
        # A launch does not wait, so it is the next call that fails.
        kind = "trap" if isinstance(error, TrapError) else error.kind
        context.fault = _FAULTS.get(kind, "LAUNCH_FAILED")
        explain(f"{error.kind}: {error}")
    finally:
        sys.stdout.flush()


@entry("cuLaunchKernelEx", "", "pppp")
def _launch_configured(driver: Driver, at: int, handle: int, pointers: int, extra: int) -> None:
    demand(at)
    config = _Config.from_address(at)
    for i in range(config.attribute_count):
        attribute = read(config.attributes + i * _ATTRIBUTE_BYTES, "i")
        reason = f"the stand-in driver does not have launch attribute {attribute}"
        demand(attribute in _HINTS, "NOT_SUPPORTED", reason)
    _launch(driver, handle, *config.shape, config.stream, pointers, extra)


@entry("cuLaunchHostFunc", "", "ppp")
def _call_host(driver: Driver, stream: int, function: int, data: int) -> None:
    demand(function)
    if not context_of(driver, stream).is_hung:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)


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


def _layout(
    driver: Driver, function: Function, dispatch: Dispatch
) -> tuple[Space, dict[Variable, int]]:
    """All memory, each allocation named after a parameter or variable that points to its start."""
    names = {block: user_name(variable.name) for variable, block in function.variables.items()}
    for param, arg in zip(dispatch.module.params, dispatch.args, strict=True):
        assert isinstance(arg, np.void)
        if block := driver.heap.blocks.get(int.from_bytes(arg.tobytes(), "little")):
            names.setdefault(block, param.name)
    addresses = {variable: block.address for variable, block in function.variables.items()}
    return driver.heap.space(names), addresses
