"""Regions that work on single elements, applied to whole tensors; and reductions with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from accy.interop.scalars import convert
from accy.interop.syntax import Body, Site, unsupported
from accy.ir import ELEMENTWISE, Format, Op, Region, Type, other_axes
from accy.ir.graph_ops import COMBINERS, Combiner
from accy.tensor import reductions, regions
from accy.tensor.positional import Ints, Node, broadcast, cut, extents, reshape
from accy.tracing.value import apply

Combine: TypeAlias = Callable[[Sequence[Node]], list[Node]]

# Up to so many elements are combined one after another, and more than that in a tree.
SHORT = 16


@dataclass(frozen=True)
class Scalarwise:
    """A region from scalars to scalars. Called on tensors of one shape, it maps over them."""

    region: Region
    widens: bool = False

    @staticmethod
    def of(body: Body, formats: Sequence[Format]) -> Scalarwise:
        return Scalarwise(regions.build(map(Type, formats), body))

    def __call__(self, arguments: Sequence[Node]) -> list[Node]:
        shape = max((x.shape for x in arguments), key=len)
        results = regions.interpret(self.region, arguments, lambda x: x, _on_tensors)
        return [broadcast(x, shape) for x in results]

    def combiners(self) -> list[Combiner] | None:
        """Our op for each result, if each is just that op on its own pair of parameters."""
        params, yields = self.region.params, self.region.yields
        makers = {op.results[0]: op for op in self.region.ops if op.name in COMBINERS}
        for at, var in enumerate(yields):
            if var not in makers or set(makers[var].operands) != set(params[at :: len(yields)]):
                return None
        return [cast(Combiner, makers[var].name) for var in yields]

    def accumulator(self, x: Node, axes: Ints) -> Format | None:
        """None is accy's default. Added one by one in bf16, a sum of ones would stop at 256."""
        return None if self.widens and math.prod(extents(x, axes)) > SHORT else x.format

    def replaces(self) -> bool:
        """Whether it returns the second half of its parameters."""
        return self.region.yields == self.region.params[len(self.region.yields) :]


def _on_tensors(op: Op, operands: list[Node]) -> Sequence[Node]:
    if op.name in ELEMENTWISE and not op.result.shape:
        return [apply(op.name, *operands, **op.attrs)]
    if [x.shape for x in operands] != [var.shape for var in op.operands]:
        raise unsupported(f"its region must be elementwise, but needs {op.name}")
    return regions.again(op, operands)


def reducer(body: Body, types: Sequence[Type]) -> Scalarwise:
    """A reduction's region, in the results' formats. Those may be wider than the inputs'."""
    return Scalarwise.of(body, [type.format for type in types] * 2)


def promoted(xs: Sequence[Node], types: Sequence[Type]) -> list[Node]:
    return [convert(x, type.format) for x, type in zip(xs, types, strict=True)]


def reduction(site: Site, operands: Sequence[Node]) -> tuple[Scalarwise, list[Node], list[Node]]:
    """The region, the inputs and the inits of `reduce` or `reduce_window`."""
    both, count = promoted(operands, [*site.types] * 2), len(site.types)
    body = replace(reducer(site.bodies[0], site.types), widens=site.widens)
    return body, both[:count], both[count:]


def reduce(body: Scalarwise, xs: Sequence[Node], inits: Sequence[Node], axes: Ints) -> list[Node]:
    if combiners := body.combiners():
        return [
            reductions.reduce(x, op, init, axes, accumulate=body.accumulator(x, axes))
            for x, op, init in zip(xs, combiners, inits, strict=True)
        ]
    shape = extents(xs[0], other_axes(xs[0].rank, axes))
    return fold(body, xs, sorted(axes), [broadcast(init, shape) for init in inits])


def fold(
    combine: Combine, xs: Sequence[Node], axes: Ints, start: Sequence[Node] = ()
) -> list[Node]:
    """Combines `start` and the elements along `axes` in order: the region need not commute."""
    rows = [reductions.merged_last(x, axes) for x in xs]
    last = rows[0].rank - 1

    def column(at: int) -> list[Node]:
        return [reshape(cut(x, {last: slice(at, at + 1)}), x.shape[:-1]) for x in rows]

    left_over: list[list[Node]] = []
    while (count := rows[0].shape[last]) > SHORT:
        if count % 2:
            left_over.insert(0, column(count - 1))
        halves = slice(0, count - 1, 2), slice(1, count, 2)
        rows = combine([cut(x, {last: half}) for half in halves for x in rows])
    total = list(start)
    for each in (*map(column, range(count)), *left_over):
        total = combine([*total, *each]) if total else each
    return total
