"""What the runtime adds to each call of the driver: it starts the driver and makes a context."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fakegpu.driver.calls import ENTRIES, VERSION, entry, find_entry, missing
from fakegpu.driver.state import Driver

_Function = TypeVar("_Function", bound=Callable[..., Any])


def call(driver: Driver, name: str, *inputs: int) -> Any:
    """Call the driver's entry point `name`, and return its outputs."""
    if found := find_entry(name, VERSION):
        return found.function(driver, *inputs)
    raise missing(name)


def use_device(driver: Driver, gpu: int) -> None:
    """Make the device's primary context current. The runtime retains it once, for good."""
    context = driver.primaries[driver.gpu(gpu)]
    if not context.is_runtimes:
        call(driver, "cuDevicePrimaryCtxRetain", gpu)
    context.is_alive = context.is_runtimes = True
    driver.stack[-1:] = [context]


def runtime(
    name: str, outputs: str = "", inputs: str = "", *, needs_context: bool = True
) -> Callable[[_Function], _Function]:
    """As `entry`. A context that the program has made current is used as it is."""

    def register(function: _Function) -> _Function:
        entry(name, outputs, inputs, needs_init=False)(_started(function, needs_context))
        return function

    return register


def same_as(names: dict[str, str], *, needs_context: bool = True) -> None:
    """Define runtime calls that take and give just what the driver's do."""
    for name, drivers in names.items():
        found = ENTRIES[drivers][0]
        started = _started(found.function, needs_context)
        ENTRIES[name] = {0: found._replace(function=started, needs_init=False)}


def _started(function: Callable[..., Any], needs_context: bool) -> Callable[..., Any]:
    def started(driver: Driver, *inputs: int) -> Any:
        call(driver, "cuInit", 0)
        if needs_context and not driver.stack:
            use_device(driver, 0)
        elif needs_context and driver.stack[-1] in driver.primaries:
            use_device(driver, driver.stack[-1].gpu)
        return function(driver, *inputs)

    return started
