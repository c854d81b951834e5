"""A tensor in the evaluator: its enclosure, and the history that some freedoms depend on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from accy.ir import Array, f64
from oracle.truth.enclosure import Enclosure, rearrange
from oracle.truth.intervals import Span


@dataclass(frozen=True, eq=False)
class Value:
    """The fields after the first are set only under the freedom that reads them."""

    enclosure: Enclosure
    # contract: it has the bits of the product of these two, which a sum may take unrounded.
    factors: tuple[Enclosure, Enclosure] | None = None
    # rescale: it is the maximum of so many values, or some values less that maximum.
    maximum_of: int = 0
    shifted_by_maximum_of: int = 0
    # rescale: it is a softmax weight, which a sum may take to be any of these real numbers.
    weight: Enclosure | None = None

    @property
    def product(self) -> tuple[Enclosure, Enclosure] | None:
        """Its factors, unless a `bitcast` has left it in another format than theirs."""
        is_intact = self.factors and self.factors[0].format is self.enclosure.format
        return self.factors if is_intact else None

    def as_product(self) -> tuple[Enclosure, Enclosure]:
        x = self.enclosure
        return self.product or (x, Enclosure.of(np.ones(x.shape, x.format.dtype)))

    def as_weight(self) -> Enclosure:
        return self.weight or Span.of(self.enclosure).enclosure(f64)


def combine(move: Callable[..., Enclosure], *parts: Value) -> Value:
    """The result of an op that only copies elements, given what it does to enclosures."""
    factors = None
    if len(parts) == 1 and parts[0].factors:
        factors = move(parts[0].factors[0]), move(parts[0].factors[1])
    elif any(part.product for part in parts):
        left, right = zip(*(part.as_product() for part in parts), strict=True)
        factors = move(*left), move(*right)
    weight = None
    if any(part.weight for part in parts):
        weight = move(*(part.as_weight() for part in parts))
    return Value(
        move(*(part.enclosure for part in parts)),
        factors,
        max(part.maximum_of for part in parts),
        max(part.shifted_by_maximum_of for part in parts),
        weight,
    )


def moved(move: Callable[..., Array], *parts: Value) -> Value:
    """The result of an op that only copies elements, given what it does to arrays."""
    return combine(lambda *enclosures: rearrange(move, *enclosures), *parts)
