"""Integer arithmetic."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from accy.arithmetic import Lanes, scalar_function
from accy.ir import i32, u64
from fakegpu.emulator.execution.frames import Step
from fakegpu.emulator.instructions.forms import (
    Form,
    FormRow,
    Function,
    apply_many,
    elementwise,
    uniform,
)
from fakegpu.emulator.instructions.operands import (
    INTEGERS,
    SIGNED,
    Modifiers,
    Operands,
    Row,
    format_of,
)
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Literal

# The ISA leaves division by zero to the machine. This is no answer that code could be hoping for.
_UNSPECIFIED = 0x5A5A_5A5A_5A5A_5A5A
_BINARY: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": np.minimum,
    "max": np.maximum,
}


def _saturated(function: Function) -> Function:
    """An operation on s32 that stops at the ends of its range."""
    return lambda *x: (
        function(*(each.astype(np.int64) for each in x)).clip(i32.min, i32.max).astype(np.int32)
    )


def _binary(modifiers: Modifiers) -> Form:
    name, plain = modifiers.name, _BINARY[modifiers.name]
    type = modifiers.need(*INTEGERS, *(() if name == "sub" else ("u16x2", "s16x2")))
    if name in ("min", "max") and type in ("s32", "s16x2") and modifiers.flag("relu"):
        return elementwise(type, 2, lambda a, b: np.maximum(plain(a, b), 0))
    saturates = name in ("add", "sub") and type == "s32" and modifiers.flag("sat")
    return elementwise(type, 2, _saturated(plain) if saturates else plain)


def _unary(modifiers: Modifiers) -> Form:
    return uniform(modifiers.need(*SIGNED), 1, np.abs if modifiers.name == "abs" else np.negative)


def _high_half(a: Lanes, b: Lanes) -> Lanes:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}{2 * a.itemsize}"
        return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    high = scalar_function("umulhi", u64)(a, b)
    return high - ((a >> 63) & b) - ((b >> 63) & a) if a.dtype.kind == "i" else high


_PRODUCTS: dict[str, Function] = {"lo": operator.mul, "hi": _high_half}


def _product_of_24_bits(shift: int, a: Lanes, b: Lanes) -> Lanes:
    return ((a << 8 >> 8).astype(np.int64) * (b << 8 >> 8) >> shift).astype(a.dtype)


def _multiply(modifiers: Modifiers) -> Form:
    product: Function
    if modifiers.name.endswith("24"):
        part, type = modifiers.need("lo", "hi"), modifiers.need("u32", "s32")
        result, product = type, partial(_product_of_24_bits, 16 if part == "hi" else 0)
    elif (part := modifiers.need("lo", "hi", "wide")) != "wide":
        type = result = modifiers.need(*INTEGERS)
        product = _PRODUCTS[part]
    else:
        type = modifiers.need("u16", "s16", "u32", "s32")
        result = f"{type[0]}{2 * TYPE_BITS[type]}"
        wide = format_of(result).dtype

        def product(a: Lanes, b: Lanes) -> Lanes:
            return a.astype(wide) * b

    if modifiers.name.startswith("mul"):
        return Form(result, (type, type), product)
    saturates = (part, type) == ("hi", "s32") and modifiers.flag("sat")
    add = _saturated(operator.add) if saturates else operator.add
    return Form(result, (type, type, result), lambda a, b, c: add(product(a, b), c))


def _divide(modifiers: Modifiers) -> Form:
    type = modifiers.need(*INTEGERS)
    format = format_of(type)
    divide = scalar_function(modifiers.name, format)
    unspecified = format.dtype.type(_UNSPECIFIED % 2**format.bits)

    def function(a: Lanes, b: Lanes) -> Lanes:
        return divide(a, b) if b.all() else np.where(b == 0, unspecified, divide(a, b))

    return uniform(type, 2, function)


def _absolute_difference(modifiers: Modifiers) -> Form:
    return uniform(modifiers.need(*INTEGERS), 3, lambda a, b, c: c + np.where(a < b, b - a, a - b))


def _dot(modifiers: Modifiers) -> Form:
    count = int(modifiers.name[2])
    first = 2 if count == 2 and modifiers.need("lo", "hi") == "hi" else 0
    types = modifiers.need("u32", "s32"), modifiers.need("u32", "s32")

    def part(x: Lanes, i: int, bits: int) -> Lanes:
        return (x << 32 - (i + 1) * bits >> 32 - bits).view(np.uint32)

    def function(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return sum((part(a, i, 32 // count) * part(b, first + i, 8) for i in range(count)), c)

    return Form("b32", (*types, "b32"), function)


def _with_carry(modifiers: Modifiers, operands: Operands) -> Step:
    """A difference adds the complement, so it sets the flag when it does *not* borrow.

    That shows only where sums and differences share a chain, as in NVIDIA's 128-bit division.
    """
    name, carries_in = modifiers.name[:3], modifiers.name.endswith("c")
    type, carries_out = modifiers.need("u32", "s32", "u64", "s64"), modifiers.flag("cc")
    product = name == "mad" and _PRODUCTS[modifiers.need("lo", "hi")]
    to, *sources = operands.exactly(4 if product else 3)
    inputs = [operands.source(each, type) for each in sources]
    initial = Literal(int(name == "sub"))
    inputs.append(operands.source(operands.around.carry if carries_in else initial, "pred"))
    results = [operands.destination(to, type)]
    if carries_out:
        results.append(operands.destination(operands.around.carry, "pred"))

    def function(*values: Lanes) -> list[Lanes]:
        terms = (product(*values[:2]), values[2]) if product else values[:2]
        (a, b), carry = (x.view(f"u{x.itemsize}") for x in terms), values[-1]
        total = a + (~b if name == "sub" else b) + carry
        return [total, (total < a) | ((total == a) & carry)]

    return apply_many(operands, inputs, results, function)


FORMS: dict[str, FormRow] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(("abs", "neg"), _unary),
    **dict.fromkeys(("mul", "mad", "mul24", "mad24"), _multiply),
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("dp2a", "dp4a"), _dot),
    "sad": _absolute_difference,
}
# `add`, `sub` and `mad` come here only with `.cc`.
ROWS: dict[str, Row] = dict.fromkeys(("add", "sub", "mad", "addc", "subc", "madc"), _with_carry)
