"""What the transpose schedules share: the inputs of a flat group that run across its outputs.

Such an input is read along its own rows, transposed in fast memory, and used along the outputs'.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from accy.ir import Var
from accy.schedules.codegen.loops import ceil_div
from accy.schedules.codegen.writer import Writer
from accy.schedules.group import Group, Place, extents
from accy.schedules.indexing.addressing import both
from accy.schedules.indexing.index import Axis, Index, unravel

SHORTEST_SIDE = 16
_MOST_TILES = 4


@dataclass(frozen=True)
class Transposed:
    """Inputs whose elements are adjacent along `down`, while the outputs' are along `across`."""

    down: Axis
    across: Axis
    offsets: dict[Var, Index]

    def corner(self, writer: Writer, down: int, across: int) -> tuple[Place, int]:
        """The first place of this block's `down` × `across` tile, and the number of blocks."""
        domain, tiled = writer.group.domain, {self.down: down, self.across: across}
        steps = [tiled.get(axis, 1) for axis in domain]
        grid = tuple(map(ceil_div, extents(domain), steps))
        parts = zip(domain, unravel(writer.block(math.prod(grid)), grid), steps, strict=True)
        return {axis: index * step for axis, index, step in parts}, math.prod(grid)

    def moved(self, place: Place, down: Index, across: Index) -> Place:
        return {
            **place,
            self.down: place[self.down] + down,
            self.across: place[self.across] + across,
        }

    def write(self, writer: Writer, place: Place) -> None:
        """Compute and store the outputs at `place`, unless it is past an edge."""
        down, across = (
            writer.address.guard(place[axis], axis.extent) for axis in (self.down, self.across)
        )
        writer.write(place, both(down, across))


def find_transposed(group: Group) -> Transposed | None:
    reads = Counter(var for var, _ in group.accesses)
    plain = {
        var: offset
        for var, offset in group.accesses
        if var in group.graph.body.params and reads[var] == 1 and offset.is_linear
    }
    for down in group.domain[:-1]:
        across = group.domain[-1]
        inputs = [
            (var, offset)
            for var, offset in plain.items()
            if offset.stride(down) == 1 and offset.stride(across) not in (0, 1)
        ]
        if inputs and min(down.extent, across.extent) >= SHORTEST_SIDE:
            return Transposed(down, across, dict(inputs[:_MOST_TILES]))
    return None
