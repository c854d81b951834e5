"""Timing several contenders fairly on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

_ROUNDS, _CALLS = 7, 5
_SETTLE_SECONDS = 0.15


def race(contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's seconds for a call: the median over rounds of the best of a few calls."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            time.sleep(_SETTLE_SECONDS)  # lets the last contender's workers stop spinning
            times[name].append(min(_seconds(call) for _ in range(_CALLS)))
    return {name: statistics.median(each) for name, each in times.items()}


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
