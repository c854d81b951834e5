"""Finding sliding windows among a graph's views, and the sums over them."""

from __future__ import annotations

from collections import Counter

from accy.ir import Op, Region, Var
from accy.schedules.indexing.access import VIEWS


def find_windows(region: Region) -> set[Var]:
    """Windows are slices of repeated values. Their views and products count too."""
    repeated: set[Var] = set()
    windows: set[Var] = set()
    for op in region.walk():
        if op.name in VIEWS and (op.name == "broadcast" or op.operands[0] in repeated):
            repeated.add(op.result)
            if op.name == "slice":
                windows.add(op.result)
        is_kept = op.name in VIEWS or op.name in ("convert", "mul")
        if is_kept and not windows.isdisjoint(op.operands):
            windows.add(op.result)
    return windows


def sums_over_windows(region: Region) -> set[Op]:
    windows = find_windows(region)
    sums = (op for op in region.walk() if op.name in ("dot", "reduce"))
    return {op for op in sums if not windows.isdisjoint(op.operands)}


def arranged_results(region: Region) -> set[Op]:
    """For each sum over windows, the last of the views that put its axes in order.

    If the sum must be stored, it is stored in that order, which is the one that its input has.
    """
    over_windows = sums_over_windows(region)
    uses = Counter([*(var for op in region.ops for var in op.operands), *region.yields])
    sums: dict[Var, Op] = {}
    for op in region.ops:
        if op in over_windows:
            sums[op.result] = op
        elif op.name in ("reshape", "transpose") and (x := op.operands[0]) in sums and uses[x] == 1:
            del sums[x]
            sums[op.result] = op
    return {op for op in sums.values() if op.name in VIEWS}
