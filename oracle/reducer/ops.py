"""Taking ops out of a graph or a kernel, at any depth."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from accy.ir import BufferType, Op, Program, Var
from oracle.reducer.candidates import Candidate, working_ops
from oracle.reducer.edits import Replacement, constant, is_statement
from oracle.reducer.observed import observe
from oracle.reducer.search import Search


def drop_statements(search: Search) -> None:
    """Remove stores, barriers and other side effects, and the code that then becomes dead."""
    _to_constants(search, list(filter(is_statement, search.best.body.walk())))


def make_constant(search: Search) -> None:
    """An op's results become constants. A graph's outermost ops are better cut, to inputs."""
    best = search.best
    outermost = set(best.body.ops if isinstance(best.function, Program) else ())
    ops = [
        op
        for op in working_ops(best.body.walk())
        if op not in outermost and not any(isinstance(var.type, BufferType) for var in op.results)
    ]
    _to_constants(search, ops)


def _to_constants(search: Search, ops: Sequence[Op]) -> None:
    search.check_budget()
    values = observe(search.best) if any(op.results for op in ops) else {}
    replacements = {
        op: Replacement([constant(var, values.get(var, 1)) for var in op.results]) for op in ops
    }
    _replace(search, replacements)


def _replace(search: Search, replacements: Mapping[Op, Replacement]) -> None:
    """Apply as many of the replacements as possible."""
    base = search.best
    search.remove([*replacements], lambda gone: base.edited({op: replacements[op] for op in gone}))


def bypass(search: Search) -> None:
    """An op's result becomes one of its operands: in bulk the likeliest, then each in turn."""
    base = search.best
    fixed = {op.result for op in base.body.walk() if op.name == "constant"}
    likeliest = {
        op: Replacement(aliases=[(op.result, computed[0])])
        for op in base.body.walk()
        if (computed := [var for var in _same_typed_operands(op) if var not in fixed])
    }
    _replace(search, likeliest)
    search.each_op(_bypasses)


def _bypasses(best: Candidate, op: Op) -> Iterator[Candidate]:
    for var in _same_typed_operands(op):
        yield best.edited({op: Replacement(aliases=[(op.result, var)])})


def _same_typed_operands(op: Op) -> list[Var]:
    """The operands that have the type of an op's only result."""
    return [var for var in op.operands if len(op.results) == 1 and var.type == op.result.type]
