"""What a profiler would count in a launch: instructions, sectors and bank conflicts.

A *request* is one warp's execution of one memory instruction. No cache is modelled, so a sector
counts once for each request that touches it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from accy.ir import WARP, Array
from fakegpu.emulator.parsing.syntax import Instruction

_SECTOR_BYTES = 32
_BANKS = 32
_BANK_BYTES = 4


@dataclass
class Traffic:
    """What the instruction at one `line` of the PTX asked of one `space`, `width` bytes a thread.

    `sectors` and `used_bytes` are counted in global memory. `conflicts` are the passes through
    shared memory beyond the fewest that accesses of this width can take.
    """

    line: int
    opcode: str
    space: str
    width: int
    requests: int = 0
    sectors: int = 0
    used_bytes: int = 0
    conflicts: int = 0

    def __str__(self) -> str:
        outcome = f"{self.conflicts:,} bank conflicts"
        if self.space == "global":
            outcome = f"{self.sectors:,} sectors, {_share(self.used_bytes, self.sectors):.0%} used"
        return f"line {self.line}: {self.opcode}: {self.requests:,} requests, {outcome}"


@dataclass
class Counts:
    """One launch. `instructions` counts each opcode once for every warp that issues it."""

    kernel: str
    instructions: Counter[str] = field(default_factory=Counter)
    _traffic: dict[tuple[int, str, str], Traffic] = field(default_factory=dict, repr=False)

    def clear(self) -> None:
        self.instructions.clear()
        self._traffic.clear()

    @property
    def traffic(self) -> list[Traffic]:
        return [self._traffic[key] for key in sorted(self._traffic)]

    @property
    def global_requests(self) -> Counter[int]:
        """By the bytes that each thread moves."""
        requests: Counter[int] = Counter()
        for each in self.traffic:
            requests += Counter({each.width: each.requests * (each.space == "global")})
        return requests

    @property
    def sectors(self) -> int:
        return sum(each.sectors for each in self.traffic)

    @property
    def used_bytes(self) -> int:
        return sum(each.used_bytes for each in self.traffic)

    @property
    def efficiency(self) -> float:
        """The share of the bytes in all sectors that threads asked for."""
        return _share(self.used_bytes, self.sectors)

    @property
    def bank_conflicts(self) -> Counter[int]:
        """By line of the PTX. A line without any is left out."""
        return sum((Counter({each.line: each.conflicts}) for each in self.traffic), Counter())

    def __str__(self) -> str:
        head = (
            f"{self.kernel}: {self.instructions.total():,} instructions, {self.sectors:,} sectors, "
            f"{self.efficiency:.0%} used, {self.bank_conflicts.total():,} bank conflicts"
        )
        return "\n  ".join([head, *map(str, self.traffic)])

    def issue(self, opcodes: Sequence[str], warps: int) -> None:
        for opcode in opcodes:
            self.instructions[opcode] += warps

    def access(
        self, at: Instruction, space: str, width: int, seats: Array, addresses: Array, sizes: Array
    ) -> None:
        """`seats` are 32 × warp + lane. A lane moves its entry of `sizes`, at most `width`."""
        if not seats.size:
            return
        traffic = self._traffic.setdefault(
            (at.line, at.opcode, space), Traffic(at.line, at.opcode, space, width)
        )
        warps = seats // WARP
        traffic.requests += len(np.unique(warps))
        if space == "global":
            traffic.sectors += len(_distinct(warps, addresses // _SECTOR_BYTES))
            traffic.used_bytes += int(sizes[_distinct(warps, addresses)].sum())
        else:
            traffic.conflicts += _conflicts(seats, addresses, max(width, _BANK_BYTES))


def _share(used_bytes: int, sectors: int) -> float:
    return used_bytes / (_SECTOR_BYTES * sectors) if sectors else 1.0


def _distinct(groups: Array, values: Array) -> Array:
    """The position of one of each different value in each group."""
    order = np.lexsort((values, groups))
    is_new = (np.diff(groups[order]) != 0) | (np.diff(values[order]) != 0)
    positions: Array = order[np.append(True, is_new)]
    return positions


def _conflicts(seats: Array, addresses: Array, width: int) -> int:
    """A pass serves 128 bytes: a warp's words, half a warp's pairs, or a quarter's quadruples.

    Lanes that want the same word share it. Accesses are aligned, so two overlap in all of their
    banks or in none.
    """
    slots = _BANKS * _BANK_BYTES // width
    phases, units = seats // slots, addresses // width
    at = _distinct(phases, units)
    wanted = np.bincount(
        phases[at] * slots + units[at] % slots, minlength=(phases.max() + 1) * slots
    )
    passes = wanted.reshape(-1, slots).max(axis=1)
    return int(passes.sum() - np.count_nonzero(passes))
