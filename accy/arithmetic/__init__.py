"""Bit-exact arithmetic on NumPy arrays, shared by the interpreter and the emulator."""

from accy.arithmetic.atomics import Update, serialize
from accy.arithmetic.floats import (
    ESTIMATES,
    add,
    convert,
    estimate,
    flush,
    flush_result,
    fma,
    fused_multiply_add,
    is_subnormal,
    widen,
)
from accy.arithmetic.rounding import Lanes, narrow
from accy.arithmetic.scalars import Function, scalar_function, select
from accy.arithmetic.tensor_core import (
    add_products,
    block_size,
    factor,
    fp8_warpgroup_multiply_add,
    mma,
    mma_taint,
    multiply_add,
)

__all__ = [
    "ESTIMATES", "Function", "Lanes", "Update", "add", "add_products", "block_size", "convert",
    "estimate", "factor", "flush", "flush_result", "fma", "fp8_warpgroup_multiply_add",
    "fused_multiply_add", "is_subnormal", "mma", "mma_taint", "multiply_add", "narrow",
    "scalar_function", "select", "serialize", "widen",
]  # fmt: skip
