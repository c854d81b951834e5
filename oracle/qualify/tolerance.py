"""Where two results of an instruction differ by more than the specification allows.

A result is open where the PTX ISA says so, and where the evidence about real GPUs conflicts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from accy.arithmetic import flush, flush_result, scalar_function
from accy.ir import WARP, Array, Format
from fakegpu.emulator.instructions.floats import MODES
from oracle.qualify.form import Form
from oracle.qualify.forms import element_format, elements
from oracle.truth.enclosure import are_alike
from oracle.truth.scalar_ops.rounding import least_normal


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
# The instructions that may round a result up to the least normal, and the IR's name for each.
_ROUNDED = {"mul": "mul", "div": "div", "rcp": "div", "fma": "fma", "mad": "fma"}


def is_decidable(form: Form) -> bool:
    """Whether results can be compared. An approximation with no bound in the ISA cannot."""
    return not _is_approximate(form) or _key(form) in _BOUNDS


def differences(form: Form, operands: Array, emulated: Array, observed: Array) -> Array:
    """A flag for each lane and result."""
    with np.errstate(all="ignore"):
        differs = emulated != observed
        for position, type in enumerate(form.results):
            format = element_format(type)
            if format.is_float and form.name not in _KEEP_NANS:
                a, b = (elements(type, x[:, position]) for x in (emulated, observed))
                agree = _agree(form, format, a, b) | _are_both_attested(form, operands, a, b)
                differs[:, position] = ~agree.all(axis=1)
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


def _are_both_attested(form: Form, operands: Array, emulated: Array, observed: Array) -> Array:
    """A flag for each element where sources disagree, and each answer is that of a source."""
    a, b = emulated.astype(np.float64), observed.astype(np.float64)
    if form.name in ("mma", "wgmma"):
        # A negative sum that underflows is −0 in Khattak and Mikaitis's model, and +0 in MMA-Sim.
        return np.asarray((a == 0) & np.signbit(a) & (b == 0))
    disputed = _disputed_by_ftz(form, operands)
    is_either = [
        ((x == disputed) | (x == 0)) & (np.signbit(x) == np.signbit(disputed)) for x in (a, b)
    ]
    return np.asarray(is_either[0] & is_either[1] & ~np.isnan(disputed))


def _disputed_by_ftz(form: Form, operands: Array) -> Array:
    """The signed least normal where sources disagree on whether `.ftz` flushes it, and else NaN.

    That takes a true result just under the least normal. The assembler's code for `cvt` rounds it
    with an unbounded exponent and then flushes, as the emulator does. `vosen/ptx_tests` flushes
    the true result of `div` and `mul.rn`, but rounds that of `fma` and of a directed `mul` to a
    subnormal's precision first. The ISA's text, which is all that there is for f16, does so too.
    """
    words, format = form.opcode.split("."), element_format(form.results[0])
    op = "convert" if form.opcode.endswith(".f32.f64") else _ROUNDED.get(form.name)
    if "ftz" not in words or op is None or _is_approximate(form):
        return np.array(np.nan)
    values = [flush(elements(type, operands[:, i])) for i, type in enumerate(form.operands)]
    if form.name == "rcp":
        values.insert(0, np.ones_like(values[0]))
    mode = next((MODES[word] for word in words if word in MODES), "nearest_even")
    attrs = {"to": format} if op == "convert" else {}
    rounded, truncated = (
        scalar_function(op, format, attrs | {"rounding": each}) for each in (mode, "toward_zero")
    )
    least, result = least_normal(format), rounded(*values)
    is_disputed = (abs(result) == least) & (abs(truncated(*values)) < least)
    if not (format.is_narrow or op == "fma" or (op == "mul" and mode != "nearest_even")):
        is_disputed &= flush_result(op, rounded, *values) != 0
    if {"sat", "relu"} & set(words):
        is_disputed &= result > 0
    return np.where(is_disputed, result.astype(np.float64), np.nan)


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
