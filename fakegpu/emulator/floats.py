"""Float arithmetic and conversions.

Where the ISA does not promise to keep a NaN's bits, and code might be tempted to think that it
does, the result is the GPU's canonical NaN. An approximation is the true value, rounded.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from accy.backends.interp import arithmetic
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.scalars import scalar_function
from accy.ir import Format, Rounding, bf16, f8e4m3, f8e5m2, f16, f32, f64
from fakegpu.emulator.forms import Form, FormRow, Function, uniform
from fakegpu.emulator.operands import FLOATS, INTEGERS, Modifiers, format_of
from fakegpu.emulator.syntax import unmodelled

_MODES: dict[str, Rounding] = {"rn": "nearest_even", "rz": "toward_zero", "rm": "down", "rp": "up"}
_WHOLE = {"rni": "round_even", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ESTIMATES = {"ex2": "exp2", "lg2": "log2", **{x: x for x in ("rsqrt", "sin", "cos", "tanh")}}
_ARITIES = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "mad": 3, "sqrt": 1, "rcp": 1}
_PAIRS = {"e4m3x2": f8e4m3, "e5m2x2": f8e5m2, "f16x2": f16, "bf16x2": bf16}
_CONVERTIBLE = (*FLOATS, *INTEGERS, "u8", "s8", *_PAIRS)


def _canonical(x: Lanes) -> Lanes:
    is_nan = x != x
    if not is_nan.any():
        return x
    nan = np.array(2 ** (8 * x.itemsize - 1) - 1, f"u{x.itemsize}").view(x.dtype)
    return np.where(is_nan, nan, x)


def _flush_single(x: Lanes) -> Lanes:
    return arithmetic.flush(x) if x.dtype == np.float32 else x


def flushing(modifiers: Modifiers, types: tuple[str, ...], function: Function) -> Function:
    """`function` with `.ftz`, if the instruction has it and is on f32."""
    if "f32" not in types or not modifiers.flag("ftz"):
        return function
    return lambda *operands: _flush_single(function(*map(_flush_single, operands)))


def _fast_divide(a: Lanes, b: Lanes) -> Lanes:
    """`div.approx` takes the reciprocal of a huge divisor as zero."""
    is_huge = (abs(b) > 2.0**126) & np.isfinite(b)
    return np.where(is_huge, a * np.copysign(np.float32(0), b), a / b)


def _arithmetic(modifiers: Modifiers) -> Form:
    name, type = modifiers.name, modifiers.need(*FLOATS)
    is_root_or_quotient = name in ("div", "sqrt", "rcp")
    if is_root_or_quotient and format_of(type).is_narrow:
        raise unmodelled(modifiers.opcode)
    modes = ["rn"] if format_of(type).is_narrow else [*_MODES]
    if type == "f32" and is_root_or_quotient:
        modes += ["approx", "full"] if name == "div" else ["approx"]
    mode = modifiers.take(*modes) if name in ("add", "sub", "mul") else modifiers.need(*modes)
    op = {"mad": "fma", "rcp": "div"}.get(name, name)
    function = scalar_function(
        op, format_of(type), {"rounding": _MODES.get(mode or "", _MODES["rn"])}
    )
    if name == "rcp":
        function = partial(function, format_of(type).dtype.type(1))
    elif (name, mode) == ("div", "approx"):
        function = _fast_divide
    return uniform(type, _ARITIES[name], flushing(modifiers, (type,), function))


def _estimate(modifiers: Modifiers) -> Form:
    modifiers.need("approx")
    flushes = modifiers.name != "tanh" and modifiers.flag("ftz")
    function = partial(arithmetic.estimate, _ESTIMATES[modifiers.name], ftz=flushes)
    return uniform(modifiers.need("f32"), 1, function)


def _exact(modifiers: Modifiers) -> Form:
    name, type = modifiers.name, modifiers.need(*FLOATS)
    arity = 2 if name in ("min", "max") else 1
    if arity == 2:
        name = f"{name}imum" if type != "f64" and modifiers.flag("NaN") else f"f{name}"
    function = scalar_function(name, format_of(type))
    return uniform(type, arity, flushing(modifiers, (type,), lambda *x: _canonical(function(*x))))


def _copysign(modifiers: Modifiers) -> Form:
    type = modifiers.need("f32", "f64")
    function = scalar_function("copysign", format_of(type))
    return uniform(type, 2, lambda sign, magnitude: function(magnitude, sign))


def _convert(modifiers: Modifiers) -> Form:
    types = modifiers.need(*_CONVERTIBLE), modifiers.need(*_CONVERTIBLE)
    if types[0] in _PAIRS or types[1] in _PAIRS:
        return _convert_pair(modifiers, *types)
    to, source = map(format_of, types)
    if to.is_float:
        function = _to_float(modifiers, to, source)
    elif source.is_float:
        function = _to_integer(_WHOLE[modifiers.need(*_WHOLE)], to, source)
    else:
        function = partial(arithmetic.convert, to=to)
    return Form(types[0], types[1:], flushing(modifiers, types, function), may_be_wider=True)


def _to_float(modifiers: Modifiers, to: Format, source: Format) -> Function:
    if to is source and (whole := modifiers.take(*_WHOLE)):
        function = scalar_function(_WHOLE[whole], to)
    else:
        mode = "rn" if to.holds(source) else modifiers.need(*_MODES)
        can_saturate = source is f32 and to.is_narrow and mode in ("rn", "rz")
        saturate = can_saturate and modifiers.flag("satfinite")
        function = partial(arithmetic.convert, to=to, rounding=_MODES[mode], saturate=saturate)
    return (lambda x: _canonical(function(x))) if source.is_float else function


def _to_integer(whole: str, to: Format, source: Format) -> Function:
    to_whole = scalar_function(whole, source)
    top_bit = to.unsigned.dtype.type(1 << (to.bits - 1)).view(to.dtype)

    def function(x: Lanes) -> Lanes:
        result = arithmetic.convert(to_whole(x), to)
        return np.where(x != x, top_bit, result) if source is f64 or to.bits == 64 else result

    return function


def _convert_pair(modifiers: Modifiers, to: str, source: str) -> Form:
    """Two values in one register, the first in its upper half."""
    is_encoding = source == "f32"
    if not (is_encoding or (to == "f16x2" and source in ("e4m3x2", "e5m2x2"))):
        raise unmodelled(modifiers.opcode)
    element = _PAIRS[to]
    mode = modifiers.need("rn", *["rz"] * (is_encoding and element.bits == 16))
    saturate = element.bits == 8 and bool(modifiers.need("satfinite"))

    def encode(high: Lanes, low: Lanes) -> Lanes:
        high, low = (
            _canonical(arithmetic.convert(x, element, _MODES[mode], saturate))
            .view(element.unsigned.dtype)
            .astype(format_of(to).dtype)
            for x in (high, low)
        )
        return high << element.bits | low

    def recode(pair: Lanes) -> Lanes:
        return encode(*(x.astype(np.uint8).view(_PAIRS[source].dtype) for x in (pair >> 8, pair)))

    return Form(to, ("f32", "f32"), encode) if is_encoding else Form(to, (source,), recode)


FORMS: dict[str, FormRow] = {
    **dict.fromkeys(_ARITIES, _arithmetic),
    **dict.fromkeys(_ESTIMATES, _estimate),
    **dict.fromkeys(("min", "max", "abs", "neg"), _exact),
    "copysign": _copysign,
    "cvt": _convert,
}
