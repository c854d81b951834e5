"""Float functions that the IR lacks, by formulas that neither overflow early nor cancel."""

import math

from accy.ir import f64
from accy.tensor.positional import Node
from accy.tracing.elementwise import (
    atan2,
    copysign,
    erf,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    pow,
    round_even,
    select,
    sqrt,
)

# Above this, x * x + 1 rounds to x * x even in f64.
_LARGE = 2.0**28


def sigmoid(x: Node) -> Node:
    rising = exp(minimum(x, 0))
    return rising / (rising + exp(minimum(-x, 0)))


def softplus(x: Node) -> Node:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def logaddexp(a: Node, b: Node) -> Node:
    # Equal infinities have no difference.
    return maximum(a, b) + log1p(exp(select(a == b, 0, -abs(a - b))))


def asin(x: Node) -> Node:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Node) -> Node:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def _half_exp(x: Node) -> Node:
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root


def sinh(x: Node) -> Node:
    return copysign(_half_exp(x) * expm1(-2 * abs(x)), x)


def cosh(x: Node) -> Node:
    return _half_exp(x) * (1 + exp(-2 * abs(x)))


def asinh(x: Node) -> Node:
    size = abs(x)
    near = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return copysign(select(size > _LARGE, log(size) + math.log(2), near), x)


def acosh(x: Node) -> Node:
    return select(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def atanh(x: Node) -> Node:
    return (log1p(x) - log1p(-x)) * 0.5


def log10(x: Node) -> Node:
    """It is exact at powers of ten, because programs take its floor."""
    wide = x.astype(f64)
    estimate = log(wide) / math.log(10)
    whole = round_even(estimate)
    return select(pow(10, whole) == wide, whole, estimate).astype(x.format)


def erfc(x: Node) -> Node:
    """In the tail, where 1 - erf(x) cancels, it is Laplace's continued fraction."""
    wide = x.astype(f64)
    fraction = wide
    for term in range(60 if x.format is f64 else 12, 0, -1):
        fraction = wide + term / 2 / fraction
    tail = exp(-wide * wide) / math.sqrt(math.pi) / fraction
    return select(wide > (2 if x.format is f64 else 3.5), tail, 1 - erf(wide)).astype(x.format)


def hypot(a: Node, b: Node) -> Node:
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = select(large == 0, 0, small / large)
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return select(is_infinite, math.inf, large * sqrt(1 + ratio * ratio))
