"""Recognising a softmax, which is five ops in the IR."""

import math
from collections.abc import Sequence

from accy.interop.onnx import scalars
from accy.interop.onnx.native import native
from accy.ir import Op, other_axes
from accy.tensor.positional import Node, repeated_number


def divide(op: Op, a: Node, b: Node) -> Node | Sequence[Node]:
    """The rule for `div` under `reciprocal`. A runtime's `Softmax` may take that freedom."""
    if found := _softmax_of(a, b):
        logits, axis = found
        return native("Softmax", logits.type, logits, axis=axis)
    return scalars.RULES["div"](op, a, b)


def _softmax_of(numerator: Node, denominator: Node) -> tuple[Node, int] | None:
    """`x` and the axis, if the quotient is `e / sum(e)` for `e = exp(x - max(x))`."""
    trace = numerator.trace
    power = trace.producer(numerator.var, "exp")
    difference = power and trace.producer(power.operands[0], "sub")
    if difference is None or numerator.format.is_narrow:
        return None
    x, shift = map(numerator.like, difference.operands)
    axis = _reduced_axis(denominator, numerator, "add", 0)
    if axis is None or axis != _reduced_axis(shift, x, "maximum", -math.inf):
        return None
    return x, axis


def _reduced_axis(spread: Node, x: Node, combiner: str, init: float) -> int | None:
    """The one axis along which `spread` repeats a reduction of `x`."""
    broadcast = x.trace.producer(spread.var, "broadcast")
    reduction = broadcast and x.trace.producer(broadcast.operands[0], "reduce")
    if broadcast is None or reduction is None or reduction.operands[0] is not x.var:
        return None
    axes: tuple[int, ...] = reduction.attrs["axes"]
    is_plain = (reduction.attrs["op"], repeated_number(x.like(reduction.operands[1]))) == (
        combiner,
        init,
    )
    is_in_place = broadcast.attrs["axes"] == other_axes(x.rank, axes)
    return axes[0] if is_plain and is_in_place and len(axes) == 1 else None
