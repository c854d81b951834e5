"""Schedules: from a fused group to kernel IR, for a CPU or for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from accy.ir import GpuTarget, Target
from accy.schedules import (
    attention_cpu,
    attention_gpu,
    flat,
    matrix_cpu,
    matrix_gpu,
    rows,
    scan,
    scatter,
    transpose_cpu,
    transpose_gpu,
)
from accy.schedules.crossing import find_crossing
from accy.schedules.group import Group, Kind
from accy.schedules.writer import Scheduled, Writer
from accy.tracing import Trace

__all__ = ["Group", "Scheduled", "can_attend", "schedule"]

Schedule: TypeAlias = Callable[[Writer], Scheduled]

_CPU: dict[Kind, Schedule] = {
    "flat": flat.cpu,
    "transpose": transpose_cpu.cpu,
    "reduce": rows.cpu,
    "matrix": matrix_cpu.cpu,
    "attention": attention_cpu.cpu,
    "scan": scan.cpu,
    "scatter": scatter.serial,
}
_GPU: dict[Kind, Schedule] = {
    "flat": flat.gpu,
    "transpose": transpose_gpu.gpu,
    "reduce": rows.gpu,
    "matrix": matrix_gpu.gpu,
    "attention": attention_gpu.gpu,
    "scan": scan.gpu,
    "scatter": scatter.gpu,
}


def can_attend(group: Group, target: Target) -> bool:
    """Whether `target` has a schedule for this group of two products."""
    is_gpu = isinstance(target, GpuTarget)
    return attention_gpu.can_schedule(group) if is_gpu else attention_cpu.can_schedule(group)


def schedule(group: Group, target: Target) -> Scheduled:
    schedules = _GPU if isinstance(target, GpuTarget) else _CPU
    kind = "transpose" if group.kind == "flat" and find_crossing(group) else group.kind
    with Trace("kernel", by_user=False) as trace, trace.at(group.graph.body.ops[-1].source):
        return schedules[kind](Writer(trace, group, target))
