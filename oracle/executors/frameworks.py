"""PyTorch's and JAX's functions as references, and their tensors as a subject's arguments."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.interop import from_jax, from_torch
from accy.ir import AccyError, Array, Program, as_format
from properties.references import is_jax_array, is_module


class Framework:
    """How a user's values nest, and what holds their elements. This one is NumPy."""

    def plain(self, program: Program, arguments: Sequence[Any]) -> Sequence[Any]:
        """A user's arguments, nested as the program's are."""
        return arguments

    def arguments(self, program: Program, arrays: Sequence[Array]) -> Sequence[Any]:
        """Fresh arguments for the user's own function."""
        arguments: Sequence[Any] = program.arguments.build([np.array(x) for x in arrays])
        return arguments

    def result(self, program: Program, returned: Any) -> Any:
        """What the user's function returned, nested as the program's results are."""
        return returned


@dataclass(frozen=True, eq=False)
class PyTorch(Framework):
    """`examples` give the arguments their classes, devices and need of a gradient."""

    examples: Sequence[Any] | None = None

    def plain(self, program: Program, arguments: Sequence[Any]) -> Sequence[Any]:
        from accy.interop.pytorch.nesting import holds_tensor, plain

        nested: Sequence[Any] = plain(arguments, lambda x: x if holds_tensor(x) else None)
        return nested

    def arguments(self, program: Program, arrays: Sequence[Array]) -> Sequence[Any]:
        from accy.interop.pytorch.dtypes import to_tensor
        from accy.interop.pytorch.nesting import map_tensors

        tensors = (to_tensor(x, as_format(x.dtype)) for x in arrays)

        def like(example: Any) -> Any:
            return next(tensors).to(example.device).requires_grad_(example.requires_grad)

        arguments: Sequence[Any] = (
            program.arguments.build(list(tensors))
            if self.examples is None
            else map_tensors(like, self.examples)
        )
        return arguments

    def result(self, program: Program, returned: Any) -> Any:
        from accy.interop.pytorch.nesting import plain

        return plain(returned, lambda x: None if isinstance(x, str) else x)


@dataclass(frozen=True, eq=False)
class Jax(Framework):
    examples: Sequence[Any]

    def plain(self, program: Program, arguments: Sequence[Any]) -> Sequence[Any]:
        nested: Sequence[Any] = program.arguments.build(_jax().tree.leaves(arguments))
        return nested

    def arguments(self, program: Program, arrays: Sequence[Array]) -> Sequence[Any]:
        jax = _jax()
        leaves, structure = jax.tree.flatten(self.examples)
        # A Python number stays one, since JAX gives it no fixed dtype.
        pairs = zip(leaves, arrays, strict=True)
        fresh = [jax.numpy.array(x) if hasattr(old, "dtype") else x.item() for old, x in pairs]
        arguments: Sequence[Any] = structure.unflatten(fresh)
        return arguments

    def result(self, program: Program, returned: Any) -> Any:
        keys = program.results.keys if program.results.kind == "dict" else None
        if isinstance(returned, dict) and keys is not None and returned.keys() != set(keys):
            return returned
        leaves = _jax().tree.leaves(returned)
        return program.results.build(leaves) if len(leaves) == len(program.outputs) else returned


def _jax() -> Any:
    """None unless the user has imported it, in which case no value can be one of its arrays."""
    return sys.modules.get("jax")


def import_reference(
    function: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[Program, Framework]:
    """The program of a PyTorch or a JAX function, as the type of its `arguments` shows."""
    arguments = tuple(arguments)
    if "torch" in sys.modules:
        from accy.interop.pytorch.nesting import holds_tensor

        if is_module(function) or holds_tensor(arguments):
            return from_torch(function, *arguments), PyTorch(arguments)
    if (jax := _jax()) and any(map(is_jax_array, jax.tree.leaves(arguments))):
        return from_jax(function, *arguments), Jax(arguments)
    raise AccyError(
        "bad_operand",
        f"this {type(function).__name__} is not a program, and no input is a PyTorch tensor or a "
        "JAX array to show whose function it is. Give it such inputs, use accy.trace on it, "
        "or put a kernel in an oracle.Launch.",
    )
