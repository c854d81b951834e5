"""Running an FX graph: segments of it as programs, and the ops between them in PyTorch.

A segment is compiled when it is first called with its sizes, so a graph with symbolic sizes needs
nothing more. If the importer refuses an op, the segment is split around it, for those sizes.
"""

from __future__ import annotations

import functools
import operator
import re
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from accy.errors import Source
from accy.interop.pytorch.backend.segments import Compiled, RefusedError, Spec, compile_segment, run
from accy.interop.pytorch.dispatch import is_random
from accy.ir import AccyError, Freedoms, reachable

# Each segment keeps its programs, and their temporaries, for this many sets of sizes.
_KEPT_SIZES = 64
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NEED_DATA = ("_assert_async", "_assert_scalar", "_local_scalar_dense")
_CHECKPOINTED_RANDOM = ("run_and_save_rng_state", "run_with_rng_state")
_WRITES_TO_A_COPY = {
    f"aten.{name}" for name in ("copy", "diagonal_scatter", "select_scatter", "slice_scatter")
}
_WARNED: dict[Any, Any] = {}

_Values: TypeAlias = dict[Any, Any]


@dataclass(frozen=True)
class Options:
    math: Freedoms
    fallback: bool


class Graph:
    """Takes a list of arguments and empties it, so that each is freed after its last use."""

    def __init__(self, module: Any, options: Options) -> None:
        self._boxed_call = True  # Dynamo's wrapper would lose an attribute of the class.
        graph = module.graph
        self._inputs = graph.find_nodes(op="placeholder")
        self._results = graph.output_node().args[0]
        self._constants = {
            node: operator.attrgetter(node.target)(module)
            for node in graph.find_nodes(op="get_attr")
        }
        calls = [node for node in graph.nodes if node.op == "call_function"]
        nodes = [each for node in calls if not _is_item(node) for each in _with_items(node)]
        self._steps = list(_steps(nodes, _Context(options, nodes)))

    def __call__(self, args: list[Any]) -> Any:
        values = self._constants | dict(zip(self._inputs, args, strict=True))
        args.clear()
        waiting = self._steps[::-1]
        # The graph has its casts already, and what is compiled now is kept for later calls.
        with torch._C._DisableAutocast():
            while waiting:
                waiting += waiting.pop().run(values)[::-1]
        return torch.fx.node.map_arg(self._results, values.__getitem__)


class _Context:
    def __init__(self, options: Options, nodes: Sequence[Any]) -> None:
        self.options = options
        self._places = {node: place for place, node in enumerate(nodes)}
        self.seen_whole = reachable(filter(_is_as_strided, nodes), _storage_source)

    def is_needed_after(self, node: Any, last: Any) -> bool:
        end = self._places[last]
        return any(user.op == "output" or self._places[user] > end for user in node.users)

    def last_used_in(self, nodes: Sequence[Any]) -> list[Any]:
        touched = dict.fromkeys(x for node in nodes for x in (node, *node.all_input_nodes))
        return [node for node in touched if not self.is_needed_after(node, nodes[-1])]


class _Eager:
    """Ops that PyTorch runs."""

    def __init__(self, nodes: Sequence[Any], context: _Context) -> None:
        self._nodes = nodes
        self._dead = context.last_used_in(nodes)

    def run(self, values: _Values) -> list[_Step]:
        for node in self._nodes:
            values[node] = run(node, values.__getitem__)
        for node in self._dead:
            del values[node]
        return []


