"""Elementwise ops. Operands are converted to the promoted type, and narrow floats then to f32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from accy.interop.lowerings import functions
from accy.interop.lowerings.elementwise import add, multiply, power
from accy.interop.pytorch.dtypes import Operand, cast, opmath, promote, widen
from accy.interop.pytorch.rules.table import Call, Rule
from accy.ir import Format, Number, bf16, i1
from accy.tensor.positional import Node, broadcast
from accy.tracing import elementwise as ops
from accy.tracing.elementwise import maximum, minimum, select
from accy.tracing.value import apply


def _operand(call: Call, x: Operand) -> Node:
    """PyTorch rounds even a Python number to a narrow result's format on the CPU, but often not on
    a GPU. So that rounding is an op of the program, where the accuracy standard admits both."""
    if not isinstance(x, Node) and call.format.is_narrow and not _is_exact(x, call.format):
        x = cast(x, opmath(call.format))
    return broadcast(widen(cast(x, call.format)), call.shape)


def _is_exact(number: Number, format: Format) -> bool:
    return abs(number) <= format.max and float(format.dtype.type(number)) == number


def _unrounded(call: Call, x: Operand) -> Node:
    """A scalar that keeps its precision beside a narrow tensor, such as a factor or a divisor."""
    if isinstance(x, Node) and x.shape:
        return _operand(call, x)
    return broadcast(cast(x, opmath(call.format)), call.shape)


def _in_opmath(function: Callable[..., Node]) -> Rule:
    return lambda call, *xs: function(*(_operand(call, x) for x in xs))


def _in_format(call: Call, x: Operand, format: Format | None = None) -> Node:
    return broadcast(cast(x, format or call.format), call.shape)


def _exact(function: Callable[..., Node]) -> Rule:
    return lambda call, *xs: function(*(_in_format(call, x) for x in xs))


def _compare(name: str, call: Call, a: Operand, b: Operand) -> Node:
    format = promote(a, b)
    return apply(name, _in_format(call, a, format), _in_format(call, b, format))


def _add(call: Call, a: Operand, b: Operand, alpha: Any = 1, *, subtracts: bool = False) -> Node:
    left, right = _operand(call, a), _operand(call, b)
    right = right if alpha == 1 else multiply(right, _operand(call, alpha))
    return left - right if subtracts else add(left, right)


def _divide(call: Call, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Node:
    x, y = _operand(call, a), _unrounded(call, b)
    if rounding_mode == "floor":
        return x // y
    quotient = ops.div(x, y)
    if rounding_mode and x.format.is_float:
        is_by_tensor = isinstance(b, Node) and b.shape
        return ops.trunc(quotient.astype(call.format) if is_by_tensor else quotient)
    return quotient


def _remainder(a: Node, b: Node) -> Node:
    rest = ops.rem(a, b)
    return select((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


# PyTorch's special cases. The roots differ from `pow` at -0 and at -inf.
_POWERS: dict[float, Callable[[Node], Node]] = {
    0.5: ops.sqrt,
    -0.5: ops.rsqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _pow(call: Call, base: Operand, exponent: Operand) -> Node:
    x = _operand(call, base)
    if x.format is i1:
        return x | ~_operand(call, exponent)
    if not isinstance(exponent, Node):
        if call.format is bf16 and exponent in (3, -2):  # These round the square too.
            square = widen((x * x).astype(bf16))
            return square * x if exponent == 3 else 1 / square
        if x.format.is_float and exponent in _POWERS:
            return _POWERS[exponent](x)
        if not x.format.is_float and exponent >= 0:
            return x ** int(exponent)
    return power(x, _operand(call, exponent))


def _rounding(function: Callable[[Node], Node]) -> Rule:
    return lambda call, x: function(x) if x.format.is_float else x


def _round(call: Call, x: Node, *, decimals: int = 0) -> Node:
    if not x.format.is_float or not decimals:
        return ops.round_even(x) if x.format.is_float else x
    x, scale = widen(x), _unrounded(call, 10.0 ** abs(decimals))
    return ops.round_even(x * scale) / scale if decimals > 0 else ops.round_even(x / scale) * scale


def _clamp(call: Call, x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = _in_format(call, x)
    x = x if low is None else maximum(x, _in_format(call, low))
    return x if high is None else minimum(x, _in_format(call, high))


def _sign(x: Node) -> Node:
    return x if x.format is i1 else (x > 0).astype(x.format) - (x < 0).astype(x.format)


def _signbit(call: Call, x: Node) -> Node:
    return (ops.copysign(1, x) if x.format.is_float else x) < 0


def _nextafter(a: Node, b: Node) -> Node:
    bits = a.bitcast(a.format.signed)
    stepped = select((a < b) == (a > 0), bits + 1, bits - 1).bitcast(a.format)
    stepped = select(a == 0, ops.copysign(bits.full(1).bitcast(a.format), b), stepped)
    return select(ops.isnan(a) | ops.isnan(b), math.nan, select(a == b, b, stepped))


def _gelu(call: Call, x: Node, *, approximate: str = "none") -> Node:
    """These are PyTorch's formulas. Their error for negative `x` is small only beside `x`, and a
    formula that did better there would make PyTorch's own GELU look inaccurate."""
    x = widen(x)
    if approximate == "tanh":
        return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


