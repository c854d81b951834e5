"""Float arithmetic, on single values and on pairs of halves.

Where the ISA does not promise to keep a NaN's bits, the result is the GPU's canonical NaN. An
approximation is the true value, rounded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from accy import arithmetic
from accy.arithmetic import Lanes, narrow, scalar_function
from accy.ir import Rounding
from fakegpu.emulator.errors import unmodelled
from fakegpu.emulator.instructions.forms import Form, FormRow, Function, elementwise, uniform
from fakegpu.emulator.instructions.operands import FLOATS, PAIRS, Modifiers, format_of

MODES: dict[str, Rounding] = {"rn": "nearest_even", "rz": "toward_zero", "rm": "down", "rp": "up"}
TYPES = (*FLOATS, "f16x2", "bf16x2")
_ESTIMATES = {"ex2": "exp2", "lg2": "log2", **{x: x for x in ("rsqrt", "sin", "cos", "tanh")}}
_ARITIES = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "mad": 3, "sqrt": 1, "rcp": 1}
_UPPER_WORD = np.uint64(0xFFFFFFFF << 32)
_QUIET_F64, _INVALID_F64 = np.uint64(1 << 51), np.uint64(0xFFF8 << 48)
_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & ~arithmetic.is_subnormal(x),
    "subnormal": arithmetic.is_subnormal,
}


def canonical(x: Lanes) -> Lanes:
    is_nan = x != x
    if not np.count_nonzero(is_nan):
        return x
    nan = np.array(2 ** (8 * x.itemsize - 1) - 1, f"u{x.itemsize}").view(x.dtype)
    return np.where(is_nan, nan, x)


def _with_first_nan(function: Function, *operands: Lanes) -> Lanes:
    """f64 arithmetic passes on a NaN operand. The host may choose any, so take the first."""
    result = function(*operands)
    if not np.count_nonzero(is_nan := result != result):
        return result
    bits: Lanes = _INVALID_F64
    for x in reversed(operands):
        bits = np.where(x != x, x.view(np.uint64) | _QUIET_F64, bits)
    return np.where(is_nan, bits.view(np.float64), result)


def flushing(modifiers: Modifiers, type: str, function: Function, op: str = "") -> Function:
    """`function` with `.ftz` on the values of `type`, if that is f32 or f16 and it is asked for.

    `op` is the IR's name for the function, if it rounds a result of that type.
    """
    if type not in ("f32", "f16") or not modifiers.flag("ftz"):
        return function

    def flushed(x: Lanes) -> Lanes:
        return arithmetic.flush(x) if x.dtype == format_of(type).dtype else x

    if op:
        return lambda *operands: arithmetic.flush_result(op, function, *map(flushed, operands))
    return lambda *operands: flushed(function(*map(flushed, operands)))


def clamping(
    modifiers: Modifiers, function: Function, *, can_saturate: bool, can_rectify: bool
) -> Function:
    """`function` with `.sat` or `.relu`, if the instruction may have it and does."""
    allowed = {"sat": can_saturate, "relu": can_rectify}
    clamp = modifiers.take(*(name for name, is_allowed in allowed.items() if is_allowed))

    def clamped(*operands: Lanes) -> Lanes:
        x = function(*operands)
        zero, one = x.dtype.type(0), x.dtype.type(1)
        if clamp == "relu":
            return canonical(np.where(x <= zero, zero, x))
        return np.where(x > zero, np.minimum(x, one), zero)

    return clamped if clamp else function


def _on_floats(row: Callable[[Modifiers, str], tuple[int, Function]]) -> FormRow:
    """A row for every float type, from one that gives an arity and a function for an element."""

    def form(modifiers: Modifiers) -> Form:
        type = modifiers.need(*TYPES)
        return elementwise(type, *row(modifiers, PAIRS.get(type, type)))

    return form


def _fast_divide(a: Lanes, b: Lanes) -> Lanes:
    """`div.approx` takes the reciprocal of a huge divisor as zero."""
    is_huge = (abs(b) > 2.0**126) & np.isfinite(b)
    return np.where(is_huge, a * np.copysign(np.float32(0), b), a / b)


def _on_upper_word(function: Function, x: Lanes) -> Lanes:
    """The coarse approximations in f64, which read and write only 32 bits."""
    upper = arithmetic.flush((x.view(np.uint64) & _UPPER_WORD).view(np.float64))
    result = canonical(arithmetic.flush(function(upper)))
    return (result.view(np.uint64) & _UPPER_WORD).view(np.float64)


def _arithmetic(modifiers: Modifiers, type: str) -> tuple[int, Function]:
    name, format = modifiers.name, format_of(type)
    is_root_or_quotient = name in ("div", "sqrt", "rcp")
    if (is_root_or_quotient or name == "mad") and format.is_narrow:
        raise unmodelled(modifiers.opcode)
    if (name, type) == ("rcp", "f64") and modifiers.flag("approx"):
        modifiers.need("ftz")
        return 1, partial(_on_upper_word, np.reciprocal)
    modes = ["rn"] if format.is_narrow else [*MODES]
    if type == "f32" and is_root_or_quotient:
        modes += ["approx", "full"] if name == "div" else ["approx"]
    mode = modifiers.take(*modes) if name in ("add", "sub", "mul") else modifiers.need(*modes)
    op = {"mad": "fma", "rcp": "div"}.get(name, name)
    function = scalar_function(op, format, {"rounding": MODES.get(mode or "", MODES["rn"])})
    if (name, mode) == ("div", "approx"):
        function = _fast_divide
    # An approximation is flushed after it is rounded, as `arithmetic.estimate` flushes it.
    function = flushing(modifiers, type, function, "" if mode in ("approx", "full") else op)
    if name == "rcp":
        function = partial(function, format.dtype.type(1))
    return _ARITIES[name], clamping(
        modifiers,
        partial(_with_first_nan, function) if type == "f64" else lambda *x: canonical(function(*x)),
        can_saturate=type in ("f32", "f16") and not is_root_or_quotient,
        can_rectify=name == "fma" and format.is_narrow,
    )


def _estimate(modifiers: Modifiers, type: str) -> tuple[int, Function]:
    name, format = modifiers.name, format_of(type)
    modifiers.need("approx")
    if type == "f32":
        flushes = name != "tanh" and modifiers.flag("ftz")
        return 1, lambda x: canonical(arithmetic.estimate(_ESTIMATES[name], x, ftz=flushes))
    true = arithmetic.ESTIMATES[_ESTIMATES[name]]
    if (name, type) == ("rsqrt", "f64"):
        return 1, partial(_on_upper_word if modifiers.flag("ftz") else _with_first_nan, true)
    if not format.is_narrow or name not in ("ex2", "tanh"):
        raise unmodelled(modifiers.opcode)

    def function(x: Lanes) -> Lanes:
        return canonical(narrow(true(arithmetic.widen(x)), format, "nearest_even"))

    if (name, type) == ("ex2", "bf16"):
        modifiers.need("ftz")
        return 1, lambda x: arithmetic.flush(function(x))
    return 1, function


def _sign(modifiers: Modifiers, type: str) -> tuple[int, Function]:
    function = scalar_function(modifiers.name, format_of(type))
    return 1, flushing(modifiers, type, lambda x: canonical(function(x)))


def _extreme(modifiers: Modifiers, type: str) -> tuple[int, Function]:
    name, format = modifiers.name, format_of(type)
    keeps_nan = type != "f64" and modifiers.flag("NaN")
    function = plain = scalar_function(f"{name}imum" if keeps_nan else f"f{name}", format)
    if type != "f64" and modifiers.flag("xorsign"):
        modifiers.need("abs")
        magnitude, with_sign = (scalar_function(each, format) for each in ("abs", "copysign"))

        def function(a: Lanes, b: Lanes) -> Lanes:
            signs = a.view(format.unsigned.dtype) ^ b.view(format.unsigned.dtype)
            return with_sign(plain(magnitude(a), magnitude(b)), signs.view(format.dtype))

    return 2, flushing(modifiers, type, lambda a, b: canonical(function(a, b)))


def _copysign(modifiers: Modifiers) -> Form:
    type = modifiers.need("f32", "f64")
    function = scalar_function("copysign", format_of(type))
    return uniform(type, 2, lambda sign, magnitude: function(magnitude, sign))


def _classify(modifiers: Modifiers) -> Form:
    return Form("pred", (modifiers.need("f32", "f64"),), _CLASSES[modifiers.need(*_CLASSES)])


FORMS: dict[str, FormRow] = {
    **dict.fromkeys(_ARITIES, _on_floats(_arithmetic)),
    **dict.fromkeys(_ESTIMATES, _on_floats(_estimate)),
    **dict.fromkeys(("abs", "neg"), _on_floats(_sign)),
    **dict.fromkeys(("min", "max"), _on_floats(_extreme)),
    "copysign": _copysign,
    "testp": _classify,
}
