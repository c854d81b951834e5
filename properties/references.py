"""A launch's reference that is written in PyTorch or JAX, as a program."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.interop import from_jax, from_torch
from accy.ir import Array, Program, as_format
from accy.tensor.dlpack import is_torch_tensor


def is_module(function: object) -> bool:
    """Whether it is a PyTorch module. PyTorch is not imported for this."""
    return isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_in_framework(function: object, args: Sequence[Any]) -> bool:
    """Whether the function is a module, or the launch's arguments show whose it is."""
    return is_module(function) or any(is_torch_tensor(x) or is_jax_array(x) for x in args)


def imported(
    function: Callable[..., Any],
    given: Sequence[Any],
    examples: Sequence[Array],
    outputs: Sequence[int],
) -> Program:
    """`examples` stand for the `given` arguments, where a scalar's has no axes.

    The function gets the buffers that are not outputs, or every argument if it needs more than
    those. Scalars are fixed at their values, so that they may serve as sizes.
    """
    buffers = [at for at, x in enumerate(examples) if x.ndim]
    others = [at for at in buffers if at not in outputs] or buffers
    takes_all = _required_arguments(function) > len(others)
    read = buffers if takes_all else others

    def on_buffers(*values: Any) -> Any:
        traced = dict(zip(read, values, strict=True))
        every = (traced[at] if at in traced else x.item() for at, x in enumerate(examples))
        return function(*(every if takes_all else values))

    arrays = [examples[at] for at in read]
    if any(map(is_jax_array, given)):
        return from_jax(on_buffers, *arrays)
    from accy.interop.pytorch.dtypes import to_tensor

    tensors = [to_tensor(np.asarray(x), as_format(x.dtype)) for x in arrays]
    for tensor, at in zip(tensors, read, strict=True):
        tensor.requires_grad_(getattr(given[at], "requires_grad", False))
    pairs = zip(tensors, read, strict=True)
    placed = [x.to(given[at].device) if is_torch_tensor(given[at]) else x for x, at in pairs]
    return from_torch(on_buffers if takes_all else function, *placed)


def _required_arguments(function: Any) -> int:
    """0 for PyTorch's built-in functions, which have no signature."""
    try:
        signature = inspect.signature(function.forward if is_module(function) else function)
    except ValueError:
        return 0
    parameters = signature.parameters.values()
    return sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters)
