"""The workloads and models on `cuda`, timed by CUDA events, beside eager PyTorch and Inductor.

python -m benchmarks.gpu [WORD...] runs those whose names have any of the words. Under
`accy emulate -m benchmarks.gpu` they are cut down, and the times say nothing of any GPU.
"""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import accy
from accy.runtime.profiling import Timer, timer_for
from benchmarks.models.cases import Case, cases, cut_down
from benchmarks.peers import on_numpy
from benchmarks.timing import table
from benchmarks.workloads import Workload, attentions, named, products, workloads

OURS, PEERS = ("strict", "fast"), ("PyTorch", "torch.compile")
_CALLS, _ROUNDS = 10, 7
_DELAY_TRIPS = 2**22  # some milliseconds


class _Timer:
    def __init__(self, device: Any, timer: Timer) -> None:
        self.device, self._timer = device, timer
        self.calls, self.rounds = (_CALLS, _ROUNDS) if device.gpu.is_real else (1, 1)

    def __call__(self, call: Callable[[], object]) -> float:
        def once() -> float:
            return self._timer(lambda: [call() for _ in range(self.calls)]) / self.calls

        return statistics.median(once() for _ in range(self.rounds))


def _peers_have_gpu(device: Any) -> bool:
    if not (device.gpu.is_real and find_spec("torch")):
        return False
    import torch

    return torch.cuda.is_available()


def _measure(workload: Workload, timer: _Timer) -> dict[str, float]:
    seconds = {}
    for math in OURS:
        executable = accy.compile(workload.program(), timer.device, math=math)
        with executable.prepare(*workload.arrays()) as invocation:
            invocation.launch()
            on_numpy.check(workload, math, invocation.result())
            seconds[math] = timer(partial(invocation.launch, wait=False))
    for name in PEERS if _peers_have_gpu(timer.device) else ():
        from benchmarks.peers.on_torch import prepare, to_numpy

        if call := prepare(workload, compiled=name == "torch.compile", device="cuda"):
            on_numpy.check(workload, name, to_numpy(call()))
            seconds[name] = timer(call)
    return seconds


def _measure_model(case: Case, timer: _Timer) -> dict[str, float]:
    """A model's launches outlast the delay, so the time that Python takes over them counts."""
    import torch

    from benchmarks.models import on_torch

    seconds, check, (program, args) = {}, on_torch.checker(case), on_torch.program(case)
    for math in OURS:
        with accy.compile(program, timer.device, math=math).prepare(*args) as invocation:
            invocation.launch()
            check(math, invocation.result())
            seconds[math] = timer(partial(invocation.launch, wait=False))
    for name in PEERS if _peers_have_gpu(timer.device) else ():
        torch.backends.cudnn.allow_tf32 = False  # as under strict
        call = on_torch.prepare(case, "inductor" if name == "torch.compile" else None, "cuda")
        check(name, on_torch.to_numpy(call()))
        seconds[name] = timer(call)
    return seconds


def _copy_rate(timer: _Timer, count: int) -> float:
    """Bytes a second, read and written, for as many elements as the workloads have."""
    with ExitStack() as stack:
        source, to = (timer.device.alloc(accy.f32, count) for _ in range(2))
        for buffer in source, to:
            stack.callback(timer.device.free, buffer)
            timer.device.clear(buffer)
        return 2 * source.nbytes / timer(partial(timer.device.copy, to, source))


def _workloads() -> Iterator[Workload]:
    for is_odd in (False, True):
        yield from workloads(is_odd)
        yield from (attentions(format, is_odd) for format in (accy.f16, accy.bf16))
    yield products(4096, 4096, 4096, accy.bf16)


def _cut_down(workload: Workload) -> Workload:
    def cut(extent: int) -> int:
        return min(extent, (8192 if extent > 8192 else 64) + extent % 2)

    arguments = tuple({axis: cut(n) for axis, n in axes.items()} for axes in workload.arguments)
    return replace(workload, arguments=arguments, size=f"{workload.size}, cut down")


def _figures(seconds: dict[str, float]) -> list[str]:
    times = [f"{1e6 * seconds[name]:,.1f}" if name in seconds else "" for name in OURS + PEERS]
    peers = [seconds[name] for name in PEERS if name in seconds]
    return [*times, f"{min(peers) / seconds['strict']:.2f}" if peers else ""]


def _row(workload: Workload, timer: _Timer, copy_rate: float) -> list[str]:
    seconds = _measure(workload, timer)
    share = (
        "" if workload.flops else f"{workload.bytes_moved() / seconds['strict'] / copy_rate:.0%}"
    )
    return [str(workload), *_figures(seconds), share]


def _run(timer: _Timer, words: Sequence[str]) -> None:
    gpu, chosen, models = timer.device.gpu, named(_workloads(), words), named(cases(), words)
    copy_rate = _copy_rate(timer, 2**22 if gpu.is_real else 8192)
    print(f"{gpu}\na copy reads and writes {copy_rate / 1e9:,.0f} GB/s\n")
    if not gpu.is_real:
        print("No real GPU: these times are the emulator's.\n")
        chosen, models = list(map(_cut_down, chosen)), list(map(cut_down, models))
    heads = "µs", *OURS, *PEERS, "× strict"
    if chosen:
        table([*heads, "of copy"], (_row(workload, timer, copy_rate) for workload in chosen))
    if models and not find_spec("torch"):
        print("The models are left out, because they need PyTorch.")
    elif models:
        table(heads, ([str(case), *_figures(_measure_model(case, timer))] for case in models))


def main(*words: str) -> None:
    try:
        device = accy.device("cuda")
    except accy.AccyError as error:
        sys.exit(str(error))
    with timer_for(device, _DELAY_TRIPS) as timer:
        _run(_Timer(device, timer), words)


if __name__ == "__main__":
    main(*sys.argv[1:])
