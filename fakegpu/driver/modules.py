"""Entry points: modules, their globals, and their functions with attributes and occupancy."""

from __future__ import annotations

import ctypes
import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from cuda.bindings.driver import CUfunction_attribute, CUjit_option

from accy.backends.interp.storage import Storage
from accy.ir import WARP, AccyError
from accy.ir.launches import MAX_THREADS
from accy.ir.targets import MAX_STATIC_SHARED_BYTES
from accy.runtime import device
from fakegpu.driver.calls import Refused, demand, entry, lasting, read, read_text, write, write_text
from fakegpu.driver.devices import attributes
from fakegpu.driver.heap import Block
from fakegpu.driver.state import Driver, Resource
from fakegpu.emulator.launch import initial_bytes
from fakegpu.emulator.parser import parse
from fakegpu.emulator.syntax import Unit, Variable

_BINARIES = {b"\x7fELF": "a cubin", b"\x50\xed\x55\xba": "a fatbin", b"\x7fTil": "Tile IR"}
_ATTRIBUTES = {int(a): a.name.removeprefix("CU_FUNC_ATTRIBUTE_") for a in CUfunction_attribute}
_LOGS = {
    "error": (
        CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
        CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ),
    "info": (CUjit_option.CU_JIT_INFO_LOG_BUFFER, CUjit_option.CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES),
}
# PTX 9 goes with CUDA 13. Any minor version is taken, so that a newer NVRTC will do.
_LATER_VERSION = re.compile(r"^[ \t]*\.version\s+([1-9]\d+\.\d+)", re.MULTILINE)
# The emulator assigns no registers. This many never limit a block.
_REGISTERS = 32


@dataclass(eq=False)
class _Module(Resource):
    unit: Unit
    variables: dict[str, Block] = field(default_factory=dict)
    functions: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class Function(Resource):
    """`variables` has the memory of each that the entry can name."""

    module: int
    kernel: device.Module
    variables: dict[Variable, Block]
    most_dynamic_shared: int
    carveout: int = -1

    @property
    def most_threads(self) -> int:
        code = self.kernel.loaded.program.function
        return code.max_threads or math.prod(code.required_block or (MAX_THREADS,))

    @property
    def params(self) -> list[tuple[int, int]]:
        """The offset and the size of each."""
        layout, end = [], 0
        for param in self.kernel.loaded.program.function.params:
            start = end + -end % param.align
            layout.append((start, param.nbytes))
            end = start + param.nbytes
        return layout


@entry("cuModuleLoadData", "p", "p")
@entry("cuModuleLoadFatBinary", "p", "p")
@entry("cuModuleLoadDataEx", "p", "pupp")
def _load_data(driver: Driver, image: int, count: int = 0, keys: int = 0, values: int = 0) -> int:
    demand(image and (values or not count))
    slots = {read(keys, "i", i): values + 8 * i for i in range(count)}
    logs = dict.fromkeys(_LOGS, "")
    try:
        return _load(driver, ctypes.string_at(image))
    except Refused as refusal:
        logs["error"] = refusal.reason
        if _LOGS["error"][0] in slots:
            refusal.reason = ""
        raise
    finally:
        for name, (buffer, size) in _LOGS.items():
            if buffer in slots and size in slots and (room := read(slots[size], "u")):
                write(slots[size], write_text(read(slots[buffer]), room, logs[name]) - 1)


@entry("cuLibraryLoadData", "p", "pppuppu")
def _load_library(driver: Driver, image: int, keys: int, values: int, count: int, *_: int) -> int:
    """A library is a module of the current context here, and its kernels are functions."""
    return _load_data(driver, image, count, keys, values)


@entry("cuLibraryGetModule", "p", "p")
@entry("cuKernelGetFunction", "p", "p")
def _itself(driver: Driver, handle: int) -> int:
    driver.find(Resource, handle)
    return handle


