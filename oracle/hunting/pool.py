"""Spreading hunts over worker processes, so that a lost one costs only its own result."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Sequence

from pebble import ProcessPool

from oracle import worker
from oracle.hunting.hunts import Hunt, hunt
from properties.faults import PlantedFault

# For the case that is under way when the budget ends, and for reducing it.
_GRACE_SECONDS = 300


def hunt_all(
    faults: Sequence[PlantedFault], *, seed: int, budget: float, jobs: int
) -> Iterator[Hunt]:
    """Each fault's hunt, in order."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPool(min(jobs, len(faults)), initializer=worker.start, context=context)
    patience = budget + _GRACE_SECONDS
    try:
        futures = [pool.schedule(hunt, [fault, seed, budget], timeout=patience) for fault in faults]
        for fault, future in zip(faults, futures, strict=True):
            try:
                result = future.result()
            except Exception as error:
                result = Hunt(fault, error=f"{type(error).__name__}: {error}")
            yield result
    finally:
        pool.stop()  # type: ignore[no-untyped-call]
        pool.join()
