"""Entry points: loading modules, and finding their functions and globals."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass, field, replace

import numpy as np
from cuda.bindings.driver import CUjit_option

from accy.backends.interp.storage import Storage
from accy.ir import AccyError
from accy.ir.targets import MAX_STATIC_SHARED_BYTES
from accy.runtime import device
from fakegpu.driver.calls import Refused, demand, entry, read, read_text, write, write_text
from fakegpu.driver.functions import Function
from fakegpu.driver.heap import Block
from fakegpu.driver.state import Driver, Resource
from fakegpu.emulator import limits
from fakegpu.emulator.launch import initial_bytes
from fakegpu.emulator.parser import parse
from fakegpu.emulator.syntax import Variable

_BINARIES = {b"\x7fELF": "a cubin", b"\x50\xed\x55\xba": "a fatbin", b"\x7fTil": "Tile IR"}
_LOAD_ERRORS = {"unsupported": "NOT_SUPPORTED", "out_of_memory": "OUT_OF_MEMORY"}
_LOGS = {
    "error": (
        CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
        CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ),
    "info": (CUjit_option.CU_JIT_INFO_LOG_BUFFER, CUjit_option.CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES),
}
# PTX 9 goes with CUDA 13. Any minor version is taken, so that a newer NVRTC will do.
_LATER_VERSION = re.compile(r"^[ \t]*\.version\s+([1-9]\d+\.\d+)", re.MULTILINE)


@dataclass(eq=False)
class _Module(Resource):
    variables: dict[Variable, Block]
    functions: dict[str, int] = field(default_factory=dict)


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
        with open(ctypes.string_at(path), "rb") as file:
            # What is cut off here would be past the limit even at four bytes a character.
            image = file.read(4 * (limits.CHARACTERS + 2))
    except OSError:
        raise Refused("FILE_NOT_FOUND") from None
    return _load(driver, image)


def _load(driver: Driver, image: bytes) -> int:
    context = driver.current()
    if binary := _BINARIES.get(image[:4]):
        raise Refused(
            "NO_BINARY_FOR_GPU",
            f"the stand-in driver runs only PTX, and this is {binary}. "
            "Load PTX instead, as from nvrtcGetPTX or nvcc -ptx.",
        )
    text = driver.machine.misrounded(image.partition(b"\0")[0].decode("utf-8-sig", "replace"))
    demand(re.search(r"\.version\b", text), "INVALID_IMAGE", "the image is not PTX")
    if later := _LATER_VERSION.search(text):
        raise Refused(
            "UNSUPPORTED_PTX_VERSION", f"the stand-in driver is older than PTX {later[1]}"
        )
    try:
        unit = parse(text)
        is_runnable = unit.sm <= driver.machine.sm
        demand(is_runnable, "INVALID_PTX", f"sm_{driver.machine.sm} cannot run sm_{unit.sm} code")
        kernels = {name: _without_variables(driver, text, name) for name in unit.entries}
    except AccyError as error:
        raise Refused(_LOAD_ERRORS.get(error.kind, "INVALID_PTX"), str(error)) from None
    variables = {
        each: driver.heap.place(Storage(each.nbytes), "variable", context, context.gpu)
        for each in unit.variables
    }
    addresses = {variable: block.address for variable, block in variables.items()}
    for variable, block in variables.items():
        contents = initial_bytes(unit, variable, addresses).ljust(variable.nbytes, b"\0")
        block.storage.upload(np.frombuffer(contents, np.uint8))
    module = _Module(context, variables)
    handle = driver.keep(module)
    for name, kernel in kernels.items():
        room = MAX_STATIC_SHARED_BYTES - kernel.static_shared_bytes
        function = Function(context, handle, unit.sm, kernel, variables, room)
        module.functions[name] = driver.keep(function)
    return handle


def _without_variables(driver: Driver, text: str, name: str) -> device.Module:
    """All the entries of a module share its variables, so those are kept in the heap."""
    kernel = driver.emulator.load(text, entry=name)
    return replace(kernel, loaded=replace(kernel.loaded, storage={}), globals={})


@entry("cuModuleUnload", "", "p")
@entry("cuLibraryUnload", "", "p")
def _unload(driver: Driver, handle: int) -> None:
    driver.current()
    module = driver.find(_Module, handle)
    for function in module.functions.values():
        del driver.resources[function]
    for block in module.variables.values():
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
    variables = {each.name: block for each, block in driver.find(_Module, handle).variables.items()}
    demand(read_text(name) in variables, "NOT_FOUND")
    block = variables[read_text(name)]
    return block.address, block.storage.nbytes
