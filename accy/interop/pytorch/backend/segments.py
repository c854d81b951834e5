"""Consecutive nodes of an FX graph as one program, which reads and writes tensors where they lie.

The program's inputs and outputs are storages. Its ops see them through the tensors' strides, and a
result that is a view is made as one, so nothing is copied and PyTorch finds the strides it expects.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from accy.host.float_mode import in_default_mode
from accy.interop.pytorch.dispatch import Importer
from accy.interop.pytorch.dtypes import type_of, unsupported
from accy.interop.pytorch.isolation import Snapshot
from accy.interop.pytorch.storage import Layout
from accy.interop.pytorch.tensors import Tensors
from accy.ir import AccyError, Array, Freedoms, Op, Port, Program, Type, i1, i32, verify
from accy.runtime.executable import Executable, compile
from accy.tensor.positional import Node, full, vars_of
from accy.tensor.reductions import total
from accy.tracing import Trace, prune


class Spec(NamedTuple):
    """A tensor that is not dense has no `strides`."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None


class RefusedError(Exception):
    def __init__(self, node: Any, reason: str) -> None:
        super().__init__(reason)
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class _Result:
    """A tensor on the storage of an argument, or else on that of one of the program's outputs."""

    position: int
    is_argument: bool
    dtype: Any
    layout: Layout


@dataclass(frozen=True)
class Compiled:
    """`reads` has the position of an argument for each input of the program."""

    executable: Executable
    reads: Sequence[int]
    results: Sequence[Any]

    def __call__(self, args: Sequence[Any]) -> list[Any] | None:
        """The results, or None if an index was out of range."""
        ports = zip(self.reads, self.executable.program.inputs, strict=True)
        arrays = [_over(args[at], port) for at, port in ports]
        *outputs, has_stray_index = self.executable(*arrays)
        if has_stray_index:
            return None
        made: dict[int, Any] = {}

        def tensor(result: _Result) -> Any:
            at, (shape, strides, offset) = result.position, result.layout
            base = args[at] if result.is_argument else made.get(at)
            if base is None:
                storage = torch.from_numpy(outputs[at].view(f"i{outputs[at].itemsize}"))
                made[at] = _on_storage(storage, result.dtype, result.layout)
                return made[at]
            start = base.storage_offset() * base.element_size() if result.is_argument else 0
            offset += start // result.dtype.itemsize
            if base.dtype is result.dtype:
                return base.as_strided(shape, strides, offset)
            return _on_storage(base, result.dtype, Layout(shape, strides, offset))

        return [tensor(each) if isinstance(each, _Result) else each for each in self.results]


def _over(tensor: Any, port: Port) -> Array:
    """An array that is valid while `tensor` lives. DLPack would take ten times as long."""
    if 0 in port.shape:
        return np.empty(port.shape, port.format.dtype)
    memory = (ctypes.c_char * (math.prod(port.shape) * port.format.nbytes)).from_address(
        tensor.data_ptr()
    )
    return np.ndarray(port.shape, port.format.dtype, memoryview(memory))


def _on_storage(base: Any, dtype: Any, layout: Layout) -> Any:
    empty = torch.empty(0, dtype=dtype, device="cpu")
    return empty.set_(base.untyped_storage(), layout.offset, layout.shape, layout.strides)


def run(node: Any, value_of: Callable[[Any], Any]) -> Any:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)


@in_default_mode
def compile_segment(
    nodes: Sequence[Any], inputs: Mapping[Any, Any], outputs: Sequence[Any], math: Freedoms
) -> Compiled:
    """`inputs` has a `Spec` for each node that is a tensor, and the value of any other."""
    with Trace("graph") as trace, torch.no_grad():
        segment = _Segment(trace, inputs)
        for node in nodes:
            _blaming(node, segment.add)
        results = [_blaming(node, segment.result) for node in outputs]
        body = trace.finish(vars_of([*segment.outputs.values(), segment.has_stray_index]))
    program = prune(Program.of("segment", body, math))
    verify(program)
    return Compiled(compile(program), segment.reads, results)


def _blaming(node: Any, action: Callable[[Any], Any]) -> Any:
    try:
        return action(node)
    except AccyError as error:
        raise RefusedError(node, error.message) from None
    except (RuntimeError, IndexError, ValueError) as error:
        # A symbolic size was wrong for this op, which PyTorch will say when it runs it.
        raise RefusedError(node, str(error)) from None


