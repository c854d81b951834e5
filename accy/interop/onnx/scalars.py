"""Elementwise ops: ONNX's own, in a wider format where it needs one, or compositions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from accy.expand import exact
from accy.expand.floats import has_sign
from accy.interop.exporting import scalars
from accy.interop.exporting.fma import Lanes
from accy.interop.exporting.writer import Rule
from accy.interop.onnx.native import element_type, formats, native
from accy.ir import Format, Op, Type, f32, f64, i1, i32, i64, u8
from accy.ir.graph_ops import identity
from accy.tensor.positional import Node, emit, repeated_constant, repeated_number, reshape
from accy.tracing.elementwise import copysign, exp, isnan, log, popcount, select, sqrt
from accy.tracing.value import apply


def _elementwise(name: str, to: Format, *operands: Node, **attrs: Any) -> Node:
    """ONNX broadcasts operands itself, so only one of them needs the result's shape."""
    shape, compact = operands[0].shape, list(map(_unbroadcast, operands))
    if all(x.shape != shape for x in compact):
        compact[0] = operands[0]
    return native(name, Type(to, shape), *compact, **attrs)


def _unbroadcast(x: Node) -> Node:
    if x.shape and (value := repeated_constant(x)):
        return emit("constant", value=value)
    spread = x.trace.producer(x.var, "broadcast")
    if spread is None or list(axes := spread.attrs["axes"]) != sorted(axes):
        return x
    aligned = range(min(axes, default=x.rank), x.rank)
    return reshape(x.like(spread.operands[0]), [x.shape[at] if at in axes else 1 for at in aligned])


def _plain(name: str, op: Op, *operands: Node, **attrs: Any) -> Node:
    """Computing in f32 and rounding again gives the same as rounding once, for a narrow format."""
    format, to = operands[0].format, op.result.format
    if format in formats(name):
        return _elementwise(name, to, *operands, **attrs)
    wide = f32 if format.is_float else u8 if format is i1 else i32
    is_predicate = name.startswith(("Equal", "Less", "Greater"))
    widened = (
        x.astype(wide) if (n := repeated_number(x)) is None else x.full(n, wide) for x in operands
    )
    return _elementwise(name, i1 if is_predicate else wide, *widened, **attrs).astype(to)


def _widened(wide: Format, function: Callable[..., Any]) -> Rule:
    """A composition that would round too often in a format narrower than `wide`."""

    def rule(op: Op, *operands: Node) -> Node:
        result: Node = function(*(x if x.format is f64 else x.astype(wide) for x in operands))
        return result.astype(op.result.format)

    return rule


def _logical(name: str, op: Op, *operands: Node) -> Node:
    return _plain(name if op.result.format is i1 else f"Bitwise{name}", op, *operands)


def _sign_op(name: str, op: Op, x: Node) -> Node:
    if x.format.kind == "unsigned":
        return x if name == "Abs" else 0 - x
    if x.format in formats(name):
        return _plain(name, op, x)
    return scalars.composed(exact.ON_BITS[op.name])(op, x)


def _select(op: Op, predicate: Node, a: Node, b: Node) -> Node:
    format = a.format
    if format in formats("Where"):
        return _elementwise("Where", format, predicate, a, b)
    if format is i1:
        return (predicate & a) | (~predicate & b)
    if format.is_float:
        return select(predicate, a.bitcast(u8), b.bitcast(u8)).bitcast(format)
    wide = i64 if format.bits == 64 else i32
    return select(predicate, a.astype(wide), b.astype(wide)).astype(format)


def _ignoring_nan(extreme: str, op: Op, a: Node, b: Node) -> Node:
    """Each operand is `Where`'s last, since ONNX Runtime turns a -0 that is its second into +0."""
    if not a.format.is_float:
        return apply(extreme, a, b)
    left, right = (select(isnan(x), identity(extreme, a.format), x) for x in (a, b))
    return select(isnan(a) & isnan(b), math.nan, apply(extreme, left, right))


