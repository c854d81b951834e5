"""Arrays in and out by DLPack, in every format.

NumPy does the work. It knows neither bf16 nor fp8, so those pass it as unsigned integers.
"""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from accy.ir import FORMATS, AccyError, Array, Format, Shape, as_format, bf16, f8e4m3, f8e5m2

HOST = (1, 0)
CUDA = 2

# The values of DLDataTypeCode, and where the DLTensor lies in each kind of capsule, by dlpack.h.
_UNSIGNED = 1
_KIND_CODES = {"signed": 0, "unsigned": _UNSIGNED, "float": 2, "bool": 6}
_CODES = {bf16: 4, f8e4m3: 10, f8e5m2: 12}
_FORMATS = {(_CODES.get(f, _KIND_CODES[f.kind]), 8 * f.nbytes): f for f in FORMATS.values()}
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_LEGACY_DEFAULT_STREAM = 1
_VECTOR_BYTES = 16


class _Header(ctypes.Structure):
    """A DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _header(capsule: object) -> _Header:
    name = _capsule_name(capsule)
    return _Header.from_address(_capsule_pointer(capsule, name) + _OFFSETS[name])


def export(array: Array, **options: Any) -> object:
    """A capsule over `array`. The options are those of `__dlpack__`."""
    format = as_format(array.dtype)
    if format not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(format.unsigned.dtype).__dlpack__(**options)
    _header(capsule).code = _CODES[format]
    return capsule


@dataclass
class _Disguised:
    """An exporter that calls its narrow floats unsigned, and remembers what they were."""

    exporter: Any
    format: Format | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.exporter.__dlpack__(**options)
        header = _header(capsule)
        for format, theirs in _CODES.items():
            if header.code == theirs:
                self.format, header.code = format, _UNSIGNED
        return capsule


def _view(exporter: Any) -> Array:
    """An array over an exporter's memory, or a copy of it if that is not the host's."""
    source: Any = _Disguised(exporter)
    with _explained(exporter):
        is_here = tuple(exporter.__dlpack_device__()) == HOST
        array: Array = np.from_dlpack(source) if is_here else np.from_dlpack(source, device="cpu")
    return array if source.format is None else array.view(source.format.dtype)


@dataclass(frozen=True)
class GpuArray:
    """C-contiguous memory of a GPU, which `owner` keeps alive and `download` copies to the host."""

    ordinal: int
    address: int
    format: Format
    shape: Shape
    owner: object
    download: Callable[[], Array]

    def __array__(self, dtype: None = None, copy: None = None) -> Array:
        return self.download()

    def export(self, **options: Any) -> object:
        """A capsule over this memory. Whatever wrote it has finished, so no stream need wait."""
        device = CUDA, self.ordinal
        wanted = tuple(options.get("dl_device") or device)
        if wanted == HOST and options.get("copy") is not False:
            return export(self.download(), **options)
        if wanted != device or options.get("copy"):
            raise BufferError("accy exports a GPU's array where it is, or as a copy on the host")
        # NumPy manages the capsule. It takes the address for the host's, but never reads there.
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": self.format.unsigned.dtype.str,
        }
        stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self))
        capsule = export(stand_in.view(self.format.dtype), max_version=options.get("max_version"))
        _header(capsule).device[:] = device
        return capsule


def is_torch_tensor(value: object) -> bool:
    """PyTorch is not imported for this."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def take(exporter: Any, *, in_any_layout: bool = False) -> Array | GpuArray:
    """An array over an exporter's memory. A GPU's stays there if a kernel can use it as it lies.

    With `in_any_layout` it always stays there, and the caller must know its strides.
    """
    with _explained(exporter):
        if is_torch_tensor(exporter):
            # PyTorch exports no tensor that requires a gradient, and DLPack has no negation flag.
            exporter = exporter.detach().resolve_neg()
        kind, ordinal = exporter.__dlpack_device__()
        if kind != CUDA:
            return _view(exporter)
        capsule = exporter.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)
    header = _header(capsule)
    format, shape = _FORMATS.get((header.code, header.bits)), tuple(header.shape[: header.rank])
    address = (header.data or 0) + header.byte_offset
    is_contiguous = not header.strides or all(
        extent == 1 or header.strides[axis] == math.prod(shape[axis + 1 :])
        for axis, extent in enumerate(shape)
    )
    is_usable = in_any_layout or (is_contiguous and not address % _VECTOR_BYTES)
    if format is None or header.lanes != 1 or not is_usable:
        return _view(exporter)
    # The capsule is never marked as used, so its own destructor releases the memory.
    return GpuArray(int(ordinal), address, format, shape, capsule, lambda: _view(exporter))


@contextmanager
def _explained(exporter: object) -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise AccyError(
            "bad_operand", f"this {type(exporter).__name__} cannot be read by DLPack: {error}"
        ) from None
