"""What a tensor core computes, bit for bit, and how a warp's fragments make up its matrices."""

from __future__ import annotations

import numpy as np

from accy.backends.interp.arithmetic import format_of, widen
from accy.backends.interp.rounding import narrow
from accy.ir import WARP, Array, Format, f32
from accy.ir.targets import TensorCore

_NO_EXPONENT = -1000


def mma(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """`a @ b + c` on fragments of shape (elements, lanes), where the lanes are whole warps.

    The layout is that of PTX's `mma.sync.row.col` with m16n8 and any k. f32 is read as tf32.
    """
    return _fragments(multiply_add(*_matrices(a, b, c, 1 if format_of(a) is f32 else 2), core))


def reach(a: Array, b: Array, c: Array, pair: int) -> Array:
    """The marks of an `mma`, from its operands'. `pair` elements of those share a 32-bit word."""
    a, b, c = _matrices(a, b, c, pair)
    return _fragments(np.maximum(np.maximum(a.max(2, keepdims=True), b.max(1, keepdims=True)), c))


def _matrices(a: Array, b: Array, c: Array, pair: int) -> tuple[Array, Array, Array]:
    warps = c.shape[1] // WARP
    # A fragment's elements run over (k / 4 pairs, m / 8, pair), and its lanes over (warp, 8, 4).
    return (
        a.reshape(-1, 2, pair, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, 16, -1),
        b.reshape(-1, pair, warps, 8, 4).transpose(2, 0, 4, 1, 3).reshape(warps, -1, 8),
        c.reshape(2, 2, warps, 8, 4).transpose(2, 0, 3, 4, 1).reshape(warps, 16, 8),
    )


def _fragments(c: Array) -> Array:
    return c.reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, -1)


def multiply_add(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """`a @ b + c` on stacks of matrices, one block of products after another."""
    factors, sums = format_of(a), format_of(c)
    block = core.half_block
    if factors is f32:
        block = core.tf32_block
        a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
    left = widen(np.moveaxis(a, -1, 0))[..., :, None]
    right = widen(np.moveaxis(b, -2, 0))[..., None, :]
    rounding = "toward_zero" if sums is f32 else "nearest_even"
    for start in range(0, len(left), block):
        x, y, total = left[start : start + block], right[start : start + block], widen(c)
        exponents = _exponent(x, factors) + _exponent(y, factors)
        largest = np.maximum(exponents.max(axis=0), _exponent(total, sums))
        scale = np.ldexp(1.0, core.alignment_bits - np.maximum(largest, _NO_EXPONENT // 2))
        terms = x * y
        terms *= scale
        total = np.trunc(terms, out=terms).sum(axis=0) + np.trunc(total * scale)
        c = narrow(total / scale, sums, rounding)  # type: ignore[arg-type]
    return c


def _exponent(x: Array, format: Format) -> Array:
    exponent = np.maximum(np.frexp(x)[1] - 1, format.min_exponent)
    return np.where(x == 0, _NO_EXPONENT, exponent).astype(np.int16)
