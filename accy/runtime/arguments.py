"""A launch's arguments on the host: numbers on the way in, and arrays on the way back."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np

from accy.ir import AccyError, Array, BufferType, Format, Type, f32
from accy.tensor.arrays import contiguous


class Update(NamedTuple):
    """The array that was passed as `name`, and what its buffer holds after the launch."""

    name: str
    array: Array
    result: Array

    @property
    def is_change(self) -> bool:
        return self.result.tobytes() != contiguous(self.array).tobytes()


def argument_error(argument: str, error: AccyError) -> AccyError:
    """`error`, with the name of the argument in front of its message."""
    return AccyError(error.kind, f"argument {argument}: {error.message}")


@contextmanager
def in_argument(argument: str) -> Iterator[None]:
    """Put the name of the argument in front of any error that the block raises."""
    try:
        yield
    except AccyError as error:
        raise argument_error(argument, error) from None


def require_count(kernel: str, names: Sequence[str], args: Sequence[object]) -> None:
    if len(args) != len(names):
        takes = f"{kernel} takes {len(names)} arguments ({', '.join(names)})"
        raise AccyError("bad_arity", f"{takes}, not {len(args)}")


def memory_of(arg: object, type: Type | BufferType | None) -> Hashable:
    """A key that is equal for arrays over the same elements; None if `arg` needs no buffer."""
    if not isinstance(arg, np.ndarray) or isinstance(type, Type):
        return None
    layout = arg.size if arg.flags.c_contiguous else (arg.shape, arg.strides)
    return arg.ctypes.data, arg.dtype, layout


def wrong_format(found: Format, wanted: Format) -> str:
    return f"it is {found}, but must be {wanted}. Convert it: x.astype(accy.{wanted}.dtype)."


def rounded_if_f32(format: Format | None, arg: object) -> object:
    """NumPy rounds a float as `Format.encode` does, which takes a tenth of a small launch."""
    is_plain = format is f32 and type(arg) is float and abs(arg) <= f32.max
    return np.float32(cast(float, arg)) if is_plain else arg


def as_scalar(format: Format, arg: object) -> np.generic:
    arg = rounded_if_f32(format, arg)
    if isinstance(arg, np.ndarray) and not arg.ndim:
        arg = arg[()]
    if isinstance(arg, np.generic) and arg.dtype == format.dtype:
        return arg
    number = arg.item() if isinstance(arg, np.generic) else arg
    if not isinstance(number, int | float):
        raise AccyError("bad_operand", f"it must be a number, not a {type(arg).__name__}")
    scalar: np.generic = format.unsigned.dtype.type(format.encode(number)).view(format.dtype)
    return scalar


def write_back(kernel: str, updates: Sequence[Update]) -> None:
    """Update the arrays that `kernel` changed, all or none. Read-only inputs are left alone."""
    changed = [each for each in updates if each.is_change]
    for name, array, _ in changed:
        written = f"argument {name!r} of {kernel} is written"
        if not array.flags.writeable:
            raise AccyError("read_only", f"{written}, but is read-only. Pass a copy of it.")
        if _may_repeat_elements(array):
            raise AccyError("overlap", f"{written}, but its elements overlap. Pass a copy of it.")
    for first, second in itertools.combinations(changed, 2):
        if np.shares_memory(first.array, second.array):
            raise AccyError(
                "overlap",
                f"arguments {first.name!r} and {second.name!r} of {kernel} overlap, and both are "
                "written. Pass their base, and offsets.",
            )
    for _, array, result in changed:
        np.asarray(array)[...] = result.reshape(array.shape)


def _may_repeat_elements(array: Array) -> bool:
    """Whether two indices may share an address. No slice or transpose causes that."""
    span = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < span:
            return True
        span += stride * (extent - 1)
    return False