def _shift(op: Op, x: Node, amount: Node) -> Node:
    """`BitShift` takes only unsigned formats. Inverting a negative number keeps its sign bits."""
    format, unsigned = x.format, x.format.unsigned
    signs = -(x < 0).astype(format) if op.name == "shr" and format.is_signed else None
    operands = (x if signs is None else x ^ signs).astype(unsigned), amount.astype(unsigned)
    direction = "LEFT" if op.name == "shl" else "RIGHT"
    shifted = _elementwise("BitShift", unsigned, *operands, direction=direction).astype(format)
    return shifted if signs is None else shifted ^ signs


def _popcount(x: Node) -> Node:
    """Sums of neighbouring fields, which double in width."""
    format, counts = x.format, x.astype(x.format.unsigned)
    for width in _powers_of_two_below(format.bits):
        mask = counts.format.max // ((1 << width) + 1)
        counts = (counts & mask) + (counts >> width & mask)
    return counts.astype(format)


def _clz(x: Node) -> Node:
    smeared = x.astype(x.format.unsigned)
    for width in _powers_of_two_below(x.format.bits):
        smeared |= smeared >> width
    return popcount(~smeared).astype(x.format)


def _powers_of_two_below(limit: int) -> list[int]:
    return [1 << power for power in range(limit.bit_length() - 1)]


def _atan2(y: Lanes, x: Lanes) -> Lanes:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    slope = select(rise == 0, 0.0, select(rise == run, 1.0, slope))  # for 0 / 0 and inf / inf
    angle = _elementwise("Atan", x.format, slope)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return select(isnan(x), x, copysign(select(has_sign(x), math.pi - angle, angle), y))


def _expm1(x: Lanes) -> Lanes:
    """Dividing by the logarithm cancels the rounding of the power, as Kahan showed."""
    power = exp(x)
    less = power - 1
    corrected = select((less > -1) & (power < math.inf), less * (x / log(power)), less)
    return select(abs(less) > 0, corrected, x)


def _log1p(x: Lanes) -> Lanes:
    total = 1 + x
    kept, logarithm = total - 1, log(total)
    return select(abs(kept) > 0, select(x < math.inf, logarithm * (x / kept), x), x)


def _cast(op: Op, x: Node) -> Node:
    to = op.result.format
    overflow = {"saturate": 0} if to.is_float and to.bits == 8 else {}
    return native("Cast", Type(to, x.shape), x, to=element_type(to), **overflow)


def _bitcast(op: Op, x: Node) -> Node:
    to = op.result.format
    if not (to.is_float or x.format.is_float) or to is x.format:
        return x.astype(to)
    return native("BitCast", Type(to, x.shape), x, to=element_type(to))


_SAME_NAMES = "add sub mul sqrt floor ceil exp log tanh erf sin cos tan pow"
_NATIVE = {name: name.capitalize() for name in _SAME_NAMES.split()}
_NATIVE |= {"minimum": "Min", "maximum": "Max", "round_even": "Round", "isnan": "IsNaN"}
_NATIVE |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
_NATIVE |= {"gt": "Greater", "ge": "GreaterOrEqual"}

RULES: dict[str, Rule] = {
    **scalars.RULES,
    **{ours: partial(_plain, theirs) for ours, theirs in _NATIVE.items()},
    **{name: partial(_logical, name.capitalize()) for name in ("and", "or", "xor", "not")},
    **{name: partial(_sign_op, name.capitalize()) for name in ("abs", "neg")},
    **dict.fromkeys(("shl", "shr", "ushr"), partial(scalars.shift, _shift)),
    "atan2": _widened(f32, _atan2),
    "bitcast": _bitcast,
    "clz": scalars.composed(_clz),
    "convert": partial(scalars.convert, _cast),
    "div": partial(scalars.divide, partial(_plain, "Div")),
    "expm1": _widened(f64, _expm1),
    "fmax": partial(_ignoring_nan, "maximum"),
    "fmin": partial(_ignoring_nan, "minimum"),
    "log1p": _widened(f64, _log1p),
    "ne": lambda op, a, b: ~(a == b),
    "popcount": scalars.composed(_popcount),
    "rem": partial(scalars.divide, partial(_plain, "Mod", fmod=1)),
    "round": _widened(f32, exact.round_half_away),
    "rsqrt": _widened(f32, lambda x: _elementwise("Reciprocal", x.format, sqrt(x))),
    "select": _select,
}
