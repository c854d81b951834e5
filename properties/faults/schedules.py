"""Faults in the schedules, and in the plan that joins their kernels.

Schedules are tuned often, so most of these rewrite the kernels that come out, and not the source.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from accy.ir import Op, Var
from accy.tracing import Trace, Value
from accy.tracing.rewrite import Rule
from properties.faults.planting import Edit, Kind, PlantedFault

_IGNORING_NAN = {"maximum": "fmax", "minimum": "fmin"}


def _dropped(name: str, trace: Trace, op: Op) -> Sequence[Var] | None:
    return () if op.name == name and not op.results else None


def _with_operand(trace: Trace, op: Op, position: int, var: Var) -> Sequence[Var]:
    operands = *op.operands[:position], var, *op.operands[position + 1 :]
    return trace.emit(op.name, *operands, regions=op.regions, **op.attrs)


def _last_lane_unstored(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name != "store" or len(op.operands) < 4 or not (mask := op.operands[3]).shape:
        return None
    last = mask.shape[0] - 1
    (moved,) = trace.emit("permute", mask, mask, lanes=(*range(1, last + 1), last))
    return _with_operand(trace, op, 3, (Value(trace, mask) & Value(trace, moved)).var)


def _masked_lanes_combined(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name != "select" or not op.operands[0].shape:
        return None
    _, combined, so_far = op.operands
    maker = trace.producers.get(combined)
    return [combined] if maker and so_far in maker.operands else None


def _is_from_shared_memory(trace: Trace, var: Var) -> bool:
    if maker := trace.producer(var, "permute", "extract", "load"):
        return _is_from_shared_memory(trace, maker.operands[0])
    return bool(trace.producer(var, "shared"))


def _partials_ignore_nan(trace: Trace, op: Op) -> Sequence[Var] | None:
    is_extreme = op.name in _IGNORING_NAN and op.result.format.is_float
    if is_extreme and all(_is_from_shared_memory(trace, var) for var in op.operands):
        return trace.emit(_IGNORING_NAN[op.name], *op.operands, **op.attrs)
    return None


def _only_warp_waits(trace: Trace, op: Op) -> Sequence[Var] | None:
    return trace.emit("warp_barrier") if op.name == "barrier" else None


def _offset_wrapped(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name != "load":
        return None
    return _with_operand(trace, op, 1, (Value(trace, op.operands[1]) & 0xFFFF).var)


def _one_trip_short(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name != "for" or not op.results:
        return None
    upper, step = (Value(trace, var) for var in op.operands[1:3])
    return _with_operand(trace, op, 1, (upper - step).var)


def _unreleased(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name != "atomic" or op.attrs["order"] != "release":
        return None
    return trace.emit("atomic", *op.operands, **{**op.attrs, "order": "relaxed"})


def _in(schedule: str | None, name: str, kind: Kind, rule: Rule, device: str) -> PlantedFault:
    return PlantedFault(name, "schedule", kind, rule, device, schedule)


FAULTS = (
    _in(None, "tail-one-lane-short", Kind.VECTOR_TAIL, _last_lane_unstored, "cpu"),
    _in(None, "offsets-wrap-at-16-bits", Kind.OFFSETS, _offset_wrapped, "cpu"),
    _in("flat", "gpu-tail-unwritten", Kind.VECTOR_TAIL, partial(_dropped, "for"), "emu"),
    _in("row", "masked-lanes-reduced", Kind.VECTOR_TAIL, _masked_lanes_combined, "cpu"),
    _in("row", "nan-lost-between-warps", Kind.NAN_LOST, _partials_ignore_nan, "emu"),
    _in("row", "partials-without-barrier", Kind.BARRIER, partial(_dropped, "barrier"), "emu"),
    _in("transpose", "tile-waits-for-own-warp", Kind.BARRIER, _only_warp_waits, "emu"),
    _in("matrix", "product-drops-last-term", Kind.VECTOR_TAIL, _one_trip_short, "cpu"),
    _in("matrix", "copies-not-awaited", Kind.BARRIER, partial(_dropped, "copy_wait"), "emu"),
    _in("scan", "prefix-published-early", Kind.BARRIER, _unreleased, "emu"),
    PlantedFault(
        "init-in-every-lane",
        "schedule",
        Kind.REDUCTION_INIT,
        Edit("schedules.portable.rows:_reduce", "widen(neutral,", "widen(elements.at(init, ()),"),
    ),
    PlantedFault(
        "extremes-start-finite",
        "schedule",
        Kind.REDUCTION_INIT,
        Edit("ir.graph_ops:identity", "math.inf if format.has_infinity else ", ""),
    ),
    PlantedFault(
        "gather-clamps-past-end",
        "schedule",
        Kind.OTHER,
        Edit("schedules.indexing.addressing:Addressing._atom", "extent - 1", "extent"),
        device="emu",
    ),
    PlantedFault(
        "scatter-keeps-negative-indices",
        "schedule",
        Kind.OTHER,
        Edit("schedules.portable.scatter:_update", "(picked >= 0) & ", ""),
        device="emu",
    ),
    PlantedFault(
        "scatter-combines-with-original",
        "schedule",
        Kind.SCATTER_DUPLICATES,
        Edit(
            "schedules.portable.scatter:serial",
            "address.load(output,",
            "address.load(writer.elements.inputs[op.operands[0]],",
        ),
    ),
    PlantedFault(
        "windows-restart-at-each-step",
        "schedule",
        Kind.OTHER,
        Edit("schedules.cpu.convolution:_read_windows", "first + word", "word"),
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
