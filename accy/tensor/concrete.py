"""Tensors that have contents: the arguments and results of `jit`."""

from __future__ import annotations

from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from accy.host.float_mode import in_default_mode
from accy.ir import AccyError, Array, Format, Op, Shape, Var, as_format
from accy.tensor import dlpack, positional
from accy.tensor.arrays import admit, contiguous
from accy.tensor.axes import Spec
from accy.tensor.functions import names_for
from accy.tensor.named import Tensor, full_order
from accy.tracing import Trace, active_trace, step, user_source
from accy.tracing.trace import Scope


class Contents(Protocol):
    """An array, or memory on a device that can be read as one."""

    def __array__(self) -> Array: ...


class Concrete(Tensor):
    """A tensor with contents. In a traced function it acts as a constant."""

    def __init__(self, contents: Contents, spec: Spec) -> None:
        self.contents = contents
        self.axis_names = spec.axis_names
        self._spec = spec
        self._constants: WeakKeyDictionary[Scope, tuple[int, Op]] | None = None

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def format(self) -> Format:
        return self._spec.format

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def trace(self) -> Trace:  # type: ignore[override]
        trace = active_trace()
        if trace is None or trace.dialect != "graph":
            raise AccyError(
                "no_trace",
                "tensors compute only in a function given to accy.jit. "
                "Write one, or take the array: x.numpy().",
                user_source(),
            )
        return trace

    @property
    def var(self) -> Var:  # type: ignore[override]
        """A constant with these contents, made once for each region that uses it."""
        scope = self.trace.scopes[-1]
        if self._constants is None:
            self._constants = WeakKeyDictionary()
        position, op = self._constants.get(scope, (0, None))
        # A refused step takes its ops away again.
        if op is None or scope.ops[position : position + 1] != [op]:
            positional.constant(self.numpy())
            position, op = self._constants[scope] = len(scope.ops) - 1, scope.ops[-1]
        return op.result

    @step
    def numpy(self, *axes: str) -> Array:
        """The contents, with the axes in the given order. Memory is shared where it can be."""
        array = np.asarray(self.contents)
        return contiguous(array.transpose(full_order(self, axes))) if axes else array

    @in_default_mode
    def __repr__(self) -> str:
        return f"<tensor {self.spec} {np.array2string(self.numpy(), threshold=16)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), *self.axis_names)

    def __dlpack__(self, **options: Any) -> object:
        if isinstance(self.contents, dlpack.GpuArray):
            return self.contents.export(**options)
        return dlpack.export(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if isinstance(self.contents, dlpack.GpuArray):
            return dlpack.CUDA, self.contents.ordinal
        return dlpack.HOST

    @in_default_mode
    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    @in_default_mode
    def __float__(self) -> float:
        return float(self.numpy())


@step
def tensor(array: Any, *axes: str) -> Concrete:
    """Name the axes of an array or of any DLPack exporter. Its memory is shared, not copied.

    An unaligned or byte-swapped array is copied. Python numbers, alone or in lists, become f32,
    i32 or i1.
    """
    if hasattr(array, "__dlpack__"):
        array = admit(array)
    if isinstance(array, dlpack.GpuArray):
        return Concrete(array, Spec(array.format, names_for(array.shape, axes), array.shape))
    contents = positional.as_array(array)
    names = names_for(contents.shape, axes)
    return Concrete(contents, Spec(as_format(contents.dtype), names, contents.shape))
