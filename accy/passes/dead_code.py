"""Dead code in a graph, with the carries, stacks and operands of a `scan` that nothing reads."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from accy.ir import Op, Program, Region, Var, infer


def drop_dead_code(program: Program) -> Program:
    return replace(program, body=_live(program.body, program.body.yields)[0])


def _live(region: Region, yields: Sequence[Var]) -> tuple[Region, set[Var]]:
    """The part of `region` that computes `yields`, and every value that it uses."""
    needed, kept = set(yields), []
    for op in reversed(region.ops):
        if needed.isdisjoint(op.results):
            continue
        if op.name == "scan":
            op = _trimmed(op, needed)
        elif op.regions:
            op = replace(op, regions=tuple(_live(inner, inner.yields)[0] for inner in op.regions))
        needed.update(op.operands)
        kept.append(op)
    return Region(region.params, tuple(reversed(kept)), tuple(yields)), needed


def _trimmed(op: Op, needed: Set[Var]) -> Op:
    (body,), carries, sliced = op.regions, op.attrs["carries"], op.attrs["sliced"]
    results = {i for i, var in enumerate(op.results) if var in needed}
    while True:  # a carry that the body reads must be computed for the next step too
        region, used = _live(body, [body.yields[i] for i in sorted(results)])
        read = {i for i, var in enumerate(body.params) if var in used}
        if not (missing := {i for i in read if i < carries} - results):
            break
        results |= missing
    inputs = sorted(read | {i for i in results if i < carries})
    operands = tuple(op.operands[i] for i in inputs)
    regions = (replace(region, params=tuple(body.params[i] for i in inputs)),)
    counts = {
        "carries": sum(i < carries for i in inputs),
        "sliced": sum(carries <= i < carries + sliced for i in inputs),
    }
    _, attrs = infer("scan", "graph", [v.type for v in operands], {**op.attrs, **counts}, regions)
    return Op(
        "scan", operands, tuple(op.results[i] for i in sorted(results)), attrs, regions, op.source
    )
