"""Cutting down the StableHLO module that a program came with, for a fault that only it shows."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from accy.interop.stablehlo.reading.outline import Outline
from accy.ir import AccyError, Array, Op, Program, Region, Var
from accy.tracing import prune
from oracle.reducer.candidates import Candidate
from oracle.reducer.edits import used_in
from oracle.reducer.graphs import from_constants
from oracle.reducer.search import Search
from oracle.truth.stepwise import values_in


def needs_original(search: Search) -> bool:
    """Whether the best case fails only as its module. Any edit of its graph would lose that."""
    best = search.best
    if not (isinstance(best.function, Program) and best.function.original):
        return False
    return not search.attempt(replace(best, function=best.function.with_original("")))


def shrink(search: Search) -> None:
    for each in _drop_outputs, _cut:
        search.check_budget()
        if outline := Outline.of(search.best.program):
            # A part may not import, as when another function calls `main`.
            with suppress(AccyError):
                each(search, outline)


def _drop_outputs(search: Search, outline: Outline) -> None:
    body = outline.graph.body
    values = dict(zip(body.params, search.best.inputs, strict=True))

    def without(gone: list[int]) -> Candidate | None:
        yields = tuple(var for at, var in enumerate(body.yields) if at not in gone)
        return _candidate(outline, replace(body, yields=yields), values)

    search.remove(range(len(body.yields)), without)


def _cut(search: Search, outline: Outline) -> None:
    """Ops go. What they gave becomes an input, and what only they used becomes an output.

    What is made from constants alone stays, since rewrites look for those.
    """
    body, values = outline.graph.body, outline.values(search.best.inputs, values_in)
    static = from_constants(body)
    read = {var for op in body.ops for var in op.operands}

    def without(removed: list[Op]) -> Candidate | None:
        lost = dict.fromkeys(var for op in removed for var in op.results)
        kept = tuple(op for op in body.ops if lost.keys().isdisjoint(op.results))
        loose = read.difference(*(op.operands for op in kept), body.yields, static)
        yields = (
            *(var for var in body.yields if var not in lost),
            *(var for op in kept for var in op.results if var in loose),
        )
        return _candidate(outline, Region((*body.params, *lost), kept, yields), values)

    search.remove([op for op in body.ops if not static.issuperset(op.results)], without)


def _candidate(outline: Outline, body: Region, values: Mapping[Var, Array]) -> Candidate | None:
    if not body.yields:
        return None
    body = prune(Program.of("part", body)).body
    used = used_in(body)
    body = replace(body, params=tuple(var for var in body.params if var in used))
    program = outline.program(Program.of("part", body))
    return Candidate(program, tuple(values[var] for var in body.params))
