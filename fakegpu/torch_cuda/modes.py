"""The two modes that every PyTorch call passes through.

`Functions` turns "cuda" into "cpu" on the way in, and back on the way out. PyTorch turns a mode off
while it handles a call, so its own code sees plain CPU tensors. `Ops` sees what each op writes.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from fakegpu.session.gpu import driver
from fakegpu.torch_cuda import streams, tensors
from fakegpu.torch_cuda.tensors import HOST, PINNED, Place, Tensor, place_of, storage_of

_T, _F = torch.Tensor, torch.nn.functional
_EMPTY = {
    torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted, _T.new_empty,
    _T.new_empty_strided,
}  # fmt: skip
_ZEROS = {torch.zeros, torch.zeros_like, _T.new_zeros}
# A GPU keeps their statistics and gradients in f32, and the CPU in the input's format.
_NORMS = {_F.layer_norm, _F.group_norm, _F.rms_norm, torch.layer_norm, torch.group_norm}
# Through these, the host may write a tensor unseen.
_EXPORTS = {_T.numpy, _T.__array__, _T.__dlpack__}
# What these return is not made from their arguments.
_UNRELATED = {torch.autograd.grad, torch._C._nn._parse_to, torch.device}
_TRANSFERS = {
    _T.to, _T.cuda, _T.cpu, _T.type_as, _T.copy_, _T.tolist, _T.__repr__, _T.__format__,
    _T.new_tensor, torch.tensor, torch.as_tensor, torch.asarray,
}  # fmt: skip
_HALVES = torch.float16, torch.bfloat16
# A lazily committed storage cannot be resized, so it is only for this many bytes or more.
_HUGE_BYTES = 2**30


class _State(threading.local):
    # Inside the autograd engine, where its last op ran. The zeros that it makes go there too.
    engine_place: Place | None = None


state = _State()


def parse_place(device: Any) -> Place | None:
    """None for no device, or for one such as "meta"."""
    if isinstance(device, int):  # PyTorch would ask for its accelerator
        device = f"cuda:{device}"
    device = device and torch.device(device)
    if not device or device.type != "cuda":
        return HOST if device and device.type == "cpu" else None
    gpu: int = streams.current.gpu if device.index is None else device.index
    if gpu >= driver().machine.gpus:
        raise RuntimeError(f"CUDA error: invalid device ordinal {gpu}; see accy emulate --gpus")
    return gpu


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, _T):
            yield value
        elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            yield from (each for each in value if isinstance(each, _T))


def place_among(values: Iterable[Any]) -> Place:
    """The GPU that any of these tensors is on, or else the host."""
    return max([HOST, *map(place_of, _tensors_in(values))])


def put_new(result: Any, given: Iterable[Any], place: Place) -> None:
    """Place the tensors of a result, but for those that alias an argument or have a place."""
    old = [storage_of(each) for each in _tensors_in(given)]
    for storage in map(storage_of, _tensors_in([result])):
        if tensors.place_of_storage(storage) == HOST and not any(storage is x for x in old):
            tensors.put(storage, place)


class _Move(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(tensor: Tensor, place: Place) -> Tensor:
        with torch._C.DisableTorchFunction():
            moved = tensor.clone()
        tensors.put(storage_of(moved), place)
        return moved

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Place], output: Tensor) -> None:
        context.origin = place_of(inputs[0])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _move_gradients(context.origin, [gradient], None)[0], None


def _moved(tensor: Tensor, place: Place) -> Tensor:
    own = place_of(tensor)
    stays = own == place or (own, place) == (PINNED, HOST) or storage_of(tensor) is None
    return tensor if stays else _Move.apply(tensor, place)


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = kwargs.get("device", kwargs.get("other", args[0] if args else None))
    place = None
    if isinstance(target, _T):
        place = None if target.is_meta else place_among([target])
    elif (
        isinstance(target, str | int | torch.device) and (place := parse_place(target)) is not None
    ):
        args, kwargs = (
            (args, kwargs | {"device": "cpu"})
            if "device" in kwargs
            else (("cpu", *args[1:]), kwargs)
        )
    result = _T.to(tensor, *args, **kwargs)
    place = place_among([tensor]) if place is None else place
    put_new(result, [tensor], place)
    if result.grad_fn and result is not tensor and place != place_among([tensor]):
        result.grad_fn.register_hook(functools.partial(_move_gradients, place_of(tensor)))
    return _moved(result, place)


def _move_gradients(place: Place, gradients: Iterable[Tensor], _: object) -> tuple[Tensor, ...]:
    moved = tuple(None if each is None else _moved(each, place) for each in gradients)
    state.engine_place = max(place, HOST)
    return moved


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    return _to(tensor, "cuda" if device is None else device, **options)


def _device(tensor: Tensor) -> Any:
    place = place_of(tensor)
    return torch.device("cuda", place) if place >= 0 else tensor.device


def _data_ptr(tensor: Tensor) -> Any:
    return tensors.address_of(tensor) if place_of(tensor) >= 0 else tensor.data_ptr()


_METHODS: dict[Any, Callable[..., Any]] = {
    _T.to: _to,
    _T.cuda: _cuda,
    _T.cpu: lambda tensor, **options: _to(tensor, "cpu", **options),
    _T.type_as: lambda tensor, other: _to(tensor, other),
    _T.pin_memory: lambda tensor, device=None: _moved(tensor, PINNED),
    _T.is_pinned: lambda tensor, device=None: place_of(tensor) == PINNED,
    _T.record_stream: lambda tensor, stream: None,
    _T.data_ptr: _data_ptr,
    _T.get_device: lambda tensor: place_among([tensor]),
    _T.device.__get__: _device,
    _T.is_cuda.__get__: lambda tensor: place_of(tensor) >= 0,
    _T.is_cpu.__get__: lambda tensor: tensor.is_cpu and place_of(tensor) < 0,
}


def _waits(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Place:
    """The GPU whose current stream this call waits for, since it moves data to or from the host."""
    if function not in _TRANSFERS or kwargs.get("non_blocking") or any(x is True for x in args):
        return HOST
    places = [*map(place_of, _tensors_in([*args, *kwargs.values(), result]))]
    has_host_data = not isinstance(result, _T) or not isinstance(args[0] if args else None, _T)
    return max([HOST, *places]) if has_host_data or min(places) < 0 else HOST


def handle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = _on_cpu(function, args, kwargs)
    if (gpu := _waits(function, args, kwargs, result)) >= 0:
        streams.current_stream(gpu).synchronize()
    return result


def _on_cpu(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call of the program's on the CPU, and place its results."""
    outer, state.engine_place = state.engine_place, None
    try:
        if method := _METHODS.get(function):
            return method(*args, **kwargs)
        if function in _UNRELATED:
            return function(*args, **kwargs)
        asked = parse_place(kwargs["device"]) if "device" in kwargs else None
        if asked is not None:
            kwargs = kwargs | {"device": "cpu"}
        if kwargs.get("pin_memory"):
            asked, kwargs = PINNED, kwargs | {"pin_memory": False}
        if asked is None and function not in _SPECIAL:
            result = function(*args, **kwargs)
            if any(True for _ in _tensors_in([result])):
                given = *args, *kwargs.values()
                if (place := place_among(given)) != HOST:
                    put_new(result, given, place)
            return result
        return _special(function, args, kwargs, asked)
    finally:
        state.engine_place = outer


