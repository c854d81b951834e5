"""PyTorch's dtypes as formats, with its rules for conversion, promotion and intermediate values."""

from typing import Any, TypeAlias

import numpy as np
import torch

from accy.ir import FORMATS, AccyError, Array, Format, Number, Type, f8e4m3, f32, f64, i1, i64
from accy.tensor.positional import Node, constant, full

Operand: TypeAlias = Node | Number

RANDOM = "random ops are not supported. For dropout, call module.eval()."
_RENAMED = {"i1": "bool", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
DTYPES = {
    format: getattr(torch, _RENAMED.get(name, format.dtype.name))
    for name, format in FORMATS.items()
}
_FORMATS = {dtype: format for format, dtype in DTYPES.items()}


def unsupported(reason: str) -> AccyError:
    return AccyError("unsupported", reason)


def type_of(tensor: Any) -> Type:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise unsupported("sparse and nested tensors are not supported")
    if tensor.dtype not in _FORMATS:
        raise unsupported(f"{tensor.dtype} is not supported")
    return Type(_FORMATS[tensor.dtype], tuple(tensor.shape))


def to_array(tensor: Any) -> Array:
    """The contents of a real tensor. NumPy cannot take bf16 or fp8 from PyTorch except as bits."""
    format = type_of(tensor).format
    on_host = tensor.detach().cpu().resolve_neg()
    # `Tensor.numpy` would stop the user's tensor from ever being resized.
    bits: Array = np.from_dlpack(on_host.view(getattr(torch, f"int{8 * format.nbytes}")))
    return bits.view(format.dtype)


def to_tensor(array: Array, format: Format) -> Any:
    return torch.from_numpy(np.array(array).view(f"i{format.nbytes}")).view(DTYPES[format])


def opmath(format: Format) -> Format:
    """The format in which PyTorch's kernels compute a result of `format`."""
    return f32 if format.is_narrow else format


def promote(a: Operand, b: Operand) -> Format:
    def stand_in(x: Operand) -> Any:
        if isinstance(x, Node):
            return torch.empty(x.shape, dtype=DTYPES[x.format], device="meta")
        return x

    return _FORMATS[torch.result_type(stand_in(a), stand_in(b))]


def cast(x: Operand, to: Format) -> Node:
    """`x` converted as in C++: floats overflow to infinity, and integers wrap.

    f8e4m3 has no infinity, and PyTorch saturates it.
    """
    if isinstance(x, complex):
        raise unsupported("complex numbers are not supported")
    if to is f8e4m3:
        x = x if isinstance(x, Node) else cast(x, f32)
        return x if x.format is to else x.astype(to, saturate=True)
    if not isinstance(x, Node):
        if to is i1:
            return full(i1, bool(x))
        with np.errstate(all="ignore"):
            return constant(np.array(x, f64.dtype if to.is_float else None).astype(to.dtype))
    if to is i1 and x.format is not i1:
        return x != 0
    wraps = x.format.is_float and to.is_integer and to.bits < 32
    return (x.astype(i64) if wraps else x).astype(to)


def widen(x: Node) -> Node:
    return x.astype(opmath(x.format))
