"""`torch.cuda` and the other functions that name a device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from accy.runtime.driver import STAND_IN
from fakegpu.driver.devices import attributes
from fakegpu.session.gpu import driver
from fakegpu.session.journal import refuse
from fakegpu.torch_cuda import streams, tensors
from fakegpu.torch_cuda.modes import parse_place

_PROPERTIES = {
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "multi_processor_count": "MULTIPROCESSOR_COUNT",
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "max_threads_per_multi_processor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "regs_per_multiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "shared_memory_per_block": "MAX_SHARED_MEMORY_PER_BLOCK",
    "shared_memory_per_block_optin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_memory_per_multiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "warp_size": "WARP_SIZE",
    "L2_cache_size": "L2_CACHE_SIZE",
    "clock_rate": "CLOCK_RATE",
    "memory_clock_rate": "MEMORY_CLOCK_RATE",
    "memory_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}
_NO_EFFECT = (
    "init", "_lazy_init", "empty_cache", "ipc_collect",
    "reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats",
    "set_per_process_memory_fraction", "set_sync_debug_mode",
)  # fmt: skip
_OF_STREAMS = "Stream", "Event", "current_stream", "default_stream", "set_stream", "synchronize"
_MEMORY_COUNTERS = (
    "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
)  # fmt: skip
_AUTOCAST = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _giving(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Device:
    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._outer = streams.current.gpu
        _set_device(self._device)

    def __exit__(self, *error: object) -> None:
        streams.current.gpu = self._outer


class _Graph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _no_graphs()


def _no_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    why = "accy emulate does not capture CUDA graphs. Launch the kernels directly."
    refuse("a CUDA graph", why)
    raise RuntimeError(why)


def _set_device(device: Any) -> None:
    place = None if isinstance(device, int) and device < 0 else parse_place(device)
    if place is not None and place >= 0:
        streams.current.gpu = place


def _properties(device: Any = None) -> SimpleNamespace:
    machine = driver().machine
    known = attributes(machine)
    return SimpleNamespace(
        name=STAND_IN,
        gcnArchName=STAND_IN,
        total_memory=machine.memory,
        is_integrated=0,
        is_multi_gpu_board=0,
        **{name: known[attribute] for name, attribute in _PROPERTIES.items()},
    )


def _cuda_functions() -> dict[str, Any]:
    """Random numbers come from the CPU's generator, so seeding either device seeds both."""
    machine, generator = driver().machine, torch.default_generator
    return {
        **dict.fromkeys(_NO_EFFECT, _nothing),
        **dict.fromkeys(_MEMORY_COUNTERS, _giving(0)),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _giving(True)),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), generator.manual_seed),
        **dict.fromkeys(("seed", "seed_all"), generator.seed),
        **dict.fromkeys(("graph", "make_graphed_callables"), _no_graphs),
        **{name: getattr(streams, name) for name in _OF_STREAMS},
        "ExternalStream": streams.external_stream,
        "is_tf32_supported": _giving(machine.sm >= 80),
        "is_current_stream_capturing": _giving(False),
        "device_count": _giving(machine.gpus),
        "current_device": lambda: streams.current.gpu,
        "set_device": _set_device,
        "device": _Device,
        "_DeviceGuard": _Device,
        "device_of": lambda tensor: _Device(tensor.device),
        "get_device_name": _giving(STAND_IN),
        "get_device_capability": _giving(divmod(machine.sm, 10)),
        "get_device_properties": _properties,
        "get_arch_list": lambda: [f"sm_{machine.sm}"],
        "mem_get_info": lambda device=None: (
            driver().heap.room(streams.current.gpu),
            machine.memory,
        ),
        **dict.fromkeys(("stream", "StreamContext"), lambda stream: stream or nullcontext()),
        "CUDAGraph": _Graph,
        "default_generators": (generator,) * machine.gpus,
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()] * machine.gpus,
        "set_rng_state": lambda new_state, device=None: generator.set_state(new_state),
        "set_rng_state_all": lambda new_states: generator.set_state(new_states[0]),
    }


def _patch(module: Any, replacements: dict[str, Any]) -> None:
    """Each function becomes a new object, since Dynamo refuses one that has two names."""

    def wrapped(name: str, value: Any) -> Any:
        if isinstance(value, type) or not callable(value):
            return value
        return functools.wraps(getattr(module, name))(lambda *args, **kw: value(*args, **kw))

    names = replacements.keys() & vars(module).keys()
    vars(module).update({name: wrapped(name, replacements[name]) for name in names})


def install() -> None:
    cuda = _cuda_functions()
    for module in torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator:
        _patch(module, cuda)
    accelerator = {
        "current_accelerator": _giving(torch.device("cuda")),
        "current_device_index": cuda["current_device"],
        "set_device_index": _set_device,
        "device_index": _Device,
    }
    _patch(torch.accelerator, accelerator)
    _patch(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark"), _nothing))
    torch.version.cuda = torch.version.cuda or "13.0"
    torch.compile = _eager
    torch.Generator = _generator_class(torch.Generator)
    torch.serialization.register_package(0, _saved_device, _loaded_storage)
    _autocast_on_cpu()


def _eager(model: Any = None, **options: Any) -> Any:
    """`torch.compile` would generate code for the CPU, and so hide the program's own kernels."""
    return _eager if model is None else model


def _generator_class(original: Any) -> Any:
    class Meta(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __call__(cls, device: Any = "cpu") -> Any:
            return original("cpu" if parse_place(device) is not None else device)

    return Meta("Generator", (original,), {"__module__": "torch"})


def _saved_device(storage: Any) -> str | None:
    place = tensors.place_of_storage(storage)
    return f"cuda:{place}" if place >= 0 else None


def _loaded_storage(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    tensors.put(storage, parse_place(location) or 0)
    return storage


def _autocast_on_cpu() -> None:
    """Autocast for "cuda" becomes the CPU's, with the GPU's default format."""

    def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if not args or isinstance(args[0], bool):  # the old forms, which mean "cuda"
                args = "cuda", *args
            return function("cpu" if args[0] == "cuda" else args[0], *args[1:])

        return call

    own_dtype = torch.get_autocast_dtype
    vars(torch).update({name: on_cpu(getattr(torch, name)) for name in _AUTOCAST})

    def get_autocast_dtype(device_type: str) -> Any:
        is_on = device_type == "cuda" and torch.is_autocast_enabled("cpu")
        return own_dtype("cpu" if is_on else device_type)

    torch.get_autocast_dtype = get_autocast_dtype
    torch.get_autocast_gpu_dtype = lambda: get_autocast_dtype("cuda")
