"""Where XLA on the CPU differs from the contract by design. Each entry says how that is known.

Whatever else it does, such as taking `x + 0` for `x`, is a finding.
"""

from __future__ import annotations

from types import MappingProxyType

from accy.ir import bf16, f8e5m2
from oracle.executors import leeways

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

# StableHLO says nothing of a NaN's bits, and XLA moves these formats by way of wider ones.
_NARROW_NAN = leeways.nan_bits("a narrow NaN's bits", bf16, f8e5m2)
_SEEN_TO_CHANGE_NANS = "abs concatenate iterate neg pad scan scatter select while"

OPEN_CASES = MappingProxyType(
    {
        **dict.fromkeys(_SEEN_TO_CHANGE_NANS.split(), _NARROW_NAN),
        # StableHLO does not say how often a sum's init enters, and its `power` is IEEE 754's.
        **dict.fromkeys(("reduce", "dot"), leeways.SUM_OF_ZEROS),
        "pow": leeways.SIGNALLED_POWER,
    }
)
