"""Logic, shifts, bit fields and permutations. Taint follows the bytes that they move."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from accy.arithmetic import Lanes, scalar_function
from accy.ir import Array
from accy.sanitizer import merge
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Step, by_byte, whole
from fakegpu.emulator.instructions.forms import Form, FormRow, Function, apply_many, uniform
from fakegpu.emulator.instructions.operands import (
    BITS,
    INTEGERS,
    Modifiers,
    Operands,
    Row,
    format_of,
)
from fakegpu.emulator.parsing.syntax import TYPE_BITS

_ONES = np.uint32(2**32 - 1)
# For each mode of `prmt`, the four selectors that it chooses among.
_SELECTORS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _logic(modifiers: Modifiers) -> Form:
    name, type = modifiers.name, modifiers.need("pred", *BITS)
    form = uniform(type, 1 if name == "not" else 2, scalar_function(name, format_of(type)))
    if name not in ("and", "or"):
        return form._replace(taint=lambda values, taint, lanes: merge(*taint))
    all_ones = 1 if type == "pred" else 255
    return form._replace(taint=partial(_unsettled, 0 if name == "and" else all_ones))


def _bytes(x: Lanes) -> Array:
    """With an axis for the bytes, and one for the lanes."""
    return np.ascontiguousarray(x).view(np.uint8).reshape(-1, x.itemsize).T


def _unsettled(
    absorbing: int, values: list[Lanes], taint: list[Array | None], lanes: int
) -> Array | None:
    """A byte equal to `absorbing` decides that byte of the result, whatever the other is."""
    a, b = (by_byte(each, values[0].itemsize, lanes) for each in taint)
    x, y = (_bytes(value) == absorbing for value in values)
    return np.where((x & (a == 0)) | (y & (b == 0)), 0, np.maximum(a, b))


def _not_as_in_c(modifiers: Modifiers) -> Form:
    return uniform(modifiers.need(*BITS), 1, lambda x: (x == 0).astype(x.dtype))


def _truth_table(modifiers: Modifiers, operands: Operands) -> Step:
    type, logic = modifiers.need("b32"), modifiers.take("and", "or")
    to, *sources = operands.exactly(6 if logic else 5)
    if not 0 <= (table := operands.integer(sources[3])) < 256:
        raise malformed("a truth table has 8 bits")

    def function(*words: Lanes) -> Lanes:
        result = np.uint32(0)
        for row in (row for row in range(8) if table >> row & 1):
            a, b, c = (x if row & bit else ~x for x, bit in zip(words, (4, 2, 1), strict=True))
            result = result | (a & b & c)
        return result

    inputs = [operands.source(each, type) for each in sources[:3]]
    if not logic:
        return apply_many(
            operands, inputs, [operands.destination(to, type)], lambda *x: [function(*x)], table
        )
    combine = operator.and_ if logic == "and" else operator.or_
    return apply_many(
        operands,
        [*inputs, operands.source(sources[4], "pred")],
        operands.pair_of(to, type, "pred", is_required=True),
        lambda a, b, c, q: [word := function(a, b, c), combine(word != 0, q)],
        table,
    )


def _shift(modifiers: Modifiers) -> Form:
    type = modifiers.need(*BITS, *(INTEGERS if modifiers.name == "shr" else ()))
    format, is_left = format_of(type), modifiers.name == "shl"
    shift, bits = scalar_function(modifiers.name, format), format.bits

    def function(x: Lanes, amount: Lanes) -> Lanes:
        if amount.ndim:
            return shift(x, np.minimum(amount, bits).astype(format.dtype))
        return shift(x, format.dtype.type(min(int(amount), bits)))

    def moved(values: list[Lanes], taint: list[Array | None], lanes: int) -> Array | None:
        amount = np.broadcast_to(values[1].astype(np.int64), lanes)
        low = 8 * np.arange(format.nbytes)[:, None] + (-amount if is_left else amount)
        ends = np.stack([low, low + 7]) // 8
        # What is shifted in is a sign, or is zero.
        inside = (ends >= 0) & ((ends < format.nbytes) | (type[0] == "s"))
        held = by_byte(taint[0], format.nbytes, lanes)
        found = held[ends.clip(0, format.nbytes - 1), np.arange(lanes)] * inside
        return merge(found.max(axis=0), whole(taint[1]))

    return Form(type, (type, "u32"), function, moved)


def _limited(modifiers: Modifiers) -> Function:
    """How an instruction treats a number of bits that may be 32 or more."""
    clamps = modifiers.need("clamp", "wrap") == "clamp"
    return lambda n: np.minimum(n, 32) if clamps else n & 31


def _joined(low: Lanes, high: Lanes) -> Lanes:
    return high.astype(np.uint64) << 32 | low


def _funnel(modifiers: Modifiers) -> Form:
    is_left, limited = modifiers.need("l", "r") == "l", _limited(modifiers)

    def function(low: Lanes, high: Lanes, amount: Lanes) -> Lanes:
        amount = limited(amount)
        return (_joined(low, high) >> (32 - amount if is_left else amount)).astype(np.uint32)

    return uniform(modifiers.need("b32"), 3, function)


def _permute(modifiers: Modifiers) -> Form:
    mode = modifiers.take(*_SELECTORS)

    def selectors(control: Lanes) -> list[Lanes]:
        control = np.array(_SELECTORS[mode], np.uint32)[control & 3] if mode else control
        return [control >> 4 * i for i in range(4)]

    def function(low: Lanes, high: Lanes, control: Lanes) -> Lanes:
        source, result = _joined(low, high), np.uint32(0)
        for i, selector in enumerate(selectors(control)):
            byte = (source >> 8 * (selector & 7)).astype(np.uint32) & 255
            if (spreads_sign := selector & 8 != 0).any():
                byte = np.where(spreads_sign, (byte >> 7) * 255, byte)
            result = result | byte << 8 * i
        return result

    def moved(values: list[Lanes], taint: list[Array | None], lanes: int) -> Array | None:
        held = np.concatenate([by_byte(each, 4, lanes) for each in taint[:2]])
        chosen = [held[each & 7, np.arange(lanes)] for each in selectors(values[2])]
        return merge(np.stack(chosen), whole(taint[2]))

    return uniform(modifiers.need("b32"), 3, function)._replace(taint=moved)


def _count(modifiers: Modifiers) -> Form:
    type = modifiers.need("b32", "b64")
    count = scalar_function("popcount" if modifiers.name == "popc" else "clz", format_of(type))
    return Form("u32", (type,), lambda x: count(x).astype(np.uint32))


def _highest_bit(modifiers: Modifiers) -> Form:
    from_top, type = modifiers.flag("shiftamt"), modifiers.need("u32", "u64", "s32", "s64")
    format = format_of(type)
    count_zeros = scalar_function("clz", format)

    def function(x: Lanes) -> Lanes:
        zeros = count_zeros(np.where(x < 0, ~x, x)).astype(np.uint32)
        return np.where(zeros == format.bits, _ONES, zeros if from_top else format.bits - 1 - zeros)

    return Form("u32", (type,), function)


def _nth_bit(modifiers: Modifiers) -> Form:
    def function(mask: Lanes, base: Lanes, offset: Lanes) -> Lanes:
        found: Lanes = _ONES
        left = np.maximum(abs(offset.astype(np.int64)), 1)
        for distance in range(32):
            position = np.where(offset < 0, base - distance, base + distance)
            is_set = (base < 32) & (mask >> position & 1 != 0) & ((offset != 0) | (distance == 0))
            left = left - is_set
            found = np.where(is_set & (left == 0), position, found)
        return found

    return Form(modifiers.need("b32"), ("b32", "u32", "s32"), function)


def _reverse(modifiers: Modifiers) -> Form:
    def function(x: Lanes) -> Lanes:
        bits = np.unpackbits(np.ascontiguousarray(x.byteswap()).view(np.uint8))
        return np.packbits(bits, bitorder="little").view(x.dtype).reshape(x.shape)

    return uniform(modifiers.need("b32", "b64"), 1, function)


def _extend(modifiers: Modifiers) -> Form:
    limited, type = _limited(modifiers), modifiers.need("u32", "s32")

    def function(x: Lanes, length: Lanes) -> Lanes:
        spare = (32 - limited(length)).astype(x.dtype)
        return x << spare >> spare

    return Form(type, (type, "u32"), function)


def _mask(modifiers: Modifiers) -> Form:
    limited = _limited(modifiers)
    return uniform(
        modifiers.need("b32"), 2, lambda start, width: ~(_ONES << limited(width)) << limited(start)
    )


def _counted(x: Lanes, number: Lanes) -> Lanes:
    """The position or length of a field of `x`, up to the width of `x`.

    The ISA takes the low 8 bits of either, but in a 64-bit instruction a GPU takes all 32.
    """
    return np.minimum(number if x.itemsize == 8 else number & 255, 8 * x.itemsize)


def _field(x: Lanes, position: Lanes, length: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Where a field starts, how many of its bits lie inside `x`, and that many ones."""
    start = _counted(x, position).astype(x.dtype)
    inside = np.minimum(_counted(x, length).astype(x.dtype), 8 * x.itemsize - start)
    return start, inside, ~(~x.dtype.type(0) << inside)


