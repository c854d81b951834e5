"""Tensor programs on `cpu`, beside NumPy and `jax.jit`."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.table import Table

import accy
from benchmarks.timing import race

# Every contender's answer must be this close to the f64 answer, as a share of its largest value.
_AGREEMENT = 1e-5


@dataclass(frozen=True)
class Workload:
    name: str
    arguments: list[dict[str, int]]
    named: Callable[..., Any]
    positional: Callable[..., Any]  # takes NumPy or jax.numpy first


def _softmax(x: Any) -> Any:
    e = accy.exp(x - x.max("col"))
    return e / e.sum("col")


def _positional_softmax(xp: Any, x: Any) -> Any:
    e = xp.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


WORKLOADS = [
    Workload(
        "tanh(a*b+c), 4M",
        [{"i": 2**22}] * 3,
        lambda a, b, c: accy.tanh(a * b + c),
        lambda xp, a, b, c: xp.tanh(a * b + c),
    ),
    Workload("softmax, 4096×1024", [{"row": 4096, "col": 1024}], _softmax, _positional_softmax),
    Workload(
        "product, 1024³",
        [{"m": 1024, "k": 1024}, {"k": 1024, "n": 1024}],
        lambda a, b: a.contract(b, "k"),
        lambda xp, a, b: a @ b,
    ),
]


def measure(workload: Workload) -> dict[str, float]:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(tuple(axes.values()), np.float32) for axes in workload.arguments]
    specs = [accy.spec(accy.f32, axes) for axes in workload.arguments]
    ours = accy.compile(accy.trace(workload.named, *specs))
    jitted = jax.jit(lambda *args: workload.positional(jnp, *args))
    resident = jax.device_put(arrays)
    contenders = {
        "accy": lambda: ours(*arrays),
        "NumPy": lambda: workload.positional(np, *arrays),
        "JAX": lambda: jitted(*resident).block_until_ready(),
    }
    truth = workload.positional(np, *(array.astype(np.float64) for array in arrays))
    for name, call in contenders.items():
        error = np.abs(np.asarray(call()) - truth).max() / np.abs(truth).max()
        if not error <= _AGREEMENT:
            raise SystemExit(f"{name} is wrong by {error:.1e} on {workload.name}")
    return race(contenders)


def main() -> None:
    table = Table("f32, strict", "accy ms", "NumPy ms", "JAX ms", "× NumPy", "× JAX")
    ratios = []
    for workload in WORKLOADS:
        seconds = measure(workload)
        ratios.append([seconds[peer] / seconds["accy"] for peer in ("NumPy", "JAX")])
        cells = [*(1e3 * each for each in seconds.values()), *ratios[-1]]
        table.add_row(workload.name, *(f"{cell:.2f}" for cell in cells))
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    table.add_row("geometric mean", "", "", "", *(f"{mean:.2f}" for mean in means))
    Console().print(table)


if __name__ == "__main__":
    main()
