"""Indexing by a scalar tensor that depends on the arguments, as in `x[x.argmax()]`.

PyTorch would read such an index as a Python number, and give a view. Here it selects a copy.
"""

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from accy.interop.pytorch.decompositions import is_mask
from accy.interop.pytorch.tensors import Tensors


def get_item(tensors: Tensors, x: Any, index: Any) -> Any:
    if (found := _first_scalar(tensors, x, index)) is None:
        return torch.Tensor.__getitem__(x, index)
    axis, position, rest = found
    part = x.index_select(axis, position)
    result = get_item(tensors, part, rest)
    if not any(isinstance(each, torch.Tensor) and each.ndim for each in rest):
        tensors.stand_for_view(_unwrapped(part), _unwrapped(x))
    return result


def set_item(tensors: Tensors, x: Any, index: Any, value: Any) -> None:
    if (found := _first_scalar(tensors, x, index)) is None:
        torch.Tensor.__setitem__(x, index, value)
        return
    axis, position, rest = found
    part = x.index_select(axis, position)
    set_item(tensors, part, rest, value)
    x.index_copy_(axis, position, part)


def _first_scalar(tensors: Tensors, x: Any, index: Any) -> tuple[int, Any, Any] | None:
    """The axis of the first such index, its position as a vector, and `index` with 0 for it."""
    parts = index if isinstance(index, tuple) else (index,)
    kinds = int | slice | NoneType | EllipsisType | torch.Tensor
    if not all(isinstance(each, kinds) for each in parts):
        return None
    for at, each in enumerate(parts):
        fake = _unwrapped(each)
        is_scalar = isinstance(fake, FakeTensor) and not fake.ndim and not is_mask(fake)
        if is_scalar and not fake.is_floating_point() and not tensors.is_constant(fake):
            axis = sum(map(_axes_taken, parts[:at]))
            if any(before is Ellipsis for before in parts[:at]):
                axis = x.ndim - sum(map(_axes_taken, parts[at:]))
            position = each.long().reshape(1)
            position = torch.where(position < 0, position + x.shape[axis], position)
            return axis, position, (*parts[:at], 0, *parts[at + 1 :])
    return None


def _axes_taken(index: Any) -> int:
    if isinstance(index, torch.Tensor) and is_mask(index):
        return int(index.ndim)
    return int(not isinstance(index, bool | NoneType | EllipsisType))


def _unwrapped(x: Any) -> Any:
    """The tensor inside the wrappers of `torch.func`."""
    functorch = torch._C._functorch
    while isinstance(x, torch.Tensor) and functorch.is_functorch_wrapped_tensor(x):
        x = functorch.get_unwrapped(x)
    return x
