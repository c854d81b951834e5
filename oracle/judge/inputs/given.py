"""Users' inputs, by position or by name, checked against the parameters' types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Port, Program, Tree
from accy.runtime.transfer import as_argument
from properties import Launch
from reports.arrays import restored


def by_name(function: Program | Launch, arrays: Mapping[str, Any]) -> tuple[Array, ...]:
    """The array for each input. Arrays with other names are ignored."""
    for port in function.inputs:
        if port.name not in arrays:
            given = ", ".join(map(str, arrays)) or "nothing"
            raise AccyError("bad_arity", f"{function.name} needs {port}, but is given only {given}")
    return tuple(_checked(port, arrays[port.name]) for port in function.inputs)


def by_position(function: Program | Launch, arguments: Sequence[Any]) -> tuple[Array, ...]:
    """The array for each input, from arguments that nest as the function's do."""
    ports = function.inputs
    tree = function.arguments if isinstance(function, Program) else Tree.of([0] * len(ports))
    if len(arguments) != len(tree.keys):
        raise AccyError(
            "bad_arity", f"{function.name} takes {len(tree.keys)} arguments, not {len(arguments)}"
        )
    return tuple(map(_checked, ports, tree.leaves(arguments, "arguments")))


def _checked(port: Port, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        value = restored(value, port.format)
    return np.asarray(as_argument(value, port), port.format.dtype, order="C")
