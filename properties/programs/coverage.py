"""Which schedules and optimisations a program exercises, so that a run can report its coverage."""

from __future__ import annotations

from collections.abc import Iterator

from accy.ir import GpuTarget, Program, Target
from accy.passes.fuse import fuse
from accy.passes.plan import Launch
from accy.passes.planner import make_plan
from accy.passes.reuse import reuse
from accy.passes.simplify import simplify
from accy.passes.split import split
from accy.schedules import Group
from accy.schedules.gpu.attention import SHORT_ROW

_ON_BOTH = (
    *("flat", "transpose", "row", "column", "matrix", "scan", "scatter", "custom"),
    *("split reduction", "reused buffer", "carried swap"),
    *("convolution", "small windows", "split matmul"),
)
_ON_GPU = ("attention", "attention under rescale", "look-back scan")
SCHEDULES = frozenset(
    {*(f"cpu {name}" for name in _ON_BOTH), *(f"gpu {name}" for name in _ON_BOTH + _ON_GPU)}
)


def schedules(program: Program, target: Target) -> set[str]:
    """Those of `SCHEDULES` that `program` takes on `target`."""
    family = "gpu" if isinstance(target, GpuTarget) else "cpu"
    return {f"{family} {name}" for name in _reached(program, target)}


def _reached(program: Program, target: Target) -> Iterator[str]:
    simple = simplify(program)
    pieces = split(simple, target)
    fused = fuse(pieces, target)
    plan = make_plan(fused, target)
    yield from map(_schedule, plan.launches)
    for group in (node for node in fused.nodes if isinstance(node, Group)):
        if group.has_small_windows:
            yield "small windows"
        elif isinstance(target, GpuTarget) and group.kind == "matrix" and group.windows:
            yield "convolution"
    if _sums(pieces) > _sums(simple):
        yield "split reduction"
    if _sums_of_matmuls(pieces) > _sums_of_matmuls(simple):
        yield "split matmul"
    if len(reuse(plan).buffers) < len(plan.buffers):
        yield "reused buffer"
    for op in simple.body.walk():
        if op.name in ("scan", "while"):
            body = op.regions[-1]
            carried = body.params[: op.attrs.get("carries")]
            pairs = zip(carried, body.yields, strict=False)
            if any(new is not old and new in carried for old, new in pairs):
                yield "carried swap"


def _sums(program: Program) -> int:
    """The reductions and matmuls. A matmul in pieces and the sum of those count as one."""
    sums = sum(op.name in ("reduce", "dot") for op in program.body.walk())
    return sums - _sums_of_matmuls(program)


def _sums_of_matmuls(program: Program) -> int:
    ops = list(program.body.walk())
    products = {op.result for op in ops if op.name == "dot"}
    sums = (op for op in ops if op.name == "reduce" and op.operands[0] in products)
    return sum(op.attrs["axes"] == (len(op.result.shape) - 2,) for op in sums)


def _schedule(launch: Launch) -> str:
    matmuls = [op for op in launch.graph.body.ops if op.name == "dot"]
    if len(matmuls) == 2:
        is_long = matmuls[1].operands[0].shape[-1] > SHORT_ROW
        return "attention under rescale" if is_long else "attention"
    return "look-back scan" if launch.schedule == "scan" and launch.workspace else launch.schedule
