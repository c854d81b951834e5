"""The forward-mode rules of the ops that have one result and no region."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from accy.ir import Op, Var, f32, i32, other_axes
from accy.ir.graph_ops import identity
from accy.tensor.indexing import gather, scatter
from accy.tensor.positional import Node, concatenate, cut, expand, repeated_number, reshape
from accy.tensor.reductions import accumulator, merged_last, total
from accy.tensor.regions import reemit
from accy.tensor.transforms.derivatives import DERIVATIVES
from accy.tracing.elementwise import maximum, select


class Dual(NamedTuple):
    """A value and its tangent, which is None where it is known to be zero."""

    primal: Node
    tangent: Node | None = None

    @property
    def has_tangent(self) -> bool:
        return self.tangent is not None

    def tangent_or_zeros(self) -> Node:
        return self.primal.full(0) if self.tangent is None else self.tangent


# A rule takes the op, its result and its operands, of which at least one moves.
Rule: TypeAlias = Callable[[Op, Node, Sequence[Dual]], Node | None]

FLAT = frozenset({"floor", "ceil", "trunc", "round", "round_even", "bitcast", "stop_gradient"})


def differentiable_results(op: Op) -> list[Var]:
    return [] if op.name in FLAT else [var for var in op.results if var.format.is_float]


def summed(terms: Iterable[Node | None]) -> Node | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def _scalar(op: Op, y: Node, xs: Sequence[Dual]) -> Node | None:
    primals = [x.primal for x in xs]
    pairs = zip(DERIVATIVES[op.name], xs, strict=False)
    return summed(derivative(x.tangent, y, *primals) for derivative, x in pairs if x.has_tangent)


def _linear(op: Op, y: Node, xs: Sequence[Dual]) -> Node:
    """The op itself on the tangents. Predicates and indices, which are not floats, stay."""
    operands = [x.tangent_or_zeros() if x.primal.format.is_float else x.primal for x in xs]
    return reemit(op, operands)[0]


def _convert(op: Op, y: Node, xs: Sequence[Dual]) -> Node:
    x, tangent = xs[0].primal, xs[0].tangent_or_zeros()
    if op.attrs["saturate"]:
        wide = x.astype(f32) if x.format.is_narrow else x
        tangent = select(abs(wide) > min(y.format.max, wide.format.max), 0, tangent)
    return tangent.astype(y.format)


def _dot(op: Op, y: Node, xs: Sequence[Dual]) -> Node | None:
    a, b = xs
    terms = [(a.tangent, b.primal), (a.primal, b.tangent)]
    return summed(reemit(op, [p, q])[0] for p, q in terms if p is not None and q is not None)


def _share(hits: Node, x: Dual) -> Node:
    return select(hits, x.tangent_or_zeros().astype(accumulator(x.primal.format)), 0)


def _among(shares: Node, ties: Node, y: Node) -> Node:
    # Nothing equals a NaN result, so it has no ties.
    return (shares / maximum(ties, 1).astype(shares.format)).astype(y.format)


def _reduce_extreme(op: Op, y: Node, xs: Sequence[Dual]) -> Node | None:
    (x, init), axes = xs, op.attrs["axes"]
    hits = x.primal == expand(y, x.primal.shape, other_axes(x.primal.rank, axes))
    ties = total(hits.astype(i32), axes)
    shares = [total(_share(hits, x), axes)] if x.has_tangent else []
    # The identity that `max` starts from is no element, and takes no share of a tie.
    if init.has_tangent or repeated_number(init.primal) != identity(op.attrs["op"], y.format):
        init_hits = y == init.primal
        ties += init_hits.astype(i32)
        shares += [_share(init_hits, init)] if init.has_tangent else []
    return _among(functools.reduce(operator.add, shares), ties, y)


def _reduce_product(op: Op, y: Node, xs: Sequence[Dual]) -> Node | None:
    """The product rule over a tree of halves, which unlike `y / x` is right at zeros."""
    x, init = xs
    value = merged_last(x.primal, op.attrs["axes"])
    if value.type.size == 0:
        return None if init.tangent is None else expand(init.tangent, y.shape, ())
    tangent, last = merged_last(x.tangent_or_zeros(), op.attrs["axes"]), y.rank
    while half := value.shape[last] // 2:
        thirds = slice(half), slice(half, 2 * half), slice(2 * half, None)
        a, b, odd = (cut(value, {last: part}) for part in thirds)
        da, db, d_odd = (cut(tangent, {last: part}) for part in thirds)
        value = concatenate([a * b, odd], last)
        tangent = concatenate([da * b + a * db, d_odd], last)
    terms = [reshape(tangent, y.shape) * init.primal] if x.has_tangent else []
    if init.tangent is not None:
        terms.append(reshape(value, y.shape) * init.tangent)
    return summed(terms)


def _scatter_extreme(op: Op, y: Node, xs: Sequence[Dual]) -> Node:
    x, updates, *rest = xs
    indices, axes = [each.primal for each in rest], op.attrs["axes"]
    stays, wins = x.primal == y, updates.primal == gather(y, indices, axes)
    ties = scatter(stays.astype(i32), indices, wins.astype(i32), axes, "add")
    return _among(scatter(_share(stays, x), indices, _share(wins, updates), axes, "add"), ties, y)


def _scatter_product(op: Op, y: Node, xs: Sequence[Dual]) -> Node:
    """Each factor's derivative is the product of the others: of the nonzero ones, times the zeros.

    A single other zero is kept as a value, so that second derivatives are right too.
    """
    x, updates, *rest = xs
    indices, axes = [each.primal for each in rest], op.attrs["axes"]

    def combined(how: Callable[[Node], Node], by: str) -> Node:
        return reemit(op, [how(x.primal), how(updates.primal), *indices], op=by)[0]

    def nonzero(factor: Node) -> Node:
        return select(factor == 0, 1, factor)

    def zero(factor: Node) -> Node:
        return select(factor == 0, factor, 0)

    def count(factor: Node) -> Node:
        return (factor == 0).astype(i32)

    def share(factor: Dual, product: Node, zeros: Node, zero_count: Node) -> Node:
        others = zero_count - count(factor.primal)
        other_zero = select(others == 1, zeros - zero(factor.primal), 0)
        derivative = product / nonzero(factor.primal) * select(others == 0, 1, other_zero)
        return factor.tangent_or_zeros() * derivative

    totals = combined(nonzero, "mul"), combined(zero, "add"), combined(count, "add")
    theirs = (gather(each, indices, axes) for each in totals)
    return scatter(share(x, *totals), indices, share(updates, *theirs), axes, "add")


def _by_combiner(product: Rule, extreme: Rule) -> Rule:
    rules = {"replace": _linear, "add": _linear, "mul": product}
    return lambda op, y, xs: rules.get(op.attrs["op"], extreme)(op, y, xs)


_MOVERS = ("select", "broadcast", "reshape", "transpose", "slice", "pad", "concatenate", "gather")

TANGENTS: dict[str, Rule] = {
    **dict.fromkeys(DERIVATIVES, _scalar),
    **dict.fromkeys((*_MOVERS, "cumsum"), _linear),
    "convert": _convert,
    "dot": _dot,
    "reduce": _by_combiner(_reduce_product, _reduce_extreme),
    "scatter": _by_combiner(_scatter_product, _scatter_extreme),
}
