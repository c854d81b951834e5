"""Adding ONNX's own ops to the trace, in formats that they take."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from accy.interop.exporting.writer import foreign
from accy.ir import FORMATS, Format, Region, Type, i1, i16, i64, u16, u64
from accy.tensor.positional import Node, constant

# The first in which every float op takes bf16. A model has a later one only if an op needs it.
OPSET = 22
LATER_OPS = {"BitCast": 26}
# Guards and compositions need these ops in any format, and ONNX Runtime has no such kernels.
_AVOIDED = {"Max": {i16, u16}, "Min": {i16, u16}, "Where": {i1, i16, u16, u64}}


def element_type(format: Format) -> int:
    from onnx.helper import np_dtype_to_tensor_dtype

    return int(np_dtype_to_tensor_dtype(format.dtype))


@functools.cache
def formats(name: str) -> frozenset[Format]:
    """The formats in which the op `name` is written: those of its schema's type `T`."""
    import onnx

    schema = onnx.defs.get_schema(name, LATER_OPS.get(name, OPSET))
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    allowed = constraints.get("T") or constraints["T1"]
    spelled = {
        each: onnx.TensorProto.DataType.Name(element_type(each)) for each in FORMATS.values()
    }
    taken = (each for each, word in spelled.items() if f"tensor({word.lower()})" in allowed)
    return frozenset(taken).difference(_AVOIDED.get(name, ()))


def native_all(
    name: str, types: Sequence[Type], *operands: Node, bodies: Sequence[Region] = (), **attrs: Any
) -> list[Node]:
    return foreign(name, types, operands, bodies, attrs)


def native(name: str, type: Type, *operands: Node, **attrs: Any) -> Node:
    return native_all(name, [type], *operands, **attrs)[0]


def integers(numbers: Iterable[int]) -> Node:
    """Axes, extents or amounts, which ONNX takes as operands."""
    return constant(np.array(list(numbers), i64.dtype))