def _stored(layout: Layout) -> Layout:
    """The memory from a tensor's first element to its last: in its own axes, if it has no gaps."""
    if 0 in layout.shape:
        return Layout((0,), (1,), 0)
    axes = layout.axes()
    shape = tuple(layout.shape[axis] for axis in axes)
    span = 1 + sum((layout.shape[axis] - 1) * layout.strides[axis] for axis in axes)
    if layout.runs() is None or math.prod(shape) != span:
        return Layout((span,), (1,), 0)
    return Layout(shape, tuple(layout.strides[axis] for axis in axes), 0)


class _Segment:
    def __init__(self, trace: Trace, inputs: Mapping[Any, Any]) -> None:
        self._trace, self._inputs = trace, inputs
        self._positions = {node: position for position, node in enumerate(inputs)}
        self._tensors = Tensors(trace)
        self._importer = Importer(self._tensors, Snapshot())
        self._values: dict[Any, Any] = {}
        self._arguments: dict[Any, int] = {}
        self._made_as: dict[Any, Any] = {}
        self.reads: list[int] = []
        self.outputs: dict[Any, Node] = {}
        self.has_stray_index = full(i1, False)

    def add(self, node: Any) -> None:
        args = {each: self._value(each) for each in node.all_input_nodes}
        ops = self._trace.scopes[0].ops
        start = len(ops)
        with self._importer:
            self._values[node] = value = run(node, args.__getitem__)
        if isinstance(value, torch.Tensor):
            # A result is made from its dtype and its layout, which say neither of these.
            if value.device.type != "cpu":
                raise unsupported(f"its result is on {value.device}")
            if value.is_neg():
                raise unsupported("a view that negates is not supported")
            self._made_as.setdefault(value.untyped_storage(), value)
        # A gradient uses the indices that the forward op has checked or made.
        for op in ops[start:] if "backward" not in str(node.target) else ():
            if op.attrs.get("in_range"):
                self._check_indices(op)

    def _check_indices(self, op: Op) -> None:
        axes = op.attrs["axes"]
        for var, axis in zip(op.operands[-len(axes) :], axes, strict=True):
            index = Node(self._trace, var)
            is_stray = (index < 0) | (index > op.operands[0].shape[axis] - 1)
            self.has_stray_index |= total(is_stray.astype(i32), range(index.rank)) != 0

    def _value(self, node: Any) -> Any:
        """An input is made at its first use, so that the op is blamed if accy lacks its dtype."""
        if node not in self._values:
            spec = self._inputs[node]
            self._values[node] = self._input(node, spec) if isinstance(spec, Spec) else spec
        return self._values[node]

    def _input(self, node: Any, spec: Spec) -> Any:
        if spec.strides is None:
            raise unsupported("sparse and nested tensors are not supported")
        stored = _stored(Layout(spec.shape, spec.strides, 0))
        format = type_of(torch.empty(0, dtype=spec.dtype, device="meta")).format
        parameter = Node(self._trace, self._trace.parameter(Type(format, stored.shape)))
        fake = self._tensors.holding(parameter)
        self.reads.append(self._positions[node])
        self._arguments[fake.untyped_storage()] = self._positions[node]
        with self._tensors.fake_mode:
            return fake.as_strided(spec.shape, spec.strides)

    def result(self, node: Any) -> Any:
        fake = self._values[node]
        if not isinstance(fake, torch.Tensor):
            return fake
        storage, layout = fake.untyped_storage(), Layout.of(fake)
        if storage in self._arguments:
            return _Result(self._arguments[storage], True, fake.dtype, layout)
        if storage not in self.outputs:
            whole = self._made_as[storage]
            stored, length = _stored(Layout.of(whole)), storage.nbytes() // whole.element_size()
            if math.prod(stored.shape) != length:
                stored = Layout((length,), (1,), 0)
            with self._tensors.fake_mode:
                in_memory_order = whole.as_strided(*stored)
            self.outputs[storage] = self._tensors.read(in_memory_order)
        return _Result(list(self.outputs).index(storage), False, fake.dtype, layout)
