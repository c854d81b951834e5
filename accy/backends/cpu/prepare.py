"""Lowers GPU-only ops, so that threads communicate only through memory and barriers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from accy.backends.cpu.arithmetic import is_native
from accy.backends.cpu.warps import WARP_OPS
from accy.expand import expand
from accy.ir import Kernel, Op, Region, Target, Var
from accy.ir.nodes import Attrs
from accy.kernel.memory import Buffer
from accy.kernel.values import Value
from accy.tracing import Trace
from accy.tracing.rewrite import inline, share

REWRITTEN = frozenset({*WARP_OPS, "copy_async", "copy_commit", "copy_wait"})


def prepare(kernel: Kernel, target: Target) -> Kernel:
    """`kernel` without the ops in `REWRITTEN`. Each loop around an `active_mask` ends in one."""
    names = {op.name for op in kernel.body.walk()}
    if names & REWRITTEN:
        kernel = share(expand(_rewritten(kernel, target, names), target, is_native))
    return replace(kernel, body=_converging(kernel.body)) if "active_mask" in names else kernel


def _rewritten(kernel: Kernel, target: Target, names: set[str]) -> Kernel:
    with Trace("kernel", by_user=False) as trace:
        params = [trace.parameter(param.type) for param in kernel.body.params]
        exchanges = {name: row.exchange() for name, row in WARP_OPS.items() if name in names}

        def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
            if op.name in WARP_OPS:
                operands = (Value(trace, var) for var in op.operands)
                rewrite = WARP_OPS[op.name].rewrite
                return [rewrite(exchanges[op.name], target, *operands, **op.attrs).var]
            if op.name == "copy_async":
                _copy_at_once(trace, op)
            return () if op.name in REWRITTEN else None

        return replace(kernel, body=trace.finish(inline(trace, kernel.body, params, rule)))


def _copy_at_once(trace: Trace, op: Op) -> None:
    to, to_index, source, index, mask = op.operands
    lanes = op.attrs["count"] if op.attrs["count"] > 1 else None
    copied = Buffer(trace, source).load(Value(trace, index), mask=Value(trace, mask), lanes=lanes)
    Buffer(trace, to).store(Value(trace, to_index), copied)


def _converging(region: Region) -> Region:
    """Stop a lane from starting a loop's next trip while others are still in this one."""
    ops = []
    for op in region.ops:
        regions = [_converging(inner) for inner in op.regions]
        asks = [each for inner in regions for each in inner.walk() if each.name == "active_mask"]
        if asks and op.name in ("for", "while"):
            reconverge = Op("active_mask", (), (Var(asks[0].result.type),), Attrs(), (), op.source)
            regions[-1] = replace(regions[-1], ops=(*regions[-1].ops, reconverge))
        ops.append(replace(op, regions=tuple(regions)))
    return replace(region, ops=tuple(ops))
