"""From a Python function and its parameters' types to a sealed `Kernel`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from accy.ir import AccyError, BufferType, FormatLike, Kernel, Math, Type, as_format, as_freedoms
from accy.ir.launches import Extents, as_block, as_grid
from accy.ir.verifier import verify_signature
from accy.kernel.memory import Buffer
from accy.kernel.values import Value, plain
from accy.tracing import Trace, step

K = TypeVar("K", bound=Kernel)
P = TypeVar("P")


@step
def buffer(format: FormatLike, size: int | None = None) -> BufferType:
    """A parameter in global memory, of exactly `size` elements or of any number."""
    size = None if size is None else plain(size)
    if size is not None and (type(size) is not int or size < 0):
        raise AccyError("bad_shape", f"the size is {size!r}; it must be an int, 0 or more")
    return BufferType(as_format(format), size)


@step
def scalar(format: FormatLike) -> Type:
    """A parameter that is passed by value."""
    return Type(as_format(format))


def define(
    *params: BufferType | Type,
    grid: Extents | None = None,
    block: Extents | None = None,
    name: str | None = None,
    math: Math = "strict",
) -> Callable[[Callable[..., object]], Kernel]:
    """Trace the decorated function, once, into a kernel. `grid` and `block` are defaults."""

    @step
    def seal(function: Callable[..., object]) -> Kernel:
        return trace_kernel(
            Kernel, function, params, _argument, name=name, math=math, grid=grid, block=block
        )

    for param in params:
        if not isinstance(param, BufferType | Type):
            raise AccyError(
                "bad_type", f"{param!r} is not a parameter. Write k.buffer(...) or k.scalar(...)."
            )
    return seal


def trace_kernel(
    kind: type[K],
    function: Callable[..., object],
    params: Sequence[P],
    argument: Callable[[Trace, P, str], object],
    *,
    name: str | None,
    math: Math,
    grid: Extents | None,
    block: Extents | None = None,
) -> K:
    """`argument` adds a parameter of some name, and gives what `function` sees of it."""
    names = _parameter_names(function, params)
    with Trace(kind.dialect) as trace:
        returned = function(*map(partial(argument, trace), params, names))
    if returned is not None:
        raise AccyError("bad_type", "a kernel returns nothing. Store the result in a buffer.")
    kernel = kind(
        getattr(function, "__name__", "kernel") if name is None else name,
        trace.finish(),
        as_freedoms(math),
        names,
        None if grid is None else as_grid(grid),
        None if block is None else as_block(block),
    )
    verify_signature(kernel)
    return kernel


def _argument(trace: Trace, type: BufferType | Type, name: str) -> Buffer | Value:
    var = trace.parameter(type)
    return Buffer(trace, var) if isinstance(type, BufferType) else Value(trace, var)


def _parameter_names(function: Callable[..., object], params: Sequence[object]) -> tuple[str, ...]:
    """What `function` calls each of `params`."""
    try:
        bound = inspect.signature(function).bind(*params)
    except TypeError as error:
        raise AccyError(
            "bad_arity", f"define lists {len(params)} parameters, which do not fit: {error}"
        ) from None
    names = []
    for name, value in bound.arguments.items():
        names += [f"{name}{i}" for i in range(len(value))] if isinstance(value, tuple) else [name]
    return tuple(names)
