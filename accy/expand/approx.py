"""Ops under the `approx` freedom: GPU estimates or shorter formulas, within `APPROX_BOUNDS`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from accy.expand.coefficients import CONSTANTS
from accy.expand.elementary import exponential
from accy.expand.floats import clamp, flip, polynomial, sign_bit
from accy.ir import GpuTarget, Target, f32
from accy.kernel import Value
from accy.tracing import apply
from accy.tracing.elementwise import fma, round_even, select, sqrt

_CONSTANTS = CONSTANTS[f32]


def approximate(name: str, operands: Sequence[Value], target: Target, *, flush: bool) -> Value:
    if isinstance(target, GpuTarget):
        return _estimated(name, operands, flush)
    return _SHORTER[name](*operands) if name in _SHORTER else apply(name, *operands)


def _estimated(name: str, operands: Sequence[Value], flush: bool) -> Value:
    x = operands[0]

    def estimate(function: str, *arguments: Value) -> Value:
        return x.emit("estimate", *arguments, function=function, flush=flush and name != "tanh")

    match name:
        case "exp":
            return estimate("exp2", x * _CONSTANTS["log2e"][0])
        case "log":
            return estimate("log2", x) * _CONSTANTS["ln2"][0]
        case "sin" | "cos":
            # PTX's tight bound holds only within a turn or so of zero.
            return estimate(name, _part_of_turn(x) * math.tau)
        case _:
            return estimate(name, *operands)


def _part_of_turn(angle: Value) -> Value:
    """The angle in turns, from −1/2 to 1/2."""
    turns = angle * (1 / math.tau)
    return turns - (round_even(turns) + 0)  # adding 0 lets −0 through


def _exp(x: Value) -> Value:
    x = exponential.bounded(x)
    n = exponential.binary_exponent(x, _CONSTANTS["log2e"][0])
    rest = fma(n.value, -_CONSTANTS["ln2"][0], x)
    return exponential.scaled(polynomial(rest, (1, *_CONSTANTS["rough_exp"])), n)


def _tanh(x: Value) -> Value:
    x = clamp(x, -5, 5)  # the fraction passes 1 just before this
    top, bottom = (
        polynomial(x * x, _CONSTANTS[f"rough_tanh_{side}"]) for side in ("top", "bottom")
    )
    return clamp(x * top / bottom, -1, 1)


def _sine_of_turns(turns: Value) -> Value:
    """For at most a quarter of a turn."""
    return turns * polynomial(turns * turns, _CONSTANTS["rough_sin"])


def _sin(x: Value) -> Value:
    turns = _part_of_turn(x)
    size = abs(turns)
    return flip(_sine_of_turns(select(size > 0.25, 0.5 - size, size)), sign_bit(turns))


def _cos(x: Value) -> Value:
    return select(x == 0, 1, _sine_of_turns(0.25 - abs(_part_of_turn(x))))


_SHORTER: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "tanh": _tanh,
    "sin": _sin,
    "cos": _cos,
    "rsqrt": lambda x: 1 / sqrt(x),
}
