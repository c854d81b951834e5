"""Where ONNX Runtime on the CPU differs from the contract by design, and what allows each.

Whatever else it does, such as taking `x + 0` for `x`, is a finding.
"""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from accy.ir import Array, Op, bf16, f8e4m3, f8e5m2, f16
from oracle.executors import leeways
from oracle.truth.enclosure import Enclosure, bits_of, ordinal
from oracle.truth.latitude import Leeway

# Its page "Float16 and mixed precision models" says that the CPU has no f16 ops. They run in f32.
FREEDOMS = frozenset({"excess"})

# ONNX's operators promise no accuracy, and ONNX Runtime states none. These are the errors
# measured with 1.32, rounded up, of the functions whose error is bounded.
ULPS = MappingProxyType(
    {
        "atan2 f32": 4,  # it is composed from `Atan`
        "cos f32": 3,
        "cos f64": 4,  # but for results near zero, as for sin
        "exp f64": 2,
        "expm1 f64": 4,  # it is composed from `Exp` and `Log`
        "log f32": 4,
        "log f64": 2,
        "log1p f64": 4,
        "log2 f64": 3,
        "pow f32": 2,  # a cube is two multiplications
        "pow f64": 2,
        "rsqrt f32": 1.5,
        "rsqrt f64": 1.5,
        "sin f32": 3,
        "sin f64": 4,
        "tan f32": 2,
        "tanh f32": 6,
        "tanh f64": 8,
    }
)


def _either_zero(x: Enclosure, where: Array) -> Enclosure:
    """`x` with both zeros, wherever it ends at one of them and `where` holds."""
    zero = np.zeros((), x.format.dtype)
    lo = np.where(where & (bits_of(x.lo) == 0), np.negative(zero), x.lo)
    return replace(x, lo=lo, hi=np.where(where & (ordinal(x.hi) == -1), zero, x.hi))


def _may_be(x: Enclosure, place: int) -> Array:
    """By `ordinal`, -0 is at -1 and +0 at 0."""
    return np.asarray((ordinal(x.lo) <= place) & (place <= ordinal(x.hi)))


def _tied_zeros(op: Op, extreme: Enclosure, *operands: Enclosure) -> Enclosure:
    """`Min`, `Max` and their reductions do not say that -0 is less than +0."""
    if not extreme.format.is_float:
        return extreme

    def has(place: int) -> Array:
        a, b = (_may_be(x, place) for x in operands[:2])
        if op.name == "reduce":
            return np.asarray(a.any(op.attrs["axes"]) | b)
        return np.asarray(a | (b.any() if op.name == "scatter" else b))

    return _either_zero(extreme, has(-1) & has(0))


def _zeros_of_a_reduction(op: Op, result: Enclosure, *operands: Enclosure) -> Enclosure:
    """`ReduceSum` has no init, so it may start from +0 or from its first term."""
    combiner = op.attrs["op"]
    if combiner in ("minimum", "maximum", "fmin", "fmax"):
        return _tied_zeros(op, result, *operands)
    if (op.name, combiner) != ("reduce", "add") or not result.format.is_float:
        return result
    from_zero = _either_zero(result, np.asarray(ordinal(result.hi) == -1))
    return leeways.SUM_OF_ZEROS.widen(op, from_zero, *operands)


def _remainder_of_zero(op: Op, remainder: Enclosure, x: Enclosure, y: Enclosure) -> Enclosure:
    """`Mod` says that -0 by a positive divisor may give either zero."""
    if not remainder.format.is_float:
        return remainder
    return _either_zero(remainder, _may_be(x, -1) & (ordinal(y.hi) > 0))


# ONNX says nothing of a NaN's bits, and these formats pass through f32.
_NARROW_NAN = leeways.nan_bits("a narrow NaN's bits", f16, bf16, f8e4m3, f8e5m2)
_SEEN_TO_CHANGE_NANS = "abs iterate neg pad select"  # `iterate` is written with `select`
_TIED = Leeway("the sign of an extreme of zeros", _tied_zeros)
_REDUCED = Leeway("the sign of a reduction of zeros", _zeros_of_a_reduction)

OPEN_CASES = MappingProxyType(
    {
        **dict.fromkeys(_SEEN_TO_CHANGE_NANS.split(), _NARROW_NAN),
        **dict.fromkeys(("minimum", "maximum", "fmin", "fmax"), _TIED),
        **dict.fromkeys(("reduce", "scatter"), _REDUCED),
        "dot": leeways.SUM_OF_ZEROS,  # `MatMul` has no init either
        "pow": leeways.SIGNALLED_POWER,  # `Pow` lists no special cases
        "rem": Leeway("the sign of a remainder of zero", _remainder_of_zero),
    }
)
