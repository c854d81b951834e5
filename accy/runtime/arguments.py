"""A launch's arguments on the host: numbers on the way in, and arrays on the way back."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from accy.ir import AccyError, Array, BufferType, Format, Type


def memory_of(arg: object, type: Type | BufferType | None) -> Hashable:
    """What arrays with the same elements have in common, or None if `arg` needs no buffer."""
    if not isinstance(arg, np.ndarray) or isinstance(type, Type):
        return None
    layout = arg.size if arg.flags.c_contiguous else (arg.shape, arg.strides)
    return arg.ctypes.data, arg.dtype, layout, arg.flags.writeable


def wrong_format(found: Format, wanted: Format) -> str:
    return f"it is {found}, but must be {wanted}. Convert it: x.astype(accy.{wanted}.dtype)."


def as_scalar(format: Format, arg: object) -> np.generic:
    if isinstance(arg, np.ndarray) and not arg.ndim:
        arg = arg[()]
    if isinstance(arg, np.generic) and arg.dtype == format.dtype:
        return arg
    number = arg.item() if isinstance(arg, np.generic) else arg
    if not isinstance(number, int | float):
        raise AccyError("bad_operand", f"it must be a number, not a {type(arg).__name__}")
    scalar: np.generic = format.unsigned.dtype.type(format.encode(number)).view(format.dtype)
    return scalar


def write_back(results: Sequence[tuple[Array, Array]]) -> None:
    """Update arrays that a kernel changed. Comparing first leaves read-only inputs alone."""
    changed = [
        (array, result.reshape(array.shape))
        for array, result in results
        if result.tobytes() != array.astype(result.dtype, copy=False).tobytes()
    ]
    if not all(array.flags.writeable for array, _ in changed):
        raise AccyError("read_only", "the kernel wrote to a read-only array. Pass a copy of it.")
    if any(np.shares_memory(a, b) for (a, _), (b, _) in itertools.combinations(changed, 2)):
        raise AccyError(
            "overlap", "the kernel wrote to two arrays that overlap. Pass their base, and offsets."
        )
    for array, result in changed:
        array[...] = result
