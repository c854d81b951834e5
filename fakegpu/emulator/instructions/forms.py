"""Instructions whose result depends only on their operands in the same lane."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import AccyError, Array
from accy.sanitizer import merge
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Frame, Step, by_byte
from fakegpu.emulator.instructions.operands import (
    PAIRS,
    Input,
    Modifiers,
    Operands,
    extended,
    format_of,
)
from fakegpu.emulator.instructions.operations import Compute, Move, Operation
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Register

Function: TypeAlias = Callable[..., Lanes]
# From the operands' values and taint, and the number of lanes, to the result's taint.
TaintRule: TypeAlias = Callable[[list[Lanes], list[Array | None], int], Array | None]

_COMMON = re.compile(
    r"\w+(\.(sat|satfinite|relu|ftz|NaN|r[nzmp]i?|rna|approx|full|lo|hi|wide"
    r"|pred|[bsu](8|16|32|64)|[su]16x2|b?f16(x2)?|f32|f64))*"
)
_LEGAL = re.compile(r"fma(?=.*\.r[zmp]\b).*\.bf16|rcp(?=.*\.ftz).*\.f64|cvt.*\.[su]8\b")


class Form(NamedTuple):
    """An opcode's types and meaning. Without a `taint` rule, any operand taints all the result."""

    result: str
    operands: tuple[str, ...]
    function: Function
    taint: TaintRule | None = None
    may_be_wider: bool = False
    is_comparison: bool = False


FormRow: TypeAlias = Callable[[Modifiers], Form]


def uniform(type: str, arity: int, function: Function) -> Form:
    return Form(type, (type,) * arity, function)


def halves(word: Lanes, type: str) -> list[Lanes]:
    """The elements of a value of one of the `PAIRS`, the low one first."""
    dtype = format_of(PAIRS[type]).dtype
    return [half.astype(np.uint16).view(dtype) for half in (word, word >> 16)]


def paired(type: str, function: Function) -> Function:
    """`function` on each half of its operands. A predicate serves both."""

    def on_words(*words: Lanes) -> Lanes:
        split = ([x, x] if x.dtype == bool else halves(x, type) for x in words)
        low, high = (x.view(np.uint16).astype(np.uint32) for x in map(function, *split))
        return high << 16 | low

    return on_words


def _taint_by_half(values: list[Lanes], taint: list[Array | None], lanes: int) -> Array | None:
    merged = by_byte(merge(*taint), 4, lanes)
    by_half: Array = merged.reshape(2, 2, lanes).max(axis=1)
    return by_half.repeat(2, axis=0)


def elementwise(type: str, arity: int, function: Function) -> Form:
    """As `uniform`, but for one of the `PAIRS`, `function` is that of its elements."""
    if type in PAIRS:
        return Form(type, (type,) * arity, paired(type, function), _taint_by_half)
    return uniform(type, arity, function)


@functools.lru_cache(maxsize=4096)
def read_form(row: FormRow, opcode: str) -> Form:
    modifiers = Modifiers(opcode)
    try:
        form = row(modifiers)
        modifiers.finish()
    except AccyError as error:
        if error.kind == "unsupported" and _is_illegal(opcode):
            name = modifiers.name
            raise malformed(f"{name} cannot have the types and modifiers of {opcode}") from None
        raise
    return form


def _is_illegal(opcode: str) -> bool:
    """For one that no row reads. The rows have nearly every legal use of the common modifiers."""
    return bool(_COMMON.fullmatch(opcode)) and not _LEGAL.match(opcode)


def apply_form(form: Form, operands: Operands) -> Step:
    to, *sources = operands.exactly(1 + len(form.operands))
    wider, rule = form.may_be_wider, form.taint
    inputs = [
        operands.source(source, type, may_be_wider=wider)
        for source, type in zip(sources, form.operands, strict=True)
    ]
    result = operands.destination(to, form.result, may_be_wider=wider)
    if form.is_comparison:
        operands.compared = tuple(inputs[:2])
    function, keys = form.function, [each.key for each in inputs]
    if result.bits > TYPE_BITS[form.result]:

        def function(*values: Lanes) -> Lanes:
            return extended(form.function(*values), result)

    compute = Compute(operands.opcode, lambda *values: [function(*values)])
    operands.operation = Operation(compute, inputs, [result])

    def slow_path(frame: Frame) -> None:
        values = [each.read(frame) for each in inputs]
        frame[result] = function(*values)
        taint = [frame.taint.get(key) for key in keys]
        if all(each is None for each in taint):
            frame.taint.pop(result, None)
        else:
            frame.set_taint(
                result, rule(values, taint, len(frame.lanes)) if rule else frame.taint_of(*keys)
            )

    if any(each.is_negated for each in inputs):
        return slow_path
    return _fast_path(function, inputs, result, slow_path)


def apply_many(
    operands: Operands,
    inputs: Sequence[Input],
    results: Sequence[Register],
    function: Callable[..., Sequence[Lanes]],
    variant: object = "",
) -> Step:
    """For an instruction with several results, all of which any operand taints.

    `variant` is what else than the opcode decides the function.
    """
    compute = Compute(f"{operands.opcode} {variant}", function)
    operands.operation = Operation(compute, inputs, results)

    def step(frame: Frame) -> None:
        values = function(*(each.read(frame) for each in inputs))
        taint = frame.taint_of(*(each.key for each in inputs))
        for result, value in zip(results, values, strict=False):
            frame.write(result, value, taint)

    return step


def move_all(operands: Operands, inputs: Sequence[Input], results: Sequence[Register]) -> Step:
    operands.operation = Operation(Move(), inputs, results)

    def step(frame: Frame) -> None:
        held = [(each.read(frame), frame.taint.get(each.key)) for each in inputs]
        for result, (value, taint) in zip(results, held, strict=True):
            if taint is not None and len(taint) != result.bits // 8:
                taint = taint[: value.itemsize].max(axis=0)
            frame.write(result, extended(value, result), taint)

    return step


def _fast_path(function: Function, inputs: list[Input], result: Register, slow_path: Step) -> Step:
    """Most of a small launch's time goes here, so each arity has its own few lines.

    An operand is fetched before `frame.taint` is tested, since fetching may add to that.
    """
    first, second = inputs[0], inputs[-1]
    (a, a_dtype, _), (b, b_dtype, _) = first, second

    def unary(frame: Frame) -> None:
        x = frame[a]
        if frame.taint:
            slow_path(frame)
        else:
            frame[result] = function(x if x.dtype is a_dtype else first.read(frame))

    def binary(frame: Frame) -> None:
        x, y = frame[a], frame[b]
        if frame.taint:
            slow_path(frame)
        else:
            x = x if x.dtype is a_dtype else first.read(frame)
            frame[result] = function(x, y if y.dtype is b_dtype else second.read(frame))

    def any_arity(frame: Frame) -> None:
        values = [each.read(frame) for each in inputs]
        if frame.taint:
            slow_path(frame)
        else:
            frame[result] = function(*values)

    return {1: unary, 2: binary}.get(len(inputs), any_arity)
