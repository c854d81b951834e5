"""What the emulator assumes of a kernel, and lets pass in it, according to who compiled it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from fakegpu.emulator.parsing.syntax import Function, Unit


@dataclass(frozen=True)
class Policy:
    """The defaults are the rules of accy's own kernel language, which are the strictest."""

    # Whether a thread that has exited counts as having reached a barrier or a warp op, and lanes
    # may meet from different instructions. Otherwise all must come, on the same trip of each loop.
    allows_unstructured_sync: bool = False
    # Whether a 64-bit index may wrap around when it is scaled to an address.
    allows_wrapping_indices: bool = False
    # Whether two pointers to one buffer have one address, since the code may compare them.
    # Otherwise each has its own, and a report names the parameter that was used.
    aliases_share_address: bool = False
    # Whether stores of one value, unused loads and the first guess of a CAS loop may race.
    allows_benign_races: bool = False
    # Whether an atomic step of a counter acquires, as a last-block reduction assumes.
    counters_acquire: bool = False
    # Whether local memory may hold uninitialised values, as a register may.
    allows_uninitialized_locals: bool = False
    # Whether the padding of a struct may be stored while it is uninitialised.
    allows_uninitialized_padding: bool = False
    # Whether a register that no instruction writes is only the compiler's filler, as in a language
    # that has no uninitialised variables.
    allows_unwritten_registers: bool = False
    # Whether a warp's lanes reach each shuffle by one path, so none has run ahead of the others.
    has_converged_shuffles: bool = False
    # The shared variable that only the compiler addresses, and in which lanes of one store share
    # an address only if they hold replicas of one element. Rounding may make their bits differ.
    replicated_scratch: str | None = None
    # Whether a `wgmma` or a bulk copy may follow a finished `cp.async` with no proxy fence.
    allows_unfenced_copies: bool = False
    # Whether `tensormap.cp_fenceproxy` copies after all that its warp has done, with no barrier.
    map_copy_orders_warp: bool = False


ACCY = Policy()
FOREIGN = Policy(
    allows_unstructured_sync=True,
    allows_wrapping_indices=True,
    aliases_share_address=True,
    allows_benign_races=True,
    counters_acquire=True,
    allows_uninitialized_locals=True,
    allows_uninitialized_padding=True,
)
TRITON = dataclasses.replace(
    FOREIGN,
    allows_uninitialized_padding=False,
    allows_unwritten_registers=True,
    has_converged_shuffles=True,
    replicated_scratch="global_smem",
)
OLD_TRITON = dataclasses.replace(TRITON, allows_unfenced_copies=True, map_copy_orders_warp=True)


def foreign_policy(unit: Unit, entry: Function) -> Policy:
    """Of the compilers that use LLVM's own back end, Triton is the one that fixes the block."""
    if not (unit.is_from_llvm and entry.required_block):
        return FOREIGN
    return OLD_TRITON if unit.is_from_old_triton else TRITON
