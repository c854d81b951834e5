"""Stable sorting with any comparator: a bitonic network, one stage to each trip of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from accy.interop.combining import Scalarwise
from accy.interop.scalars import in_total_order
from accy.interop.syntax import Site
from accy.tensor import control
from accy.tensor.indexing import counter, gather
from accy.tensor.positional import Node, constant, cut, expand, iota, move_axis
from accy.tracing.elementwise import select


def _stages(count: int) -> list[int]:
    """In each stage, position `i` meets position `i ^ mask`, and the lesser goes first.

    Every exchange has that direction, so positions past the end act as if they held the greatest.
    """
    return [
        mask
        for level in range((count - 1).bit_length())
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level))))
    ]


def _sorted(
    xs: Sequence[Node], axis: int, precedes: Callable[[list[Node], list[Node]], Node]
) -> list[Node]:
    """`xs` in order along `axis`, and then where each element came from."""
    shape, count = xs[0].shape, xs[0].shape[axis]
    format = counter(2 * count)

    def exchange(own: list[Node], mask: Node) -> tuple[list[Node], None]:
        here = iota(format, [count])
        there = select(here ^ mask < count, here ^ mask, here)
        other = [move_axis(gather(x, there, axis), 0, axis) for x in own]
        before, after = precedes(own[:-1], other[:-1]), precedes(other[:-1], own[:-1])
        # Both partners reach the same answer, so even a faulty comparator loses no element.
        is_first = select(before == after, own[-1] < other[-1], before)
        stays = is_first == expand(here < there, shape, [axis])
        return [select(stays, *pair) for pair in zip(own, other, strict=True)], None

    state = [*xs, iota(format, shape, axis)]
    if count > 1 and xs[0].type.size:
        state, _ = control.scan(exchange, state, constant(np.array(_stages(count), format.dtype)))
    return state


def sort(site: Site, *xs: Node) -> list[Node]:
    comparator = Scalarwise.of(site.bodies[0], [x.format for x in xs for _ in range(2)])

    def precedes(a: list[Node], b: list[Node]) -> Node:
        return comparator([x for pair in zip(a, b, strict=True) for x in pair])[0]

    return _sorted(xs, site.attrs.get("dimension", -1) % xs[0].rank, precedes)[:-1]


def top_k(site: Site, x: Node) -> list[Node]:
    last = x.rank - 1
    ordered = _sorted([x], last, lambda a, b: in_total_order(a[0]) > in_total_order(b[0]))
    pairs = zip(ordered, site.types, strict=True)
    return [cut(each, {last: slice(site["k"])}).astype(type.format) for each, type in pairs]
