"""Reductions with an arbitrary combining function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from accy.ir import ELEMENTWISE, AccyError, Format, Op, Region, Type, other_axes
from accy.ir.graph_ops import COMBINERS, Combiner
from accy.tensor import reductions, regions
from accy.tensor.positional import Ints, Node, broadcast, cut, extents, reshape
from accy.tracing.value import apply

Combine: TypeAlias = Callable[[Sequence[Node]], list[Node]]

# At most this many elements are combined sequentially. More are combined in a tree.
SHORT = 16


@dataclass(frozen=True)
class ScalarFunction:
    """A region from scalars to scalars, which is applied elementwise when called on tensors."""

    region: Region
    widens: bool = False

    @staticmethod
    def of(body: Combine, formats: Sequence[Format]) -> ScalarFunction:
        return ScalarFunction(regions.build(map(Type, formats), body))

    def __call__(self, arguments: Sequence[Node]) -> list[Node]:
        shape = max((x.shape for x in arguments), key=len)
        results = regions.interpret(self.region, arguments, lambda x: x, _on_tensors)
        return [broadcast(x, shape) for x in results]

    def combiners(self) -> list[Combiner] | None:
        """The IR's combiner for each result, or None if the region is more than those ops."""
        params, yields = self.region.params, self.region.yields
        makers = {op.results[0]: op for op in self.region.ops if op.name in COMBINERS}
        for at, var in enumerate(yields):
            if var not in makers or set(makers[var].operands) != set(params[at :: len(yields)]):
                return None
        return [cast(Combiner, makers[var].name) for var in yields]

    def accumulator(self, x: Node, axes: Ints) -> Format | None:
        """None selects accy's wider default, because a bf16 sum of ones would stop at 256."""
        return None if self.widens and math.prod(extents(x, axes)) > SHORT else x.format

    def replaces(self) -> bool:
        """Whether it returns the second half of its parameters."""
        return self.region.yields == self.region.params[len(self.region.yields) :]


def _on_tensors(op: Op, operands: list[Node]) -> Sequence[Node]:
    if op.name in ELEMENTWISE and not op.result.shape:
        return [apply(op.name, *operands, **op.attrs)]
    if [x.shape for x in operands] != [var.shape for var in op.operands]:
        raise AccyError("unsupported", f"its region must be elementwise, but needs {op.name}")
    return regions.reemit(op, operands)


def reduce(body: ScalarFunction, xs: list[Node], inits: list[Node], axes: Ints) -> list[Node]:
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
    """Combine `start` and the elements along `axes` in order, so `combine` need not commute."""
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
