"""The tensor language: named axes, the positional builder, and the transforms."""

from accy.tensor.axes import Spec, spec
from accy.tensor.builder import Builder
from accy.tensor.concrete import tensor
from accy.tensor.functions import (
    concatenate,
    constant,
    custom_call,
    full,
    iota,
    sparse_cross_entropy,
    stop_gradient,
)
from accy.tensor.loops import cond, iterate, scan, while_loop
from accy.tensor.named import Tensor
from accy.tensor.programs import as_function, trace
from accy.tensor.transforms import grad, jvp, value_and_grad, vmap

__all__ = [
    "Builder",
    "Spec",
    "Tensor",
    "as_function",
    "concatenate",
    "cond",
    "constant",
    "custom_call",
    "full",
    "grad",
    "iota",
    "iterate",
    "jvp",
    "scan",
    "sparse_cross_entropy",
    "spec",
    "stop_gradient",
    "tensor",
    "trace",
    "value_and_grad",
    "vmap",
    "while_loop",
]
