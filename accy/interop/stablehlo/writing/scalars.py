"""Elementwise ops: StableHLO's own, guarded where its result is undefined, or compositions."""

from functools import partial

from accy.expand import exact
from accy.interop.exporting import scalars
from accy.interop.exporting.writer import Rule
from accy.interop.stablehlo.reading.rules import OUR_OPS
from accy.interop.stablehlo.writing.native import native
from accy.ir import Op
from accy.tensor.positional import Node
from accy.tracing.value import apply


def _plain(name: str, op: Op, *operands: Node) -> Node:
    return native(name, op, *operands)


def _compare(op: Op, a: Node, b: Node) -> Node:
    direction = f"#stablehlo<comparison_direction {op.name.upper()}>"
    return native("compare", op, a, b, comparison_direction=direction)


def _shift(op: Op, x: Node, amount: Node) -> Node:
    keeps_sign = op.name == "shr" and x.format.is_signed
    right = "shift_right_arithmetic" if keeps_sign else "shift_right_logical"
    return native("shift_left" if op.name == "shl" else right, op, x, amount)


def _ignoring_nan(op: Op, a: Node, b: Node) -> Node:
    if a.format.is_float:
        return scalars.composed(exact.RULES[op.name])(op, a, b)
    return apply("minimum" if op.name == "fmin" else "maximum", a, b)


def _bitcast(op: Op, x: Node) -> Node:
    return x if op.result.format is x.format else native("bitcast_convert", op, x)


_NATIVE = {ours: theirs for theirs, ours in OUR_OPS.items()}
_NATIVE |= {"add": "add", "mul": "multiply", "erf": "chlo.erf"}

RULES: dict[str, Rule] = {
    **{ours: partial(_plain, theirs) for ours, theirs in _NATIVE.items()},
    **scalars.RULES,
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _compare),
    **dict.fromkeys(("shl", "shr", "ushr"), partial(scalars.shift, _shift)),
    **dict.fromkeys(("fmin", "fmax"), _ignoring_nan),
    "abs": lambda op, x: x if x.format.kind == "unsigned" else native("abs", op, x),
    "bitcast": _bitcast,
    "convert": partial(scalars.convert, partial(native, "convert")),
    "div": partial(scalars.divide, partial(native, "divide")),
    "isnan": lambda op, x: x != x,
    "pow": partial(_plain, "power"),
    "rem": partial(scalars.divide, partial(native, "remainder")),
}
