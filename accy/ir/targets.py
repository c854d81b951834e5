"""Targets: the facts about a processor that schedules, expansions and back ends read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from accy.errors import AccyError
from accy.ir.formats import Format

WARP = 32
MAX_STATIC_SHARED_BYTES = 48 * 1024
DYNAMIC_SHARED_ALIGNMENT = 16


@dataclass(frozen=True)
class TensorCore:
    """How `mma` sums: products in a block, and the fraction bits kept when they are aligned.

    Terms are aligned to the largest exponent in their block, but to none below `f32_floor` or
    `f16_floor`, according to the format of the sum.
    """

    half_block: int
    tf32_block: int
    alignment_bits: int
    f32_floor: int
    f16_floor: int


A100 = TensorCore(half_block=8, tf32_block=4, alignment_bits=24, f32_floor=-132, f16_floor=-20)
H100 = TensorCore(half_block=16, tf32_block=8, alignment_bits=25, f32_floor=-133, f16_floor=-21)


@dataclass(frozen=True)
class CpuTarget:
    """A family of processors, as LLVM names it."""

    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    tensor_core: TensorCore = H100
    max_shared_bytes: int = 227 * 1024

    @property
    def has_fma_pairs(self) -> bool:
        return "+avx512bf16" in self.features

    @property
    def has_mask_registers(self) -> bool:
        return self.vector_bytes == 64

    def masks_natively(self, format: Format) -> bool:
        """Whether adjacent lanes are masked by one instruction, and not by a branch for each."""
        return self.has_mask_registers or (self.vector_bytes == 32 and format.bits >= 32)


@dataclass(frozen=True)
class GpuTarget:
    """An NVIDIA architecture. Code for one that `is_specific` runs on no later one."""

    sm: int
    ptx_version: str
    tensor_core: TensorCore
    max_shared_bytes: int
    is_specific: bool = False

    @property
    def name(self) -> str:
        return f"sm_{self.sm}{'a' * self.is_specific}"

    def runs_on(self, sm: int) -> bool:
        return self.sm == sm if self.is_specific else self.sm <= sm

    @property
    def has_mma(self) -> bool:
        """Whether it has the shapes of the `mma` op."""
        return self.sm >= 80

    @property
    def has_async_copy(self) -> bool:
        return self.sm >= 80


Target: TypeAlias = CpuTarget | GpuTarget

_KNOWN: tuple[Target, ...] = (
    GpuTarget(75, "7.0", A100, 64 * 1024),
    GpuTarget(80, "7.0", A100, 163 * 1024),
    GpuTarget(90, "8.1", H100, 227 * 1024),
    GpuTarget(90, "8.1", H100, 227 * 1024, is_specific=True),
    CpuTarget("avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", "", 32, 16),
    CpuTarget("avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32),
    CpuTarget("avx512bf16", "x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512bf16", 64, 32),
    CpuTarget("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32),
)
TARGETS = {target.name: target for target in _KNOWN}


def as_target(target: Target | str) -> Target:
    if isinstance(target, CpuTarget | GpuTarget):
        return target
    if not isinstance(target, str) or target not in TARGETS:
        raise AccyError(
            "unknown_target", f"{target!r} is not a target. Use one of: {', '.join(TARGETS)}."
        )
    return TARGETS[target]
