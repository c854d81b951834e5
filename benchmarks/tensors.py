"""Tensor programs on `cpu`, beside NumPy, `jax.jit`, eager PyTorch and `torch.compile`.

python -m benchmarks.tensors [WORD...] runs the workloads whose names have any of the words.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import accy
from benchmarks import peaks
from benchmarks.peers import on_numpy
from benchmarks.timing import best_of_few, rounds, table, use_cores
from benchmarks.workloads import Workload, named, workloads

OURS = ("strict", "fast")
PEERS = ("NumPy", "JAX", "PyTorch", "torch.compile")

_calls: list[Callable[[], Any]] = []  # in a contender's process, the one that is being timed


def _ours(workload: Workload, math: str) -> Callable[[], Any]:
    arrays, compiled = workload.arrays(), cache(lambda: accy.compile(workload.program(), math=math))
    return lambda: compiled()(*arrays)


def _start(name: str, workload: Workload) -> float | None:
    """In a contender's process: check its answer, and give the seconds of its first call."""
    to_numpy = None
    if name in OURS:
        call = _ours(workload, name)
    elif name in ("NumPy", "JAX"):
        call = import_module(f"benchmarks.peers.on_{name.lower()}").prepare(workload)
    else:
        from benchmarks.peers.on_torch import prepare, to_numpy

        call = prepare(workload, compiled=name == "torch.compile")
    if call is None:
        return None
    start = time.perf_counter()
    answer = call()
    seconds = time.perf_counter() - start
    on_numpy.check(workload, name, to_numpy(answer) if to_numpy else answer)
    _calls[:] = [call]
    return seconds


def _time() -> float:
    return best_of_few(_calls[0])


@dataclass(frozen=True)
class Result:
    workload: Workload
    first: Mapping[str, float]
    seconds: Mapping[str, float]

    def ratio(self, name: str) -> float:
        """How many times as fast as the fastest peer."""
        return (
            min(self.seconds[peer] for peer in PEERS if peer in self.seconds) / self.seconds[name]
        )


def _measure(workload: Workload, processes: Mapping[str, Executor]) -> Result:
    started = {
        name: each.submit(_start, name, workload).result() for name, each in processes.items()
    }
    first = {name: seconds for name, seconds in started.items() if seconds is not None}
    timers = {
        name: partial(lambda each: each.submit(_time).result(), processes[name]) for name in first
    }
    return Result(workload, first, rounds(timers))


def _rows(results: list[Result], peak: peaks.Peaks) -> Iterator[list[str]]:
    for result in results:
        workload, seconds = result.workload, result.seconds
        times = [f"{1e3 * seconds[name]:.2f}" if name in seconds else "" for name in OURS + PEERS]
        ratios = [f"{result.ratio(name):.2f}" for name in OURS]
        yield [str(workload), *times, *ratios, peak.share(workload, seconds["strict"])]
    means = [
        statistics.geometric_mean(each.ratio(name) for each in results) for name in OURS + PEERS[:3]
    ]
    yield ["against the fastest peer", *(f"{mean:.2f}×" for mean in means), *[""] * 4]


def main(*words: str) -> None:
    use_cores(2)
    context, everything = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        os.environ["ACCY_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        peak = peaks.measure()
        print(peak)
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in OURS + PEERS
        }
        for is_odd in (False, True):
            chosen = named(workloads(is_odd), words)
            results = [_measure(workload, processes) for workload in chosen]
            if results:
                table(["ms", *OURS, *PEERS, "× strict", "× fast", "of peak"], _rows(results, peak))
            everything += results
    for name in ("strict", "JAX"):
        median = statistics.median(result.first[name] for result in everything)
        print(f"{name}: trace, compile and first call take {1e3 * median:.0f} ms, by median")


if __name__ == "__main__":
    main(*sys.argv[1:])
