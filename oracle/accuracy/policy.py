"""What an implementation may do beyond what the accuracy standard always admits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from accy.ir import FREEDOMS, AccyError, Format, Math, as_freedoms, bf16, f16, f32

ACCUMULATORS = {"f32_accumulator": f32, "f16_accumulator": f16, "bf16_accumulator": bf16}


def as_allowances(allow: Math) -> frozenset[str]:
    """The names in `allow`, which may be freedoms, their presets or keys of `ACCUMULATORS`."""
    names = allow.split(",") if isinstance(allow, str) else allow
    words = {str(name).strip() for name in (names if isinstance(names, Iterable) else [names])}
    for word in sorted(words - {"strict", "fast", *FREEDOMS, *ACCUMULATORS}):
        known = ", ".join((*FREEDOMS, *ACCUMULATORS))
        raise AccyError("unknown_freedom", f"{word!r} cannot be allowed. Use any of: {known}.")
    return as_freedoms(words - ACCUMULATORS.keys()) | (words & ACCUMULATORS.keys())


@dataclass(frozen=True)
class Policy:
    """`ulps` gives an op, or an op and a format as in "tanh f32", that much more error.

    The last two fields admit sound implementations that are rare and have a large error. They are
    set only for a second look at a result that failed, so that they do not hide bugs in the rest.
    """

    allowed: frozenset[str] = frozenset()
    ulps: Mapping[str, float] = field(default_factory=dict)
    # A sum that is too long to evaluate at once may still be added one term after another.
    long_chains: bool = False
    # A matmul of f32 operands may run on tensor cores, as three TF32 matmuls do.
    truncates_f32: bool = False

    def __contains__(self, name: str) -> bool:
        return name in self.allowed

    def accumulator(self, format: Format) -> Format:
        """The least precise format in which a sum of `format` may be kept."""
        allowed = (ACCUMULATORS[name] for name in ACCUMULATORS if name in self)
        return min((format, *allowed), key=lambda each: each.fraction_bits)

    def flushes(self, format: Format) -> bool:
        """Hardware flushes only formats that have at least the range of f32."""
        return format.exponent_bits >= f32.exponent_bits or "flush" in self

    def extra_ulps(self, name: str, format: Format) -> float:
        return max(self.ulps.get(name, 0), self.ulps.get(f"{name} {format}", 0))
