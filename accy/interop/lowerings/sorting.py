"""Stable sorting with any comparator, as a loop over the stages of a bitonic network."""

from collections.abc import Callable, Sequence

import numpy as np

from accy.tensor import control
from accy.tensor.indexing import counter, gather, positions_along
from accy.tensor.positional import Node, constant, cut, expand, full, iota, move_axis
from accy.tensor.reductions import extreme
from accy.tracing.elementwise import select

# For a top-k of at most this size, one pass for each element costs less than sorting.
_FEW = 32


def _stages(count: int) -> list[int]:
    """The mask of each stage, which compares position `i` with `i ^ mask`.

    The lesser always goes first, so positions past the end act as if they held the greatest.
    """
    return [
        mask
        for level in range((count - 1).bit_length())
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level))))
    ]


def sort(
    xs: Sequence[Node], axis: int, precedes: Callable[[list[Node], list[Node]], Node]
) -> list[Node]:
    """`xs` sorted along `axis`, followed by the original index of each element."""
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


def top_k(x: Node, keys: Node, count: int) -> list[Node]:
    """The `count` elements of each row that have the greatest integer `keys`, and their indices."""
    last = x.rank - 1
    if 0 < count <= _FEW:
        places = _greatest(keys, count)
    else:
        places = cut(sort([keys], last, lambda a, b: a[0] > b[0])[1], {last: slice(count)})
    if not places.type.size:
        return [full(x.format, 0, places.shape), places]
    rows = [positions_along(places.shape, axis) for axis in range(last)]
    return [gather(x, [*rows, places], range(x.rank)), places]


def _greatest(keys: Node, count: int) -> Node:
    """The indices of the greatest keys in each row. Each iteration finds the next greatest."""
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
