"""Running every implementation of one program, and judging each result by every rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import numpy as np
import torch
from torch import Tensor

import accy
import oracle
from accy.ir import Array, as_format
from benchmarks.accuracy import on_jax, on_torch, on_triton
from benchmarks.accuracy.on_torch import Autocast, Eager, Handwritten
from benchmarks.accuracy.programs import Input, Network

Outputs = Sequence[Tensor]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
RULES = "accy", "assert_close", "assert_close at 1e-2", "twice eager's error"

_SUMS = {
    "sequential sums": Handwritten(on_torch.sequential),
    "split-K sums": Handwritten(on_torch.split_k),
    "tensor-core sums": Handwritten(on_torch.tensor_core),
}
# Each bug, with what a network must use to have it. It is planted in every such layer.
_BUGS = {
    "wrong epsilon": ("epsilon", Handwritten(epsilon=1e-6)),
    "wrong GELU": ("gelu", Handwritten(approximation="tanh")),
    "unbiased variance": ("variance", Handwritten(correction=1)),
    "mask off by one": ("mask", Handwritten(diagonal=1)),
    "bf16 accumulator": ("matmul", Handwritten(on_torch.bf16_accumulator)),
    "TF32": ("matmul", Handwritten(on_torch.tf32)),
    "dropped K tile": ("matmul", Handwritten(on_torch.dropped_tile)),
}
# A bug that nobody planted. See `Autocast`.
NARROW_LAYER_NORM = "eager's 16-bit layer norm gradient"


@dataclass(frozen=True)
class Trial:
    """`verdict` is accy's, and `rejected` follows `RULES`."""

    network: str
    direction: str
    format: str
    kind: str
    seed: int
    implementation: str
    is_right: bool
    verdict: str
    rejected: Sequence[bool]


def _array(x: Tensor) -> Array:
    x = x.detach().contiguous()
    if x.dtype == torch.bfloat16:
        return np.asarray(x.view(torch.int16).numpy().view(as_format("bf16").dtype))
    return np.asarray(x.numpy())


def _on_arrays(function: Callable[..., Sequence[Array]], *inputs: Tensor) -> Outputs:
    results = (np.array(x, np.float32) for x in function(*map(_array, inputs)))
    return [torch.from_numpy(x).to(inputs[-1].dtype) for x in results]


class _Flash(Eager):
    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _on_arrays(on_triton.attention, q, k, v)[0]


class _Recorded(oracle.Executor):
    def __init__(self, name: str, outputs: Outputs) -> None:
        self.name, self._outputs = name, outputs

    def run(self, program: accy.Program, inputs: Sequence[Array]) -> Sequence[Array]:
        return list(map(_array, self._outputs))


def _scaled(outputs: Outputs) -> Outputs:
    return [(x.float() * 1.005).to(x.dtype) for x in outputs]


def _with_wrong_row(outputs: Outputs, seed: int) -> Outputs:
    """One row of the first output that is not all zeros is 1% too large."""
    first, *rest = outputs
    rows = first.float().reshape(-1, first.shape[-1]).clone()
    rows[np.random.default_rng(seed).choice(np.flatnonzero(rows.any(-1)))] *= 1.01
    return [rows.reshape(first.shape).to(first.dtype), *rest]


def _is_close(outputs: Outputs, expected: Outputs, **tolerances: float) -> bool:
    try:
        torch.testing.assert_close(list(outputs), list(expected), **tolerances)
    except AssertionError:
        return False
    return True


def _is_within_twice(outputs: Outputs, eager: Outputs, true: Outputs) -> bool:
    triples = zip(outputs, eager, true, strict=True)
    return all((x - t).abs().max() <= 2 * (e - t).abs().max() for x, e, t in triples)


def verdicts(
    reference: accy.Program, inputs: Sequence[Tensor], results: Mapping[str, Outputs], seed: int
) -> dict[str, str]:
    """One check judges all the results as `assert_accurate` would, and builds its model once."""
    executors = [_Recorded(*result) for result in results.items()]
    report = oracle.check(reference, on=executors, inputs=inputs, seed=seed, standard="accuracy")
    return {name: str(verdict) for _, name, verdict in report.cases}


