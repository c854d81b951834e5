"""Comparing an observed output with its enclosure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from accy.ir import Array
from accy.runtime.executable import POISON
from accy.tensor.arrays import admit
from oracle.truth import Enclosure, Judgement, judge
from reports.model import Verdict


@dataclass(frozen=True, eq=False)
class Comparison:
    """`before` is what the output's buffer held to begin with."""

    expected: Enclosure
    observed: Array
    before: Array | None = None

    @cached_property
    def judgement(self) -> Judgement:
        return judge(self.expected, self.observed)

    @cached_property
    def verdict(self) -> Verdict:
        if self.judgement.failed.any():
            return Verdict.FAILED
        return Verdict.INCONCLUSIVE if self.judgement.inconclusive.any() else Verdict.PASSED

    @property
    def failed(self) -> bool:
        return self.verdict is Verdict.FAILED


def compare(expected: Sequence[Enclosure], outputs: Sequence[Array]) -> list[Comparison]:
    """Compare outputs whose buffers were filled with poison before the run."""
    return [
        Comparison(each, x, np.full(x.itemsize, POISON, np.uint8).view(x.dtype).reshape(()))
        for each, x in zip(expected, outputs, strict=True)
    ]


def native(value: Any) -> Array:
    """A copy of a result from outside, in this machine's byte order."""
    array = np.asarray(admit(value))
    return array.astype(array.dtype.newbyteorder("="), order="C")


def any_failed(comparisons: Sequence[Comparison]) -> bool:
    return any(each.failed for each in comparisons)
