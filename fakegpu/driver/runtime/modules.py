"""The calls with which nvcc's start-up code registers a file's fatbin, kernels and variables.

A fatbin is loaded in a context only when one of its kernels or variables is first used there.
"""

from __future__ import annotations

from typing import NamedTuple

from fakegpu.driver import modules
from fakegpu.driver.calls import demand, entry, read_text, write
from fakegpu.driver.runtime.calls import call, runtime, use_device
from fakegpu.driver.state import Driver


class _Registered(NamedTuple):
    """A fatbin's address serves as its handle."""

    fatbin: int
    name: str


# By the address of their stand-ins in host code. These belong to the process, not to a driver.
_KERNELS: dict[int, _Registered] = {}
_VARIABLES: dict[int, _Registered] = {}
# By the address of the pointer through which host code reaches each.
_MANAGED: dict[int, _Registered] = {}


@entry("__cudaRegisterFatBinary", "", "p", needs_init=False, returns=True)
def _register(driver: Driver, fatbin: int) -> int:
    return fatbin


@entry("__cudaRegisterFatBinaryEnd", "", "p", needs_init=False)
def _registered(driver: Driver, fatbin: int) -> None:
    """Nothing is loaded yet."""


@entry("__cudaUnregisterFatBinary", "", "p", needs_init=False)
def _unregister(driver: Driver, fatbin: int) -> None:
    for context in driver.contexts.values():
        context.fatbins.pop(fatbin, None)


def _registers(name: str, table: dict[int, _Registered]) -> None:
    @entry(name, "", "pppp", needs_init=False)
    def register(driver: Driver, fatbin: int, host: int, unused: int, symbol: int) -> None:
        table[host] = _Registered(fatbin, read_text(symbol))


_registers("__cudaRegisterFunction", _KERNELS)
_registers("__cudaRegisterVar", _VARIABLES)
_registers("__cudaRegisterManagedVar", _MANAGED)


@entry("__cudaInitModule", "", "p", needs_init=False, returns=True)
def _initialize(driver: Driver, fatbin: int) -> int:
    """Host code calls this before it first uses a `__managed__` variable."""
    call(driver, "cuInit", 0)
    if not driver.stack:
        use_device(driver, 0)
    _module(driver, fatbin)
    return True


def _module(driver: Driver, fatbin: int) -> modules.Module:
    loaded = driver.current().fatbins
    if fatbin not in loaded:
        pointers = {each.name: at for at, each in _MANAGED.items() if each.fatbin == fatbin}
        # The GPUs share a managed variable, so its memory is that of the first to load it.
        others = (each.fatbins.get(fatbin) for each in driver.contexts.values())
        first = next((driver.find(modules.Module, each) for each in others if each), None)
        managed = {name: first.variable(name) if first else None for name in pointers}
        loaded[fatbin] = modules.load_fatbin(driver, fatbin, managed)
        for name, at in pointers.items():
            write(at, driver.find(modules.Module, loaded[fatbin]).variable(name).address)
    return driver.find(modules.Module, loaded[fatbin])


def function(driver: Driver, kernel: int) -> int:
    """The driver's handle for a kernel, which is given by its address in host code or by that."""
    if kernel not in _KERNELS:
        demand(kernel in driver.resources, "cudaErrorInvalidDeviceFunction")
        return kernel
    fatbin, name = _KERNELS[kernel]
    return _module(driver, fatbin).function(driver, name)


def symbol(driver: Driver, variable: int) -> tuple[int, int]:
    """The address and the size of a `__device__`, `__constant__` or `__managed__` variable."""
    if (block := driver.heap.blocks.get(variable)) is None or block.kind != "managed":
        registered = _VARIABLES.get(variable) or _MANAGED.get(variable)
        demand(registered, "cudaErrorInvalidSymbol")
        assert registered
        block = _module(driver, registered.fatbin).variable(registered.name)
    return block.address, block.storage.nbytes


@runtime("cudaGetSymbolAddress", "p", "p")
def _symbol_address(driver: Driver, variable: int) -> int:
    return symbol(driver, variable)[0]


@runtime("cudaGetSymbolSize", "p", "p")
def _symbol_size(driver: Driver, variable: int) -> int:
    return symbol(driver, variable)[1]


@entry("__cudaGetKernel", "p", "p", needs_init=False)
def _launch_handle(driver: Driver, kernel: int) -> int:
    """Host code keeps this for good, so it must serve in every context."""
    return kernel


@runtime("cudaGetKernel", "p", "p")
@runtime("cudaGetFuncBySymbol", "p", "p")
def _handle(driver: Driver, kernel: int) -> int:
    return function(driver, kernel)
