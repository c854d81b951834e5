"""Timing several contenders fairly on a machine whose speed drifts, and printing the figures."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

_ROUNDS, _CALLS = 5, 5
_SETTLE_SECONDS = 0.15
_ROUND_SECONDS, _ENOUGH_SECONDS = 0.03, 1
_THREADS = ("ACCY_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def use_cores(count: int) -> None:
    """Give this many threads to every library, in the processes that start after this."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(_THREADS, str(count)))
    if hasattr(os, "sched_setaffinity"):  # XLA has no setting for its threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def race(contenders: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's seconds for a call: the median over rounds of the best of a few calls."""
    return rounds({name: partial(best_of_few, call) for name, call in contenders.items()})


def rounds(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of what each timer gives, as they take turns."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timer in timers.items():
            if sum(times[name]) < _ENOUGH_SECONDS:
                time.sleep(_SETTLE_SECONDS)  # lets the last contender's workers stop spinning
                times[name].append(timer())
    return {name: statistics.median(each) for name, each in times.items()}


def best_of_few(call: Callable[[], object]) -> float:
    """The best of five calls, or of as many as fit in 30 ms; of fewer, if they take seconds."""
    times: list[float] = []
    while sum(times) < (_ENOUGH_SECONDS if len(times) < _CALLS else _ROUND_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table."""
    lines = [heads, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print(f"| {' | '.join(map(str.ljust, line, widths))} |", flush=True)
    print()
