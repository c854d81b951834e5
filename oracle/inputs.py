"""Users' inputs, as arguments or in a .npz file, checked against what they are for."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Port, Program, Tree
from accy.runtime.transfer import as_argument
from properties import INPUT_KINDS, Launch

_TELLING = ("scaled", "positive", "random", "small_integers", "positive_integers")


def is_telling(kind: str) -> bool:
    """Whether passing on such inputs means much. Zeros, fills and extremes leave most ops idle."""
    return kind in _TELLING or kind not in INPUT_KINDS


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole .npz file. Write it with numpy.savez.")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise AccyError("bad_file", f"cannot read {path}: {error.strerror or error}") from None
    except (
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        advice = '. Save f8e5m2 as x.view("V1").' * ("'<f1'" in str(error))
        raise AccyError("bad_file", f"cannot read {path}: {error}{advice}") from None


def by_name(function: Program | Launch, arrays: Mapping[str, Any]) -> tuple[Array, ...]:
    """The array for each input. Others are left over."""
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
    format = port.format
    if format.is_narrow and isinstance(value, np.ndarray) and value.dtype == f"V{format.nbytes}":
        # This is how numpy.savez stores the formats that NumPy itself lacks.
        value = value.view(format.dtype)
    return np.array(as_argument(value, port), format.dtype, order="C")