class _Segment:
    """Ops that accy is asked to compile. `run` returns any steps that must run in its place."""

    def __init__(self, nodes: Sequence[Any], context: _Context) -> None:
        self._nodes, self._context = nodes, context
        own = set(nodes)
        used = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
        self._inputs = [node for node in used if node not in own]
        self._outputs = [node for node in nodes if context.is_needed_after(node, nodes[-1])]
        # The first tensor on a storage is not made as a view, so the graph's results come first.
        self._outputs.sort(key=lambda node: all(user.op != "output" for user in node.users))
        self._dead = [node for node in context.last_used_in(nodes) if node not in own]
        self._for_sizes = functools.lru_cache(_KEPT_SIZES)(self._compile)

    def run(self, values: _Values) -> list[_Step]:
        args = [_in_memory(values[node]) for node in self._inputs]
        found = self._for_sizes(tuple(map(_signature, args)))
        if isinstance(found, list):
            return found
        if (results := found(args)) is None:
            # An index is out of range, and PyTorch has the best words for that.
            return [_Eager(self._nodes, self._context)]
        values.update(zip(self._outputs, results, strict=True))
        for node in self._dead:
            del values[node]
        return []

    def _compile(self, signatures: Sequence[Any]) -> Compiled | list[_Step]:
        nodes, context = self._nodes, self._context
        specs = [each if isinstance(each, Spec) else each[0] for each in signatures]
        inputs = dict(zip(self._inputs, specs, strict=True))
        try:
            return compile_segment(nodes, inputs, self._outputs, context.options.math)
        except RefusedError as refused:
            node, reason = refused.node, refused.reason
        while _is_item(node):
            node = node.args[0]
        _report(node, reason, context.options)
        at, eager = nodes.index(node), list(_with_items(node))
        before, after = nodes[:at], nodes[at + len(eager) :]
        return [*_steps(before, context), _Eager(eager, context), *_steps(after, context)]


_Step: TypeAlias = _Eager | _Segment


def _steps(nodes: Sequence[Any], context: _Context) -> Iterator[_Step]:
    start = 0
    for at, node in enumerate(nodes):
        if _is_left_to_pytorch(node) or (node in context.seen_whole and _copies_storage(node)):
            if start < at:
                yield _Segment(nodes[start:at], context)
            yield _Eager(eager := list(_with_items(node)), context)
            start = at + len(eager)
    if start < len(nodes):
        yield _Segment(nodes[start:], context)


def _is_left_to_pytorch(node: Any) -> bool:
    """Ops that need its generator, a real storage or real data. They do not count as a fallback."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return getattr(op, "__name__", "") in _CHECKPOINTED_RANDOM
    return _is_as_strided(node) or op.__name__.startswith(_NEED_DATA) or is_random(op)


def _name(node: Any) -> str:
    return str(getattr(node.target, "overloadpacket", ""))


def _is_as_strided(node: Any) -> bool:
    return _name(node).startswith("aten.as_strided")


def _copies_storage(node: Any) -> bool:
    """Whether its result has the rest of its operand's storage too, which `as_strided` can see."""
    return _name(node) in _WRITES_TO_A_COPY


def _storage_source(node: Any) -> Sequence[Any]:
    """The operand whose storage `node` has, or has a copy of."""
    is_view = _is_item(node) or getattr(node.target, "is_view", False) or _is_as_strided(node)
    return node.all_input_nodes[:1] if is_view or _copies_storage(node) else ()


def _is_item(node: Any) -> bool:
    return node.target is operator.getitem


def _with_items(node: Any) -> Iterator[Any]:
    """A node, and those that unpack its results. Kept together, they pass no tuple to a step."""
    yield node
    for user in filter(_is_item, node.users):
        yield from _with_items(user)


def _in_memory(value: Any) -> Any:
    """PyTorch may keep a negation, or a tensor of zeros, as only a flag."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return value
    if not value.is_cpu:
        message = f"accy's back end takes dense CPU tensors, not one on {value.device}"
        raise AccyError("unsupported", message)
    return value.clone() if value.is_neg() or not value.data_ptr() else value


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided
        return Spec(value.dtype, value.shape, value.stride() if is_dense else None)
    return value, repr(value)  # 1 equals True, and 0.0 equals -0.0


def _report(node: Any, reason: str, options: Options) -> None:
    name = _name(node)
    reason = reason if reason.startswith(name) else f"{name}: {reason}"
    frames = _FRAME.findall(node.stack_trace or "")
    source = Source(frames[-1][0], int(frames[-1][1])) if frames else None
    if not options.fallback:
        raise AccyError("unsupported", reason, source)
    message = f"accy leaves an op to PyTorch, whose bits may depend on its threads: {reason}"
    warnings.warn_explicit(message, UserWarning, *(source or (__file__, 1)), registry=_WARNED)