@entry("cuModuleLoad", "p", "p")
def _load_file(driver: Driver, path: int) -> int:
    demand(path)
    try:
        return _load(driver, Path(os.fsdecode(ctypes.string_at(path))).read_bytes())
    except OSError:
        raise Refused("FILE_NOT_FOUND") from None


def _load(driver: Driver, image: bytes) -> int:
    context = driver.current()
    if binary := _BINARIES.get(image[:4]):
        raise Refused(
            "NO_BINARY_FOR_GPU",
            f"the stand-in driver runs only PTX, and this is {binary}. "
            "Load PTX instead, as from nvrtcGetPTX or nvcc -ptx.",
        )
    text = driver.machine.misrounded(image.partition(b"\0")[0].decode(errors="replace"))
    demand(re.search(r"\.version\b", text), "INVALID_IMAGE", "the image is not PTX")
    if later := _LATER_VERSION.search(text):
        raise Refused(
            "UNSUPPORTED_PTX_VERSION", f"the stand-in driver is older than PTX {later[1]}"
        )
    try:
        unit = parse(text)
        is_runnable = unit.sm <= driver.machine.sm
        demand(is_runnable, "INVALID_PTX", f"sm_{driver.machine.sm} cannot run sm_{unit.sm} code")
        kernels = {name: driver.emulator.load(text, entry=name) for name in unit.entries}
    except AccyError as error:
        is_ours = error.kind == "unsupported"
        raise Refused("NOT_SUPPORTED" if is_ours else "INVALID_PTX", str(error)) from None
    module = _Module(context, unit)
    handle = driver.keep(module)
    variables = {
        each: driver.heap.place(Storage(each.nbytes), "variable", context, context.gpu)
        for each in unit.variables
    }
    addresses = {variable: block.address for variable, block in variables.items()}
    for variable, block in variables.items():
        contents = initial_bytes(unit, variable, addresses).ljust(variable.nbytes, b"\0")
        block.storage.upload(np.frombuffer(contents, np.uint8))
        module.variables[variable.name] = block
    for name, kernel in kernels.items():
        kernel = replace(kernel, loaded=replace(kernel.loaded, storage={}), globals={})
        room = MAX_STATIC_SHARED_BYTES - kernel.static_shared_bytes
        module.functions[name] = driver.keep(Function(context, handle, kernel, variables, room))
    return handle


@entry("cuModuleUnload", "", "p")
@entry("cuLibraryUnload", "", "p")
def _unload(driver: Driver, handle: int) -> None:
    driver.current()
    module = driver.find(_Module, handle)
    blocks = set(module.variables.values())
    for function in module.functions.values():
        blocks.update(driver.find(Function, function).variables.values())
        del driver.resources[function]
    for block in blocks:
        driver.heap.free(block.address, "variable")
    del driver.resources[handle]


@entry("cuModuleGetFunction", "p", "pp")
@entry("cuLibraryGetKernel", "p", "pp")
def _function(driver: Driver, handle: int, name: int) -> int:
    functions = driver.find(_Module, handle).functions
    demand(read_text(name) in functions, "NOT_FOUND")
    return functions[read_text(name)]


@entry("cuModuleGetFunctionCount", "u", "p")
def _function_count(driver: Driver, handle: int) -> int:
    return len(driver.find(_Module, handle).functions)


@entry("cuModuleGetGlobal", "pp", "pp")
@entry("cuLibraryGetGlobal", "pp", "pp")
def _global(driver: Driver, handle: int, name: int) -> tuple[int, int]:
    variables = driver.find(_Module, handle).variables
    demand(read_text(name) in variables, "NOT_FOUND")
    block = variables[read_text(name)]
    return block.address, block.storage.nbytes


@entry("cuFuncGetModule", "p", "p")
def _module(driver: Driver, handle: int) -> int:
    return driver.find(Function, handle).module


@entry("cuFuncGetName", "p", "p")
def _name(driver: Driver, handle: int) -> int:
    return lasting(driver.find(Function, handle).kernel.loaded.program.function.name)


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
        "PTX_VERSION": driver.find(_Module, function.module).unit.sm,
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
