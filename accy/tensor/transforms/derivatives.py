"""The derivatives of the scalar ops.

A row has a function for each operand. It takes that operand's tangent `t`, the result `y` and
the operands, and gives the operand's share of the result's tangent. It is linear in `t`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from accy.tensor.positional import Node, repeated_number
from accy.tracing.elementwise import (
    copysign,
    cos,
    exp,
    log,
    maximum,
    pow,
    round_even,
    select,
    sin,
)

Derivative: TypeAlias = Callable[..., Node]

_LN2 = math.log(2)


def _same(t: Node, *_: Node) -> Node:
    return t


def _negated(t: Node, *_: Node) -> Node:
    return -t


def _times_second(t: Node, y: Node, a: Node, b: Node, *_: Node) -> Node:
    return t * b


def _times_first(t: Node, y: Node, a: Node, *_: Node) -> Node:
    return a * t


def _sign(x: Node) -> Node:
    return select(x == 0, 0, copysign(1, x))


def _chosen(t: Node, y: Node, this: Node, other: Node) -> Node:
    """All of `t` where this operand alone is the result, and half of it in a tie."""
    return select(this == y, t * select(other == y, y.full(0.5), 1), 0)


def _pow_base(t: Node, y: Node, base: Node, exponent: Node) -> Node:
    # The derivative of x⁰ is 0 at 0 too, where 0 · 0⁻¹ would be NaN.
    if not repeated_number(exponent):
        base = select((exponent == 0) & (base == 0), 1, base)
    return t * (exponent * pow(base, exponent - 1))


def _pow_exponent(t: Node, y: Node, base: Node, exponent: Node) -> Node:
    return t * (y * log(select(base == 0, 1, base)))


def _over_squares(a: Node, b: Node) -> Node:
    """`a / (a² + b²)`, scaled so that no square overflows or vanishes."""
    scale = maximum(abs(a), abs(b))
    a, b = a / scale, b / scale
    return a / (a * a + b * b) / scale


_EXTREME: tuple[Derivative, ...] = (_chosen, lambda t, y, a, b: _chosen(t, y, b, a))

DERIVATIVES: dict[str, tuple[Derivative, ...]] = {
    "add": (_same, _same),
    "sub": (_same, _negated),
    "mul": (_times_second, _times_first),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -(t * y) / b),
    "fma": (_times_second, _times_first, _same),
    "sqrt": (lambda t, y, x: t / (y + y),),
    "neg": (_negated,),
    "abs": (lambda t, y, x: t * _sign(x),),
    "rem": (_same, lambda t, y, a, b: t * round_even((y - a) / b)),
    "copysign": (lambda t, y, a, b: t * (_sign(a) * copysign(1, b)),),
    "fmin": _EXTREME,
    "fmax": _EXTREME,
    "minimum": _EXTREME,
    "maximum": _EXTREME,
    "tf32_round": (_same,),
    "exp": (lambda t, y, x: t * y,),
    "exp2": (lambda t, y, x: t * (y * _LN2),),
    "expm1": (lambda t, y, x: t * exp(x),),
    "log": (lambda t, y, x: t / x,),
    "log2": (lambda t, y, x: t / (x * _LN2),),
    "log1p": (lambda t, y, x: t / (1 + x),),
    "tanh": (lambda t, y, x: t * ((1 - y) * (1 + y)),),
    "erf": (lambda t, y, x: t * (2 / math.sqrt(math.pi) * exp(-(x * x))),),
    "sin": (lambda t, y, x: t * cos(x),),
    "cos": (lambda t, y, x: t * -sin(x),),
    "tan": (lambda t, y, x: t * (1 + y * y),),
    "rsqrt": (lambda t, y, x: t * (-0.5 * y / x),),
    "pow": (_pow_base, _pow_exponent),
    "atan2": (
        lambda t, y, a, b: t * _over_squares(b, a),
        lambda t, y, a, b: t * -_over_squares(a, b),
    ),
}
