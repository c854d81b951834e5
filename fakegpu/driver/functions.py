"""Entry points: a module's functions, with their attributes and occupancy."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass

from cuda.bindings.driver import CUfunction_attribute

from accy.ir import WARP
from accy.ir.launches import MAX_THREADS
from accy.runtime import device
from fakegpu.driver.calls import demand, entry, lasting, write
from fakegpu.driver.devices import attributes
from fakegpu.driver.heap import Block
from fakegpu.driver.state import Driver, Resource
from fakegpu.emulator import syntax
from fakegpu.emulator.syntax import Variable

_ATTRIBUTES = {int(a): a.name.removeprefix("CU_FUNC_ATTRIBUTE_") for a in CUfunction_attribute}
# The emulator assigns no registers. This many never limit a block.
_REGISTERS = 32


@dataclass(eq=False)
class Function(Resource):
    """`sm` is what its PTX targets. `variables` has the memory of each that it can name."""

    module: int
    sm: int
    kernel: device.Module
    variables: dict[Variable, Block]
    most_dynamic_shared: int
    carveout: int = -1

    @property
    def code(self) -> syntax.Function:
        code: syntax.Function = self.kernel.loaded.program.function
        return code

    @property
    def most_threads(self) -> int:
        return self.code.max_threads or math.prod(self.code.required_block or (MAX_THREADS,))

    @property
    def params(self) -> list[tuple[int, int]]:
        """The offset and the size of each."""
        layout, end = [], 0
        for param in self.kernel.loaded.program.params:
            start = end + -end % param.align
            layout.append((start, param.nbytes))
            end = start + param.nbytes
        return layout


@entry("cuFuncGetModule", "p", "p")
def _module(driver: Driver, handle: int) -> int:
    return driver.find(Function, handle).module


@entry("cuFuncGetName", "p", "p")
def _name(driver: Driver, handle: int) -> int:
    return lasting(driver.find(Function, handle).code.name)


@entry("cuFuncGetParamInfo", "", "pppp")
def _param_info(driver: Driver, handle: int, index: int, offset: int, size: int) -> None:
    params = driver.find(Function, handle).params
    demand(index < len(params) and offset)
    write(offset, params[index][0])
    write(size, params[index][1])


@entry("cuFuncGetAttribute", "i", "ip")
def _get_attribute(driver: Driver, attribute: int, handle: int) -> int:
    function = driver.find(Function, handle)
    name = _ATTRIBUTES.get(attribute, "MAX")
    demand(name != "MAX")
    known: dict[str, int] = {
        "MAX_THREADS_PER_BLOCK": function.most_threads,
        "SHARED_SIZE_BYTES": function.kernel.static_shared_bytes,
        "CONST_SIZE_BYTES": sum(v.nbytes for v in function.variables if v.space == "const"),
        "LOCAL_SIZE_BYTES": function.kernel.loaded.program.bytes_in("local"),
        "NUM_REGS": _REGISTERS,
        "PTX_VERSION": function.sm,
        "BINARY_VERSION": driver.machine.sm,
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": function.most_dynamic_shared,
        "PREFERRED_SHARED_MEMORY_CARVEOUT": function.carveout,
    }
    return known.get(name, 0)


@entry("cuFuncSetAttribute", "", "pii")
def _set_attribute(driver: Driver, handle: int, attribute: int, value: int) -> None:
    function, name = driver.find(Function, handle), _ATTRIBUTES.get(attribute)
    if name == "MAX_DYNAMIC_SHARED_SIZE_BYTES":
        demand(0 <= value <= driver.machine.shared_bytes - function.kernel.static_shared_bytes)
        function.most_dynamic_shared = value
    else:
        demand(name == "PREFERRED_SHARED_MEMORY_CARVEOUT" and -1 <= value <= 100)
        function.carveout = value


@entry("cuFuncSetCacheConfig", "", "pi")
def _cache_config(driver: Driver, handle: int, preference: int) -> None:
    driver.find(Function, handle)
    demand(0 <= preference <= 3)


@entry("cuOccupancyMaxActiveBlocksPerMultiprocessor", "i", "pip")
@entry("cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags", "i", "pipu")
def _active_blocks(driver: Driver, handle: int, threads: int, dynamic: int, flags: int = 0) -> int:
    function, limits = driver.find(Function, handle), attributes(driver.machine)
    demand(threads > 0)
    if threads > function.most_threads or dynamic > function.most_dynamic_shared:
        return 0
    shared = function.kernel.static_shared_bytes + dynamic
    shared += limits["RESERVED_SHARED_MEMORY_PER_BLOCK"]
    return min(
        limits["MAX_BLOCKS_PER_MULTIPROCESSOR"],
        limits["MAX_THREADS_PER_MULTIPROCESSOR"] // (threads + -threads % WARP),
        limits["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"] // max(shared, 1),
    )


@entry("cuOccupancyMaxPotentialBlockSize", "ii", "pppi")
@entry("cuOccupancyMaxPotentialBlockSizeWithFlags", "ii", "pppiu")
def _best_block(
    driver: Driver, handle: int, sizer: int, dynamic: int, limit: int, flags: int = 0
) -> tuple[int, int]:
    """The least grid and the largest block that keep the most threads active."""
    demand(limit >= 0)
    most = min(limit or MAX_THREADS, driver.find(Function, handle).most_threads)
    shared = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(sizer) if sizer else lambda _: dynamic
    sizes = (most, *reversed(range(WARP, most, WARP)))
    blocks = {size: _active_blocks(driver, handle, size, shared(size)) for size in sizes}
    best = max(blocks, key=lambda size: size * blocks[size])
    processors = attributes(driver.machine)["MULTIPROCESSOR_COUNT"]
    return blocks[best] * processors, best if blocks[best] else 0
