"""Keeping the modes on wherever the program's code runs: in threads, gradients and custom ops."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from fakegpu.torch_cuda import modes, streams

_OWN_NAMESPACES = "aten", "prims", "_"
_KERNEL_KEYS = "", "CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"


def install() -> None:
    modes.Functions().__enter__()
    modes.Ops().__enter__()
    thread: Any = threading.Thread
    thread._bootstrap_inner = _with_modes(thread._bootstrap_inner)
    engine = _engine_with_modes(torch.autograd.graph._engine_run_backward)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = engine
    torch.library.Library.impl = _registering_on_cpu(torch.library.Library.impl)
    DeviceContext.__torch_function__ = _with_default_device


def _with_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with modes.active():
            return function(*args, **kwargs)

    return call


def _engine_with_modes(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        place = modes.place_among([outputs])
        modes.put_new(gradients, (), place)
        streams.wait_for_everything()
        with modes.active(place):
            return run(outputs, gradients, *args, **kwargs)

    return run_backward


def _registering_on_cpu(register: Callable[..., None]) -> Callable[..., None]:
    """A custom op's kernels for the CPU and for CUDA become one, which chooses between them."""
    registered: weakref.WeakKeyDictionary[Any, dict[Any, dict[str, Any]]]
    registered = weakref.WeakKeyDictionary()

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key
        is_kernel = key in _KERNEL_KEYS and fn is not torch.library.fallthrough_kernel
        if library.ns in _OWN_NAMESPACES or not is_kernel:
            return register(library, op_name, fn, dispatch_key, **options)
        if key not in ("CPU", "CUDA"):
            return register(library, op_name, _with_modes(fn), dispatch_key, **options)
        kernels = registered.setdefault(library, {}).setdefault(op_name, {})

        def choose(*args: Any, **kwargs: Any) -> Any:
            is_on_gpu = modes.place_among([*args, *kwargs.values()]) >= 0
            fallback = next(iter(kernels.values()))
            return kernels.get("CUDA" if is_on_gpu else "CPU", fallback)(*args, **kwargs)

        if not kernels:
            register(library, op_name, _with_modes(choose), "CPU", **options)
        kernels[key] = fn
        return None

    return impl


def _with_default_device(
    context: Any, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
) -> Any:
    """PyTorch puts the mode of `set_default_device` below all others, so it has the last word."""
    kwargs = kwargs or {}
    if function in _device_constructors() and kwargs.get("device") is None:
        return modes.handle(function, args, kwargs | {"device": context.device})
    return function(*args, **kwargs)
