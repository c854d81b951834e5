"""PyTorch users' nested values, as the dicts, lists and tuples that a program takes and returns."""

import copy
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch

from accy import limits

_NOT_DATA = (type, FunctionType, ModuleType, torch.nn.Module, torch.optim.Optimizer)


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return {} if isinstance(value, _NOT_DATA) else getattr(value, "__dict__", {})


def holds_tensor(value: Any, kind: type = torch.Tensor) -> bool:
    waiting, seen = [value], {id(value)}
    while waiting:
        if isinstance(item := waiting.pop(), kind):
            return True
        children = {id(child): child for child in _children(item).values()}
        waiting += [child for key, child in children.items() if key not in seen]
        seen.update(children)
    return False


def plain(value: Any, leaf: Callable[[Any], Any] = lambda x: x, depth: int = 0) -> Any:
    """`value` as plain containers, with `leaf` applied to everything that is not a container.

    Any other object that holds tensors, such as a dataclass or a key-value cache, becomes a dict
    of the attributes that hold them.
    """
    limits.check("levels of nesting", depth, limits.NESTING)
    if isinstance(value, tuple | list):
        items = [plain(item, leaf, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: plain(item, leaf, depth + 1) for key, item in value.items()}
    if isinstance(value, torch.Tensor) or not holds_tensor(value):
        return leaf(value)
    return plain({k: item for k, item in vars(value).items() if holds_tensor(item)}, leaf, depth)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of `value` with the same classes, in which `function` has replaced each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if not holds_tensor(value):
        return value
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    result = copy.copy(value)
    target = result if isinstance(value, Mapping | list) else vars(result)
    for key, child in _children(value).items():
        target[key] = map_tensors(function, child)
    return result
