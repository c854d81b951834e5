"""The function that a program was imported from, and calling it again on real values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from accy.interop.pytorch.dtypes import to_array, to_tensor
from accy.interop.pytorch.importing import Imported, import_function
from accy.interop.pytorch.nesting import map_tensors, plain
from accy.interop.pytorch.storage import Layout
from accy.ir import AccyError, Array, Program, require


class TorchFunction:
    """`function`, with the form of its examples and the modes in which it was traced."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...]) -> None:
        self.function = function
        self._examples = map_tensors(lambda x: _like(x, "meta", x.requires_grad), examples)
        self._has_grad = torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled program holds no Python code."""
        return type(None), ()

    def __deepcopy__(self, memo: object) -> TorchFunction:
        return self

    def caller(
        self, program: Program, inputs: Sequence[Array]
    ) -> Callable[[Callable[..., Any]], list[Any]]:
        """What calls the function, or a compiled form of it, on `inputs`, and undoes its effects.

        It is traced again first, which shows what it writes, and whether it still is `program`.
        """
        with self._modes():
            now = import_function(self.function, self._arguments(program, inputs), program.math)
        message = "the function or its weights have changed since the import. Import it again."
        require(now.program == program, "bad_function", message)
        if now.snapshot.may_free_a_graph:
            message = "its backward pass could free the graph of a tensor that it captures"
            raise AccyError("unsupported", message)

        def call(function: Callable[..., Any]) -> list[Any]:
            with self._modes(), _undoing(now):
                returned = plain(function(*self._arguments(program, inputs)), _result)
            return program.results.leaves(returned, "the result")

        return call

    def _arguments(self, program: Program, inputs: Sequence[Array]) -> tuple[Any, ...]:
        values = map(to_tensor, inputs, (port.format for port in program.inputs))

        def filled(example: Any) -> Any:
            x = _like(example, "cpu", requires_grad=False).copy_(next(values))
            return x.requires_grad_(example.requires_grad)

        arguments: tuple[Any, ...] = map_tensors(filled, self._examples)
        return arguments

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._has_grad),
            torch.autocast("cpu", *self._autocast),
        ):
            yield


def _like(x: Any, device: str, requires_grad: bool) -> Any:
    """With the strides of `x`, unless its elements overlap and so cannot hold any values."""
    options = {"dtype": x.dtype, "device": device, "requires_grad": requires_grad}
    if Layout.of(x).is_one_to_one():
        return torch.empty_strided(x.shape, x.stride(), **options)
    return torch.empty(x.shape, **options)


def _result(leaf: Any) -> Any:
    """A copy, since it may be a buffer that is about to be restored."""
    if isinstance(leaf, torch.Tensor):
        return to_array(leaf).copy()
    return leaf if type(leaf) in (bool, int, float) else None


@contextlib.contextmanager
def _undoing(trace: Imported) -> Iterator[None]:
    saved = [(x.data, x.data.clone()) for x in trace.tensors.written_constants()]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        with torch.inference_mode():
            for x, before in saved:
                x.copy_(before)
        trace.snapshot.restore()
