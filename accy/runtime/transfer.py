"""Arrays on their way to and from a device."""

from __future__ import annotations

from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Format, Port, Shape, as_format
from accy.runtime.arguments import argument_error, wrong_format
from accy.runtime.device import Device
from accy.runtime.handles import Buffer
from accy.tensor.arrays import admit
from accy.tensor.axes import Names, numbered
from accy.tensor.concrete import Concrete, Contents
from accy.tensor.dlpack import GpuArray


def as_argument(x: Any, port: Port) -> Array | GpuArray:
    """`x` as an array for `port`. A Python number takes its format; nothing else is converted."""
    try:
        if type(x) in (bool, int, float):
            x = np.array(port.format.encode(x), port.format.unsigned.dtype).view(port.format.dtype)
        if isinstance(x, list | tuple | dict):
            raise AccyError("bad_operand", f"it is a {type(x).__name__}, but must be an array")
        array = admit(_in_order(x, port.axis_names) if isinstance(x, Concrete) else x)
        format = array.format if isinstance(array, GpuArray) else as_format(array.dtype)
        _check_port(port, format, array.shape)
    except AccyError as error:
        raise argument_error(repr(port.name), error) from None
    return array


def _in_order(x: Concrete, axes: Names) -> Contents:
    """Axes that have only positions take a tensor as it lies."""
    return x.contents if axes in (x.axis_names, numbered(len(x.shape))) else x.numpy(*axes)


def _check_port(port: Port, format: Format, shape: Shape) -> None:
    if format is not port.format:
        raise AccyError("format_mismatch", wrong_format(format, port.format))
    if shape != port.shape:
        axes = f" ({', '.join(port.axis_names)})" if port.shape else ""
        raise AccyError(
            "shape_mismatch",
            f"its shape is {shape}, but must be {port.shape}{axes}. "
            "Reshape it, or trace the program for this shape.",
        )


def place(device: Device, array: Array | GpuArray) -> Buffer:
    """A buffer with the contents of `array`, which it shares where the device can."""
    return device.borrow(array) if isinstance(array, GpuArray) else device.wrap(array)


def fetch(buffer: Buffer, shape: Shape) -> Array:
    """The contents of `buffer`, which the array shares where the device can."""
    return buffer.device.unwrap(buffer).reshape(shape)
