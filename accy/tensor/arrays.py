"""Users' arrays, from NumPy or from any other library, on their way in."""

from __future__ import annotations

import numpy as np

from accy.host.memory import room_for
from accy.ir import AccyError, Array, as_format
from accy.tensor.dlpack import GpuArray, take


def admit(given: object) -> Array | GpuArray:
    """A plain array over the memory of `given`, which stays on its GPU if it is on one."""
    if isinstance(given, GpuArray) or type(given) is np.ndarray:
        return given
    if not isinstance(given, np.ndarray):
        return take(given) if hasattr(given, "__dlpack__") else np.asarray(given)
    if np.ma.is_masked(given):
        raise AccyError("bad_operand", "the array has masked elements. Fill them: x.filled(0).")
    return np.asarray(given)


def contiguous(given: Array | GpuArray) -> Array:
    """`given` as a kernel reads it: aligned, in C order and in the host's byte order."""
    array = np.asarray(given)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    with room_for("a contiguous copy of an array", array.nbytes):
        return np.array(array, as_format(array.dtype).dtype, order="C")
