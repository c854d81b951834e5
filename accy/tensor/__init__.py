"""The tensor language: named axes, the positional builder, and the transforms."""

from accy.tensor.axes import Spec, spec
from accy.tensor.builder import Builder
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
from accy.tensor.programs import trace

__all__ = [
    "Builder",
    "Spec",
    "Tensor",
    "concatenate",
    "cond",
    "constant",
    "custom_call",
    "full",
    "iota",
    "iterate",
    "scan",
    "sparse_cross_entropy",
    "spec",
    "stop_gradient",
    "trace",
    "while_loop",
]
