"""Triton's autotuner and benchmarks, cut down to the launches that the sanitizer learns from."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import triton
import triton.testing

from fakegpu.session import journal
from fakegpu.session.launches import sampling
from fakegpu.triton_driver.launcher import KernelError

_BENCHMARKERS = "do_bench", "do_bench_cudagraph", "do_bench_proton", "do_bench_cudagraph_proton"
# In a `perf_report`, the most blocks that run of a launch whose results are thrown away.
_BLOCKS_IN_SWEEP = 4
_is_in_sweep = ContextVar("is_in_sweep", default=False)


def install() -> None:
    for name in _BENCHMARKERS:
        if hasattr(triton.testing, name):
            setattr(triton.testing, name, _time_once)
    autotuner, mark = triton.runtime.Autotuner, triton.testing.Mark
    autotuner.do_bench = staticmethod(_try_once)
    # A cached result would leave the other configurations unchecked.
    autotuner.check_disk_cache = lambda self, key, configs, try_all: try_all()
    mark._run = _at_first_size(mark._run)


def _shortened() -> AbstractContextManager[None]:
    return sampling(_BLOCKS_IN_SWEEP) if _is_in_sweep.get() else nullcontext()


def _try_once(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """Every configuration that runs takes the same time, so the first of those always wins."""
    try:
        with _shortened():
            call()
    except KernelError:
        return [math.inf] * len(quantiles)
    return [1.0] * len(quantiles)


def _time_once(
    fn: Callable[[], object],
    *unused: Any,
    grad_to_none: Sequence[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    **lengths: Any,
) -> float | list[float]:
    """The emulator's milliseconds for one call."""
    for tensor in grad_to_none or ():
        tensor.grad = None
    start = time.perf_counter()
    with _shortened():
        fn()
    elapsed = 1000 * (time.perf_counter() - start)
    journal.note("benchmarks ran once, and their times are the emulator's and say nothing of a GPU")
    if quantiles is not None:
        return [elapsed] * len(quantiles) if len(quantiles) > 1 else elapsed
    return [elapsed] if return_mode == "all" else elapsed


def _at_first_size(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_first(mark: Any, benchmark: Any, *args: Any, **kwargs: Any) -> Any:
        first, sizes = copy.copy(benchmark), list(benchmark.x_vals)
        first.x_vals = sizes[:1]
        if sizes[1:]:
            name = benchmark.plot_name or mark.fn.__name__
            journal.note(f"the benchmark {name} ran only the first of its {len(sizes)} sizes")
        token = _is_in_sweep.set(True)
        try:
            return run(mark, first, *args, **kwargs)
        finally:
            _is_in_sweep.reset(token)

    return run_first
