"""Where PyTorch on the CPU differs from the contract by design. Each entry says how that is known.

Whatever else it does, such as taking `x * 0` for 0, is a finding.
"""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from accy.ir import Array, Op
from oracle.truth.enclosure import Enclosure, bits_of
from oracle.truth.latitude import Leeway

# The note "Numerical accuracy" promises no equal bits for formulas that are mathematically equal.
# `7 / x` is `x.reciprocal() * 7`, and softmax multiplies by the reciprocal of its sum.
FREEDOMS = frozenset({"reciprocal"})
# Inductor's option emulate_precision_casts, which is off by default.
COMPILED_FREEDOMS = FREEDOMS | {"excess"}

# PyTorch states no bounds. Its vector headers call SLEEF, whose names give its bounds.
_SLEEF_U10 = "atan2 cos exp exp2 expm1 log log2 pow sin tan tanh"
ULPS = MappingProxyType(
    {
        **{f"{name} {format}": 1 for name in _SLEEF_U10.split() for format in ("f32", "f64")},
        "cos f32": 3.5,
        "sin f32": 3.5,
        "erf f64": 1,
        # Measured. SLEEF's is just past its bound for the largest subnormal.
        "log1p f32": 1.5,
        "log1p f64": 1.5,
        "rsqrt": 1.5,  # measured. It is `1 / sqrt(x)`, which rounds twice, in narrow formats too.
    }
)


def _any_nan(op: Op, result: Enclosure, *operands: Enclosure) -> Enclosure:
    """PyTorch says nothing of a NaN's bits, and it moves narrow floats by way of f32."""
    if not result.format.is_narrow:
        return result
    return replace(result, exact_nan=np.broadcast_to(False, result.shape))


def _with_either_zero(x: Enclosure, where: Array | bool = True) -> Enclosure:
    zero = np.zeros((), x.format.dtype)
    with np.errstate(invalid="ignore"):
        lo = np.where(where & (x.lo == 0), np.negative(zero), x.lo)
        return replace(x, lo=lo, hi=np.where(where & (x.hi == 0), zero, x.hi))


def _unordered_zeros(op: Op, result: Enclosure, *operands: Enclosure) -> Enclosure:
    """To PyTorch the two zeros are equal, so either may be the greater.

    `fmin` and `fmax` are documented as C++'s, which leaves a signalling NaN open too.
    """
    if not result.format.is_float:
        return result
    with np.errstate(invalid="ignore"):
        a, b = ((x.lo <= 0) & (x.hi >= 0) for x in operands)
    if op.name in ("fmin", "fmax"):
        quiet = 1 << (result.format.fraction_bits - 1)
        c, d = (x.is_nan & (bits_of(x.lo) & quiet == 0) for x in operands)
        result = replace(result, may_be_nan=result.may_be_nan | c | d)
    return _with_either_zero(result, a & b)


def _combined(op: Op, result: Enclosure, *operands: Enclosure) -> Enclosure:
    """PyTorch does not say whether a sum starts from +0 or from its first term."""
    if not result.format.is_float or op.attrs.get("op") in ("mul", "replace"):
        return _any_nan(op, result)
    return _any_nan(op, _with_either_zero(result))


_MOVE_NANS = """abs bitcast broadcast concatenate constant copysign gather if iterate neg pad
reshape scan select slice stop_gradient transpose while"""

OPEN_CASES = MappingProxyType(
    {
        **dict.fromkeys(_MOVE_NANS.split(), Leeway("a narrow NaN's bits", _any_nan)),
        **dict.fromkeys(
            ("minimum", "maximum", "fmin", "fmax"), Leeway("the order of zeros", _unordered_zeros)
        ),
        **dict.fromkeys(
            ("reduce", "dot", "cumsum", "scatter"), Leeway("the sign of a zero total", _combined)
        ),
    }
)
