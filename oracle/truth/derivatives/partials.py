"""The partial derivatives of the scalar float ops, in f64."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from accy.ir import Array


def _pow(x: Array, y: Array) -> tuple[Array, Array]:
    return np.where(y == 0, 0, y * x ** (y - 1)), np.where(x == 0, 0, x**y * np.log(x))


def _atan2(y: Array, x: Array) -> tuple[Array, Array]:
    radius = np.hypot(y, x)
    return x / radius / radius, -y / radius / radius


# The minimum and the maximum are not here: they share their tangents as a reduction does.
PARTIALS: dict[str, Callable[..., tuple[Array | float, ...]]] = {
    "add": lambda a, b: (1, 1),
    "sub": lambda a, b: (1, -1),
    "mul": lambda a, b: (b, a),
    "div": lambda a, b: (1 / b, -a / b / b),
    "sqrt": lambda x: (0.5 / np.sqrt(x),),
    "fma": lambda a, b, c: (b, a, 1),
    "neg": lambda x: (-1,),
    "abs": lambda x: (np.sign(x),),
    "rem": lambda a, b: (1, np.rint((np.fmod(a, b) - a) / b)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "round_even"), lambda x: (0,)),
    "copysign": lambda x, sign: (np.sign(x) * np.copysign(1, sign), 0),
    "tf32_round": lambda x: (1,),
    "exp": lambda x: (np.exp(x),),
    "exp2": lambda x: (np.exp2(x) * math.log(2),),
    "expm1": lambda x: (np.exp(x),),
    "log": lambda x: (1 / x,),
    "log2": lambda x: (1 / x / math.log(2),),
    "log1p": lambda x: (1 / (1 + x),),
    "tanh": lambda x: (np.cosh(x) ** -2,),
    "erf": lambda x: (2 / math.sqrt(math.pi) * np.exp(-x * x),),
    "sin": lambda x: (np.cos(x),),
    "cos": lambda x: (-np.sin(x),),
    "tan": lambda x: (np.cos(x) ** -2,),
    "rsqrt": lambda x: (-0.5 / x / np.sqrt(x),),
    "pow": _pow,
    "atan2": _atan2,
}
