"""An unstable sort may put equal keys in any order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from accy.ir import Array, Op, Program, Var


def _follows_equal(keys: Array, axis: int) -> Array:
    """Where a sorted key equals the one before it."""
    before = np.roll(keys, 1, axis)
    is_equal = np.asarray((keys == before) | ((keys != keys) & (before != before)))
    np.moveaxis(is_equal, axis, 0)[:1] = False
    return is_equal


def are_tied(keys: Array, axis: int) -> Array:
    follows = _follows_equal(keys, axis)
    return np.asarray(follows | np.roll(follows, -1, axis))


def sort_of(program: Program, output: Var) -> Op | None:
    """The unstable sort whose indices `output` is, or the first few of them as in a top-k."""
    producers = program.body.producers()
    while (op := producers.get(output)) and _keeps_positions(op):
        output = op.operands[0]
    is_sort = op and op.attrs.get("unstable_along") and output is op.results[1]
    return op if is_sort else None


def _keeps_positions(op: Op) -> bool:
    if op.name == "slice":
        return not any(op.attrs["starts"]) and set(op.attrs["steps"]) <= {1}
    if op.name == "convert":
        return op.result.format.is_integer and op.result.format.holds(op.operands[0].format)
    return op.name == "reshape" and op.result.shape == op.operands[0].shape


@dataclass(frozen=True, eq=False)
class Ties:
    """The true results of a stable sort along `axis`."""

    keys: Array
    order: Array
    axis: int

    def as_stable(self, observed: Array) -> Array:
        """`observed` indices, with the stable choice in place of each that is as good."""
        axis, extent = self.axis, self.order.shape[self.axis]
        first: Sequence[slice] = [slice(n) for n in observed.shape]
        rows = (*first[:axis], slice(None), *first[axis + 1 :])
        order, groups = self.order[rows], np.cumsum(~_follows_equal(self.keys[rows], axis), axis)
        places = np.clip(observed, 0, extent - 1)
        ranks = np.take_along_axis(np.argsort(order, axis), places, axis)
        is_good = np.take_along_axis(groups, ranks, axis) == groups[tuple(first)]
        stable = np.where(is_good & (places == observed), order[tuple(first)], observed)
        # A row that repeats an index stays as it is, and so differs from the true one.
        repeats = _follows_equal(np.sort(observed, axis), axis).any(axis, keepdims=True)
        return np.where(repeats, observed, stable).astype(observed.dtype)
