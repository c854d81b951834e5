"""How the time to trace, compile and first call a program grows with its length."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import accy
import oracle


def _layers(x: Any, count: int) -> Any:
    """Eleven ops to a layer, one a reduction. Each has its own constants, so no code repeats."""
    for layer in range(count):
        centred = x - x.max("col")
        x = accy.maximum(centred * (1 + layer / 4096), -2) + x * 0.5
    return x


def _selects(x: Any, count: int) -> Any:
    for step in range(count):
        x = accy.select(x < step, x + 1, x - 1)
    return x


def _seconds(build: Callable[[Any, int], Any], count: int) -> tuple[int, float]:
    x = np.random.default_rng(0).standard_normal((8, 100), np.float32)
    start = time.perf_counter()
    program = accy.trace(lambda x: build(x, count), accy.spec(accy.f32, row=8, col=100))
    result = accy.compile(program)(x)
    seconds = time.perf_counter() - start
    oracle.assert_conforms(result, program, x)
    return len(program.body.ops), seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["ACCY_CACHE_DIR"] = empty_cache
        _seconds(_selects, 1)  # loads LLVM and starts the pool
        (few, short), (many, long) = _seconds(_layers, 46), _seconds(_layers, 455)
        print(
            f"{few:,} ops: {short:.2f} s; {many:,} ops: {long:.2f} s, {long / short:.1f}× as long"
        )
        print(f"a chain of 200 selects: {_seconds(_selects, 200)[1]:.2f} s")


if __name__ == "__main__":
    main()
