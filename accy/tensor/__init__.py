"""The tensor language: named axes, the positional builder, and the transforms."""

# These imports are the interface of the package.
# ruff: noqa: F401
# mypy: implicit-reexport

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
from accy.tensor.sliding import avg_pool, conv, max_pool
from accy.tensor.transforms import grad, jvp, value_and_grad, vmap
