"""Loops, branches and calls on positional values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accy.ir import AccyError, flatten
from accy.tensor import functions, loops
from accy.tensor.axes import numbered
from accy.tensor.named import Tensor, named, plain
from accy.tensor.positional import Node

_STEP = "step"


def as_tensors(value: Any, *first: str) -> Any:
    """Nested values as tensors, whose axes are `first` and then numbers."""
    leaves, tree = flatten(value)
    for x in leaves:
        if isinstance(x, Node) and x.rank < len(first):
            raise AccyError("shape_mismatch", "a scalar has no first axis to step along")
    return tree.build(
        [
            named(x, (*first, *numbered(x.rank - len(first)))) if isinstance(x, Node) else x
            for x in leaves
        ]
    )


def _plain(value: Any) -> Any:
    leaves, tree = flatten(value)
    return tree.build([plain(x) if isinstance(x, Tensor) else x for x in leaves])


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: as_tensors(function(*_plain(args)))


def scan(
    body: Callable[..., Any],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> Any:
    """As `accy.scan`. `xs` are sliced, and `ys` stacked, along their first axis."""
    axis = None if xs is None else _STEP
    arguments = _on_tensors(body), as_tensors(init), as_tensors(xs, _STEP)
    return _plain(loops.scan(*arguments, axis=axis, length=length, reverse=reverse))


def iterate(body: Callable[[Any], Any], init: Any, *, max_steps: int) -> Any:
    """As `accy.iterate`."""
    return _plain(loops.iterate(_on_tensors(body), as_tensors(init), max_steps=max_steps))


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """As `accy.while_loop`."""
    return _plain(loops.while_loop(_on_tensors(test), _on_tensors(body), as_tensors(init)))


def cond(predicate: Node | bool, then_fn: Callable[[], Any], else_fn: Callable[[], Any]) -> Any:
    """As `accy.cond`."""
    return _plain(loops.cond(as_tensors(predicate), _on_tensors(then_fn), _on_tensors(else_fn)))


def custom_call(target: str, version: int, operands: Any, result_spec: Any) -> Any:
    """As `accy.custom_call`. A result is described by a spec, or by a value of its type."""
    return _plain(
        functions.custom_call(target, version, as_tensors(operands), as_tensors(result_spec))
    )
