"""Arrays in and out by DLPack, in every format.

NumPy does the work. It knows neither bf16 nor fp8, so those pass it as unsigned integers.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Format, as_format, bf16, f8e4m3, f8e5m2

HOST = (1, 0)

# The values of DLDataTypeCode, and where the code lies in each kind of capsule, by dlpack.h.
_UNSIGNED = 1
_CODES = {bf16: 4, f8e4m3: 10, f8e5m2: 12}
_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _OFFSETS[name])


def export(array: Array, **options: Any) -> object:
    """A capsule over `array`. The options are those of `__dlpack__`."""
    format = as_format(array.dtype)
    if format not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(format.unsigned.dtype).__dlpack__(**options)
    _type_code(capsule).value = _CODES[format]
    return capsule


@dataclass
class _Disguised:
    """An exporter that calls its narrow floats unsigned, and remembers what they were."""

    exporter: Any
    format: Format | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.exporter.__dlpack__(**options)
        code = _type_code(capsule)
        for format, theirs in _CODES.items():
            if code.value == theirs:
                self.format, code.value = format, _UNSIGNED
        return capsule


def view(exporter: Any) -> Array:
    """An array over an exporter's memory, or a copy of it if that is not the host's."""
    source: Any = _Disguised(exporter)
    try:
        is_here = tuple(exporter.__dlpack_device__()) == HOST
        array: Array = np.from_dlpack(source) if is_here else np.from_dlpack(source, device="cpu")
    except (BufferError, RuntimeError, TypeError) as error:
        raise AccyError(
            "bad_operand", f"this {type(exporter).__name__} cannot be read by DLPack: {error}"
        ) from None
    return array if source.format is None else array.view(source.format.dtype)
