"""Where IREE's llvm-cpu differs from the contract by design. Each entry says what allows it.

Whatever else it does, such as giving NaN for `pow(0, 0)`, is a finding.
"""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from accy.ir import Op, bf16, f8e4m3, f8e5m2, f16
from oracle.executors import leeways
from oracle.truth.enclosure import Enclosure, ordinal
from oracle.truth.latitude import Leeway

FREEDOMS = frozenset(
    {
        "flush",  # the runtime sets IREE_FPU_STATE_FLAG_FLUSH_DENORMALS_TO_ZERO around a dispatch
        "excess",  # the option --iree-llvmcpu-skip-intermediate-roundings
        "contract",  # the pass iree-codegen-add-fast-math-flags
    }
)

# StableHLO's specification promises no accuracy, and IREE states none. These are the errors
# measured with 3.14, rounded up, of the functions whose error is bounded.
ULPS = MappingProxyType(
    {
        "atan2 f32": 4,
        "erf f32": 4,
        "erf f64": 4,
        "exp f32": 4,
        "exp2 f16": 16,  # it is written as `power`
        "exp2 f32": 128,
        "exp2 f64": 1024,
        "expm1 f32": 4,
        "log1p f32": 3,
        "log2 f64": 2,
        "pow f16": 24,  # it is computed as exp(y * log(x)), so the error grows with the result
        "pow f32": 192,
        "pow f64": 1536,
        "rsqrt f16": 1.5,
        "rsqrt f32": 1.5,
        "rsqrt f64": 1.5,
        "tanh f32": 5,
    }
)


def _power(op: Op, power: Enclosure, *operands: Enclosure) -> Enclosure:
    """A power that its error takes just below the least normal is then flushed."""
    place, zero = ordinal(power.lo), np.zeros((), power.format.dtype)
    is_least = (place > 0) & (place <= 1 << power.format.fraction_bits)
    power = replace(power, lo=np.where(is_least, zero, power.lo))
    return leeways.SIGNALLED_POWER.widen(op, power, *operands) if op.name == "pow" else power


# StableHLO says nothing of a NaN's bits.
_NARROW_NAN = leeways.nan_bits("a narrow NaN's bits", bf16, f16, f8e4m3, f8e5m2)
_SEEN_TO_CHANGE_NANS = "abs iterate neg select"  # `iterate` is written with `select`

OPEN_CASES = MappingProxyType(
    {
        **dict.fromkeys(_SEEN_TO_CHANGE_NANS.split(), _NARROW_NAN),
        # StableHLO does not say how often a sum's init enters, and its `power` is IEEE 754's.
        **dict.fromkeys(("reduce", "dot"), leeways.SUM_OF_ZEROS),
        **dict.fromkeys(
            ("exp2", "pow"), Leeway("a tiny power, or one of a signalling NaN", _power)
        ),
    }
)
