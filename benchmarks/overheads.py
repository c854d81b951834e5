"""What `cpu` costs beside its kernels: a tiny call, a job ten times the size, and idling."""

import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import accy
from benchmarks.timing import race, table
from benchmarks.workloads import Workload, workloads

_GROWN = ("i", "row", "id", "m", "head", "batch")
_SIZES = 1, 4, 10, 40  # times the usual size; at 1, the last-level cache holds much of the data
_CALLS, _IDLE_SECONDS = 1000, 1


def _resized(workload: Workload, times: int) -> Workload:
    arguments = tuple(
        {axis: n * times if axis in _GROWN else n for axis, n in axes.items()}
        for axes in workload.arguments
    )
    return replace(workload, arguments=arguments)


def _tiny_call(workload: Workload) -> float:
    arguments = tuple(dict.fromkeys(axes, 4) for axes in workload.arguments)
    tiny = replace(workload, arguments=arguments)
    call = partial(accy.compile(tiny.program()), *tiny.arrays())
    return min(timeit.repeat(call, number=_CALLS, repeat=7)) / _CALLS


def _cost(workload: Workload) -> tuple[float, int]:
    """The seconds of a call, and the bytes of all its buffers."""
    executable = accy.compile(workload.program())
    nbytes = sum(slot.count * slot.format.nbytes for slot in executable.plan.buffers)
    return _seconds(partial(executable, *workload.arrays())), nbytes


def _seconds(call: Callable[[], object]) -> float:
    call()  # a virtual machine can take seconds to supply pages for the first time
    return race({"call": call})["call"]


def _growth(figures: Sequence[float]) -> list[str]:
    return [f"{figures[2] / figures[0]:.1f}×", f"{figures[3] / figures[1]:.1f}×"]


def _rows() -> Iterator[list[str]]:
    for workload in workloads(is_odd=False):
        if workload.format is accy.f32:
            tiny = f"{1e6 * _tiny_call(workload):.1f}"
            seconds, memory = zip(*(_cost(_resized(workload, n)) for n in _SIZES), strict=True)
            yield [workload.kind.replace("_", " "), tiny, *_growth(seconds), _growth(memory)[1]]
    scans = [_seconds(np.ones(n * 2**22, np.float32).max) for n in _SIZES]
    yield ["NumPy's max, to compare", "", *_growth(scans), ""]


def main() -> None:
    table(["", "tiny call, µs", "time, 1 to 10", "time, 4 to 40", "memory, 4 to 40"], _rows())
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(_IDLE_SECONDS)
    print(f"idle for {_IDLE_SECONDS} s: {1e3 * (time.process_time() - start):.2f} ms of CPU")


if __name__ == "__main__":
    main()
