"""Every elementwise op but the elementary functions, as a function of NumPy values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from accy.arithmetic import floats
from accy.arithmetic.floats import format_of, widen
from accy.arithmetic.rounding import Lanes, reinterpret
from accy.ir import Format

Function: TypeAlias = Callable[..., Lanes]


def _bits(x: Lanes) -> Lanes:
    return reinterpret(x, format_of(x).unsigned.dtype)


def _sign_bit(x: Lanes) -> int:
    return 1 << (8 * int(x.dtype.itemsize) - 1)


def _on_bits(function: Function) -> Function:
    """An integer op that reads its operands as unsigned."""
    return lambda *operands: function(*map(_bits, operands)).astype(operands[0].dtype)


def _unsigned(compare: Function) -> Function:
    return lambda a, b: compare(_bits(a), _bits(b))


def _rem(a: Lanes, b: Lanes) -> Lanes:
    if a.dtype.kind == "u" and not b.ndim and b:
        return a - a // b * b  # NumPy has fast division by a scalar, but no such remainder.
    return np.where(b == 0, a, np.fmod(a, np.where(b == -1, ~b + 1, b)))


def _div(a: Lanes, b: Lanes) -> Lanes:
    if a.dtype.kind == "u" and not b.ndim and b:
        return a // b
    return np.where(b == 0, ~b, (a - _rem(a, b)) // b)


def _shift(shift: Function, a: Lanes, amount: Lanes) -> Lanes:
    width = 8 * a.dtype.itemsize
    if not amount.ndim and 0 <= amount < width:
        return shift(a, amount)
    amount = _bits(amount)
    almost = shift(a, np.minimum(amount, width - 1).astype(a.dtype))
    return shift(almost, (amount >= width).astype(a.dtype))


def _umulhi(a: Lanes, b: Lanes) -> Lanes:
    if a.dtype.itemsize < 8:
        return (a.astype(np.uint64) * b) >> (8 * a.dtype.itemsize)
    low = 0xFFFFFFFF
    first = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    second = (a & low) * (b >> 32) + (first & low)
    return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)


def _clz(x: Lanes) -> Lanes:
    for step in range((8 * x.dtype.itemsize).bit_length() - 1):
        x = x | (x >> (1 << step))
    return np.bitwise_count(~x)


def _copysign(magnitude: Lanes, sign: Lanes) -> Lanes:
    bit = _sign_bit(sign)
    return reinterpret((_bits(magnitude) & (bit - 1)) | (_bits(sign) & bit), sign.dtype)


def _round(x: Lanes) -> Lanes:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _extreme(choose: Function, tie: Function) -> Function:
    """A minimum or maximum that orders the zeros, by combining the bits of equal operands."""

    def extreme(a: Lanes, b: Lanes) -> Lanes:
        is_tie = a == b
        if not np.count_nonzero(is_tie):
            return choose(a, b)
        return np.where(is_tie, reinterpret(tie(_bits(a), _bits(b)), a.dtype), choose(a, b))

    return extreme


def _ignoring_nan(choose: Function) -> Function:
    # NumPy's own fmin and fmax may give NaN for a signalling one.
    return lambda a, b: np.where(a != a, b, np.where(b != b, a, choose(a, b)))


def _through_f32(function: Function, *operands: Lanes) -> Lanes:
    """An op on narrow floats whose result is a flag, or exact in their format."""
    result = function(*(x.astype(np.float32) for x in operands))
    return result if result.dtype == np.bool_ else result.astype(operands[0].dtype)


def select(predicate: Lanes, if_true: Lanes, if_false: Lanes) -> Lanes:
    if predicate.ndim:
        return np.where(predicate, if_true, if_false)
    return if_true if predicate else if_false


_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ON_INTEGERS: dict[str, Function] = {
    **_COMPARISONS,
    **{f"u{name}": _unsigned(_COMPARISONS[name]) for name in ("lt", "le", "gt", "ge")},
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _div,
    "rem": _rem,
    "neg": np.negative,
    "abs": np.abs,
    "fmin": np.minimum,
    "fmax": np.maximum,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "ushr": _on_bits(partial(_shift, operator.rshift)),
    "umulhi": _on_bits(_umulhi),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "popcount": _on_bits(np.bitwise_count),
    "clz": _on_bits(_clz),
}
_ON_SIGNS: dict[str, Function] = {
    "neg": lambda x: reinterpret(_bits(x) ^ _sign_bit(x), x.dtype),
    "abs": lambda x: reinterpret(_bits(x) & (_sign_bit(x) - 1), x.dtype),
    "copysign": _copysign,
}
_EXACT: dict[str, Function] = {
    **_COMPARISONS,
    "rem": lambda a, b: np.fmod(widen(a), widen(b)).astype(a.dtype),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": _round,
    "round_even": np.rint,
    "fmin": _extreme(_ignoring_nan(np.minimum), operator.or_),
    "fmax": _extreme(_ignoring_nan(np.maximum), operator.and_),
    "minimum": _extreme(np.minimum, operator.or_),
    "maximum": _extreme(np.maximum, operator.and_),
    "isnan": np.isnan,
    "tf32_round": floats.tf32_round,
}
_ROUNDED: dict[str, Function] = {
    name: getattr(floats, name) for name in ("add", "sub", "mul", "div", "sqrt", "fma")
}
_IN_HARDWARE: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "sqrt": np.sqrt,
    "fma": floats.fused_multiply_add,
}


def scalar_function(name: str, format: Format, attrs: Mapping[str, Any] | None = None) -> Function:
    """The op `name` on operands of `format`, which may be arrays that broadcast, or scalars."""
    attrs = attrs or {}
    match name:
        case "select":
            return select
        case "bitcast":
            return partial(reinterpret, dtype=attrs["to"].dtype)
        case "convert":
            return partial(floats.convert, **attrs)
        case "estimate":
            return partial(floats.estimate, attrs["function"], ftz=attrs["flush"])
    if not format.is_float:
        return _ON_INTEGERS[name]
    if name in _ON_SIGNS:
        return _ON_SIGNS[name]
    if name in _EXACT:
        return partial(_through_f32, _EXACT[name]) if format.is_narrow else _EXACT[name]
    rounding = attrs.get("rounding", "nearest_even")
    function: Function = partial(_ROUNDED[name], rounding=rounding)
    if attrs.get("flush"):
        return lambda *operands: floats.flush_result(name, function, *map(floats.flush, operands))
    if not floats.is_hardware(format, rounding):
        return function
    return _IN_HARDWARE[name]
