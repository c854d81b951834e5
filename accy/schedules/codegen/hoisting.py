"""Loop-invariant code motion for counted loops."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from accy.ir import OPS, Kernel, Op, Region, Var


def hoist(kernel: Kernel, read_only: Set[Var]) -> Kernel:
    """Hoist pure ops, and loads from `read_only` buffers that are safe even with no trips."""

    def can_move(op: Op) -> bool:
        return OPS[op.name].pure or (op.name == "load" and op.operands[0] in read_only)

    def visit(region: Region) -> Region:
        ops: list[Op] = []
        for op in region.ops:
            regions = [visit(inner) for inner in op.regions]
            if op.name == "for":
                varying, kept = set(regions[0].params), []
                for inner in regions[0].ops:
                    if can_move(inner) and varying.isdisjoint(inner.operands):
                        ops.append(inner)
                    else:
                        kept.append(inner)
                        varying.update(inner.results)
                regions[0] = replace(regions[0], ops=tuple(kept))
            ops.append(replace(op, regions=tuple(regions)) if regions else op)
        return replace(region, ops=tuple(ops))

    return replace(kernel, body=visit(kernel.body))
