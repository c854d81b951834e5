"""Faults in the schedules, and in the plan that joins their kernels."""

from __future__ import annotations

from properties.faults.planting import Edit, Kind, PlantedFault

FAULTS = (
    PlantedFault(
        "tail-one-lane-short",
        "schedule",
        Kind.VECTOR_TAIL,
        Edit("schedules.loops:fold_vectors", "< tail", "< tail - 1"),
    ),
    PlantedFault(
        "masked-lanes-reduced",
        "schedule",
        Kind.VECTOR_TAIL,
        Edit("schedules.rows:_reduce", "select(mask, combined, so_far)", "combined"),
    ),
    PlantedFault(
        "gpu-tail-unwritten",
        "schedule",
        Kind.VECTOR_TAIL,
        Edit("schedules.flat:gpu", "k.loop(start, count)", "k.loop(start, start)"),
        device="emu",
    ),
    PlantedFault(
        "init-in-every-lane",
        "schedule",
        Kind.REDUCTION_INIT,
        Edit("schedules.rows:_reduce", "widen(neutral,", "widen(elements.at(init, ()),"),
    ),
    PlantedFault(
        "extremes-start-finite",
        "schedule",
        Kind.REDUCTION_INIT,
        Edit("ir.graph_ops:identity", "math.inf if format.has_infinity else ", ""),
    ),
    PlantedFault(
        "nan-lost-between-warps",
        "schedule",
        Kind.NAN_LOST,
        Edit(
            "schedules.teams:Warps.combine",
            "return across_lanes(op,",
            'return across_lanes({"maximum": "fmax", "minimum": "fmin"}.get(op, op),',
        ),
        device="emu",
    ),
    PlantedFault(
        "partials-without-barrier",
        "schedule",
        Kind.BARRIER,
        Edit("schedules.teams:Warps.combine", "k.barrier()", "pass"),
        device="emu",
    ),
    PlantedFault(
        "tile-waits-for-own-warp",
        "schedule",
        Kind.BARRIER,
        Edit("schedules.transpose:gpu", "k.barrier()", "k.warp_barrier()"),
        device="emu",
    ),
    PlantedFault(
        "offsets-wrap-at-16-bits",
        "schedule",
        Kind.OFFSETS,
        Edit(
            "schedules.addressing:Addressing._compute",
            "self.value(Index.of(atom)) * self._constant(n)",
            "(self.value(Index.of(atom)) * abs(n) & 0xFFFF) * (n // abs(n))",
        ),
    ),
    PlantedFault(
        "gather-clamps-past-end",
        "schedule",
        Kind.OTHER,
        Edit("schedules.addressing:Addressing._atom", "extent - 1", "extent"),
        device="emu",
    ),
    PlantedFault(
        "scatter-keeps-negative-indices",
        "schedule",
        Kind.OTHER,
        Edit("schedules.scatter:_update", "(picked >= 0) & ", ""),
        device="emu",
    ),
    PlantedFault(
        "scatter-combines-with-original",
        "schedule",
        Kind.SCATTER_DUPLICATES,
        Edit(
            "schedules.scatter:serial",
            "address.load(output,",
            "address.load(writer.elements.inputs[op.operands[0]],",
        ),
    ),
    PlantedFault(
        "carries-updated-in-place",
        "schedule",
        Kind.LOOP_SWAP,
        Edit(
            "passes.planner:_Planner._trip",
            "slot if old is new else Slot(slot.format, slot.count)",
            "slot",
        ),
    ),
    PlantedFault(
        "reverse-scan-runs-forwards",
        "schedule",
        Kind.OTHER,
        Edit("passes.planner:_Planner._scan", 'attrs["reverse"]', "False"),
    ),
)
