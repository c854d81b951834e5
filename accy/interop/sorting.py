"""Stable sorting with any comparator: a bitonic network, one stage to each trip of a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from accy.interop.combining import Scalarwise
from accy.interop.scalars import in_total_order
from accy.interop.syntax import Site
from accy.tensor import control
from accy.tensor.indexing import counter, gather, positions_along
from accy.tensor.positional import Node, constant, cut, expand, full, iota, move_axis
from accy.tensor.reductions import extreme
from accy.tracing.elementwise import select

# For up to so many of the greatest elements, a pass for each costs less than sorting.
_FEW = 32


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
    last, count = x.rank - 1, site["k"]
    keys = in_total_order(x)
    if 0 < count <= _FEW:
        places = _greatest(keys, count)
    else:
        places = cut(_sorted([keys], last, lambda a, b: a[0] > b[0])[1], {last: slice(count)})
    if not places.type.size:
        return [full(type.format, 0, type.shape) for type in site.types]
    rows = [positions_along(places.shape, axis) for axis in range(last)]
    return [gather(x, [*rows, places], range(x.rank)), places.astype(site.types[1].format)]


def _greatest(keys: Node, count: int) -> Node:
    """The places of the greatest keys in each row. Each trip finds the next below the last."""
    *rows, extent = keys.shape
    last, format = keys.rank - 1, counter(extent)

    def spread(x: Node) -> Node:
        return expand(x, keys.shape, range(last))

    def next_below(state: list[Node], _: object) -> tuple[list[Node], Node]:
        (key, place), here = map(spread, state), positions_along(keys.shape, last)
        is_left = (keys < key) | ((keys == key) & (here > place))
        best = extreme(select(is_left, keys, keys.format.min), "maximum", [last])
        first = extreme(select(is_left & (keys == spread(best)), here, extent), "minimum", [last])
        return [best, first], first

    start = [full(keys.format, keys.format.max, rows), full(format, -1, rows)]
    return move_axis(control.scan(next_below, start, [], length=count)[1], 0, last)