class Experiment:
    """One program, forward or backward, in one format."""

    def __init__(self, network: Network, direction: str, format: str) -> None:
        self.network, self.direction, self.format = network, direction, format
        self.reference = self._on_torch(Eager())
        self.eager = self.reference if direction == "forward" else self._on_torch(Autocast())
        self.program = accy.from_torch(self.reference, *self.inputs(0, "normal"))

    def _directed(self, function: Callable[..., Outputs]) -> Callable[..., Outputs]:
        return (
            function if self.direction == "forward" else on_torch.backward(self.network, function)
        )

    def _on_torch(self, layers: Eager) -> Callable[..., Outputs]:
        return self._directed(on_torch.forward(self.network, layers))

    def inputs(self, seed: int, kind: str) -> list[Tensor]:
        random, dtype = np.random.default_rng(seed), DTYPES[self.format]
        inputs = [torch.from_numpy(each.draw(random, kind)) for each in self.network.inputs]
        if self.direction == "backward":
            shape = self.network.function(Eager(), iter(inputs)).shape
            inputs.append(torch.from_numpy(Input(tuple(shape)).draw(random, kind)))
        return [x.to(dtype) if x.is_floating_point() else x for x in inputs]

    @cached_property
    def right(self) -> dict[str, Callable[..., Outputs]]:
        network, uses = self.network, self.network.uses
        torch.compiler.reset()
        compiled = torch.compile(on_torch.forward(network, Eager()), fullgraph=True)
        found = {
            "eager PyTorch": self.eager,
            "torch.compile": self._directed(compiled),
            "jax.jit": partial(_on_arrays, jax.jit(getattr(on_jax, self.direction)(network))),
        }
        others: dict[str, Eager] = {"textbook formula": Handwritten()}
        if "matmul" in uses:
            others = dict(_SUMS)
        if "mask" in uses and self.direction == "forward":
            others["Triton flash attention"] = _Flash()
        return found | {name: self._on_torch(layers) for name, layers in others.items()}

    def _bugs(self, inputs: Sequence[Tensor], eager: Outputs, seed: int) -> dict[str, Outputs]:
        planted = {
            name: self._on_torch(layers)(*inputs)
            for name, (needed, layers) in _BUGS.items()
            # TF32 holds every 16-bit operand exactly.
            if needed in self.network.uses and (name != "TF32" or self.format == "f32")
        }
        return planted | {
            "0.5% scale error": _scaled(eager),
            "1% error in one row": _with_wrong_row(eager, seed),
        }

    def results(self, inputs: Sequence[Tensor], seed: int, kind: str) -> dict[str, Outputs]:
        """Bugs are planted only on normal inputs. On others many of them change nothing."""
        found = {name: function(*inputs) for name, function in self.right.items()}
        if kind != "normal":
            return found
        eager, unpatched = found["eager PyTorch"], self.reference(*inputs)
        if not all(map(torch.equal, eager, unpatched)):
            found[NARROW_LAYER_NORM] = unpatched
        return found | self._bugs(inputs, eager, seed)

    def trials(self, seed: int, kind: str) -> Iterator[Trial]:
        inputs = self.inputs(seed, kind)
        results = self.results(inputs, seed, kind)
        eager = results["eager PyTorch"]
        true = self.eager(*(x.double() if x.is_floating_point() else x for x in inputs))
        for name, verdict in verdicts(self.program, inputs, results, seed).items():
            outputs = results[name]
            rejected = (
                verdict == "failed",
                not _is_close(outputs, eager),
                not _is_close(outputs, eager, rtol=1e-2, atol=1e-2),
                not _is_within_twice(outputs, eager, true),
            )
            case = self.network.name, self.direction, self.format, kind, seed
            yield Trial(*case, name, name in self.right, verdict, rejected)
