"""Functions that are formulas over our elementary ops.

Each is worked out in the next wider format and rounded once. Nothing is wider than f64, where the
formulas avoid cancellation and overflow, and are within a few ULP.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from accy.ir import Format, f32, f64
from accy.tensor.positional import Node
from accy.tracing.elementwise import (
    atan2,
    copysign,
    erf,
    exp,
    expm1,
    fma,
    log,
    log1p,
    minimum,
    pow,
    select,
    sqrt,
)

# Past this, adding 1 to a square changes no f64.
_LARGE = 2.0**28
# Past this, exp(-x) is nothing beside exp(x); and a little further, exp(x) overflows an f32.
_STEEP = 80


def _wider(format: Format) -> Format:
    return f32 if format.is_narrow else f64


def _widened(formula: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return functools.wraps(formula)(lambda x: formula(x.astype(_wider(x.format))).astype(x.format))


def logistic(x: Node) -> Node:
    """In f32 for an f32 too: it is common, and the specification gives it as a formula."""
    wide = x.astype(f32 if x.format.is_narrow else x.format)
    return (1 / (1 + exp(-wide))).astype(x.format)


@_widened
def cbrt(x: Node) -> Node:
    size = abs(x)
    # A third is not a float, so the power is off by many ULP. One step of Newton's method mends it.
    near = pow(size, 1 / 3)
    root = near - (near - size / (near * near)) / 3
    return select((size > 0) & (size < math.inf), copysign(root, x), x)


def atan(x: Node) -> Node:
    return atan2(x, 1)


@_widened
def asin(x: Node) -> Node:
    return atan2(x, sqrt(fma(-x, x, 1)))


@_widened
def acos(x: Node) -> Node:
    return atan2(sqrt(fma(-x, x, 1)), x)


def _half_exp(x: Node) -> Node:
    """It is finite a little beyond where `exp` is."""
    root = exp(x * 0.5)
    return root * 0.5 * root


@_widened
def sinh(x: Node) -> Node:
    size = abs(x)
    grown = expm1(minimum(size, _STEEP))
    return copysign(select(size < _STEEP, (grown + grown / (grown + 1)) * 0.5, _half_exp(size)), x)


@_widened
def cosh(x: Node) -> Node:
    grown = exp(abs(x))
    return select(abs(x) < _STEEP, (grown + 1 / grown) * 0.5, _half_exp(abs(x)))


@_widened
def asinh(x: Node) -> Node:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(fma(size, size, 1))))
    return copysign(select(size < _LARGE, moderate, log(size) + math.log(2)), x)


@_widened
def acosh(x: Node) -> Node:
    moderate = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return select(x < _LARGE, moderate, log(x) + math.log(2))


@_widened
def atanh(x: Node) -> Node:
    size = abs(x)
    return copysign(log1p((size + size) / (1 - size)) * 0.5, x)


def erfc(x: Node) -> Node:
    """From 1/2 on, the trapezoid rule on erfc(x) = x/pi exp(-x^2) ∫ exp(-t^2) / (t^2 + x^2) dt.

    With a step of h, and the residue at the pole t = ix, its error is about exp(-(pi/h)^2).
    """
    wide = x.astype(_wider(x.format))
    reach = math.sqrt((x.format.fraction_bits + 5) * math.log(2))
    step = math.floor(16 * math.pi / reach) / 16  # of few bits, so that each t^2 is exact
    far = minimum(wide, 30)  # where the result is 0 already
    square = far * far
    nodes = [(k * step) ** 2 for k in range(math.ceil(reach / step), 0, -1)]
    terms = [2 * math.exp(-node) / (node + square) for node in nodes]
    total = (sum(terms[1:], terms[0]) * far + 1 / far) * (step / math.pi)
    # The second factor of the exponential is for what the rounded square has lost.
    tail = exp(-square) * fma(total, fma(-far, far, square), total)
    residue = select(far < math.pi / step, 2 / expm1(far * (2 * math.pi / step)), 0)
    return select(wide < 0.5, 1 - erf(wide), tail - residue).astype(x.format)
