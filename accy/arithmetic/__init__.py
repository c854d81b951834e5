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
    is_subnormal,
    widen,
)
from accy.arithmetic.rounding import Lanes, narrow
from accy.arithmetic.scalars import Function, scalar_function, select
from accy.arithmetic.tensor_core import fp8_warpgroup_multiply_add, mma, mma_taint, multiply_add

__all__ = [
    "ESTIMATES", "Function", "Lanes", "Update", "add", "convert", "estimate", "flush",
    "flush_result", "fma", "fp8_warpgroup_multiply_add", "is_subnormal", "mma", "mma_taint",
    "multiply_add", "narrow", "scalar_function", "select", "serialize", "widen",
]  # fmt: skip
