"""Schedules: from a fused group to kernel IR, for a CPU or for a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from accy.ir import GpuTarget, Target
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu import attention as cpu_attention
from accy.schedules.cpu import convolution as cpu_convolution
from accy.schedules.cpu import transpose as cpu_transpose
from accy.schedules.gpu import attention as gpu_attention
from accy.schedules.gpu import matmul as gpu_matmul
from accy.schedules.gpu import transpose as gpu_transpose
from accy.schedules.group import Group, Kind
from accy.schedules.portable import flat, rows, scan, scatter
from accy.schedules.portable.transpose import find_transposed
from accy.tracing import Trace

__all__ = ["Group", "Scheduled", "can_schedule_attention", "schedule"]

Schedule: TypeAlias = Callable[[Writer], Scheduled]

_CPU: dict[Kind, Schedule] = {
    "flat": flat.cpu,
    "transpose": cpu_transpose.cpu,
    "reduce": rows.cpu,
    "matrix": cpu_convolution.cpu,
    "attention": cpu_attention.cpu,
    "scan": scan.cpu,
    "scatter": scatter.serial,
}
_GPU: dict[Kind, Schedule] = {
    "flat": flat.gpu,
    "transpose": gpu_transpose.gpu,
    "reduce": rows.gpu,
    "matrix": gpu_matmul.gpu,
    "attention": gpu_attention.gpu,
    "scan": scan.gpu,
    "scatter": scatter.gpu,
}


def can_schedule_attention(group: Group, target: Target) -> bool:
    """Whether `target` has a schedule for this group of two matmuls."""
    is_gpu = isinstance(target, GpuTarget)
    return gpu_attention.can_schedule(group) if is_gpu else cpu_attention.can_schedule(group)


def schedule(group: Group, target: Target) -> Scheduled:
    schedules = _GPU if isinstance(target, GpuTarget) else _CPU
    kind = "transpose" if group.kind == "flat" and find_transposed(group) else group.kind
    with Trace("kernel", by_user=False) as trace, trace.at(group.graph.body.ops[-1].source):
        return schedules[kind](Writer(trace, group, target))
