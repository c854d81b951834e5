"""The benchmark's tables. Each takes the names of the workloads to show, and their scale."""

from __future__ import annotations

import functools
import math
import statistics
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.simulators import probes
from benchmarks.simulators.cuda_kernels import COUNT_TRIES, WAIT_FOR_FLAG
from benchmarks.simulators.launches import Workload
from benchmarks.simulators.processes import BASELINE, baseline_tree, empty_folder, measure
from benchmarks.simulators.workloads import WORKLOADS, endless_wait, one_warp
from benchmarks.timing import table

_BASELINE_REFUSES = {"matmul_sm90"}
_TRITON = {"matmul", "matmul_sm90", "attention", "softmax"}
# The scales at which the baseline takes about 10 ms and 300 ms, or the least that there is.
_SMALLER = {"elementwise": (1 / 256, 1 / 3), "sgemm": (1 / 4096, 1 / 50), "softmax": (1 / 32,)}
_SHORT_RUNS = 5
_SHORT_SECONDS = 1
_NUMBA_SCALE = 2**-14
_SPIN_SECONDS = 60


class Times(NamedTuple):
    first: float
    best: float


@functools.cache
def _workload(name: str, scale: float) -> Workload:
    return WORKLOADS[name](scale)


@functools.cache
def _cache(name: str, scale: float) -> Path:
    """Empty until `_today` has run."""
    return empty_folder()


@functools.cache
def _today(name: str, scale: float) -> Times:
    work = _workload(name, scale)
    return Times(*measure(probes.first_and_best, work, True, cache=_cache(name, scale)))


@functools.cache
def _baseline(name: str, scale: float) -> Times:
    work = _workload(name, scale)
    return Times(*measure(probes.first_and_best, work, False, tree=baseline_tree()))


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.002 else 3}f} ms"


def _against(peer: str, times: dict[str, tuple[float, float]]) -> None:
    if not times:
        return
    ratios = {name: theirs / ours for name, (theirs, ours) in times.items()}
    rows = [[name, *map(_ms, times[name]), f"{ratio:.1f}×"] for name, ratio in ratios.items()]
    rows += [["geometric mean", "", "", f"{statistics.geometric_mean(ratios.values()):.1f}×"]]
    rows += [["worst", "", "", f"{min(ratios.values()):.1f}×"]]
    table(["best launch", peer, "emu", "speedup"], rows)


def speed(names: Sequence[str], scale: float) -> None:
    names = [x for x in names if x not in _BASELINE_REFUSES]
    _against(BASELINE, {x: (_baseline(x, scale).best, _today(x, scale).best) for x in names})


def triton(names: Sequence[str], scale: float) -> None:
    theirs = {
        x: measure(probes.triton_interpreter, _workload(x, scale)) for x in names if x in _TRITON
    }
    _against("TRITON_INTERPRET=1", {x: (theirs[x], _today(x, scale).best) for x in theirs})


def first(names: Sequence[str], scale: float) -> None:
    """The warm cache is what the launches at full size left. Short runs are the best of a few."""
    rows = []
    for name in (x for x in names if x not in _BASELINE_REFUSES):
        old, cold, cache = _baseline(name, scale), _today(name, scale), _cache(name, scale)
        warm = measure(probes.first_run, _workload(name, scale), cache=cache)
        times = {scale: [old.first, cold.first, warm]}
        is_short = old.first < _SHORT_SECONDS
        for smaller in [x for x in _SMALLER.get(name, ()) if x < scale] + [scale] * is_short:
            run = functools.partial(measure, probes.first_run, _workload(name, smaller))
            runs = [
                (run(tree=baseline_tree()), run(), run(cache=cache)) for _ in range(_SHORT_RUNS)
            ]
            times[smaller] = [min(column) for column in zip(*runs, strict=True)]
        for size, each in sorted(times.items()):
            speedups = [f"{each[0] / seconds:.2f}×" for seconds in each[1:]]
            rows.append(
                [name, f"{_workload(name, size).args[0].size:,}", *map(_ms, each), *speedups]
            )
    heads = [BASELINE, "empty cache", "warm cache", "speedup, empty", "speedup, warm"]
    table(["load and first launch", "outputs", *heads], rows)


def tiny(names: Sequence[str], scale: float) -> None:
    run = functools.partial(measure, probes.median_launch, one_warp())
    runs = [(run(tree=baseline_tree()), run()) for _ in range(_SHORT_RUNS)]
    row = ["one warp of saxpy", *(_ms(min(column)) for column in zip(*runs, strict=True))]
    table(["median launch", BASELINE, "emu"], [row])


def memory(names: Sequence[str], scale: float) -> None:
    rows = []
    for name in (x for x in names if x in ("elementwise", "reduction")):
        works = _workload(name, scale / 10), _workload(name, scale)
        buffers = [sum(x.nbytes for x in work.args if x.ndim) for work in works]
        peaks = [measure(probes.peak_memory, work) for work in works]
        for what, (small, large) in ("buffers", buffers), ("peak", peaks):
            sizes = [f"{x / 1e6:,.0f} MB" for x in (small, large)]
            rows.append([f"{name}, {what}", *sizes, f"{large / small:.1f}×"])
    if rows:
        table(["added memory", "a tenth of the size", "full size", "growth"], rows)


def spin(names: Sequence[str], scale: float) -> None:
    rows = []
    for what, source in ("do nothing else", WAIT_FOR_FLAG), ("store their tries", COUNT_TRIES):
        try:
            seconds = measure(probes.time_to_report, endless_wait(source), timeout=_SPIN_SECONDS)
            rows.append([what, f"after {_ms(seconds)}"])
        except subprocess.TimeoutExpired:
            rows.append([what, f"not reported within {_SPIN_SECONDS} s"])
    table(["256 threads spin on a flag, and", "reported"], rows)


def numba(names: Sequence[str], scale: float) -> None:
    """Numba gets 4 blocks. It runs one at a time, so its rate does not depend on their number."""
    if "reduction" in names:
        few, many = _workload("reduction", _NUMBA_SCALE), _workload("reduction", scale)
        theirs = math.prod(few.grid + few.block) / measure(probes.numba_reduction, few)
        ours = math.prod(many.grid + many.block) / _today("reduction", scale).best
        row = ["reduction", f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:,.0f}×"]
        table(["threads a second", "Numba's simulator", "emu", "speedup"], [row])


SECTIONS: dict[str, Callable[[Sequence[str], float], None]] = {
    each.__name__: each for each in (speed, triton, first, tiny, memory, spin, numba)
}
