"""Float arithmetic and conversions, rounded once. Operands are NumPy values of one dtype."""

from __future__ import annotations

from collections.abc import Callable
from functools import singledispatch

import numpy as np

from accy.arithmetic.rounding import (
    Lanes,
    narrow,
    reinterpret,
    rescale,
    settle,
    to_odd,
    two_product,
    two_sum,
)
from accy.ir import FORMATS, Format, Rounding, f32, f64, i1
from accy.ir.scalar_ops import DOUBLED_OPERANDS

_FORMATS = {format.dtype: format for format in FORMATS.values()}
_BELOW_F32_MIDPOINT = np.int64(2**28 - 1)
# A term this many binades below another matters only by its sign.
_NEGLIGIBLE = 200
# With fewer lanes, doing all again is quicker than picking out those that need it.
_WORTH_PICKING = 1024


def format_of(x: Lanes) -> Format:
    return _FORMATS[x.dtype]


def widen(x: Lanes) -> Lanes:
    return x.astype(np.float64)


def is_hardware(format: Format, rounding: Rounding) -> bool:
    """Whether NumPy's own arithmetic is the contract's."""
    return rounding == "nearest_even" and format.bits >= 32


def add(a: Lanes, b: Lanes, rounding: Rounding = "nearest_even") -> Lanes:
    format = format_of(a)
    if is_hardware(format, rounding):
        return a + b
    if format is f64:
        return _fma_f64(a, np.float64(1), b, rounding)
    return _add_wide(widen(a), widen(b), format, rounding)


def sub(a: Lanes, b: Lanes, rounding: Rounding = "nearest_even") -> Lanes:
    return add(a, -b, rounding)


def mul(a: Lanes, b: Lanes, rounding: Rounding = "nearest_even") -> Lanes:
    format = format_of(a)
    if is_hardware(format, rounding):
        return a * b
    if format is f64:
        return _fma_f64(a, b, np.float64(0.0 if rounding == "down" else -0.0), rounding)
    return narrow(widen(a) * widen(b), format, rounding)


def div(a: Lanes, b: Lanes, rounding: Rounding = "nearest_even") -> Lanes:
    format = format_of(a)
    if is_hardware(format, rounding):
        return a / b
    if format is not f64:
        # With over twice the bits, an inexact quotient or root never rounds to a boundary.
        return narrow(widen(a) / widen(b), format, rounding)
    (top, top_exponent), (bottom, bottom_exponent) = np.frexp(a), np.frexp(b)
    quotient = top / bottom
    high, low = two_product(quotient, bottom)
    true = rescale(quotient, ((top - high) - low) * bottom, top_exponent - bottom_exponent)
    return np.where(np.isfinite(quotient), settle(*true, f64, rounding), quotient)


def sqrt(x: Lanes, rounding: Rounding = "nearest_even") -> Lanes:
    format = format_of(x)
    if is_hardware(format, rounding):
        return np.sqrt(x)
    if format is not f64:
        return narrow(np.sqrt(widen(x)), format, rounding)
    fraction, exponent = np.frexp(x)
    square = np.ldexp(fraction, exponent & 1)
    high, low = two_product(np.sqrt(square), np.sqrt(square))
    return settle(np.sqrt(x), (square - high) - low, f64, rounding)


def fma(a: Lanes, b: Lanes, c: Lanes, rounding: Rounding = "nearest_even") -> Lanes:
    format = format_of(a)
    if is_hardware(format, rounding):
        return fused_multiply_add(a, b, c)
    if format is f64:
        return _fma_f64(a, b, c, rounding)
    return _add_wide(widen(a) * widen(b), widen(c), format, rounding)


@singledispatch
def fused_multiply_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """`fma` of f32 or f64 to nearest even, which processors have and NumPy lacks."""
    return _fma_f32(a, b, c) if a.itemsize == 4 else _fma_f64(a, b, c, "nearest_even")


