"""The workloads on `cuda`, timed by CUDA events, beside eager PyTorch and `torch.compile`.

python -m benchmarks.gpu [WORD...] runs the workloads whose names have any of the words. Under
`accy emulate -m benchmarks.gpu` they are cut down, and the times say nothing of any GPU.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import accy
from accy import kernel as k
from benchmarks.peers import on_numpy
from benchmarks.timing import table
from benchmarks.workloads import Workload, attentions, named, products, workloads

OURS, PEERS = ("strict", "fast"), ("PyTorch", "torch.compile")
_CALLS, _ROUNDS = 10, 7
_DELAY_TRIPS = 2**22  # some milliseconds


@k.define(k.buffer(accy.f32, 1), k.scalar(accy.i32), grid=1, block=1)
def _delay(cell: k.Buffer, trips: k.Value) -> None:
    cell[0] = k.for_loop(0, trips, 1, k.constant(accy.f32, 2), lambda _, x: accy.fma(x, x, -1))


class _Timer:
    """Python takes longer to launch most kernels than they run, so it queues behind a delay."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.calls, self.rounds = (_CALLS, _ROUNDS) if device.gpu.is_real else (1, 1)
        args = [device.alloc(accy.f32, 1), _DELAY_TRIPS if device.gpu.is_real else 1]
        self.delay = partial(device.launch, device.load(_delay), args=args)

    def __call__(self, call: Callable[[], object]) -> float:
        def once() -> float:
            self.delay()
            return self.device.time(lambda: [call() for _ in range(self.calls)]) / self.calls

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


def _row(workload: Workload, timer: _Timer, copy_rate: float) -> list[str]:
    seconds = _measure(workload, timer)
    times = [f"{1e6 * seconds[name]:,.1f}" if name in seconds else "" for name in OURS + PEERS]
    peers = [seconds[name] for name in PEERS if name in seconds]
    ratio = f"{min(peers) / seconds['strict']:.2f}" if peers else ""
    share = (
        "" if workload.flops else f"{workload.bytes_moved() / seconds['strict'] / copy_rate:.0%}"
    )
    return [str(workload), *times, ratio, share]


def main(*words: str) -> None:
    try:
        timer = _Timer(accy.device("cuda"))
    except accy.AccyError as error:
        sys.exit(str(error))
    gpu, chosen = timer.device.gpu, named(_workloads(), words)
    copy_rate = _copy_rate(timer, 2**22 if gpu.is_real else 8192)
    print(f"{gpu}\na copy reads and writes {copy_rate / 1e9:,.0f} GB/s\n")
    if not gpu.is_real:
        print("No real GPU: these times are the emulator's.\n")
        chosen = list(map(_cut_down, chosen))
    heads = "µs", *OURS, *PEERS, "× strict", "of copy"
    table(heads, (_row(workload, timer, copy_rate) for workload in chosen))


if __name__ == "__main__":
    main(*sys.argv[1:])