_SPECIAL = _EMPTY | _ZEROS | _NORMS | _EXPORTS


def _special(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], asked: Place | None
) -> Any:
    given = *args, *kwargs.values()
    place = place_among(given) if asked is None else asked
    if function in _EXPORTS:
        tensors.mark_written(args[0])
        return function(*args, **kwargs)
    is_allocation = function in _EMPTY or function in _ZEROS
    is_allocation &= (
        place >= 0 and kwargs.get("out") is None and kwargs.get("device") in (None, "cpu")
    )
    if function in _NORMS and place >= 0:
        result = _in_f32(function, args, kwargs)
    elif is_allocation and _is_huge(meta := function(*args, **kwargs | {"device": "meta"})):
        result = tensors.lazily_committed(meta)
    else:
        result = function(*args, **kwargs)
    if not isinstance(result, _T) or storage_of(result) is None:
        put_new(result, given, place)
        return result
    if place != HOST and not storage_of(result).resizable() and not is_allocation:
        return _moved(result, place)  # it shares the memory of a NumPy array or a buffer
    put_new(result, given, place)
    if is_allocation and function in _EMPTY:
        tensors.mark_uninitialized(result)
    return result if asked is None else _moved(result, place)


def _is_huge(meta: Tensor) -> bool:
    return bool(meta.layout is torch.strided and meta.untyped_storage().nbytes() >= _HUGE_BYTES)


def _in_f32(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    def widened(x: Any) -> Any:
        return x.float() if isinstance(x, _T) and x.dtype in _HALVES else x

    dtype = (args[0] if args else kwargs["input"]).dtype
    # The default `eps` of `rms_norm` depends on the format.
    if dtype not in _HALVES or (function is _F.rms_norm and kwargs.get("eps") is None):
        return function(*args, **kwargs)
    result = function(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()})
    return result if torch.is_autocast_enabled("cpu") else result.to(dtype)


class Functions(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return handle(function, args, kwargs or {})


class Ops(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would first import it, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            result = op(*args, **kwargs)
            for at, name in _written(op):
                for each in _tensors_in([args[at] if at < len(args) else kwargs.get(name)]):
                    tensors.mark_written(each)
            if streams.is_waited_for(op) and (gpu := place_among(args)) >= 0:
                streams.current_stream(gpu).synchronize()
            if state.engine_place is not None:
                if given := [*_tensors_in([*args, *kwargs.values()])]:
                    state.engine_place = place_among(given)
                put_new(result, given, state.engine_place)
        return result


@functools.cache
def _written(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument whose elements it changes."""
    # A custom op's own kernels and calls are seen one by one.
    if getattr(op, "namespace", None) != "aten" or torch.Tag.inplace_view in op.tags:
        return []
    arguments = enumerate(op._schema.arguments)
    return [(at, x.name) for at, x in arguments if x.alias_info and x.alias_info.is_write]


@contextmanager
def active(engine_place: Place | None = None) -> Iterator[None]:
    """Turn on whichever mode is off, as it is in a new thread or in a callback from PyTorch."""
    outer, state.engine_place = state.engine_place, engine_place
    with ExitStack() as stack:
        stack.callback(setattr, state, "engine_place", outer)
        stack.enter_context(torch._C._EnableTorchFunction())
        if not any(isinstance(each, Functions) for each in _get_current_function_mode_stack()):
            stack.enter_context(Functions())
        if not any(isinstance(each, Ops) for each in _get_current_dispatch_mode_stack()):
            stack.enter_context(Ops())
        yield
