"""What a tensor core computes, bit for bit, and how a warp's fragments make up its matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from accy.arithmetic.floats import format_of, widen
from accy.arithmetic.rounding import Lanes
from accy.ir import WARP, Array, Format, f32, f64
from accy.ir.targets import TensorCore

_NO_EXPONENT = -1000
_FP8_BITS = 13
_F64_BIAS = 1023


def mma(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """`a @ b + c` on fragments of shape (elements, lanes), where the lanes are whole warps.

    The layout is that of PTX's `mma.sync.row.col` with m16n8 and any k. f32 is read as tf32.
    """
    return _fragments(multiply_add(*_matrices(a, b, c, 1 if format_of(a) is f32 else 2), core))


def mma_taint(a: Array, b: Array, c: Array, pair: int) -> Array:
    """The taint of an `mma`, from its operands'. A 32-bit word has `pair` of their elements."""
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
    block = block_size(format_of(a), core)
    x, x_exponents = factor(np.moveaxis(a, -1, 0)[..., :, None])
    y, y_exponents = factor(np.moveaxis(b, -2, 0)[..., None, :])
    for start in range(0, len(x), block):
        own = slice(start, start + block)
        largest = (x_exponents[own] + y_exponents[own]).max(axis=0)
        c = add_products(c, largest, partial(_aligned_sum, x[own] * y[own]), core)
    return c


def _aligned_sum(products: Array, scale: Array) -> Lanes:
    products *= scale
    return np.trunc(products, out=products).sum(axis=0)


def block_size(factors: Format, core: TensorCore) -> int:
    return core.tf32_block if factors is f32 else core.half_block


def factor(x: Lanes) -> tuple[Lanes, Lanes]:
    """An operand as f64, and its exponent. f32 is read as tf32."""
    format = format_of(x)
    wide = widen((x.view(np.uint32) & 0xFFFFE000).view(np.float32) if format is f32 else x)
    return wide, _exponent(wide, format)


def add_products(
    c: Lanes, largest: Lanes, aligned_sum: Callable[[Lanes], Lanes], core: TensorCore
) -> Lanes:
    """`c` plus one block of products, the `largest` sum of whose factors' exponents is given.

    `aligned_sum` adds them up, each multiplied by a scale and then truncated.
    """
    sums, total = format_of(c), widen(c)
    floor = core.f32_floor if sums is f32 else core.f16_floor
    largest = np.maximum(np.maximum(largest, _exponent(total, sums)), floor)
    scale, unit = (
        _power_of_two(x) for x in (core.alignment_bits - largest, largest - core.alignment_bits)
    )
    # The aligned terms are added as integers, so a sum of zero has no sign.
    return _rounded((aligned_sum(scale) + np.trunc(total * scale)) * unit + 0.0, sums)


def fp8_warpgroup_multiply_add(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """As an H100's `wgmma`: one block of 32 products, with 13 fraction bits in terms and sum."""
    total = multiply_add(a, b, c, replace(core, half_block=32, alignment_bits=_FP8_BITS))
    if format_of(total) is not f32:
        return total
    dropped = np.uint32((1 << 23 - _FP8_BITS) - 1) * ~np.isnan(total)
    truncated: Array = (total.view(np.uint32) & ~dropped).view(np.float32)
    return truncated


def _rounded(total: Lanes, to: Format) -> Lanes:
    """An f32 sum is truncated, but it overflows to infinity, unlike IEEE 754's truncation."""
    nearest = total.astype(to.dtype)
    if to is not f32:
        return nearest
    is_too_far = (abs(widen(nearest)) > abs(total)) & (abs(total) < 2.0**128)
    return (nearest.view(np.uint32) - is_too_far).view(np.float32)


def _power_of_two(exponent: Lanes) -> Lanes:
    return (exponent.astype(np.int64) + _F64_BIAS << f64.fraction_bits).view(np.float64)


def _exponent(x: Lanes, format: Format) -> Lanes:
    """`x` is a value of `format`, as f64. One that is not finite decides the sum by itself."""
    biased = (x.view(np.int64) >> f64.fraction_bits).astype(np.int16) & 2 * _F64_BIAS + 1
    is_ordinary = (biased != 0) & (biased != 2 * _F64_BIAS + 1)
    return np.where(is_ordinary, np.maximum(biased - _F64_BIAS, format.min_exponent), _NO_EXPONENT)
