"""The tensor workloads, as accy programs. `benchmarks.peers` has them in the other libraries."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

import accy
from accy.ir import Array, Format, Program

STEPS, GROWTH, EPSILON = 32, 2.8, 1e-5

T = TypeVar("T")
Axes = dict[str, int]


def tanh(a: Any, b: Any, c: Any) -> Any:
    return accy.tanh(a * b + c)


def cumsum(x: Any) -> Any:
    return x.cumsum("i")


def softmax(x: Any, axis: str = "col") -> Any:
    wide = x.astype(accy.f32)  # as PyTorch's kernel does
    e = accy.exp(wide - wide.max(axis))
    return (e / e.sum(axis)).astype(x.format)


def layer_norm(x: Any, scale: Any, shift: Any) -> Any:
    centred = x - x.mean("col")
    return centred * accy.rsqrt((centred * centred).mean("col") + EPSILON) * scale + shift


def row_sum(x: Any) -> Any:
    return x.sum("col")


def column_sum(x: Any) -> Any:
    return x.sum("row")


def transpose(x: Any) -> Any:
    return x.transpose("col", "row")


def gather(table: Any, ids: Any) -> Any:
    return table.gather(ids, "row") * 2 + 1


def product(a: Any, b: Any) -> Any:
    return a.contract(b, "k")


def attention(q: Any, k: Any, v: Any) -> Any:
    scores = q.contract(k, "d", accumulate=accy.f32).astype(accy.f32) * q.axes["d"] ** -0.5
    return softmax(scores, "key").astype(v.format).contract(v, "key")


def iterate(x: Any) -> Any:
    """The logistic map. No element stops early, so every library does the same work."""

    def step(x: Any) -> tuple[Any, Any]:
        x = GROWTH * x * (1 - x)
        return x, x < 2

    return accy.iterate(step, accy.abs(x) / 8, max_steps=STEPS)


def gradient(w1: Any, w2: Any, x: Any, y: Any) -> Any:
    def loss(weights: Any) -> Any:
        hidden = accy.tanh(x.contract(weights[0], "pixel") / 32)
        error = hidden.contract(weights[1], "hidden") - y
        return (error * error).mean()

    return accy.grad(loss)((w1, w2))


@dataclass(frozen=True)
class Workload:
    """`function` on arguments with these axes. One whose only axis is "id" indexes rows."""

    function: Callable[..., Any]
    size: str
    arguments: tuple[Axes, ...]
    format: Format = accy.f32
    flops: int = 0

    @property
    def kind(self) -> str:
        return self.function.__name__

    def __str__(self) -> str:
        format = "" if self.format is accy.f32 else f"{self.format} "
        return f"{format}{self.kind.replace('_', ' ')}, {self.size}"

    def _format(self, axes: Axes) -> Format:
        return accy.i32 if "id" in axes else self.format

    def program(self) -> Program:
        specs = (accy.spec(self._format(axes), axes) for axes in self.arguments)
        return accy.trace(self.function, *specs)

    def arrays(self) -> list[Array]:
        rng = np.random.default_rng(0)
        return [
            rng.integers(0, self.arguments[0]["row"], axes["id"], np.int32)
            if "id" in axes
            else rng.standard_normal(tuple(axes.values()), np.float32).astype(self.format.dtype)
            for axes in self.arguments
        ]

    def bytes_moved(self) -> int:
        program = self.program()
        ports = (*program.inputs, *program.outputs)
        return sum(int(np.prod(port.shape)) * port.format.nbytes for port in ports)


def products(m: int, k: int, n: int, format: Format) -> Workload:
    arguments = {"m": m, "k": k}, {"k": k, "n": n}
    return Workload(product, f"{m}×{k}×{n}", arguments, format, 2 * m * k * n)


def attentions(format: Format, is_odd: bool) -> Workload:
    heads, length, d = (7, 1021, 61) if is_odd else (8, 1024, 64)
    arguments = (
        {"head": heads, "query": length, "d": d},
        {"head": heads, "key": length, "d": d},
        {"head": heads, "key": length, "e": d},
    )
    flops = 4 * heads * length * length * d
    return Workload(attention, f"{heads}×{length}×{d}", arguments, format, flops)


def named(every: Iterable[T], words: Sequence[str]) -> list[T]:
    """Those whose names have any of `words`; with no words, all."""
    return [each for each in every if not words or any(word in str(each) for word in words)]


def workloads(is_odd: bool) -> Iterator[Workload]:
    """All of them, at the round sizes or at the odd ones."""
    count, steps = (4_194_301, 262_147) if is_odd else (2**22, 2**18)
    rows, columns = (4093, 1021) if is_odd else (4096, 1024)
    batch, pixel, hidden, out = (251, 787, 1021, 67) if is_odd else (256, 784, 1024, 64)
    matrix, row, size = {"row": rows, "col": columns}, {"col": columns}, f"{rows}×{columns}"

    def of(function: Callable[..., Any], size: str, *arguments: Axes, **more: Any) -> Workload:
        return Workload(function, size, arguments, **more)

    yield of(tanh, f"{count:,}", *[{"i": count}] * 3)
    yield of(cumsum, f"{count:,}", {"i": count})
    for format in (accy.f32, accy.f16, accy.bf16):
        yield of(softmax, size, matrix, format=format)
    yield of(layer_norm, size, matrix, row, row)
    for function in (row_sum, column_sum, transpose):
        yield of(function, size, matrix)
    yield of(gather, size, matrix, {"id": rows})
    for format in (accy.f32, accy.f16, accy.bf16):
        yield products(*((1021, 1031, 1019) if is_odd else (1024,) * 3), format)
    yield attentions(accy.f32, is_odd)
    yield of(iterate, f"{steps:,}", {"i": steps}, flops=3 * STEPS * steps)
    yield of(
        gradient,
        f"{batch}×{pixel}-{hidden}-{out}",
        {"pixel": pixel, "hidden": hidden},
        {"hidden": hidden, "out": out},
        {"batch": batch, "pixel": pixel},
        {"batch": batch, "out": out},
        flops=2 * batch * hidden * (2 * pixel + 3 * out),
    )
