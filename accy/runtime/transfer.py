"""Arrays on their way to and from a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Format, Port, Shape, as_format
from accy.runtime.device import Buffer, Device
from accy.tensor.axes import numbered
from accy.tensor.concrete import Concrete
from accy.tensor.dlpack import GpuArray, take


def as_argument(x: Any, port: Port) -> Array | GpuArray:
    """`x` as an array for `port`. A Python number takes its format; nothing else is converted."""
    try:
        if type(x) in (bool, int, float):
            x = np.array(port.format.encode(x), port.format.unsigned.dtype).view(port.format.dtype)
        if isinstance(x, list | tuple | dict):
            raise AccyError("bad_operand", f"it is a {type(x).__name__}, but must be an array")
        if isinstance(x, Concrete) and port.axis_names not in (
            x.axis_names,
            numbered(len(x.shape)),
        ):
            x = x.numpy(*port.axis_names)
        is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)
        array = take(x) if is_foreign else np.asarray(x)
        format = array.format if isinstance(array, GpuArray) else as_format(array.dtype)
        _check_port(port, format, array.shape)
    except AccyError as error:
        raise AccyError(error.kind, f"argument {port.name!r}: {error.message}") from None
    return array


def _check_port(port: Port, format: Format, shape: Shape) -> None:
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


def place(device: Device, array: Array | GpuArray) -> Buffer:
    """A buffer with the contents of `array`, which it shares where the device can."""
    if isinstance(array, GpuArray):
        return device.borrow(array)
    return device.wrap(np.require(array, as_format(array.dtype).dtype, ["C", "A"]))


def fetch(buffer: Buffer, shape: Shape) -> Array:
    """The contents of `buffer`, which the array shares where the device can."""
    return buffer.device.unwrap(buffer).reshape(shape)
