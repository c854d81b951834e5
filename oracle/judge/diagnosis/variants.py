"""Programs and kernels rewritten to simulate a known kind of fault."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from accy.ir import (
    ROUNDINGS,
    SCALAR_OPS,
    Format,
    Function,
    Op,
    Program,
    Var,
    bf16,
    f16,
    f32,
    f64,
    i32,
    i64,
)
from accy.tracing import Rule, Trace, Value, apply
from reports.findings import Cause

# The widths of vectors, warps and blocks.
WIDTHS = tuple(2**power for power in range(1, 11))

_ARITHMETIC = frozenset({*SCALAR_OPS, "convert", "reduce", "cumsum", "dot"})
_SIGN_OPS = frozenset({"neg", "abs", "copysign"})
_WIDTH_OPS = frozenset({"tf32_round", "ushr", "umulhi", "popcount", "clz"})
_WHOLE_NUMBERS = ("round_even", "round", "floor", "ceil", "trunc")
_IGNORING_NAN = {"minimum": "fmin", "maximum": "fmax"}
_MOST_TRIED_ALONE = 3
# In f64 the reference may need mpmath for each one.
_MOST_ELEMENTARY_IN_F64 = 2**14


def rules(function: Function, is_near: bool) -> Iterator[tuple[Cause, Rule]]:
    """Each cause with the ways to commit it. Of two that give the same bits, the first is named.

    Unless the result `is_near`, those that move each op by at most an ULP are left out.
    """
    ops = [op for op in function.body.walk() if op.name in _ARITHMETIC]
    if is_near:
        yield from _roundings(ops)
    yield Cause.DOUBLE_ROUNDING, _unfuse
    yield from ((Cause.MISSING_WRAP, partial(keep_wide, wide, {})) for wide in (i32, i64))
    yield from ((Cause.ROUNDING, partial(_round_to_whole, name)) for name in _WHOLE_NUMBERS)
    yield from ((Cause.LOST_NAN, partial(_lose_nan, side)) for side in (None, 0, 1))
    if isinstance(function, Program):
        lengths = [op.operands[0].shape[axis] for op in ops if (axis := _summed(op)) is not None]
        tails = {length % width for length in lengths for width in WIDTHS if width < length}
        yield from ((Cause.TAIL, partial(_drop_tail, n)) for n in sorted(tails - {0} | {1}))


def _roundings(ops: Sequence[Op]) -> Iterator[tuple[Cause, Rule]]:
    formats = {var.format for op in ops for var in (*op.operands, *op.results)}
    floats = {format for format in formats if format.is_float}
    narrow = {format for format in floats if format.is_narrow}
    for chosen in dict.fromkeys(map(frozenset, (floats, floats & {f32}, floats - narrow))):
        for operands, results in ((True, True), (False, True), (True, False)) if chosen else ():
            yield Cause.FLUSH, partial(_flush, chosen, operands, results)
    for side in (0, 1):
        yield Cause.CONTRACTION, partial(_contract, floats - narrow, side)
    for via in (f32, f64, f16, bf16):
        yield Cause.DOUBLE_ROUNDING, partial(_round_twice, via)
    elementary = (op for op in ops if op.name in SCALAR_OPS and SCALAR_OPS[op.name].elementary)
    is_costly = sum(math.prod(op.result.shape) for op in elementary) > _MOST_ELEMENTARY_IN_F64
    for wide in (f32,) if is_costly else (f32, f64):
        yield Cause.EXCESS, partial(keep_wide, wide, {})
    for side in (0, 1):
        yield Cause.CONTRACTION, partial(_contract, narrow, side)
    rounded = sorted({op.name for op in ops if _rounds(op)})
    alone = [[name] for name in rounded] if 1 < len(rounded) <= _MOST_TRIED_ALONE else []
    for names in (rounded, *alone):
        yield from ((Cause.ROUNDING, partial(_set_rounding, names, mode)) for mode in ROUNDINGS)


def _again(trace: Trace, op: Op, /, *operands: Var, **changes: object) -> Sequence[Var]:
    return trace.emit(op.name, *(operands or op.operands), **{**op.attrs, **changes})


def _converted(trace: Trace, var: Var, to: Format) -> Var:
    return var if var.format is to else trace.emit("convert", var, to=to)[0]


def _flush(
    formats: frozenset[Format], operands: bool, results: bool, trace: Trace, op: Op
) -> Sequence[Var] | None:
    def flushed(var: Var, wanted: bool) -> Var:
        if not (wanted and var.format in formats):
            return var
        x = Value(trace, var)
        is_subnormal: Value = apply("lt", abs(x), 2.0**var.format.min_exponent)
        kept: Value = apply("select", is_subnormal, x * 0, x)
        return kept.var

    if op.name not in _ARITHMETIC or op.name in _SIGN_OPS:
        return None
    (result,) = _again(trace, op, *(flushed(var, operands) for var in op.operands))
    return [flushed(result, results)]


def _contract(formats: set[Format], side: int, trace: Trace, op: Op) -> Sequence[Var] | None:
    """Where both operands are products, that on `side` is fused."""
    if op.name not in ("add", "sub") or op.result.format not in formats:
        return None
    for position in (side, 1 - side):
        product = trace.producers.get(op.operands[position])
        if product is not None and product.name == "mul":
            (a, b), c = product.operands, op.operands[1 - position]
            if op.name == "sub" and position == 0:
                (c,) = trace.emit("neg", c)
            elif op.name == "sub":
                (a,) = trace.emit("neg", a)
            return trace.emit("fma", a, b, c, rounding=op.attrs["rounding"])
    return None


def _rounds(op: Op) -> bool:
    has_mode = op.name == "convert" or (op.name in SCALAR_OPS and SCALAR_OPS[op.name].rounds)
    return has_mode and op.result.format.is_float


def _round_twice(via: Format, trace: Trace, op: Op) -> Sequence[Var] | None:
    if not _rounds(op) or via is op.result.format or not via.holds(op.result.format):
        return None
    operands = [_converted(trace, var, via) for var in op.operands]
    if op.name == "convert":
        return _again(trace, op, *operands)
    (wide,) = trace.emit(op.name, *operands)
    return trace.emit("convert", wide, to=op.result.format, rounding=op.attrs["rounding"])


def _unfuse(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name != "fma":
        return None
    a, b, c = op.operands
    return trace.emit("add", *trace.emit("mul", a, b, **op.attrs), c, **op.attrs)


def keep_wide(
    wide: Format, unrounded: dict[Var, Var], trace: Trace, op: Op
) -> Sequence[Var] | None:
    """Ops pass on their results in `wide`, and only other readers see them narrowed."""

    def is_narrower(format: Format) -> bool:
        return format.is_float == wide.is_float and 1 < format.bits < wide.bits

    if op.name == "convert":
        source = unrounded.get(op.operands[0], op.operands[0])
        (result,) = _again(trace, op, source)
        if wide.is_float and source.format.is_float and is_narrower(result.format):
            unrounded[result] = _converted(trace, source, wide)
        return [result]
    if op.name not in SCALAR_OPS or op.name in _WIDTH_OPS or not is_narrower(op.operands[0].format):
        return None
    if op.attrs.get("rounding", "nearest_even") != "nearest_even":
        # Narrowing to nearest would commit another fault: that of a wrong rounding mode.
        return None
    operands = [unrounded.get(var) or _converted(trace, var, wide) for var in op.operands]
    (result,) = _again(trace, op, *operands)
    narrowed = _converted(trace, result, op.result.format)
    unrounded[narrowed] = result
    return [narrowed]


def _set_rounding(names: Sequence[str], mode: str, trace: Trace, op: Op) -> Sequence[Var] | None:
    return _again(trace, op, rounding=mode) if op.name in names and _rounds(op) else None


def _round_to_whole(name: str, trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name in _WHOLE_NUMBERS:
        return trace.emit(name, *op.operands)
    if op.name == "convert" and op.operands[0].format.is_float and op.result.format.is_integer:
        return _again(trace, op, *trace.emit(name, *op.operands))
    return None


def _lose_nan(side: int | None, trace: Trace, op: Op) -> Sequence[Var] | None:
    """An extreme ignores a NaN: in its operand on `side`, or in any."""
    if op.name == "reduce" and op.attrs["op"] in _IGNORING_NAN:
        return _again(trace, op, op=_IGNORING_NAN[op.attrs["op"]])
    if op.name not in _IGNORING_NAN or not op.result.format.is_float:
        return None
    ignoring = trace.emit(_IGNORING_NAN[op.name], *op.operands)
    if side is None:
        return ignoring
    kept = op.operands[1 - side]
    return trace.emit("select", *trace.emit("isnan", kept), kept, *ignoring)


def _summed(op: Op) -> int | None:
    """The innermost axis of its first operand that an op combines."""
    if op.name == "dot":
        return len(op.operands[0].shape) - 1
    return max(op.attrs["axes"], default=None) if op.name == "reduce" else None


def _drop_tail(count: int, trace: Trace, op: Op) -> Sequence[Var] | None:
    def shortened(var: Var, axis: int) -> Var:
        shape = tuple(extent - count * (i == axis) for i, extent in enumerate(var.shape))
        rank = len(shape)
        return trace.emit("slice", var, starts=(0,) * rank, steps=(1,) * rank, shape=shape)[0]

    axis = _summed(op)
    if axis is None or op.operands[0].shape[axis] <= count:
        return None
    first, second = op.operands
    second = shortened(second, axis - 1) if op.name == "dot" else second
    return _again(trace, op, shortened(first, axis), second)
