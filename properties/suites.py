"""The table of suites. A unit of work is (suite, seed, batch), and is the same in any process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from properties import kernels, ops, programs, thresholds
from properties.cases import Case, Cell
from properties.programs import chains


@dataclass(frozen=True)
class Suite:
    """`cases(seed, batch)` yields one batch. A default run takes batches 0 to `batches - 1`.

    Later batches are valid too, and make new cases. A default run fills all of `cells`.
    Under a budget it takes `timed_batches`, if given, while the others take their default ones.
    """

    name: str
    batches: int
    cases: Callable[[int, int], Iterator[Case]]
    cells: tuple[Cell, ...] = ()
    timed_batches: int | None = None


SUITES = {
    suite.name: suite
    for suite in (
        Suite("ops", ops.BATCHES, ops.cases, ops.CELLS),
        Suite("kernels", kernels.BATCHES, kernels.cases),
        Suite("programs", programs.BATCHES, programs.cases),
        Suite("thresholds", thresholds.BATCHES, thresholds.cases),
        Suite("chains", chains.BATCHES, chains.cases, timed_batches=chains.TIMED_BATCHES),
    )
}
