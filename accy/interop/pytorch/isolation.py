"""Keeping a trace from changing the user's tensors, modules and random number generator.

The dispatch mode keeps ops from touching real data. But autograd and the function's own Python
still change real objects, as in `weight.grad = ...` or `self.cache = ...`, and that is undone here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from accy.interop.pytorch.dtypes import unsupported
from accy.interop.pytorch.nesting import holds_tensor
from accy.interop.pytorch.scalar_indices import get_item, set_item
from accy.interop.pytorch.tensors import Tensors

# How many references are followed from the function, its arguments or a module.
_DEPTH = 8
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These read or share a tensor's memory without an op.
_EXPORTS = ("numpy", "__array__", "__dlpack__", "data_ptr", "tolist")
_INDEXING: dict[str, Callable[..., Any]] = {"__getitem__": get_item, "__setitem__": set_item}


def _is_real(x: Any) -> bool:
    is_tensor = isinstance(x, torch.Tensor) and not isinstance(x, FakeTensor)
    return is_tensor and not torch._C._functorch.is_functorch_wrapped_tensor(x)


class Snapshot:
    """The state of objects at the time when the trace first met them."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._undo: list[Callable[[], None]] = []
        self._holders_of_fakes: set[int] = set()
        self.has_backward = False

    @property
    def may_free_a_graph(self) -> bool:
        """Whether a real call might free the autograd graph of a tensor from outside."""
        return self.has_backward and any(_is_real(x) and x.grad_fn for x in self._seen.values())

    def keep(self, value: Any, depth: int = 0, is_module_state: bool = False) -> None:
        """Remember `value`, and the objects, containers and tensors that it leads to."""
        is_owner = isinstance(value, torch.nn.Module | torch.optim.Optimizer)
        if id(value) in self._seen or (depth > _DEPTH and not is_owner):
            return
        self._seen[id(value)] = value
        if _is_real(value):
            self._keep_tensor(value)
        if isinstance(value, dict | list | set):
            contents = dict(value) if isinstance(value, dict) else list(value)
            self._undo.append(functools.partial(self._refill, value, contents, is_module_state))
        is_owned = is_owner or (is_module_state and isinstance(value, dict | list | tuple))
        for part in _parts(value):
            self.keep(part, 0 if is_owner else depth + 1, is_owned)

    def _keep_tensor(self, x: Any) -> None:
        if torch.nn.parameter.is_lazy(x):
            raise unsupported("a lazy module has no weights yet. Call it once first.")
        with torch._C.DisableTorchFunction():
            if not x.is_inference():
                grad = x.grad if x.is_leaf or x.retains_grad else None
                state = x._version, x.is_leaf, x.requires_grad, grad
                self._undo.append(functools.partial(_restore_tensor, x, *state))

    def _refill(self, container: Any, contents: Any, is_module_state: bool) -> None:
        """A container outside a module may be anyone's, so only one that got a fake is reset."""
        if _identities(container) == _identities(contents):
            return
        if not is_module_state and holds_tensor(container, FakeTensor):
            self._holders_of_fakes.add(id(container))
        if is_module_state or id(container) in self._holders_of_fakes:
            container.clear()
            if isinstance(container, dict):  # A ModelOutput, for one, has no `update`.
                for key, item in contents.items():
                    container[key] = item
            else:
                (container.extend if isinstance(container, list) else container.update)(contents)

    def restore(self) -> None:
        """After the trace, and again after any real call of the same function."""
        for undo in self._undo:
            undo()


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        try:
            outer = inspect.getclosurevars(value)
        except ValueError:  # A variable that it closes over is not yet assigned.
            return []
        return [*outer.nonlocals.values(), *outer.globals.values(), value.__defaults__]
    is_opaque = isinstance(value, torch.Tensor | type | ModuleType)
    return [vars(value)] if not is_opaque and hasattr(value, "__dict__") else []


def _identities(each: Any) -> list[int]:
    return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))


def _restore_tensor(x: Any, version: int, was_leaf: bool, requires_grad: bool, grad: Any) -> None:
    if was_leaf and not x.is_leaf and not x._is_view():
        x.detach_()
    if x.is_leaf:
        x.requires_grad_(requires_grad)
    if (x.is_leaf or x.retains_grad) and x.grad is not grad:
        x.grad = grad
    torch._C._autograd._unsafe_set_version_counter((x,), (version,))


class _Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Sees each real tensor before autograd does. Being active, it also turns off the fused fast
    paths of `torch.nn`'s transformer layers."""

    def __init__(self, snapshot: Snapshot, tensors: Tensors) -> None:
        super().__init__()
        self._snapshot = snapshot
        self._tensors = tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for x in filter(_is_real, tree_leaves((args, kwargs))):
            self._snapshot.keep(x)
        name = getattr(func, "__name__", "")
        if func in _BACKWARD:  # A captured tensor's own graph must not be freed.
            kwargs = {**kwargs, "retain_graph": True}
            self._snapshot.has_backward = True
        elif name in _INDEXING:
            func = functools.partial(_INDEXING[name], self._tensors)
        elif func == torch.Tensor.data.__set__ and any(map(_is_real, args)):
            raise self._tensors.refuse(
                "assigning to .data is not supported. Use .data.copy_(value)."
            )
        elif name in _EXPORTS and _is_real(args[0]) and not self._tensors.is_written(args[0]):
            with _disable_current_modes():
                return func(*args, **kwargs)
        elif name == "tolist":
            return self._tensors.fake(args[0]).tolist()
        elif name in _EXPORTS:
            raise self._tensors.refuse(
                f"Tensor.{name} is not supported, because a trace has no data"
            )
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "its data is not allocated yet" not in str(error):
                raise
        raise self._tensors.refuse(f"torch.{name} would read a traced tensor as Python numbers")


@contextlib.contextmanager
def isolated(fn: Any, examples: Any, snapshot: Snapshot, tensors: Tensors) -> Iterator[None]:
    """Undo, on leaving, what `fn` did to the objects that it is given or closes over."""
    snapshot.keep(fn)
    snapshot.keep(examples)
    hooks = torch.nn.modules.module
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot.restore)
        # Autocast caches its casts of weights: real ones before the trace, and fakes after it.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(hooks.register_module_forward_pre_hook(lambda m, _: snapshot.keep(m)))
        stack.enter_context(_Watcher(snapshot, tensors))
        yield
