"""The dispatch mode that turns each ATen op into ops of the IR while the function runs.

It sits below autograd, so it sees the ops of a backward pass as it sees any others. PyTorch's own
meta kernels check each call and give its result types, which is how type promotion is followed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from accy.interop.pytorch.decompositions import DECOMPOSITIONS, REWRITES
from accy.interop.pytorch.dtypes import RANDOM, cast, type_of, unsupported
from accy.interop.pytorch.isolation import Snapshot
from accy.interop.pytorch.lines import current_line
from accy.interop.pytorch.rules import RULES
from accy.interop.pytorch.rules.table import Call
from accy.interop.pytorch.tensors import Tensors
from accy.ir import AccyError, Source
from accy.tensor.positional import Node, broadcast, full

aten = torch.ops.aten
_Key = torch._C.DispatchKey

# The result's type already reflects these arguments, so no rule is given them.
_IN_RESULT_TYPE = {"dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format"}
# These return aliases, although their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
# These are tagged as random, but are so only for some arguments.
_SOMETIMES_RANDOM = {"native_dropout", "rrelu_with_noise"}


def _tensors_in(value: Any) -> list[Any]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__) if func.namespace == "aten" else str(func)


def is_random(func: Any) -> bool:
    """Attention is tagged as random for its dropout, which its rule refuses."""
    return torch.Tag.nondeterministic_seeded in func.tags and _name(func) not in RULES


class Importer(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, tensors: Tensors, snapshot: Snapshot) -> None:
        super().__init__()
        self._tensors = tensors
        self._snapshot = snapshot
        self._running: list[Any] = []
        self._forward_lines: dict[int, Source | None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        is_outermost = not self._running
        source = self._source() if is_outermost else None
        self._running.append(func)
        try:
            with self._tensors.trace.at(source), torch._C.DisableTorchFunction():
                return self._dispatch(func, args, kwargs)
        except AccyError as error:
            if not is_outermost:
                raise
            name = getattr(func, "overloadpacket", None) or f"torch.{func.name()}"
            raise self._tensors.refuse(f"{name}: {error.message}", error.kind) from None
        finally:
            self._running.pop()

    def _source(self) -> Source | None:
        """The user's line. An op of a backward pass has the line of its forward op."""
        line = current_line()
        if (node := torch._C._current_autograd_node()) is None:
            self._forward_lines.setdefault(torch.autograd._get_sequence_nr() - 1, line)
            return line
        is_builtin = not isinstance(node, torch.autograd.function.BackwardCFunction)
        return self._forward_lines.get(node._sequence_nr(), line) if is_builtin else line

    def _dispatch(self, func: Any, given: Any, keywords: Any) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            raise unsupported("higher-order ops are not supported")
        name = _name(func)
        for tensor in _tensors_in((given, keywords)):
            if not isinstance(tensor, fake_tensor.FakeTensor):
                self._snapshot.keep(tensor)
        args, kwargs = tree_map_only(torch.Tensor, self._tensors.fake, (given, keywords))
        if name == "lift_fresh":
            return args[0]
        with self:
            result = REWRITES[name](*args, **kwargs) if name in REWRITES else NotImplemented
            if result is NotImplemented and _has(func, "ImplicitAutograd"):
                return func._op_dk(_Key.CompositeImplicitAutograd, *given, **keywords)
        if result is not NotImplemented:
            return result
        if is_random(func) and name not in _SOMETIMES_RANDOM:
            raise unsupported(RANDOM)
        is_strided = name.startswith("as_strided") and len(self._running) == 1
        if is_strided and self._tensors.is_partial(args[0]):
            raise unsupported("it is not supported on a view of a larger tensor. Pass a clone.")
        if _writes_result(func):
            return self._mutate(func, given, keywords, args, kwargs)
        try:
            results = self._on_fakes(func, args, kwargs)
        except _NEEDS_DATA:
            return self._on_constants(func, args, kwargs)
        is_query = not _tensors_in(results) and not func._schema.is_mutable
        if func.is_view or name in _UNDECLARED_VIEWS or is_query:
            return results
        return self._compute(func, args, kwargs, results)

    def _on_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            with self._tensors.fake_mode:
                results = func(*args, **kwargs)
        except (fake_tensor.UnsupportedOperatorException, NotImplementedError):
            raise self._no_rule(func) from None
        for result in _tensors_in(results):
            type_of(result)
        return results

    def _no_rule(self, func: Any) -> AccyError:
        outermost = str(self._running[0].overloadpacket).rstrip("_")
        is_own = str(func.overloadpacket).rstrip("_") == outermost
        needs = "" if is_own else f", because it needs {func.overloadpacket}"
        return unsupported(f"this op is not supported{needs}")

    def _on_constants(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Really run an op whose result is a Python value, or has a shape that needs the data."""

        def contents(fake: Any) -> Any:
            if (real := self._tensors.evaluate(fake)) is None:
                raise unsupported(
                    "shapes, Python numbers and control flow cannot depend on the arguments' "
                    "values. Use torch.where."
                )
            return real.to(fake.device)

        args, kwargs = tree_map_only(torch.Tensor, contents, (args, kwargs))
        return tree_map_only(torch.Tensor, self._tensors.fake, func(*args, **kwargs))

    def _mutate(self, func: Any, given: Any, keywords: Any, args: Any, kwargs: Any) -> Any:
        """An in-place or `out=` op is its functional form, followed by a write."""
        outs = [each.name for each in func._schema.arguments if each.is_out]
        originals = _tensors_in([keywords[key] for key in outs] if outs else given[0])
        targets = list(map(self._tensors.fake, originals))
        if torch.Tag.inplace_view in func.tags:
            if targets[0] is not originals[0]:
                raise unsupported("it cannot change the shape of a captured tensor. Clone it.")
            return self._on_fakes(func, args, kwargs)
        name = _name(func) if outs else _name(func).removesuffix("_")
        functional = getattr(aten, name.replace("__i", "__") + "_" * name.startswith("__i"), None)
        if functional is None:
            raise self._no_rule(func)
        options = {key: value for key, value in kwargs.items() if key not in outs}
        if outs and options.get("dtype") is None and _takes_dtype(functional):
            options["dtype"] = targets[0].dtype
        with self:
            values = list(map(self._tensors.read, _tensors_in(functional(*args, **options))))
        self._on_fakes(func, args, kwargs)  # This checks the call, and resizes an `out`.
        for original, target, value in zip(originals, targets, values, strict=True):
            if original.shape != target.shape:
                raise unsupported("it cannot change the shape of a captured tensor. Clone it.")
            self._tensors.write(
                target, broadcast(cast(value, type_of(target).format), target.shape)
            )
        if not func._schema.returns:
            return None
        return originals[0] if len(originals) == 1 else tuple(originals)

    def _compute(self, func: Any, args: Any, kwargs: Any, results: Any) -> Any:
        """Give values to `results`, the fakes that PyTorch made for this call."""
        fakes = tree_leaves(results)
        types = [type_of(x) if isinstance(x, torch.Tensor) else None for x in fakes]
        values: list[Any]
        if all(type and not type.size for type in types):
            values = [type and full(type.format, 0, type.shape) for type in types]
        elif rule := RULES.get(_name(func)):
            args, kwargs = tree_map_only(
                torch.Tensor, self._tensors.read, _bound(func, args, kwargs)
            )
            call = Call(types, self._apply)
            try:
                inspect.signature(rule).bind(call, *args, **kwargs)
            except TypeError:
                raise unsupported(f"the overload {func} is not supported") from None
            values = tree_leaves(rule(call, *args, **kwargs))
        else:
            decomposition = self._decomposition(func)
            with self:
                made = tree_leaves(decomposition(*args, **kwargs))
            values = tree_map_only(torch.Tensor, self._tensors.read, made)
        bound = []
        for fake, type, value in zip(fakes, types, values, strict=True):
            if type and not type.size:
                value = full(type.format, 0, type.shape)
            if type and value is not None:  # None is a private result that only PyTorch would read.
                if value.shape != type.shape:
                    raise unsupported(f"its decomposition gives {value.type}, and not {type}")
                fake = self._tensors.bind(fake, cast(value, type.format))
            bound.append(fake)
        return torch.utils._pytree.tree_structure(results).unflatten(bound)

    def _decomposition(self, func: Any) -> Callable[..., Any]:
        # A primitive op decomposes into itself, by way of `prims` or `out=`.
        if self._running.count(func) > 2:
            raise self._no_rule(func)
        if _name(func) in DECOMPOSITIONS:
            return DECOMPOSITIONS[_name(func)]
        if found := decomposition_table.get(func) or getattr(func, "impl_aten", None):
            return found  # type: ignore[no-any-return]
        for kind in ("ExplicitAutograd", "ExplicitAutogradNonFunctional"):
            if func.namespace == "aten" and _has(func, kind):
                key = getattr(_Key, f"Composite{kind}")
                return lambda *args, **kwargs: func._op_dk(key, *args, **kwargs)
        raise self._no_rule(func)

    def _apply(self, func: Any, *args: Any) -> Node:
        fakes = tree_map_only(Node, self._tensors.holding, args)
        with self:
            result = func(*fakes)
        return self._tensors.read(result)


def _has(func: Any, composite: str) -> bool:
    """Whether C++ has such a kernel. The op's own method would count kernels in Python too."""
    key = getattr(_Key, f"Composite{composite}")
    is_known = torch._C._dispatch_has_kernel(func.name())
    return bool(is_known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


def _writes_result(func: Any) -> bool:
    written = [x for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
    return func.namespace == "aten" and any(x.is_out or x.name == "self" for x in written)


def _takes_dtype(packet: Any) -> bool:
    schemas = (getattr(packet, name)._schema for name in packet.overloads())
    return any(x.name == "dtype" and x.kwarg_only for each in schemas for x in each.arguments)


def _bound(func: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """A rule's arguments: the schema's, with their defaults filled in."""
    positional, keywords = [], {}
    for at, each in enumerate(func._schema.arguments):
        value = args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
        if each.name in _IN_RESULT_TYPE:
            continue
        if each.kwarg_only:
            keywords[each.name] = value
        else:
            positional.append(value)
    return positional, keywords
