"""Running a kernel on the interpreter, whose results every back end must match."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from accy.ir import Array, Kernel, Target, Type
from accy.ir.launches import Extents
from accy.passes.pipeline import DEFAULT
from accy.runtime.handles import Buffer, Module
from accy.runtime.interp import InterpreterDevice
from accy.sanitizer import DECIDED, UNDECIDED
from oracle.executors.device import DeviceExecutor
from oracle.truth import Enclosure


def is_interpreter(executor: DeviceExecutor) -> bool:
    """Whether its results are by definition those of `interpret`."""
    return type(executor.device) is InterpreterDevice and executor.pipeline is DEFAULT


def interpret(
    kernel: Kernel,
    target: Target,
    *,
    grid: Extents | None,
    block: Extents | None,
    args: Sequence[Any],
    shared_bytes: int = 0,
    watch: Callable[[InterpreterDevice], AbstractContextManager[object]] = nullcontext,
) -> dict[int, tuple[Array, Enclosure]]:
    """By position, what each buffer ends up holding, and what it may hold on another device.

    An argument is a number, an array, or the `Type` of a buffer that starts uninitialised.
    The launch runs inside `watch(device)`.
    """
    device, module = _loaded(kernel, target, id(kernel))
    if module.globals:
        module = device.load(kernel)
    passed = [_place(device, arg) for arg in args]
    with watch(device):
        device.launch(module, grid=grid, block=block, args=passed, shared_bytes=shared_bytes)
        device.synchronize()
    return {
        position: _read(device, buffer, args[position])
        for position, buffer in enumerate(passed)
        if isinstance(buffer, Buffer)
    }


@functools.lru_cache(maxsize=128)
def _loaded(kernel: Kernel, target: Target, identity: int) -> tuple[InterpreterDevice, Module]:
    """Kept by `identity` too: equal kernels may differ in the names and lines that faults cite."""
    device = InterpreterDevice(target, tracks_exemptions=True)
    return device, device.load(kernel)


def _place(device: InterpreterDevice, arg: Any) -> Any:
    if isinstance(arg, Type):
        return device.alloc(arg.format, arg.size)
    return device.wrap(arg) if isinstance(arg, np.ndarray) else arg


def _read(device: InterpreterDevice, buffer: Buffer, arg: Array | Type) -> tuple[Array, Enclosure]:
    values = device.download(buffer).reshape(arg.shape)
    exemptions = device.exemptions(buffer).reshape(arg.shape)
    exact = Enclosure.of(values)
    allowed = Enclosure(values, values, exact.may_be_nan, exact.exact_nan & (exemptions == DECIDED))
    return values, allowed.or_unknown(exemptions >= UNDECIDED)
