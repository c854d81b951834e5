"""Drawing from a strategy, so that every process draws the same values."""

from __future__ import annotations

import random
from typing import TypeVar

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

T = TypeVar("T")

_BYTES_PER_EXAMPLE = 4096

seeds = st.integers(0, 2**64 - 1)
generators = seeds.map(np.random.default_rng)


def generate(strategy: st.SearchStrategy[T], count: int, *key: str | int) -> list[T]:
    """`count` examples that depend on `key` alone.

    Hypothesis is driven from seeded bytes. Its own random source would start every run with the
    same simplest example, and mixes in constants from whichever modules the process has imported.
    """
    examples: list[T] = []

    @settings(database=None, deadline=None)
    @given(strategy)
    def collect(example: T) -> None:
        examples.append(example)

    source = random.Random(repr(key))
    while len(examples) < count:
        collect.hypothesis.fuzz_one_input(source.randbytes(_BYTES_PER_EXAMPLE))  # type: ignore[attr-defined]
    return examples
