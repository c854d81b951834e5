"""Telling the error of truncating tensor cores in an f32 matmul from a bug of the same size.

Truncation takes a share of every partial sum. So in any order it shrinks the result, and in the
order of k it takes more from the early products than from the late ones.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from accy.ir import Array, Op, Region, f32
from oracle.accuracy.evaluation import Evaluator
from oracle.accuracy.matmul import TRUNCATION
from oracle.accuracy.noise import Simulation, finite_or_zero, rms, unit_roundoff
from oracle.accuracy.policy import Policy
from oracle.accuracy.values import Value
from oracle.accuracy.verdicts import Status


def is_f32_matmul(op: Op) -> bool:
    return op.name == "dot" and op.operands[0].format is op.result.format is f32


class _Truncating(Evaluator):
    """True values, but for one of the two parts of what each f32 matmul loses."""

    def __init__(self, body: Region, by_order: bool) -> None:
        super().__init__(body, Simulation(Policy(), 0, runs=0))
        self._by_order = by_order

    def rule(self, op: Op, *operands: Value) -> Value | list[Value]:
        result = super().rule(op, *operands)
        if not (is_f32_matmul(op) and isinstance(result, Value)):
            return result
        a, b = (finite_or_zero(x.widened(f32).true) for x in operands)
        k = a.shape[-1]
        shares = 0.5 - (np.arange(k) + 0.5) / k if self._by_order else 0.5
        lost = TRUNCATION * k * unit_roundoff(f32) * ((a * shares) @ b)
        return replace(result, true=result.true - lost)


def effects(body: Region, inputs: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Each output with the shrinkage alone, and with the part that depends on the order alone."""
    shrunk, ordered = (_Truncating(body, each).evaluate(inputs) for each in (False, True))
    return [(a.true, b.true) for a, b in zip(shrunk, ordered, strict=True)]


def _correlation(a: Array, b: Array) -> float:
    return float(np.mean(a * b) / (rms(a) * rms(b) + 1e-300))


def status(z: Array, shrinkage: Array, pattern: Array) -> Status:
    """Whether truncation caused the errors `z`. Its two effects are given as z-scores too."""
    chance = 4 / math.sqrt(z.size)
    weight = max(float(np.mean(shrinkage * shrinkage)), 1e-300)
    share = float(np.mean(z * shrinkage)) / weight
    # No change of scale can imitate what is left of the pattern.
    rest = z - share * shrinkage
    pattern = pattern - float(np.mean(pattern * shrinkage)) / weight * shrinkage
    shrinks, follows = _correlation(z, shrinkage), _correlation(rest, pattern)
    if z.size < 256:
        return "passed" if follows > chance else "inconclusive"
    if abs(shrinks) > 0.5 and not 0 < share < 3:
        return "failed"
    is_scale = shrinks > 0.5 and rms(rest) < share * rms(pattern) / 4
    if follows > max(0.2, chance) and not is_scale:
        return "passed"
    # In another order, as with split-K, it still shrinks, and leaves some pattern as large.
    is_possible = (shrinks > 0.2 and not is_scale) or max(rms(pattern), rms(shrinkage)) <= 0.03
    return "inconclusive" if is_possible else "failed"
