"""Entry points: loading modules, and finding their functions and globals."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings.driver import CUjit_option

from accy.ir import AccyError
from accy.sanitizer import Storage
from fakegpu.driver import fatbins
from fakegpu.driver.calls import Refused, demand, entry, read, read_text, write, write_text
from fakegpu.driver.functions import Function, load_error
from fakegpu.driver.heap import HeapBlock
from fakegpu.driver.state import Driver, Resource
from fakegpu.emulator import limits
from fakegpu.emulator.execution.launch import initial_bytes
from fakegpu.emulator.parsing.parser import parse
from fakegpu.emulator.parsing.syntax import Unit, Variable
from fakegpu.session import journal

_BINARIES = {b"\x7fELF": "a cubin", b"\x7fTil": "Tile IR"}
_WHAT = "a module"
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
class Module(Resource):
    """`functions` has the handles of the entries that have been asked for."""

    text: str = field(repr=False)
    unit: Unit = field(repr=False)
    variables: dict[Variable, HeapBlock]
    handle: int = 0
    functions: dict[str, int] = field(default_factory=dict)

    def function(self, driver: Driver, name: str) -> int:
        demand(name in self.unit.entries, "NOT_FOUND")
        if name not in self.functions:
            code = self.text, self.unit, self.unit.entries[name]
            function = Function(self.context, self.handle, driver.emulator, *code, self.variables)
            self.functions[name] = driver.keep(function)
        return self.functions[name]

    def variable(self, name: str) -> HeapBlock:
        blocks = {each.name: block for each, block in self.variables.items()}
        demand(name in blocks, "NOT_FOUND")
        return blocks[name]


@entry("cuModuleLoadData", "p", "p")
@entry("cuModuleLoadFatBinary", "p", "p")
@entry("cuModuleLoadDataEx", "p", "pupp")
def _load_data(driver: Driver, image: int, count: int = 0, keys: int = 0, values: int = 0) -> int:
    demand(image and (values or not count))
    slots = {read(keys, "i", i): values + 8 * i for i in range(count)}
    logs = dict.fromkeys(_LOGS, "")
    try:
        return _load(driver, fatbins.image_at(image))
    except Refused as refusal:
        logs["error"] = refusal.reason
        if _LOGS["error"][0] in slots and not (refusal.what and journal.current()):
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


def load_fatbin(driver: Driver, address: int, managed: Mapping[str, HeapBlock | None]) -> int:
    """`managed` names the variables that the host uses too, with their memory if they have it."""
    return _load(driver, fatbins.image_at(address), managed)


def _load(driver: Driver, image: bytes, managed: Mapping[str, HeapBlock | None] = {}) -> int:
    context = driver.current()
    try:
        text, unit = _parsed(driver, image)
    except Refused as refusal:
        refusal.what = _WHAT
        raise
    variables = {}
    for each in unit.variables:
        if each.name in managed:
            block = managed[each.name] or driver.heap.allocate(each.nbytes, "managed", None, 0)
        else:
            block = driver.heap.place(Storage(each.nbytes), "variable", context, context.gpu)
        variables[each] = block
    addresses = {variable: block.address for variable, block in variables.items()}
    for variable, block in variables.items():
        if not managed.get(variable.name):
            contents = initial_bytes(unit, variable, addresses).ljust(variable.nbytes, b"\0")
            block.storage.upload(np.frombuffer(contents, np.uint8))
    module = Module(context, text, unit, variables)
    module.handle = driver.keep(module)
    return module.handle


def _parsed(driver: Driver, image: bytes) -> tuple[str, Unit]:
    if image.startswith(fatbins.MAGIC):
        image = fatbins.ptx_of(image, driver.machine.sm)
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
    except AccyError as error:
        raise load_error(error, _WHAT) from None
    is_runnable = unit.sm <= driver.machine.sm
    demand(is_runnable, "INVALID_PTX", f"sm_{driver.machine.sm} cannot run sm_{unit.sm} code")
    if ".loc" not in text and unit.entries:
        journal.note("some kernels have no line information: compile them with -lineinfo")
    return text, unit


@entry("cuModuleUnload", "", "p")
@entry("cuLibraryUnload", "", "p")
def _unload(driver: Driver, handle: int) -> None:
    driver.current()
    module = driver.find(Module, handle)
    for function in module.functions.values():
        del driver.resources[function]
    for block in module.variables.values():
        driver.heap.free(block.address, "variable")
    del driver.resources[handle]


@entry("cuModuleGetFunction", "p", "pp")
@entry("cuLibraryGetKernel", "p", "pp")
def _function(driver: Driver, handle: int, name: int) -> int:
    """Malformed code is refused here. What the emulator only lacks is refused when it is used."""
    function = driver.find(Module, handle).function(driver, read_text(name))
    try:
        driver.find(Function, function).kernel  # noqa: B018
    except Refused as refusal:
        if refusal.code != Refused("NOT_SUPPORTED").code:
            raise
    return function


@entry("cuModuleGetFunctionCount", "u", "p")
def _function_count(driver: Driver, handle: int) -> int:
    return len(driver.find(Module, handle).unit.entries)


@entry("cuModuleGetGlobal", "pp", "pp")
@entry("cuLibraryGetGlobal", "pp", "pp")
def _global(driver: Driver, handle: int, name: int) -> tuple[int, int]:
    block = driver.find(Module, handle).variable(read_text(name))
    return block.address, block.storage.nbytes
