"""How `reduce`, `cumsum` and `scatter` gather the terms of each result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from accy.ir import Array, Shape, other_axes
from accy.ir.graph_ops import Axes
from oracle.reference.ordering import Fold


@dataclass(frozen=True)
class Grouping:
    """`terms` lays out the operands' elements, and `fold` combines an array so laid out."""

    terms: Callable[..., Array]
    fold: Fold


def for_reduce(shape: Shape, axes: Axes) -> Grouping:
    kept = other_axes(len(shape), axes)
    result, count = [shape[axis] for axis in kept], math.prod(shape[axis] for axis in axes)

    def terms(x: Array, init: Array) -> Array:
        rows = x.transpose((*kept, *axes)).reshape(math.prod(result), count)
        return np.concatenate([np.broadcast_to(init, (len(rows), 1)), rows], axis=1)

    return Grouping(terms, lambda combine, x: combine.reduce(x, axis=1, dtype=x.dtype))


def for_cumsum(axis: int) -> Grouping:
    return Grouping(lambda x: x, lambda combine, x: combine.accumulate(x, axis, dtype=x.dtype))


def for_scatter(size: int, places: Array) -> Grouping:
    kept = np.flatnonzero(places >= 0)

    def fold(combine: np.ufunc, x: Array) -> Array:
        result = x[:size].copy()
        combine.at(result, places[kept], x[size:])
        return result

    return Grouping(lambda x, updates: np.concatenate([x.ravel(), updates.ravel()[kept]]), fold)
