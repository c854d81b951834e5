"""Many atomic updates at once, with the results of making them one by one in lane order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from accy.arithmetic.floats import format_of
from accy.arithmetic.scalars import scalar_function
from accy.ir import Array
from accy.ir.kernel_ops import AtomicKind

Update = Callable[[Array, Array], Array]

_COMBINERS = {"min": "minimum", "max": "maximum"}


def serialize(
    kind: AtomicKind | Update, held: Array, values: Array, expected: Array | None, starts: Array
) -> Array:
    """What each update leaves in its element.

    The updates are sorted by element. `starts` has the position of the first update to the same
    element, and `held` what the element held before any of them.
    """
    ranks = np.arange(len(starts)) - starts
    format = format_of(held)
    if callable(kind):
        return _in_turns(kind, held, values, ranks)
    if kind == "exchange":
        return values
    if kind == "cas":
        assert expected is not None
        bits = [x.view(format.unsigned.dtype) for x in (held, values, expected)]
        return _compare_and_swap(bits[0], bits[1], bits[2], starts).view(held.dtype)
    if kind == "add" and format.is_float:
        return _float_sums(held, values, ranks)
    combine = scalar_function(_COMBINERS.get(kind, kind), format)
    totals = values.copy()
    for step in range(int(ranks.max()).bit_length()):
        later = np.flatnonzero(ranks >= 1 << step)
        totals[later] = combine(totals[later - (1 << step)], totals[later])
    left: Array = combine(held, totals)
    return left


def _in_turns(update: Update, held: Array, values: Array, ranks: Array) -> Array:
    left = np.empty_like(held)
    at = np.flatnonzero(ranks == 0)
    left[at] = update(held[at], values[at])
    follows = np.append(ranks > 0, False)
    while (at := at[follows[at + 1]] + 1).size:
        left[at] = update(left[at - 1], values[at])
    return left


def _float_sums(held: Array, values: Array, ranks: Array) -> Array:
    """Float sums round at every step, so long runs are summed alone and short ones in turns."""
    starts = np.flatnonzero(ranks == 0)
    lengths = np.diff(starts, append=len(ranks))
    is_long = lengths > max(np.sqrt(len(ranks)), 2)
    left = np.empty_like(held)
    for start, end in zip(starts[is_long], (starts + lengths)[is_long], strict=True):
        terms = np.concatenate([held[start : start + 1], values[start:end]])
        left[start:end] = np.add.accumulate(terms)[1:]
    short = ~is_long.repeat(lengths)
    add = scalar_function("add", format_of(held))
    left[short] = _in_turns(add, held[short], values[short], ranks[short])
    return left


def _compare_and_swap(held: Array, values: Array, expected: Array, starts: Array) -> Array:
    """Each round finds the next swap that changes each element."""
    left = held.copy()
    waiting = np.arange(len(held))
    could_change = values != expected
    while (swaps := waiting[(left[waiting] == expected[waiting]) & could_change[waiting]]).size:
        winner = np.full(len(held), len(held))
        np.minimum.at(winner, starts[swaps], swaps)
        waiting = waiting[waiting >= winner[starts[waiting]]]
        left[waiting] = values[winner[starts[waiting]]]
    return left
