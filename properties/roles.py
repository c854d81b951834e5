"""What a function does with each input, as far as that decides which values are useful."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from accy.ir import BufferType, Op, Program, Region, Var
from accy.ptx_kernel import PtxKernel
from properties.launches import Launch

_VIEWS = frozenset({"transpose", "reshape", "broadcast", "slice", "convert", "stop_gradient"})
_MOST_TRIPS = 64


@dataclass(frozen=True)
class Role:
    """`limit` is the extent that an integer input indexes; `terms`, how many products it joins.

    It `is_in_scores` if the function exponentiates the result of a matmul, as attention does.
    """

    limit: int | None = None
    terms: int = 1
    is_in_scores: bool = False


def roles(function: Program | Launch) -> list[Role]:
    """The role of each input."""
    graph = function.reference if isinstance(function, Launch) else function
    has_scores = isinstance(graph, Program) and _exponentiates_a_matmul(graph.body)
    if isinstance(function, Launch):
        if isinstance(function.kernel, PtxKernel):
            return [Role(is_in_scores=has_scores) for _ in function.input_positions]
        body = function.kernel.body
        inputs = [body.params[position] for position in function.input_positions]
        sizes = {var: math.prod(function.port(i).shape) for i, var in enumerate(body.params)}
    else:
        body, inputs, sizes = function.body, list(function.body.params), {}
    ops = list(body.walk())
    indices = [use for op in ops for use in _indices(op, sizes)]
    weights = [(op.operands[1], op.operands[1].shape[-2]) for op in ops if op.name == "dot"]
    limits = _trace_back(sorted(indices, key=lambda use: use[1]), _sources(body, views=False))
    terms = _trace_back(sorted(weights, key=lambda use: -use[1]), _sources(body, views=True))
    return [Role(limits.get(var), terms.get(var, 1), has_scores) for var in inputs]


def _exponentiates_a_matmul(body: Region) -> bool:
    products = set[Var]()
    for op in body.walk():
        if op.name == "dot" or not products.isdisjoint(op.operands):
            if op.name in ("exp", "exp2"):
                return True
            products.update(op.results)
    return False


def _indices(op: Op, sizes: Mapping[Var, int]) -> Iterator[tuple[Var, int]]:
    """The operands that `op` uses as positions or trip counts, each with its limit."""
    match op.name:
        case "gather" | "scatter":
            axes = op.attrs["axes"]
            extents = [op.operands[0].shape[axis] for axis in axes]
            yield from zip(op.operands[-len(axes) :], extents, strict=True)
        case "for":
            yield from ((bound, _MOST_TRIPS) for bound in op.operands[:2])
        case _:
            for buffer, index in zip(op.operands, op.operands[1:], strict=False):
                if isinstance(buffer.type, BufferType):
                    yield index, sizes.get(buffer, buffer.type.size or 1)


def _sources(body: Region, *, views: bool) -> dict[Var, list[Var]]:
    """What each value comes from: through `views` only, or through all integer arithmetic."""
    sources: dict[Var, list[Var]] = defaultdict(list)
    for op in body.walk():
        for region in op.regions:
            for param, operand in zip(region.params[::-1], op.operands[::-1], strict=False):
                sources[param].append(operand)
            for result, yielded in zip(op.results, region.yields, strict=False):
                sources[result].append(yielded)
        if op.name == "store" and not views:
            sources[op.operands[0]].append(op.operands[2])
        elif op.name in _VIEWS or not (views or op.regions):
            moved = op.operands[:1] if op.name in ("load", "gather") else op.operands
            for result in op.results:
                sources[result] += [var for var in moved if views or var.format.is_integer]
    return sources


def _trace_back(uses: list[tuple[Var, int]], sources: Mapping[Var, list[Var]]) -> dict[Var, int]:
    """For each value that reaches one of `uses`, the number of the first that it reaches."""
    found: dict[Var, int] = {}
    for start, number in uses:
        pending = [start]
        while pending:
            var = pending.pop()
            if var not in found:
                found[var] = number
                pending += sources.get(var, ())
    return found
