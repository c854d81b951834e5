"""Copying IR into a trace, op by op, with a rule that may replace any of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

from accy.ir import OPS, BufferType, Function, Op, Region, Type, Var
from accy.tracing.trace import Scope, Trace

F = TypeVar("F", bound=Function)

# A rule sees an op whose operands and regions are already rewritten. It adds ops to the trace
# and returns the values that stand for the results, or returns None to keep the op.
Rule: TypeAlias = Callable[[Trace, Op], Sequence[Var] | None]

_SUCCESSORS: ContextVar[dict[Var, list[Var]] | None] = ContextVar("successors", default=None)


@contextmanager
def recording() -> Iterator[dict[Var, list[Var]]]:
    """For each value that is copied meanwhile, the values that stand for it in the copies.

    The judge uses this to check a pass one rewrite at a time.
    """
    successors: dict[Var, list[Var]] = {}
    token = _SUCCESSORS.set(successors)
    try:
        yield successors
    finally:
        _SUCCESSORS.reset(token)


def copy_op(trace: Trace, op: Op) -> Sequence[Var]:
    return trace.emit(op.name, *op.operands, regions=op.regions, **op.attrs)


def inline(
    trace: Trace,
    region: Region,
    arguments: Sequence[Var],
    rule: Rule = copy_op,
    outer: dict[Var, Var] | None = None,
) -> list[Var]:
    """Add the ops of `region` to `trace`, applied to `arguments`, and return what it yields.

    A captured value stands for its entry in `outer`, or else for itself.
    """
    vars = {} if outer is None else outer
    vars.update(zip(region.params, arguments, strict=True))

    def body(inner: Region, *params: Var) -> list[Var]:
        return inline(trace, inner, params, rule, vars)

    for op in region.ops:
        with trace.at(op.source):
            regions = [trace.region(_types(r), partial(body, r)) for r in op.regions]
            operands = tuple(vars.get(var, var) for var in op.operands)
            op_here = Op(op.name, operands, op.results, op.attrs, tuple(regions), op.source)
            results = rule(trace, op_here)
            if results is None:
                results = copy_op(trace, op_here)
            vars.update(zip(op.results, results, strict=True))
    if (successors := _SUCCESSORS.get()) is not None:
        for var in (*region.params, *(var for op in region.ops for var in op.results)):
            if vars[var] is not var:
                successors.setdefault(var, []).append(vars[var])
    return [vars.get(var, var) for var in region.yields]


def rewrite(function: F, rule: Rule) -> F:
    """A new function with `rule` applied to every op at any depth."""
    with Trace(function.dialect, by_user=False) as trace:
        params = [trace.parameter(type) for type in _types(function.body)]
        return replace(function, body=trace.finish(inline(trace, function.body, params, rule)))


def isolate(trace: Trace, regions: Sequence[Region]) -> tuple[list[Region], list[Var]]:
    """`regions` with what any of them captures as further parameters, and those captures.

    A graph's regions must go through this before they are given to an op.
    """
    captured = list(dict.fromkeys(var for region in regions for var in region.captures()))

    def body(region: Region, *params: Var) -> list[Var]:
        own, extra = params[: len(region.params)], params[len(region.params) :]
        return inline(trace, region, own, outer=dict(zip(captured, extra, strict=True)))

    if not captured:
        return list(regions), []
    extra_types = [var.type for var in captured]
    return [trace.region(_types(r) + extra_types, partial(body, r)) for r in regions], captured


def prune(function: F) -> F:
    """`function` without the ops whose results nothing needs. In a graph, no op has an effect."""
    needed: set[Var] = set()

    def live(region: Region) -> Region:
        needed.update(region.yields)
        kept = []
        for op in reversed(region.ops):
            has_effect = function.dialect != "graph" and not OPS[op.name].pure
            if has_effect or not needed.isdisjoint(op.results):
                needed.update(op.operands)
                kept.append(replace(op, regions=tuple(map(live, op.regions))) if op.regions else op)
        return Region(region.params, tuple(reversed(kept)), region.yields)

    return replace(function, body=live(function.body))


def share(function: F) -> F:
    """Common subexpression elimination: reuse an equal pure op that is in scope."""
    known: dict[Scope, dict[object, Sequence[Var]]] = {}

    def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
        if op.regions or not OPS[op.name].pure:
            return None
        key = op.name, op.operands, op.attrs
        for scope in trace.scopes[-1:] if function.dialect == "graph" else trace.scopes:
            if key in known.get(scope, ()):
                return known[scope][key]
        results = known.setdefault(trace.scopes[-1], {})[key] = copy_op(trace, op)
        return results

    return rewrite(function, rule)


def _types(region: Region) -> list[Type | BufferType]:
    return [var.type for var in region.params]
