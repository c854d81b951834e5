"""Where two answers to an instruction differ by more than the PTX ISA leaves open."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from accy.ir import WARP, Array, Format
from oracle.qualify.forms import Form, element_format, elements
from oracle.truth.enclosure import are_alike
from oracle.truth.rounding import least_normal


class _Bound(NamedTuple):
    relative: float = 0
    absolute: float = 0


# The ISA's bounds on `.approx` and `.full`. An ULP of f32 is at most a relative 2^-23.
_BOUNDS = {
    ("div", "f32"): _Bound(2**-22),
    ("rcp", "f32"): _Bound(2**-23),
    ("sqrt", "f32"): _Bound(2**-23),
    ("rsqrt", "f32"): _Bound(2**-22.9),
    ("ex2", "f32"): _Bound(2**-22),
    ("lg2", "f32"): _Bound(2**-22, 2**-22),
    ("sin", "f32"): _Bound(absolute=2**-20.5),
    ("cos", "f32"): _Bound(absolute=2**-20.5),
    ("tanh", "f32"): _Bound(2**-11),
    ("ex2", "f16"): _Bound(2**-9.9),
    ("ex2", "bf16"): _Bound(2**-7),
    ("tanh", "f16"): _Bound(absolute=2**-10.987),
    ("tanh", "bf16"): _Bound(absolute=2**-8),
}
_KEEP_NANS = ("selp", "slct", "copysign")


def is_decidable(form: Form) -> bool:
    """Not so an approximation for which the ISA gives no bound."""
    return not _is_approximate(form) or _key(form) in _BOUNDS


def differences(form: Form, operands: Array, emulated: Array, observed: Array) -> Array:
    """A flag for each lane and result."""
    with np.errstate(all="ignore"):
        differs = emulated != observed
        for position, type in enumerate(form.results):
            format = element_format(type)
            if format.is_float and form.name not in _KEEP_NANS:
                a, b = (elements(type, x[:, position]) for x in (emulated, observed))
                differs[:, position] = ~_agree(form, format, a, b).all(axis=1)
        flags: Array = differs & ~_is_unspecified(form, operands)[:, None]
    return flags


def _key(form: Form) -> tuple[str, str]:
    return form.name, element_format(form.results[0]).name


def _is_approximate(form: Form) -> bool:
    return bool({"approx", "full"} & set(form.opcode.split(".")))


def _agree(form: Form, format: Format, a: Array, b: Array) -> Array:
    alike = are_alike(a, b)
    if not _is_approximate(form):
        return alike
    bound = _BOUNDS[_key(form)]
    # The emulator rounds the true value, and either may fall on the other side of a range's end.
    x, y = (np.clip(each.astype(np.float64), -format.max, format.max) for each in (a, b))
    relative = bound.relative + 2.0 ** -(format.fraction_bits + 1)
    floor = least_normal(format) * (1 + relative if ".ftz" in form.opcode else 4 * relative)
    within: Array = abs(x - y) <= np.maximum(relative * abs(x) + bound.absolute, floor)
    return alike | within


def _is_unspecified(form: Form, operands: Array) -> Array:
    a, b = (elements(form.operands[i], operands[:, i])[:, 0] for i in (0, -1))
    format = element_format(form.operands[0])
    flags = np.zeros(len(operands), bool)
    if form.name in ("div", "rem") and not format.is_float:
        flags = b == 0
        if format.is_signed:
            flags |= (a < 0) | (b < 0) if form.name == "rem" else (a == format.min) & (b == -1)
    elif form.name == "fns":
        flags = operands[:, 1] >= WARP
    elif form.name in ("sin", "cos"):
        flags = np.isfinite(a) & (abs(a) > 2 * math.pi)
    elif form.opcode.startswith("div.approx"):
        flags = (b != 0) & (abs(b) < 2.0**-126)
    return flags
