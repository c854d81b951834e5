"""`cvt`, between every two types."""

from __future__ import annotations

from functools import partial

import numpy as np

from accy.arithmetic import Lanes, convert, scalar_function
from accy.ir import Array, Format, bf16, f8e4m3, f8e5m2, f16, f32, f64
from fakegpu.emulator.errors import malformed, unmodelled
from fakegpu.emulator.execution.frames import by_byte, whole
from fakegpu.emulator.instructions.floats import MODES, canonical, clamping, flushing
from fakegpu.emulator.instructions.forms import Form, FormRow, Function
from fakegpu.emulator.instructions.operands import FLOATS, INTEGERS, Modifiers, format_of

_WHOLE = {"rni": "round_even", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_PAIRS = {"e4m3x2": f8e4m3, "e5m2x2": f8e5m2, "f16x2": f16, "bf16x2": bf16}
_CONVERTIBLE = (*FLOATS, *INTEGERS, "u8", "s8", "tf32", *_PAIRS)
_TF32_KEPT = np.uint32(0xFFFFE000)
_TF32_MAX = np.uint32(0x7F7FE000).view(np.float32)


def _convert(modifiers: Modifiers) -> Form:
    if modifiers.flag("pack"):
        return _pack(modifiers)
    types = modifiers.need(*_CONVERTIBLE), modifiers.need(*_CONVERTIBLE)
    if types[0] in _PAIRS or types[1] in _PAIRS:
        return _pair(modifiers, *types)
    if "tf32" in types:
        return _to_tf32(modifiers, *types)
    to, source = map(format_of, types)
    if {to.bits, source.bits} == {8, 16} and bf16 in (to, source):
        raise unmodelled(modifiers.opcode)
    form = partial(Form, types[0], types[1:], may_be_wider=True)
    words = set(modifiers.opcode.split("."))
    if "sat" in words and bf16 in (to, source):
        raise malformed(f"{modifiers.opcode} has .sat, which a conversion of bf16 cannot have")
    if to.is_float:
        function = _to_float(modifiers, to, source)
    elif source.is_float:
        modifiers.flag("sat")
        function = _to_integer(_WHOLE[modifiers.need(*_WHOLE)], to, source)
    elif modifiers.flag("sat"):
        if to.min <= source.min and source.max <= to.max:
            raise malformed(f"{modifiers.opcode} has .sat, but no .{types[1]} is out of range")
        low, high = max(to.min, source.min), min(to.max, source.max)
        return form(lambda x: x.clip(low, high).astype(to.dtype))
    else:
        return form(partial(convert, to=to), partial(_kept_taint, to.nbytes))
    if "f32" not in types or words & {"satfinite", "relu"}:
        return form(function)
    if to is f16:
        # The ISA says that the operand is flushed, but the assembler drops `.ftz` here.
        modifiers.flag("ftz")
        return form(function)
    return form(flushing(modifiers, "f32", function, "convert" if source is f64 else ""))


def _kept_taint(
    nbytes: int, values: list[Lanes], taint: list[Array | None], lanes: int
) -> Array | None:
    return None if taint[0] is None else whole(taint[0][: min(nbytes, values[0].itemsize)])


def _to_float(modifiers: Modifiers, to: Format, source: Format) -> Function:
    can_limit = False
    if to is source and (whole := modifiers.take(*_WHOLE)):
        function = scalar_function(_WHOLE[whole], to)
    else:
        if not source.is_float or to.bits < source.bits:
            mode = modifiers.need(*MODES)
        elif to is not source and bf16 in (to, source):
            mode = modifiers.take(*MODES) or "rn"
        else:
            mode = "rn"
        can_limit = source is f32 and to.is_narrow and mode in ("rn", "rz")
        saturate = can_limit and modifiers.flag("satfinite")
        if saturate and "sat" in modifiers.opcode.split("."):
            raise malformed(f"{modifiers.opcode} cannot have both .sat and .satfinite")
        function = partial(convert, to=to, rounding=MODES[mode], saturate=saturate)
    clamped = clamping(modifiers, function, can_saturate=to is not bf16, can_rectify=can_limit)
    return (lambda x: canonical(clamped(x))) if source.is_float else clamped


def _to_integer(whole: str, to: Format, source: Format) -> Function:
    to_whole = scalar_function(whole, source)
    top_bit = to.unsigned.dtype.type(1 << (to.bits - 1)).view(to.dtype)

    def function(x: Lanes) -> Lanes:
        result = convert(to_whole(x), to)
        return np.where(x != x, top_bit, result) if source is f64 or to.bits == 64 else result

    return function


def _to_tf32(modifiers: Modifiers, to: str, source: str) -> Form:
    if (to, source) != ("tf32", "f32"):
        raise unmodelled(modifiers.opcode)
    mode, saturate = modifiers.need("rna", "rn", "rz"), modifiers.flag("satfinite")

    def rounded(x: Lanes) -> Lanes:
        bits = (x.clip(-_TF32_MAX, _TF32_MAX) if saturate else x).view(np.uint32)
        bias = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[mode]
        return np.where(x != x, x, ((bits + bias) & _TF32_KEPT).view(np.float32))

    function = clamping(modifiers, rounded, can_saturate=False, can_rectify=mode != "rna")
    return Form(to, (source,), lambda x: canonical(function(x)).view(np.uint32) & _TF32_KEPT)


def _pair(modifiers: Modifiers, to: str, source: str) -> Form:
    """Two values in one register, the first in its upper half."""
    element, given = _PAIRS.get(to), _PAIRS.get(source)
    is_recoding = given and element and given.bits != element.bits and f16 in (given, element)
    if element is None or not (source == "f32" or is_recoding):
        raise unmodelled(modifiers.opcode)
    is_half = source == "f32" and element.bits == 16
    mode = modifiers.need("rn", "rz") if is_half else modifiers.need("rn")
    if element.bits == 8:
        modifiers.need("satfinite")
    saturate = element.bits == 8 or (is_half and modifiers.flag("satfinite"))
    exact = partial(convert, to=element, rounding=MODES[mode], saturate=saturate)
    clamped = clamping(modifiers, exact, can_saturate=False, can_rectify=True)

    def encode(high: Lanes, low: Lanes) -> Lanes:
        high, low = (
            canonical(clamped(x)).view(element.unsigned.dtype).astype(format_of(to).dtype)
            for x in (high, low)
        )
        return high << element.bits | low

    def by_half(values: list[Lanes], taint: list[Array | None], lanes: int) -> Array | None:
        return np.concatenate([by_byte(whole(x), element.nbytes, lanes) for x in taint[::-1]])

    if given is None:
        return Form(to, ("f32", "f32"), encode, by_half)

    def recode(pair: Lanes) -> Lanes:
        halves = pair >> given.bits, pair
        return encode(*(x.astype(given.unsigned.dtype).view(given.dtype) for x in halves))

    return Form(to, (source,), recode)


def _pack(modifiers: Modifiers) -> Form:
    modifiers.need("sat")
    type = modifiers.need(*(f"{kind}{bits}" for kind in "us" for bits in (2, 4, 8, 16)))
    bits = int(type[1:])
    low = -(1 << (bits - 1)) if type[0] == "s" else 0
    modifiers.need("s32")
    operands = ("s32", "s32", modifiers.need("b32")) if bits < 16 else ("s32", "s32")

    def function(a: Lanes, b: Lanes, rest: Lanes = np.uint32(0)) -> Lanes:  # noqa: B008
        a, b = (x.clip(low, low + 2**bits - 1).astype(np.uint32) % 2**bits for x in (a, b))
        return (rest << bits | a) << bits | b

    return Form("u32", operands, function)


FORMS: dict[str, FormRow] = {"cvt": _convert}
