"""Cutting a graph at its two ends: fewer outputs, and inputs in place of computed values."""

from __future__ import annotations

from dataclasses import replace

from accy.ir import Op, Region, Var
from oracle.reducer.candidates import Candidate, working_ops
from oracle.reducer.edits import constant
from oracle.reducer.observed import observe
from oracle.reducer.search import Search


def keep_output(search: Search, name: str | None) -> None:
    """This takes one attempt, where halving the outputs would take several costly ones."""
    base = search.best
    for port, var in zip(base.program.outputs, base.body.yields, strict=True):
        if port.name == name:
            search.attempt(base.with_body(replace(base.body, yields=(var,))))


def drop_outputs(search: Search) -> None:
    base = search.best

    def without(gone: list[int]) -> Candidate | None:
        yields = tuple(var for i, var in enumerate(base.body.yields) if i not in gone)
        return base.with_body(replace(base.body, yields=yields)) if yields else None

    search.remove(range(len(base.body.yields)), without)


def from_constants(body: Region) -> set[Var]:
    """The values that depend on no input."""
    static: set[Var] = set()
    for op in body.ops:
        if static.issuperset(op.operands):
            static.update(op.results)
    return static


def cut(search: Search) -> None:
    """Ops go. What they gave becomes an input, and what only they used becomes an output.

    What they made from constants alone becomes a constant, since rewrites look for those.
    """
    search.check_budget()
    base, body = search.best, search.best.body
    values = observe(base)
    static = from_constants(body)
    read = {var for op in body.ops for var in op.operands}

    def without(removed: list[Op]) -> Candidate | None:
        gone = set(removed)
        kept = [op for op in body.ops if op not in gone]
        lost = {var: values[var] for op in body.ops if op in gone for var in op.results}
        loose = read.difference(*(op.operands for op in kept), body.yields)
        yields = (
            *(var for var in body.yields if var not in lost),
            *(var for op in working_ops(kept) for var in op.results if var in loose),
        )
        params = (*body.params, *(var for var in lost if var not in static))
        ops = (*(constant(var, x) for var, x in lost.items() if var in static), *kept)
        return base.with_body(Region(params, ops, yields), lost) if yields else None

    search.remove(working_ops(body.ops), without)


def lift_constants(search: Search) -> None:
    """Tables of constants become inputs, which leaves the program's text short."""
    base, body = search.best, search.best.body
    tables = [op for op in body.ops if op.name == "constant" and not op.attrs["value"].is_uniform]

    def without(gone: list[Op]) -> Candidate:
        values = {op.result: op.attrs["value"].array.copy() for op in gone}
        ops = tuple(op for op in body.ops if op not in gone)
        return base.with_body(Region((*body.params, *values), ops, body.yields), values)

    search.remove(tables, without)
