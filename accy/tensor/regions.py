"""Building, copying and running the regions of a graph, on positional values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from accy.ir import Op, Program, Region, Type, Var
from accy.tensor.positional import Node, emit_all, nodes, vars_of
from accy.tracing import current_trace, inline, prune

T = TypeVar("T")


def type_of(var: Var) -> Type:
    return Type(var.format, var.shape)


def build(types: Iterable[Type], body: Callable[[list[Node]], Iterable[Node]]) -> Region:
    return current_trace("graph").region(list(types), lambda *vars: vars_of(body(nodes(vars))))


def run(region: Region, arguments: Sequence[Node]) -> list[Node]:
    return nodes(inline(current_trace("graph"), region, vars_of(arguments)))


def interpret(
    region: Region,
    arguments: Sequence[T],
    captured: Callable[[Node], T],
    rule: Callable[[Op, list[T]], Sequence[T]],
) -> list[T]:
    """What `region` yields when `rule` stands for each op, on values of the caller's own kind."""
    trace = current_trace("graph")
    values = dict(zip(region.params, arguments, strict=True))

    def read(vars: Iterable[Var]) -> list[T]:
        return [values[var] if var in values else captured(Node(trace, var)) for var in vars]

    for op in region.ops:
        with trace.at(op.source):
            values.update(zip(op.results, rule(op, read(op.operands)), strict=True))
    return read(region.yields)


def copied(region: Region) -> Region:
    """`region` with values of its own, since a value may be defined only once in a program."""
    return build(map(type_of, region.params), lambda params: run(region, params))


def reemit(op: Op, operands: Sequence[Node], /, **changed: Any) -> list[Node]:
    """`op` on other operands."""
    regions = list(map(copied, op.regions))
    return emit_all(op.name, *operands, regions=regions, **{**op.attrs, **changed})


def yielding(region: Region, yields: Iterable[Var]) -> Region:
    """What `region` needs to compute `yields`."""
    return prune(Program.of("part", Region(region.params, region.ops, tuple(yields)))).body
