"""Where XLA on the CPU differs from the contract by design. Each entry says how that is known.

Whatever else it does, such as taking `x + 0` for `x`, is a finding.
"""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from accy.ir import Array, Op, bf16, f8e5m2
from oracle.truth.enclosure import Enclosure, bits_of, ordinal
from oracle.truth.latitude import Leeway

FREEDOMS = frozenset(
    {
        "flush",  # JAX's page "Numerical accuracy"
        "excess",  # XLA's option xla_allow_excess_precision, which is on by default
        "contract",  # measured
        "reciprocal",  # measured, for a divisor that is a constant or a broadcast
    }
)

# The CPU's column of JAX's page "Numerical accuracy", where that is worse than faithful.
ULPS = MappingProxyType(
    {
        "atan2 f32": 2,  # measured; the page has 0.5, but the result is the C library's
        "erf f32": 7,
        "erf f64": 2.5,
        "exp f32": 6,  # XLA's own accuracy_budget.h. The page has 1.5, which jaxlib 0.10 exceeds.
        "exp f64": 2,
        "expm1 f16": 2.5,
        "expm1 f32": 6.5,
        "expm1 f64": 4.5,
        "log f32": 1.5,
        "log1p f32": 3,
        "log1p f64": 2,
        "log2 f64": 2,  # measured. It is composed from `log`, since StableHLO has no such op.
        "rsqrt f32": 2,
        "rsqrt f64": 1.5,
        "tanh f32": 5,
        "tanh f64": 7,
    }
)


def _any_nan(op: Op, result: Enclosure, *operands: Enclosure) -> Enclosure:
    """StableHLO says nothing of a NaN's bits, and XLA moves these formats by way of wider ones."""
    if result.format not in (bf16, f8e5m2):
        return result
    return replace(result, exact_nan=np.broadcast_to(False, result.shape))


def _signalled(op: Op, power: Enclosure, *operands: Enclosure) -> Enclosure:
    """StableHLO's `power` is IEEE's, which unlike C's has no exceptions for a signalling NaN."""
    quiet = 1 << (power.format.fraction_bits - 1)
    a, b = (x.is_nan & (bits_of(x.lo) & quiet == 0) for x in operands)
    return replace(power, may_be_nan=power.may_be_nan | a | b)


def _without_init(op: Op, total: Enclosure, *operands: Enclosure) -> Enclosure:
    """StableHLO does not say how often a sum's init enters, so negative zeros may sum to -0."""
    if not total.format.is_float or op.attrs.get("op", "add") != "add":
        return total
    is_open = (bits_of(total.lo) == 0) & (_positive_terms(op, *operands) == 0)
    if not is_open.any():
        return total
    return replace(total, lo=np.where(is_open, np.negative(total.lo), total.lo))


def _positive_terms(op: Op, a: Enclosure, b: Enclosure) -> Array:
    """How many terms of each sum surely have no sign bit. An init of +0 is not among them."""
    if op.name == "reduce":
        return np.asarray((ordinal(a.lo) >= 0).sum(op.attrs["axes"]) + (ordinal(b.lo) > 0))
    positive = np.matmul(ordinal(a.lo) >= 0, ordinal(b.lo) >= 0, dtype=np.float32)
    return np.asarray(positive + np.matmul(ordinal(a.hi) < 0, ordinal(b.hi) < 0, dtype=np.float32))


_SEEN_TO_CHANGE_NANS = "abs concatenate neg pad scan scatter select while"

OPEN_CASES = MappingProxyType(
    {
        **dict.fromkeys(_SEEN_TO_CHANGE_NANS.split(), Leeway("a narrow NaN's bits", _any_nan)),
        **dict.fromkeys(("reduce", "dot"), Leeway("the sign of a sum of zeros", _without_init)),
        "pow": Leeway("a power of a signalling NaN", _signalled),
    }
)
