"""What this machine can do at best: its rates of copying and of f32 multiply-adds."""

from dataclasses import dataclass

import numpy as np

import accy
from accy import kernel as k
from benchmarks.timing import race
from benchmarks.workloads import Workload

_COPIED = 2**22  # elements: as many as the workloads have, since caches hold a part of them
_RACES = 4
_BLOCKS, _TRIPS, _CHAINS = 64, 2**16, 12


@dataclass(frozen=True)
class Peaks:
    bytes_a_second: float
    flops_a_second: float

    def __str__(self) -> str:
        copying, arithmetic = self.bytes_a_second / 1e9, self.flops_a_second / 1e9
        return f"peaks: {copying:.0f} GB/s read and written by a copy; {arithmetic:.0f} GFLOP/s\n"

    def share(self, workload: Workload, seconds: float) -> str:
        if workload.flops:
            return f"{workload.flops / seconds / self.flops_a_second:.0%} FMA"
        return f"{workload.bytes_moved() / seconds / self.bytes_a_second:.0%} copy"


def measure() -> Peaks:
    device = accy.device("cpu")
    lanes = device.target.vector_bytes // 4

    @k.define(k.buffer(accy.f32), grid=_BLOCKS, block=1)
    def multiply_add(out):
        x = out.load(0, lanes=lanes)
        chains = [x + chain for chain in range(_CHAINS)]
        sums = k.for_loop(0, _TRIPS, 1, chains, lambda _, sums: [accy.fma(x, x, s) for s in sums])
        out.store((k.block_id("x") + 1) * lanes, sum(sums[1:], sums[0]))

    module = device.load(multiply_add)
    out = device.wrap(np.ones((_BLOCKS + 1) * lanes, np.float32))
    negate = accy.compile(accy.trace(accy.neg, accy.spec(accy.f32, i=_COPIED)))
    with negate.prepare(np.ones(_COPIED, np.float32)) as copy:
        calls = {"copy": copy.launch, "fma": lambda: device.launch(module, args=[out])}
        races = [race(calls) for _ in range(_RACES)]
    seconds = {name: min(each[name] for each in races) for name in calls}
    flops = 2 * _BLOCKS * _TRIPS * _CHAINS * lanes
    return Peaks(2 * 4 * _COPIED / seconds["copy"], flops / seconds["fma"])
