"""Arrays on their way to and from a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Format, Port, Shape, as_format
from accy.runtime.device import Buffer, Device
from accy.tensor import dlpack


def as_array(x: Any) -> Array:
    """A NumPy view of an array, or of host memory that is exported through DLPack."""
    if isinstance(x, np.ndarray) or not hasattr(x, "__dlpack__"):
        return np.asarray(x)
    return dlpack.view(x)


def as_argument(x: Any, port: Port) -> Array:
    """`x` as an array for `port`. A Python number takes its format; nothing else is converted."""
    try:
        if type(x) in (bool, int, float):
            x = np.array(port.format.encode(x), port.format.unsigned.dtype).view(port.format.dtype)
        if isinstance(x, list | tuple | dict):
            raise AccyError("bad_operand", f"it is a {type(x).__name__}, but must be an array")
        if getattr(x, "axis_names", None) and set(x.axis_names) == set(port.axis_names):
            x = x.numpy(*port.axis_names)
        array = as_array(x)
        check_port(port, as_format(array.dtype), array.shape)
    except AccyError as error:
        raise AccyError(error.kind, f"argument {port.name!r}: {error.message}") from None
    return array


def check_port(port: Port, format: Format, shape: Shape) -> None:
    if format is not port.format:
        raise AccyError(
            "format_mismatch",
            f"it is {format}, but must be {port.format}. "
            f"Convert it: x.astype(accy.{port.format}.dtype).",
        )
    if shape != port.shape:
        axes = f" ({', '.join(port.axis_names)})" if port.shape else ""
        raise AccyError(
            "shape_mismatch",
            f"its shape is {shape}, but must be {port.shape}{axes}. "
            "Reshape it, or trace the program for this shape.",
        )


def place(device: Device, array: Array) -> Buffer:
    """A buffer with the contents of `array`, which it shares where the device can."""
    return device.wrap(np.require(array, as_format(array.dtype).dtype, ["C", "A"]))


def fetch(buffer: Buffer, shape: Shape) -> Array:
    """The contents of `buffer`, which the array shares where the device can."""
    return buffer.device.unwrap(buffer).reshape(shape)
