"""`jit`: tracing and compiling a function when it is first called on each kind of argument."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, overload

import numpy as np

from accy.ir import AccyError, Array, Math, Shape, Tree, as_freedoms, flatten, require
from accy.runtime import devices, transfer
from accy.runtime.arguments import argument_error
from accy.runtime.device import Device
from accy.runtime.executable import Executable, compile
from accy.runtime.guards import Guard, watching
from accy.runtime.handles import Buffer
from accy.runtime.static_arguments import Static, static
from accy.tensor import Spec, Tensor, trace
from accy.tensor.concrete import Concrete, Contents, tensor
from accy.tensor.dlpack import GpuArray
from accy.tracing import active_trace, step

Function = Callable[..., Any]

_MOST_EXECUTABLES = 256

# Functions that name the same device share it, so that each can take the other's results.
_named_device = functools.cache(devices.device)


class _Resident:
    """A result that stays on its device for as long as a tensor refers to it."""

    def __init__(self, buffer: Buffer, shape: Shape) -> None:
        self.buffer = buffer
        self.shape = shape
        weakref.finalize(self, buffer.device.free, buffer).atexit = False

    def __array__(self, dtype: None = None, copy: None = None) -> Array:
        return transfer.fetch(self.buffer, self.shape)


def _contents(buffer: Buffer, shape: Shape) -> Contents:
    resident, place = _Resident(buffer, shape), buffer.device.lend(buffer)
    return (
        GpuArray(*place, buffer.format, shape, resident, resident.__array__) if place else resident
    )


class _Compiled:
    """An executable that takes and gives tensors."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._results = executable.program.results
        self._specs = [Spec(p.format, p.axis_names, p.shape) for p in executable.program.outputs]

    def __call__(self, tensors: Sequence[Concrete]) -> Any:
        if not self._executable.runs_on_arrays:
            outputs = self._on_device(tensors)
        else:
            outputs = self._results.leaves(self._executable(*[x.contents for x in tensors]))
        if self._results.kind == "leaf":
            return Concrete(outputs[0], self._specs[0])
        return self._results.build(list(map(Concrete, outputs, self._specs)))

    def _on_device(self, tensors: Sequence[Concrete]) -> list[Contents]:
        device = self._executable.device
        with ExitStack() as temporaries:
            buffers = []
            for x in tensors:
                if isinstance(x.contents, _Resident) and x.contents.buffer.device is device:
                    buffers.append(x.contents.buffer)
                else:
                    array = x.contents if isinstance(x.contents, GpuArray) else x.numpy()
                    buffers.append(transfer.place(device, array))
                    temporaries.callback(device.free, buffers[-1])
            outputs = self._executable.run(buffers)
        return [_contents(b, spec.shape) for b, spec in zip(outputs, self._specs, strict=True)]


class _Variant:
    """A function on one kind of arguments. It is compiled again when what it read has changed."""

    def __init__(self, build: Callable[[], _Compiled], watched: Sequence[object]) -> None:
        self._build = build
        self._watched = watched
        self._latest: tuple[_Compiled, list[Guard]] | None = None

    def current(self) -> _Compiled:
        if latest := self._latest:
            for holds in latest[1]:
                if not holds():
                    break
            else:
                return latest[0]
        with watching(*self._watched) as guards:
            compiled = self._build()
        self._latest = compiled, guards
        return compiled


@overload
def jit(fn: Function, *, device: str | Device = "cpu", math: Math = "strict") -> Function: ...
@overload
def jit(
    *, device: str | Device = "cpu", math: Math = "strict"
) -> Callable[[Function], Function]: ...
def jit(
    fn: Function | None = None, *, device: str | Device = "cpu", math: Math = "strict"
) -> Function:
    """`fn` compiled for `device`, once for each structure, format and axes of its arguments.

    It takes and gives concrete tensors, which may be nested. A NumPy scalar is a tensor too. Any
    other argument, such as a Python number, is fixed in the code, and must be immutable. `fn` is
    traced again when something else that it reads has changed. In a trace, `fn` is just called.
    """
    freedoms = as_freedoms(math)
    if fn is None:
        return functools.partial(jit, device=device, math=freedoms)
    require(callable(fn), "bad_operand", f"{fn!r} is not a function. Write jit(fn, device=...).")

    def compiled(arguments: Tree, kinds: tuple[Spec | Static, ...]) -> _Compiled:
        def flat(*tensors: Tensor) -> Any:
            given = iter(tensors)
            leaves = [next(given) if isinstance(kind, Spec) else kind.value for kind in kinds]
            args, kwargs = arguments.build(leaves)
            return fn(*args, **kwargs)

        flat.__name__ = getattr(fn, "__name__", "program")
        program = trace(flat, *(kind for kind in kinds if isinstance(kind, Spec)), math=freedoms)
        where = _named_device(device) if isinstance(device, str) else device
        return _Compiled(compile(program, where))

    @functools.lru_cache(_MOST_EXECUTABLES)
    def variant(arguments: Tree, kinds: tuple[Spec | Static, ...]) -> _Variant:
        statics = [kind.value for kind in kinds if isinstance(kind, Static)]
        return _Variant(functools.partial(compiled, arguments, kinds), [fn, *statics])

    @functools.lru_cache(_MOST_EXECUTABLES)
    def variant_for_tensors(*specs: Spec) -> _Variant:
        """The usual call, whose structure need not be taken apart."""
        return variant(Tree.of((specs, {})), specs)

    @functools.wraps(fn)
    @step
    def call(*args: Any, **kwargs: Any) -> Any:
        if active_trace() is not None:
            return fn(*args, **kwargs)
        specs = [x.spec for x in args if isinstance(x, Concrete)]
        if len(specs) == len(args) and not kwargs:
            return variant_for_tensors(*specs).current()(args)
        leaves, arguments = flatten((args, kwargs))
        given = _all_admitted(leaves, arguments)
        kinds = tuple(x.spec if isinstance(x, Concrete) else x for x in given)
        return variant(arguments, kinds).current()([x for x in given if isinstance(x, Concrete)])

    return call


def _all_admitted(leaves: Sequence[Any], arguments: Tree) -> list[Concrete | Static]:
    """`arguments` is the form of the pair `(args, kwargs)`."""
    given = []
    for position, leaf in enumerate(leaves):
        try:
            given.append(_admitted(leaf))
        except AccyError as error:
            raise argument_error(
                ".".join(map(str, arguments.paths()[position][1:])), error
            ) from None
    return given


def _admitted(leaf: Any) -> Concrete | Static:
    if isinstance(leaf, Concrete):
        return leaf
    if isinstance(leaf, Tensor):
        raise AccyError("foreign_value", "this value's trace is finished. Return it from there.")
    if not isinstance(leaf, type) and (hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")):
        require(not np.ndim(leaf), "bad_operand", "name its axes: accy.tensor(array, *axes)")
        return tensor(leaf)
    return static(leaf)
