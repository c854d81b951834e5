"""How `reduce`, `cumsum` and `scatter` gather the terms of each result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from accy.ir import Array, Shape, other_axes
from accy.ir.graph_ops import Axes

# Combines the terms of each result by a ufunc.
Fold: TypeAlias = Callable[[np.ufunc, Array], Array]


@dataclass(frozen=True)
class Grouping:
    """`terms` lays out the operands' elements, and `fold` combines an array so laid out.

    `spread` takes each result back to the places of its terms.
    """

    terms: Callable[..., Array]
    fold: Fold
    spread: Callable[[Array], Array] = np.asarray


PAIRWISE = Grouping(lambda *pair: np.stack(pair), lambda combine, x: combine(*x))


def for_reduce(shape: Shape, axes: Axes) -> Grouping:
    kept = other_axes(len(shape), axes)
    result, count = [shape[axis] for axis in kept], math.prod(shape[axis] for axis in axes)

    def terms(x: Array, init: Array) -> Array:
        rows = x.transpose((*kept, *axes)).reshape(math.prod(result), count)
        return np.concatenate([np.broadcast_to(init, (len(rows), 1)), rows], axis=1)

    return Grouping(
        terms, lambda combine, x: combine.reduce(x, axis=1, dtype=x.dtype), lambda x: x[:, None]
    )


def for_cumsum(axis: int) -> Grouping:
    return Grouping(lambda x: x, lambda combine, x: combine.accumulate(x, axis, dtype=x.dtype))


def for_scatter(size: int, places: Array) -> Grouping:
    kept = np.flatnonzero(places >= 0)

    def fold(combine: np.ufunc, x: Array) -> Array:
        result = x[:size].copy()
        combine.at(result, places[kept], x[size:])
        return result

    return Grouping(
        lambda x, updates: np.concatenate([x.ravel(), updates.ravel()[kept]]),
        fold,
        lambda x: np.concatenate([x, x[places[kept]]]),
    )