def _extract(modifiers: Modifiers) -> Form:
    type = modifiers.need("u32", "u64", "s32", "s64")
    bits = TYPE_BITS[type]

    def function(x: Lanes, position: Lanes, length: Lanes) -> Lanes:
        start, inside, ones = _field(x, position, length)
        field = (x >> start) & ones
        if type[0] == "u":
            return field
        is_negative = ((x >> (start + inside - 1)) & 1 != 0) & (_counted(x, length) != 0)
        return np.where(is_negative, field | ~ones, field)

    return Form(f"b{bits}", (f"b{bits}", "u32", "u32"), function, _extracted_taint)


def _insert(modifiers: Modifiers) -> Form:
    type = modifiers.need("b32", "b64")

    def function(field: Lanes, x: Lanes, position: Lanes, length: Lanes) -> Lanes:
        start, _, ones = _field(x, position, length)
        return (x & ~(ones << start)) | ((field & ones) << start)

    return Form(type, (type, type, "u32", "u32"), function, _inserted_taint)


def _bytes_of(x: Lanes, position: Lanes, length: Lanes) -> Array:
    """Which bytes of `x` a field touches, and which it covers."""
    low = 8 * np.arange(x.itemsize)[:, None]
    start = _counted(x, position)
    end = start + _counted(x, length)
    return np.array([(low + 8 > start) & (low < end), (low >= start) & (low + 8 <= end)])


def _extracted_taint(values: list[Lanes], taint: list[Array | None], lanes: int) -> Array | None:
    touched, _ = _bytes_of(*values)
    field = whole(by_byte(taint[0], values[0].itemsize, lanes) * touched)
    return merge(field, *map(whole, taint[1:]))


def _inserted_taint(values: list[Lanes], taint: list[Array | None], lanes: int) -> Array | None:
    touched, covered = _bytes_of(*values[1:])
    field, kept = (by_byte(each, len(touched), lanes) for each in (whole(taint[0]), taint[1]))
    return merge(field * touched, kept * ~covered, *map(whole, taint[2:]))


FORMS: dict[str, FormRow] = {
    **dict.fromkeys(("and", "or", "xor", "not"), _logic),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz"), _count),
    "cnot": _not_as_in_c,
    "shf": _funnel,
    "prmt": _permute,
    "bfind": _highest_bit,
    "fns": _nth_bit,
    "brev": _reverse,
    "szext": _extend,
    "bmsk": _mask,
    "bfe": _extract,
    "bfi": _insert,
}
ROWS: dict[str, Row] = {"lop3": _truth_table}
