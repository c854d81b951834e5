"""An authored saxpy on `cpu`, one thread for each element, beside the generated `a*x + y`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import accy
from accy import kernel as k
from benchmarks.timing import race

_SIZES = (2**16, 2**20, 2**22 + 77, 2**24)
_BLOCK = 256


@k.define(
    k.buffer(accy.f32),
    k.scalar(accy.f32),
    k.buffer(accy.f32),
    k.buffer(accy.f32),
    k.scalar(accy.u32),
)
def saxpy(out: k.Buffer, a: k.Value, x: k.Buffer, y: k.Buffer, n: k.Value) -> None:
    i = k.global_id("x")
    with k.when(i < n):
        out[i] = a * x[i] + y[i]


def _formula(a: Any, x: Any, y: Any) -> Any:
    return a * x + y


def measure(size: int) -> dict[str, float]:
    """Both are checked beforehand, and use buffers that stay on the device."""
    device = accy.device("cpu")
    a = np.float32(1.7)
    x, y = np.random.default_rng(0).standard_normal((2, size), np.float32)
    vector = accy.spec(accy.f32, i=size)
    generated = accy.compile(accy.trace(_formula, accy.spec(accy.f32), vector, vector), device)
    module = device.load(saxpy)
    out, xs, ys = (device.alloc(accy.f32, size) for _ in range(3))
    device.upload(xs, x)
    device.upload(ys, y)

    dispatch = device.prepare(module, -(-size // _BLOCK), _BLOCK, [out, a, xs, ys, size])
    authored = partial(device.bind(dispatch), *map(device.unwrap, (out, xs, ys)))

    with generated.prepare(a, device.unwrap(xs), device.unwrap(ys)) as invocation:
        contenders: dict[str, Callable[[], object]] = {
            "authored": authored,
            "generated": invocation.launch,
        }
        seconds = race(contenders)
        answers = {"authored": device.download(out), "generated": invocation.result()}
    for name, answer in answers.items():
        if not np.array_equal(answer, _formula(a, x, y)):
            raise SystemExit(f"the {name} saxpy is wrong on {size:,} elements")
    return seconds


def main() -> None:
    table = Table("saxpy, f32", "authored ms", "generated ms", "authored / generated")
    for size in _SIZES:
        seconds = measure(size)
        times = (f"{1e3 * each:.3f}" for each in seconds.values())
        table.add_row(f"{size:,}", *times, f"{seconds['authored'] / seconds['generated']:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
