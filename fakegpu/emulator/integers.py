"""Integer arithmetic, logic, shifts and bit fields."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from accy.backends.interp.marks import merge
from accy.backends.interp.rounding import Lanes
from accy.backends.interp.scalars import scalar_function
from accy.ir import Array, u64
from fakegpu.emulator.forms import Form, FormRow, Function, uniform
from fakegpu.emulator.frames import by_byte, whole
from fakegpu.emulator.operands import BITS, INTEGERS, SIGNED, Modifiers, format_of
from fakegpu.emulator.syntax import TYPE_BITS

# The ISA leaves division by zero to the machine. This is no answer that code could be hoping for.
_UNSPECIFIED = 0x5A5A_5A5A_5A5A_5A5A
_BINARY: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": np.minimum,
    "max": np.maximum,
}


def _binary(modifiers: Modifiers) -> Form:
    return uniform(modifiers.need(*INTEGERS), 2, _BINARY[modifiers.name])


def _unary(modifiers: Modifiers) -> Form:
    return uniform(modifiers.need(*SIGNED), 1, np.abs if modifiers.name == "abs" else np.negative)


def _high_half(a: Lanes, b: Lanes) -> Lanes:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}{2 * a.itemsize}"
        return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    high = scalar_function("umulhi", u64)(a, b)
    return high - ((a >> 63) & b) - ((b >> 63) & a) if a.dtype.kind == "i" else high


def _multiply(modifiers: Modifiers) -> Form:
    part = modifiers.need("lo", "hi", "wide")
    type = result = modifiers.need(*(t for t in INTEGERS if part != "wide" or TYPE_BITS[t] < 64))
    product: Function = _high_half if part == "hi" else operator.mul
    if part == "wide":
        result = f"{type[0]}{2 * TYPE_BITS[type]}"
        wide = format_of(result).dtype

        def product(a: Lanes, b: Lanes) -> Lanes:
            return a.astype(wide) * b

    if modifiers.name == "mul":
        return Form(result, (type, type), product)
    return Form(result, (type, type, result), lambda a, b, c: product(a, b) + c)


def _divide(modifiers: Modifiers) -> Form:
    type = modifiers.need(*INTEGERS)
    format = format_of(type)
    divide = scalar_function(modifiers.name, format)
    unspecified = format.dtype.type(_UNSPECIFIED % 2**format.bits)

    def function(a: Lanes, b: Lanes) -> Lanes:
        return divide(a, b) if b.all() else np.where(b == 0, unspecified, divide(a, b))

    return uniform(type, 2, function)


def _logic(modifiers: Modifiers) -> Form:
    type = modifiers.need("pred", *BITS)
    form = uniform(
        type, 2 - (modifiers.name == "not"), scalar_function(modifiers.name, format_of(type))
    )
    if modifiers.name not in ("and", "or"):
        return form
    zero = format_of(type).dtype.type(0)
    return form._replace(marks=partial(_unsettled, zero if modifiers.name == "and" else ~zero))


def _unsettled(
    settling: Lanes, values: list[Lanes], marks: list[Array | None], lanes: int
) -> Array | None:
    """One operand that is `settling` decides the result, whatever the other holds."""
    a, b = (by_byte(each, settling.itemsize, lanes) for each in marks)
    is_settled = ((values[0] == settling) & (a == 0)) | ((values[1] == settling) & (b == 0))
    return np.where(is_settled, 0, np.maximum(a, b))


def _shift(modifiers: Modifiers) -> Form:
    type = modifiers.need(*BITS, *(INTEGERS if modifiers.name == "shr" else ()))
    format = format_of(type)
    shift, bits = scalar_function(modifiers.name, format), format.bits

    def function(x: Lanes, amount: Lanes) -> Lanes:
        if amount.ndim:
            return shift(x, np.minimum(amount, bits).astype(format.dtype))
        return shift(x, format.dtype.type(min(int(amount), bits)))

    return Form(type, (type, "u32"), function)


def _count(modifiers: Modifiers) -> Form:
    type = modifiers.need("b32", "b64")
    count = scalar_function("popcount" if modifiers.name == "popc" else "clz", format_of(type))
    return Form("u32", (type,), lambda x: count(x).astype(np.uint32))


def _field(x: Lanes, position: Lanes, length: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Where a field starts, how many of its bits lie inside `x`, and that many ones."""
    bits = 8 * x.itemsize
    start = np.minimum(position & 255, bits).astype(x.dtype)
    inside = np.minimum((length & 255).astype(x.dtype), bits - start)
    return start, inside, ~(~x.dtype.type(0) << inside)


def _extract(modifiers: Modifiers) -> Form:
    type = modifiers.need("u32", "u64", "s32", "s64")
    bits = TYPE_BITS[type]

    def function(x: Lanes, position: Lanes, length: Lanes) -> Lanes:
        start, inside, ones = _field(x, position, length)
        field = (x >> start) & ones
        if type[0] == "u":
            return field
        is_negative = ((x >> (start + inside - 1)) & 1 != 0) & (length & 255 != 0)
        return np.where(is_negative, field | ~ones, field)

    return Form(f"b{bits}", (f"b{bits}", "u32", "u32"), function, _extracted_marks)


def _insert(modifiers: Modifiers) -> Form:
    type = modifiers.need("b32", "b64")

    def function(field: Lanes, x: Lanes, position: Lanes, length: Lanes) -> Lanes:
        start, _, ones = _field(x, position, length)
        return (x & ~(ones << start)) | ((field & ones) << start)

    return Form(type, (type, type, "u32", "u32"), function, _inserted_marks)


def _bytes_of(x: Lanes, position: Lanes, length: Lanes) -> Array:
    """Which bytes of `x` a field touches, and which it covers."""
    low = 8 * np.arange(x.itemsize)[:, None]
    start, end = position & 255, (position & 255) + (length & 255)
    return np.array([(low + 8 > start) & (low < end), (low >= start) & (low + 8 <= end)])


def _extracted_marks(values: list[Lanes], marks: list[Array | None], lanes: int) -> Array | None:
    touched, _ = _bytes_of(*values)
    field = whole(by_byte(marks[0], values[0].itemsize, lanes) * touched)
    return merge(field, *map(whole, marks[1:]))


def _inserted_marks(values: list[Lanes], marks: list[Array | None], lanes: int) -> Array | None:
    touched, covered = _bytes_of(*values[1:])
    field, kept = (by_byte(each, len(touched), lanes) for each in (whole(marks[0]), marks[1]))
    return merge(field * touched, kept * ~covered, *map(whole, marks[2:]))


FORMS: dict[str, FormRow] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(("abs", "neg"), _unary),
    **dict.fromkeys(("mul", "mad"), _multiply),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("and", "or", "xor", "not"), _logic),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz"), _count),
    "bfe": _extract,
    "bfi": _insert,
}