def _fma_f32(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Going through f64 can be wrong only at a midpoint of f32."""
    product, c = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + c
    result = total.astype(np.float32)
    low = total.view(np.int64) & _BELOW_F32_MIDPOINT
    if np.count_nonzero(low) == low.size:
        return result
    doubtful = (low == 0) & (total != result)
    if not np.count_nonzero(doubtful):
        return result
    if result.size < _WORTH_PICKING:
        return to_odd(*two_sum(product, c)).astype(np.float32)
    at = np.nonzero(doubtful)
    product, c = (np.broadcast_to(term, result.shape)[at] for term in (product, c))
    result[at] = to_odd(*two_sum(product, c))
    return result


def _add_wide(a: Lanes, b: Lanes, to: Format, rounding: Rounding) -> Lanes:
    residual = two_sum(a, b)[1]
    return settle(_signed_sum(a, b, rounding), residual, to, rounding)


def _signed_sum(a: Lanes, b: Lanes, rounding: Rounding) -> Lanes:
    """The nearest sum, but terms that cancel give −0 when rounding down."""
    return -(-a - b) if rounding == "down" else a + b


def _fma_f64(a: Lanes, b: Lanes, c: Lanes, rounding: Rounding) -> Lanes:
    if rounding == "nearest_even":
        result = _fma_moderate(a, b, c)[0]
        # Overflow on the way leaves a NaN; a product this large has lost nothing to underflow.
        is_safe = ((abs(a * b) > 2.0**-900) | (a == 0) | (b == 0)) & np.isfinite(result)
        if is_safe.all():
            return np.where(result == 0, a * b + c, result)
    (a, a_exponent), (b, b_exponent), (addend, c_exponent) = map(np.frexp, (a, b, c))
    gap = np.where(c == 0, 0, c_exponent - (a_exponent + b_exponent))
    near = np.ldexp(addend, np.clip(gap, -_NEGLIGIBLE, _NEGLIGIBLE))
    nearest, residual = _fma_moderate(a, b, near)
    exponent = a_exponent + b_exponent + np.maximum(gap - _NEGLIGIBLE, 0)
    result = settle(*rescale(nearest, residual, exponent), f64, rounding)
    result = np.where(nearest == 0, _signed_sum(a * b, near, rounding), result)
    is_ordinary = np.isfinite(nearest) & (a * b != 0)
    return np.where(is_ordinary, result, _signed_sum(a * b, c, rounding))


def _fma_moderate(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    """Boldo and Melquiond's emulation: the two low parts are added with rounding to odd."""
    product, product_low = two_product(a, b)
    total, total_low = two_sum(product, c)
    return two_sum(total, to_odd(*two_sum(product_low, total_low)))


def convert(
    x: Lanes, to: Format, rounding: Rounding = "nearest_even", saturate: bool = False
) -> Lanes:
    """Any format to any other. A float truncates and saturates to an integer, and NaN gives 0."""
    source = format_of(x)
    if to is i1:
        return (widen(x) if source.is_narrow else x) != 0
    if not to.is_float:
        return _truncate(widen(x), to) if source.is_float else x.astype(to.dtype)
    if source.is_integer and source.bits == 64:
        low = x & 0xFFFFFFFF
        true = two_sum(widen(x - low), widen(low))
        if to is f64:
            return settle(*true, to, rounding)
        return narrow(to_odd(*true), to, rounding, saturate)
    if is_hardware(to, rounding) and not saturate:
        return x.astype(to.dtype)
    return narrow(widen(x), to, rounding, saturate)


def _truncate(x: Lanes, to: Format) -> Lanes:
    is_too_large = x >= float(to.max + 1)
    held = np.where(is_too_large | np.isnan(x), 0, np.maximum(x, float(to.min)))
    return np.where(is_too_large, to.dtype.type(to.max), np.trunc(held).astype(to.dtype))


def is_subnormal(x: Lanes) -> Lanes:
    return (abs(x) < 2.0 ** format_of(x).min_exponent) & (x != 0)


def flush(x: Lanes) -> Lanes:
    """`x` with each subnormal made a zero of its sign."""
    return np.where(is_subnormal(x), np.copysign(x.dtype.type(0), x), x)


def flush_result(name: str, function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """The result of the op `name`, flushed as a GPU's `.ftz` flushes it.

    A GPU rounds as if the exponent had no lower bound, and flushes what is then below the least
    normal. That includes some results that a subnormal's coarser precision would round up to the
    least normal. Those are found by computing twice the result, which is rounded as a normal.
    """
    result = function(*operands)
    least = 2.0 ** format_of(result).min_exponent
    is_doubtful = abs(result) == least
    if name in DOUBLED_OPERANDS and is_doubtful.any():
        doubled = (x + x if i in DOUBLED_OPERANDS[name] else x for i, x in enumerate(operands))
        is_below = is_doubtful & (abs(function(*doubled)) < 2 * least)
        result = np.where(is_below, np.copysign(result.dtype.type(0), result), result)
    return flush(result)


def tf32_round(x: Lanes) -> Lanes:
    rounded = (reinterpret(x, f32.unsigned.dtype) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(x), np.float32(np.nan), reinterpret(rounded, f32.dtype))


ESTIMATES: dict[str, Callable[..., Lanes]] = {
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp2": np.exp2,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def estimate(function: str, *operands: Lanes, ftz: bool = False) -> Lanes:
    """The model of a GPU's approximate f32 function: the f64 value, rounded."""
    wide = [widen(flush(x) if ftz else x) for x in operands]
    result = ESTIMATES[function](*wide).astype(np.float32)
    return flush(result) if ftz else result
