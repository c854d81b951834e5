"""Misses and false alarms of accy, `numpy.allclose` and `torch.testing.assert_close`.

python -m benchmarks.tolerances [TRIALS]

The peers compare with the result in f64, rounded once to the output's format.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

import accy
import oracle
from accy.ir import Array, Program
from reports import Report

_TERMS, _COLUMNS, _SIDE, _DEPTH, _SPLITS = 2**20, 2**18, 64, 4096, 8
_LOOSE = 1e-3


@dataclass(frozen=True)
class Case:
    """`subject` claims to compute `program`. `formula` does so in any precision."""

    name: str
    is_right: bool
    program: Program
    draw: Callable[[Generator, tuple[int, ...]], Array]
    formula: Callable[..., Array]
    subject: Callable[..., Array]


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max())
    return np.asarray(weights / weights.sum())


def _traced_softmax(x: accy.Tensor) -> accy.Tensor:
    weights = accy.exp(x - x.max())
    return weights / weights.sum()


def _narrowed(x: Array) -> Array:
    return x.astype(accy.bf16.dtype)


def _truncated(x: Array) -> Array:
    return (x.view(np.uint32) >> 16).astype(np.uint16).view(accy.bf16.dtype)


def _split_product(a: Array, b: Array) -> Array:
    parts = map(np.matmul, np.split(a, _SPLITS, axis=1), np.split(b, _SPLITS))
    return np.asarray(sum(parts))


def cases() -> Iterator[Case]:
    uniform, normal = Generator.random, Generator.standard_normal
    total = accy.trace(lambda x: x.sum(), accy.spec("f32", n=_TERMS))
    yield Case(
        "A term dropped from a 2^20 sum", False, total, uniform, np.sum, lambda x: x[1:].sum()
    )
    yield Case("The whole sum", True, total, uniform, np.sum, np.sum)
    narrow = accy.trace(lambda x: x.astype("bf16"), accy.spec("f32", n=_DEPTH))
    yield Case("Truncation to bf16", False, narrow, normal, np.asarray, _truncated)
    yield Case("Rounding to bf16", True, narrow, normal, np.asarray, _narrowed)
    softmax = accy.trace(_traced_softmax, accy.spec("f32", n=_COLUMNS))
    yield Case("An all-zero softmax of 2^18", False, softmax, uniform, _softmax, np.zeros_like)
    yield Case("That softmax in f32", True, softmax, uniform, _softmax, _softmax)
    sides = accy.spec("f32", m=_SIDE, k=_DEPTH), accy.spec("f32", k=_DEPTH, n=_SIDE)
    product = accy.trace(lambda a, b: a.contract(b, "k"), *sides)
    yield Case("A split-K product", True, product, normal, np.matmul, _split_product)


def _allclose(actual: Array, expected: Array, *tolerances: float) -> bool:
    return np.allclose(actual.astype(np.float32), expected.astype(np.float32), *tolerances)


def _assert_close(actual: Array, expected: Array) -> bool:
    import torch

    format = torch.bfloat16 if actual.dtype == accy.bf16.dtype else torch.float32
    tensors = (torch.tensor(x.astype(np.float32)).to(format) for x in (actual, expected))
    try:
        torch.testing.assert_close(*tensors)
    except AssertionError:
        return False
    return True


def _accepts(report: Report) -> bool | None:
    return False if report.findings else (report.ok or None)


def trial(case: Case, seed: int) -> dict[str, bool | None]:
    """Whether each judge accepts the subject; None if it cannot tell."""
    rng, program = np.random.default_rng(seed), case.program
    inputs = [case.draw(rng, port.shape).astype(np.float32) for port in program.inputs]
    true = np.asarray(case.formula(*(x.astype(np.float64) for x in inputs)))
    pair = np.asarray(case.subject(*inputs)), true.astype(program.outputs[0].format.dtype)
    check = partial(oracle.check, program, subject=case.subject)
    return {
        "`allclose`": _allclose(*pair),
        f"`allclose`, both {_LOOSE:g}": _allclose(*pair, _LOOSE, _LOOSE),
        "`assert_close`": _assert_close(*pair),
        "accy, same inputs": _accepts(check(inputs=inputs)),
        "accy, its own inputs": _accepts(check(seed=seed)),
    }


def _errors(case: Case, answers: Counter[bool | None]) -> str:
    wrong = f"{answers[not case.is_right]} {'false alarms' if case.is_right else 'missed'}"
    undecided = f"{answers[None]} inconclusive"
    counts = [wrong] * bool(answers[not case.is_right]) + [undecided] * bool(answers[None])
    return ", ".join(counts) or "0"


def main(trials: int = 10) -> None:
    for position, case in enumerate(cases()):
        results = [trial(case, seed) for seed in range(trials)]
        if not position:
            print(f"| Of {trials} trials | Is | {' | '.join(results[0])} |")
            print("|---" * (2 + len(results[0])) + "|")
        cells = (_errors(case, Counter(each[judge] for each in results)) for judge in results[0])
        truth = "right" if case.is_right else "wrong"
        print(f"| {case.name} | {truth} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
