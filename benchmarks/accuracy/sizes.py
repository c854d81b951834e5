"""The time and memory that the accuracy standard takes on real shapes.

python -m benchmarks.accuracy.sizes [NAME ...]

Each case runs in its own process. Time is CPU time, for `oracle.assert_accurate` on the right
result. Memory is the process's peak over the size of the inputs and outputs. Then one element of
the result is spoilt, which must fail.
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import accy
import oracle
from accy.ir import Array, Format, Program, bf16, f32

Case = tuple[Program, list[Array], list[Array]]


def _normal(format: Format, rows: int, columns: int, seed: int) -> Array:
    x, random = np.empty((rows, columns), format.dtype), np.random.default_rng(seed)
    for part in np.array_split(x.reshape(-1), 256):
        part[:] = random.standard_normal(part.size, np.float32)
    return x


def _matmul(format: Format) -> Case:
    a, b = _normal(format, 4096, 14336, 0), _normal(format, 14336, 4096, 1)
    specs = accy.spec(format, m=4096, k=14336), accy.spec(format, k=14336, n=4096)
    result = np.empty((4096, 4096), format.dtype)
    for rows in (slice(at, at + 1024) for at in range(0, 4096, 1024)):
        for columns in (slice(at, at + 1024) for at in range(0, 4096, 1024)):
            result[rows, columns] = np.asarray(a[rows], "f") @ np.asarray(b[:, columns], "f")
    return accy.trace(lambda a, b: a.contract(b, "k"), *specs), [a, b], [result]


def _softmax(rows: int) -> Case:
    def softmax(x: accy.Tensor) -> accy.Tensor:
        weights = accy.exp(x - x.max("n"))
        return weights / weights.sum("n")

    x = _normal(f32, rows, 2**28 // rows, 0)
    result = x - x.max(1, keepdims=True)
    np.exp(result, out=result)
    result /= result.sum(1, keepdims=True)
    return accy.trace(softmax, accy.spec(f32, m=rows, n=x.shape[1])), [x], [result]


_CASES: dict[str, Callable[[], Case]] = {
    "matmul-f32": partial(_matmul, f32),
    "matmul-bf16": partial(_matmul, bf16),
    "softmax-rows": partial(_softmax, 2**14),
    "softmax-one-row": partial(_softmax, 1),
}


def _measure(name: str) -> str:
    program, inputs, outputs = _CASES[name]()
    start = time.process_time()
    report = oracle.assert_accurate(outputs[0], program, *inputs)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    memory = (
        f"{peak / 2**30:.2f} GiB, {peak / sum(x.nbytes for x in (*inputs, *outputs)):.2f} times"
    )
    flat = outputs[0].reshape(-1)
    flat[flat.size * 5 // 7 + 3] *= -1
    spoilt = oracle.check(
        program, subject=lambda *_: outputs[0], inputs=inputs, standard="accuracy"
    )
    verdicts = f"passed; with one wrong element, {spoilt.summary}"
    return "\n  ".join([f"{name}: {seconds:.1f} s, {memory} the data; {verdicts}", *report.notes])


if __name__ == "__main__":
    for case in sys.argv[1:] or _CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(_measure, case).result(), flush=True)