def _softplus(call: Call, x: Node, beta: Number, threshold: Number) -> Node:
    x, scale = widen(x), _unrounded(call, beta)
    return select(x * scale > _unrounded(call, threshold), x, functions.softplus(x * scale) / scale)


def _where(call: Call, condition: Node, a: Operand, b: Operand) -> Node:
    return select(_in_format(call, condition, i1), _in_format(call, a), _in_format(call, b))


_SAME_NAME = "atan2 cos erf exp exp2 expm1 log log1p log2 rsqrt sin sqrt tan tanh"
_COMPOSED = "acos acosh asin asinh atanh cosh erfc hypot log10 logaddexp sigmoid sinh"
_IN_OPMATH: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in _SAME_NAME.split()},
    **{name: getattr(functions, name) for name in _COMPOSED.split()},
    "angle": lambda x: select(ops.isnan(x), x, select(x < 0, x.full(math.pi), 0)),
    "atan": lambda x: ops.atan2(x, 1),
    "reciprocal": lambda x: 1 / x,
    "silu": lambda x: x * functions.sigmoid(x),
}
_EXACT: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in ("copysign", "fmax", "fmin", "maximum", "minimum")},
    **{
        f"{kind}_{name}": partial(apply, name)
        for kind in ("bitwise", "logical")
        for name in ("and", "not", "or", "xor")
    },
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), ops.shl),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), ops.shr),
    "abs": ops.abs,
    "fmod": ops.rem,
    "neg": ops.neg,
    "nextafter": _nextafter,
    "relu": lambda x: maximum(x, 0),
    "remainder": _remainder,
    "sign": _sign,
}

RULES: dict[str, Rule] = {
    **{name: _in_opmath(function) for name, function in _IN_OPMATH.items()},
    **{name: _exact(function) for name, function in _EXACT.items()},
    **{name: partial(_compare, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    **{name: _rounding(partial(apply, name)) for name in ("ceil", "floor", "trunc")},
    "add": _add,
    "clamp": _clamp,
    "clamp_max": lambda call, x, high: _clamp(call, x, None, high),
    "clamp_min": _clamp,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "gelu": _gelu,
    "isnan": lambda call, x: ops.isnan(x) if x.format.is_float else x.full(False, i1),
    "mul": lambda call, a, b: multiply(_operand(call, a), _unrounded(call, b)),
    "pow": _pow,
    "round": _round,
    "signbit": _signbit,
    "softplus": _softplus,
    "sub": partial(_add, subtracts=True),
    "where": _where,
}
