"""Comparing values, and choosing between them."""

from __future__ import annotations

import operator

import numpy as np

from accy.arithmetic import Lanes, scalar_function, select
from accy.ir import Array
from accy.sanitizer import merge
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Step, by_byte, whole
from fakegpu.emulator.instructions import floats
from fakegpu.emulator.instructions.forms import (
    Form,
    FormRow,
    Function,
    apply_form,
    apply_many,
    halves,
    paired,
)
from fakegpu.emulator.instructions.operands import (
    BITS,
    FLOATS,
    INTEGERS,
    MOVABLE,
    PAIRS,
    Modifiers,
    Operands,
    Row,
    format_of,
    is_group,
)

_COMPARABLE = (*BITS, *INTEGERS, *floats.TYPES)
_ORDERINGS = ("lt", "le", "gt", "ge")
_UNSIGNED = dict(zip(("lo", "ls", "hi", "hs"), _ORDERINGS, strict=True))
_ON_FLOATS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", *_ORDERINGS)},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
# The types that `set` can give, for the operand types that have a list of their own.
_SET_RESULTS = {
    "f16": ("u16", "s16", "u32", "s32", "f16", "bf16"),
    "bf16": ("u16", "s16", "u32", "s32", "bf16"),
    "f16x2": ("u32", "s32", "f16x2"),
    "bf16x2": ("u32", "s32", "bf16x2"),
}


def _comparison(modifiers: Modifiers, type: str) -> Function:
    if type in FLOATS:
        compare = _ON_FLOATS[modifiers.need(*_ON_FLOATS)]
        if format_of(type).is_narrow:
            return floats.flushing(
                modifiers, type, lambda a, b: compare(a.astype(np.float32), b.astype(np.float32))
            )
        return floats.flushing(modifiers, type, compare)
    orderings = {"b": (), "s": _ORDERINGS, "u": (*_ORDERINGS, *_UNSIGNED)}[type[0]]
    name = modifiers.need("eq", "ne", *orderings)
    return scalar_function(_UNSIGNED.get(name, name), format_of(type))


def _logic(modifiers: Modifiers) -> tuple[Function, tuple[str, ...]]:
    """The boolean op that follows a comparison, and the further operand that it may take."""
    if name := modifiers.take("and", "or", "xor"):
        return scalar_function(name, format_of("pred")), ("pred",)
    return lambda holds: holds, ()


def _set_predicate(modifiers: Modifiers, operands: Operands) -> Step:
    type = modifiers.need(*_COMPARABLE)
    compare, (combine, more) = _comparison(modifiers, PAIRS.get(type, type)), _logic(modifiers)
    types = type, type, *more
    to, *sources = operands.exactly(1 + len(types))
    if type not in PAIRS and not is_group(to, "|"):
        function = (lambda a, b, c: combine(compare(a, b), c)) if more else compare
        return apply_form(Form("pred", types, function, is_comparison=True), operands)

    def both(a: Lanes, b: Lanes, *c: Lanes) -> list[Lanes]:
        if type in PAIRS:
            return [combine(x, *c) for x in map(compare, halves(a, type), halves(b, type))]
        return [combine(holds := compare(a, b), *c), combine(~holds, *c)]

    inputs = [operands.source(*each) for each in zip(sources, types, strict=True)]
    operands.compared = tuple(inputs[:2])
    return apply_many(
        operands, inputs, operands.pair_of(to, "pred", "pred", is_required=True), both
    )


def _set(modifiers: Modifiers) -> Form:
    to, type = modifiers.need(*_COMPARABLE), modifiers.need(*_COMPARABLE)
    if to not in _SET_RESULTS.get(type, ("u32", "s32", "f32", "f16", "bf16")):
        raise malformed(f"{modifiers.opcode} cannot give a .{to} from comparing .{type} values")
    if to == "bf16" and "ftz" in modifiers.opcode.split("."):
        raise malformed(f"{modifiers.opcode} has .ftz, which a .bf16 result cannot have")
    compare, (combine, more) = _comparison(modifiers, PAIRS.get(type, type)), _logic(modifiers)
    element = PAIRS.get(to, "u16") if type in PAIRS else to
    dtype = format_of(element).dtype
    true = dtype.type(1) if element in FLOATS else ~dtype.type(0)

    def function(a: Lanes, b: Lanes, *c: Lanes) -> Lanes:
        return np.where(combine(compare(a, b), *c), true, dtype.type(0))

    return Form(to, (type, type, *more), paired(type, function) if type in PAIRS else function)


def _chosen_taint(values: list[Lanes], taint: list[Array | None], lanes: int) -> Array | None:
    sides = (by_byte(each, values[0].itemsize, lanes) for each in taint[:2])
    return merge(np.where(values[2], *sides), whole(taint[2]))


def _select(modifiers: Modifiers) -> Form:
    type = modifiers.need(*MOVABLE)
    return Form(type, (type, type, "pred"), lambda a, b, p: select(p, a, b), _chosen_taint)


def _select_by_sign(modifiers: Modifiers) -> Form:
    type, tested = modifiers.need(*MOVABLE), modifiers.need("s32", "f32")
    holds = floats.flushing(modifiers, tested, lambda c: c >= 0)
    return Form(
        type,
        (type, type, tested),
        lambda a, b, c: select(holds(c), a, b),
        lambda values, *rest: _chosen_taint([*values[:2], holds(values[2])], *rest),
    )


FORMS: dict[str, FormRow] = {"set": _set, "selp": _select, "slct": _select_by_sign}
ROWS: dict[str, Row] = {"setp": _set_predicate}
