"""Entry points: a module's functions, with their attributes and occupancy."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from cuda.bindings.driver import CUfunction_attribute

from accy.ir import WARP, AccyError
from accy.ir.launches import MAX_THREADS
from accy.ir.targets import MAX_STATIC_SHARED_BYTES
from accy.ptx_kernel import PtxKernel
from accy.runtime import handles
from fakegpu.driver.calls import Refused, demand, entry, lasting, write
from fakegpu.driver.devices import attributes
from fakegpu.driver.heap import HeapBlock
from fakegpu.driver.names import named_kernel
from fakegpu.driver.state import Driver, Resource
from fakegpu.emulator import EmulatedDevice
from fakegpu.emulator.execution.launch import MOST_BLOCKS_IN_CLUSTER
from fakegpu.emulator.parsing import syntax
from fakegpu.emulator.parsing.syntax import Unit, Variable

_ATTRIBUTES = {int(a): a.name.removeprefix("CU_FUNC_ATTRIBUTE_") for a in CUfunction_attribute}
# The emulator assigns no registers. This many never limit a block.
REGISTERS = 32
_PORTABLE_CLUSTER_SIZE = 8
_LOAD_ERRORS = {"unsupported": "NOT_SUPPORTED", "out_of_memory": "OUT_OF_MEMORY"}


def load_error(error: AccyError, what: str) -> Refused:
    return Refused(_LOAD_ERRORS.get(error.kind, "INVALID_PTX"), str(error), what)


@dataclass(eq=False)
class Function(Resource):
    """An entry of the module in `text`. `variables` has the memory of each that it can name.

    It is decoded when it is first needed, so that one which the emulator refuses blocks no other.
    """

    module: int
    emulator: EmulatedDevice
    text: str = field(repr=False)
    unit: Unit = field(repr=False)
    code: syntax.Function = field(repr=False)
    variables: dict[Variable, HeapBlock]
    carveout: int = -1
    allows_large_clusters: bool = False

    @cached_property
    def source(self) -> PtxKernel:
        """It has the names that reports use."""
        return named_kernel(self.text, self.unit, self.code)

    @cached_property
    def kernel(self) -> handles.Module:
        """All the entries of a module share its variables, so those are kept in the heap."""
        try:
            kernel = self.emulator.load(self.text, entry=self.code.name)
        except AccyError as error:
            raise load_error(error, f"kernel {self.source.name}") from None
        return replace(kernel, loaded=replace(kernel.loaded, storage={}), globals={})

    @cached_property
    def most_dynamic_shared(self) -> int:
        return MAX_STATIC_SHARED_BYTES - self.kernel.static_shared_bytes

    @property
    def most_threads(self) -> int:
        return self.code.max_threads or math.prod(self.code.required_block or (MAX_THREADS,))

    @property
    def most_blocks(self) -> int:
        """In a cluster."""
        most = MOST_BLOCKS_IN_CLUSTER if self.allows_large_clusters else _PORTABLE_CLUSTER_SIZE
        return min(most, self.code.max_cluster_size or most)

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
@entry("cuKernelGetLibrary", "p", "p")
def _module(driver: Driver, handle: int) -> int:
    return driver.find(Function, handle).module


@entry("cuFuncGetName", "p", "p")
@entry("cuKernelGetName", "p", "p")
def _name(driver: Driver, handle: int) -> int:
    return lasting(driver.find(Function, handle).code.name)


@entry("cuFuncGetParamInfo", "", "pppp")
@entry("cuKernelGetParamInfo", "", "pppp")
def _param_info(driver: Driver, handle: int, index: int, offset: int, size: int) -> None:
    params = driver.find(Function, handle).params
    demand(index < len(params) and offset)
    write(offset, params[index][0])
    write(size, params[index][1])


@entry("cuFuncGetAttribute", "i", "ip")
@entry("cuKernelGetAttribute", "i", "ip")
def _get_attribute(driver: Driver, attribute: int, handle: int) -> int:
    name = _ATTRIBUTES.get(attribute, "MAX")
    demand(name != "MAX")
    return function_attributes(driver, handle).get(name, 0)


def function_attributes(driver: Driver, handle: int) -> dict[str, int]:
    """Any other is 0."""
    function = driver.find(Function, handle)
    width, height, depth = function.code.required_cluster or (0, 0, 0)
    return {
        "MAX_THREADS_PER_BLOCK": function.most_threads,
        "SHARED_SIZE_BYTES": function.kernel.static_shared_bytes,
        "CONST_SIZE_BYTES": sum(v.nbytes for v in function.variables if v.space == "const"),
        "LOCAL_SIZE_BYTES": function.kernel.loaded.program.bytes_in("local"),
        "NUM_REGS": REGISTERS,
        "PTX_VERSION": function.unit.sm,
        "BINARY_VERSION": driver.machine.sm,
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": function.most_dynamic_shared,
        "PREFERRED_SHARED_MEMORY_CARVEOUT": function.carveout,
        "CLUSTER_SIZE_MUST_BE_SET": function.code.needs_clusters,
        "REQUIRED_CLUSTER_WIDTH": width,
        "REQUIRED_CLUSTER_HEIGHT": height,
        "REQUIRED_CLUSTER_DEPTH": depth,
        "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": function.allows_large_clusters,
    }


@entry("cuKernelSetAttribute", "", "iip")
def _set_kernel_attribute(driver: Driver, attribute: int, value: int, handle: int) -> None:
    _set_attribute(driver, handle, attribute, value)


@entry("cuFuncLoad", "", "p")
def _load(driver: Driver, handle: int) -> None:
    function_attributes(driver, handle)


@entry("cuFuncSetAttribute", "", "pii")
def _set_attribute(driver: Driver, handle: int, attribute: int, value: int) -> None:
    function, name = driver.find(Function, handle), _ATTRIBUTES.get(attribute)
    if name == "MAX_DYNAMIC_SHARED_SIZE_BYTES":
        demand(0 <= value <= driver.machine.shared_bytes - function.kernel.static_shared_bytes)
        function.most_dynamic_shared = value
    elif name == "NON_PORTABLE_CLUSTER_SIZE_ALLOWED":
        function.allows_large_clusters = bool(value)
    elif name == "CLUSTER_SCHEDULING_POLICY_PREFERENCE":
        demand(0 <= value <= 2)
    else:
        demand(name == "PREFERRED_SHARED_MEMORY_CARVEOUT" and -1 <= value <= 100)
        function.carveout = value


@entry("cuFuncSetCacheConfig", "", "pi")
@entry("cuKernelSetCacheConfig", "", "pi")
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


def resident_blocks(driver: Driver, handle: int, threads: int, dynamic: int) -> int:
    """How many blocks the whole GPU holds at once."""
    processors = attributes(driver.machine)["MULTIPROCESSOR_COUNT"]
    return processors * _active_blocks(driver, handle, threads, dynamic)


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
