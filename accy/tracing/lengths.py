"""A buffer is only an address to machine code, so a `length` op becomes a parameter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from accy.ir import Kernel, Op, Type, Var, i64
from accy.tracing.rewrite import inline
from accy.tracing.trace import Trace


def pass_lengths(kernel: Kernel) -> Kernel:
    """`kernel` with a further i64 parameter for each that it has `measured`, in order."""
    if not kernel.measured:
        return kernel

    def given(trace: Trace, op: Op) -> Sequence[Var] | None:
        return [lengths[op.operands[0]]] if op.name == "length" else None

    with Trace(kernel.dialect, by_user=False) as trace:
        params = [trace.parameter(var.type) for var in kernel.body.params]
        lengths = {params[position]: trace.parameter(Type(i64)) for position in kernel.measured}
        body = trace.finish(inline(trace, kernel.body, params, given))
    names = (f"length of {kernel.param_names[position]}" for position in kernel.measured)
    return replace(kernel, body=body, param_names=(*kernel.param_names, *names))
