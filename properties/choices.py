"""The small random choices from which a generator builds a program or a kernel."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from hypothesis import strategies as st

from accy.ir import Array, Type
from properties.values import Recipe

T = TypeVar("T")


def mostly(always: Sequence[T], optional: Sequence[T]) -> st.SearchStrategy[tuple[T, ...]]:
    """Leaves out a quarter of `optional`, so that the rest meet each other more often."""
    draws = st.tuples(*[st.integers(0, 3)] * len(optional))
    return draws.map(lambda kept: (*always, *itertools.compress(optional, kept)))


class Chooser:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def between(self, low: int, high: int) -> int:
        """Both ends are included."""
        return self.random.randint(low, high)

    def pick(self, options: Sequence[T]) -> T:
        return self.random.choice(options)

    def weighted(self, options: Sequence[T], weights: Sequence[float]) -> T:
        return self.random.choices(options, weights)[0]

    def recent(self, options: Sequence[T]) -> T:
        """Mostly one of the last few, so that chains grow long."""
        return self.pick(options[-2:] if self.chance(0.6) else options)

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return self.random.sample(items, len(items))

    def array(self, recipe: Recipe, type: Type) -> Array:
        rng = np.random.default_rng(self.random.getrandbits(64))
        return recipe(rng, type.format, type.size).reshape(type.shape)
