"""The measurements. Each runs in a process of its own, which `processes.py` starts."""

from __future__ import annotations

import importlib
import os
import pickle
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import accy
from benchmarks.simulators.launches import Emulation, Workload

_LAUNCHES, _TINY_LAUNCHES = 5, 1000
_PEER_SECONDS, _WARM_UP_SECONDS, _MOST_SECONDS = 3, 2, 15
_NUMBA_BLOCK = 256

# Numba's simulator looks for this among a kernel's globals, to put its own module there.
cuda: Any = None


def _repeat(launch: Callable[[], float], least: float, most: float) -> list[float]:
    """The times of a few launches: more to fill `least` seconds, fewer if they pass `most`."""
    start, times = time.perf_counter(), [launch()]
    while time.perf_counter() - start < (most if len(times) < _LAUNCHES else least):
        times.append(launch())
    return times


def first_run(work: Workload) -> float:
    emulation = Emulation(work)
    return emulation.load_seconds + emulation.checked_launch()


def first_and_best(work: Workload, compiles: bool) -> tuple[float, float]:
    """The first run, and the best launch. An emulator that `compiles` is given time for that."""
    emulation = Emulation(work)
    most = _MOST_SECONDS if compiles else _PEER_SECONDS
    times = _repeat(emulation.checked_launch, _WARM_UP_SECONDS, most)
    return emulation.load_seconds + times[0], min(times)


def median_launch(work: Workload) -> float:
    emulation = Emulation(work)
    return statistics.median(emulation.checked_launch() for _ in range(_TINY_LAUNCHES))


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(work: Workload) -> int:
    """The most bytes that the buffers, the module and one launch add to the process."""
    accy.device("emu")
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is resident now
    before, emulation = _peak_bytes(), Emulation(work)
    emulation.launch()
    added = _peak_bytes() - before
    emulation.check()
    return added


def time_to_report(work: Workload) -> float:
    emulation, start = Emulation(work), time.perf_counter()
    try:
        emulation.launch()
    except accy.AccyError as error:
        if error.kind != "timeout":
            raise
        return time.perf_counter() - start
    raise AssertionError(f"{work.entry} ended, though it never should")


def _best_of_peer(work: Workload, launch: Callable[[Any], object]) -> float:
    def checked_launch() -> float:
        out, start = np.full_like(work.args[0], np.nan), time.perf_counter()
        launch(out)
        seconds = time.perf_counter() - start
        work.check(out)
        return seconds

    return min(_repeat(checked_launch, 0, _PEER_SECONDS))


def triton_interpreter(work: Workload) -> float:
    os.environ["TRITON_INTERPRET"] = "1"
    torch = importlib.import_module("torch")
    kernel = getattr(importlib.import_module("benchmarks.simulators.triton_kernels"), work.entry)
    given = work.args[1 : len(kernel.arg_names) - len(work.constants)]
    inputs = [torch.from_numpy(x) if x.ndim else x.item() for x in given]
    return _best_of_peer(
        work, lambda out: kernel[work.grid](torch.from_numpy(out), *inputs, **work.constants)
    )


def numba_reduction(work: Workload) -> float:
    global cuda
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    cuda = importlib.import_module("numba.cuda")

    @cuda.jit
    def block_sums(out: Any, x: Any, n: int) -> None:
        partial = cuda.shared.array(_NUMBA_BLOCK, np.float32)
        t, i, half = cuda.threadIdx.x, cuda.grid(1), cuda.blockDim.x
        partial[t] = x[i] if i < n else 0
        cuda.syncthreads()
        while half := half // 2:
            if t < half:
                partial[t] += partial[t + half]
            cuda.syncthreads()
        if t == 0:
            out[cuda.blockIdx.x] = partial[0]

    _, x, n = work.args
    return _best_of_peer(work, lambda out: block_sums[work.grid, work.block](out, x.ravel(), n))


if __name__ == "__main__":
    tree, name, args = pickle.load(sys.stdin.buffer)
    if not Path(accy.__file__).is_relative_to(tree):
        sys.exit(f"accy was imported from {accy.__file__}, and not from {tree}")
    Path(sys.argv[1]).write_bytes(pickle.dumps(globals()[name](*args)))
