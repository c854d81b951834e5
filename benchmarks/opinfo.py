"""How many of PyTorch's own OpInfo samples `accy.from_torch` imports, and whether they agree.

python -m benchmarks.opinfo [--dtype float32] [--gradients] [--share 0.25] [NAME ...]

A sample counts if its tensors are real and dense, eager PyTorch runs it, and `make_fx` with
PyTorch's core ATen decompositions leaves only ops that are tagged as core. The others are run too,
since none may be silently wrong. Gradients are not divided in this way, because PyTorch cannot
functionalise a call of autograd. `torch.testing._internal` needs the package expecttest.

The exit status is 1 if a sample is wrong or crashes, or if under 90% of those that count agree.
"""

import argparse
import gc
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves

import accy
from accy.interop.pytorch.dtypes import to_array, to_tensor

OUTCOMES = ("agrees", "refused", "crashed", "wrong")
# The contents of their results are uninitialised, so only the types are compared.
_UNINITIALISED = ("empty", "new_empty")
# The share of the largest element by which a float result may differ: about 16 units of roundoff.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_DECOMPOSITIONS = core_aten_decompositions()


@dataclass(frozen=True)
class Sample:
    """`function` takes the sample's tensors, and returns a flat list."""

    name: str
    number: int
    function: Callable[..., list[Any]]
    tensors: list[Any]

    def inputs(self, widen: bool = False) -> list[Any]:
        def copy(x: Any) -> Any:
            format = torch.float64 if widen and x.is_floating_point() else x.dtype
            return x.detach().to(format, copy=True).requires_grad_(x.requires_grad)

        return list(map(copy, self.tensors))


def _function(op: Any, leaves: list[Any], tree: Any, gradients: bool) -> Callable[..., list[Any]]:
    def function(*tensors: Any) -> list[Any]:
        given = iter(tensors)
        first, args, kwargs = tree.unflatten(
            [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        )
        results = [x for x in tree_leaves(op(first, *args, **kwargs)) if x is not None]
        if not gradients:
            return results
        results = [y for y in results if getattr(y, "requires_grad", False)]
        seeds = [(torch.arange(y.numel()) % 5 - 1.5).reshape(y.shape).to(y.dtype) for y in results]
        wanted = [x for x in tensors if x.requires_grad]
        return list(torch.autograd.grad(results, wanted, seeds, materialize_grads=True))

    return function


def samples(op: Any, dtype: Any, gradients: bool = False, most: int = 0) -> Iterator[Sample]:
    """The samples of `op`, or at `most` so many of them, evenly spread."""
    if dtype not in op.supported_dtypes("cpu") or (gradients and not op.supports_autograd):
        return
    torch.manual_seed(0)
    found = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=gradients)))
    for number, each in found[:: max(-(-len(found) // most), 1) if most else 1]:
        if op.name in ("argsort", "sort") and not dtype.is_floating_point and not each.args:
            each.kwargs["stable"] = True  # Integers have ties, whose order is otherwise undefined.
        leaves, tree = tree_flatten((each.input, each.args, each.kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if all(x.layout is torch.strided and not x.is_complex() for x in tensors):
            yield Sample(op.full_name, number, _function(op, leaves, tree, gradients), tensors)


def eager(sample: Sample, widen: bool = False) -> list[Any] | None:
    """PyTorch's results, or None unless it gives real, dense ones."""
    try:
        results = [
            torch.tensor(y, dtype=torch.float64) if isinstance(y, float) else torch.as_tensor(y)
            for y in sample.function(*sample.inputs(widen))
        ]
    except Exception:
        return None
    is_real = all(y.layout is torch.strided and not y.is_complex() for y in results)
    return [y.detach() for y in results] if results and is_real else None


def is_core(sample: Sample) -> bool:
    def is_allowed(node: Any) -> bool:
        if not isinstance(node.target, torch._ops.OpOverload):
            return True
        return torch.Tag.core in node.target.tags

    try:
        function = torch.func.functionalize(sample.function)
        graph = make_fx(function, _DECOMPOSITIONS)(*sample.inputs()).graph
    except Exception:
        return False
    graph.eliminate_dead_code()
    return all(map(is_allowed, graph.nodes))


def _is_close(actual: Any, expected: Any) -> bool:
    if not actual.is_floating_point():
        return bool(torch.equal(actual, expected.to(actual.dtype)))
    tolerance, expected = _TOLERANCES[actual.dtype], expected.to(actual.dtype).double()
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    return bool(torch.allclose(actual.double(), expected, tolerance, tolerance * scale, True))


def outcome(sample: Sample, expected: list[Any], device: str = "interp") -> tuple[str, str]:
    """One of `OUTCOMES`, and the reason. A result may agree with eager PyTorch in f64 instead."""
    try:
        program = accy.from_torch(sample.function, *sample.inputs())
    except accy.AccyError as error:
        return "refused" if error.kind == "unsupported" else "crashed", error.message
    try:
        arrays = accy.compile(program, device)(*map(to_array, sample.tensors))
    except Exception as error:
        return "crashed", f"when run: {error!r}"
    results = [to_tensor(x, port.format) for x, port in zip(arrays, program.outputs, strict=True)]
    if [(y.dtype, y.shape) for y in results] != [(y.dtype, y.shape) for y in expected]:
        return "wrong", "the types differ"
    if sample.name.startswith(_UNINITIALISED):
        return "agrees", ""
    for at, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if not _is_close(actual, wanted):
            wide = eager(sample, widen=True)
            if not (wide and _is_close(actual, wide[at])):
                error = (actual.double() - wanted.double()).abs().max()
                return "wrong", f"result {at} differs by {error:.3g}"
    return "agrees", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the ops to run; all by default")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="interp")
    parser.add_argument("--gradients", action="store_true", help="compare the inputs' gradients")
    parser.add_argument("--most", type=int, default=0, help="the most samples of each op")
    parser.add_argument("--share", type=float, default=1, help="the chance that a sample is run")
    parser.add_argument("--seed", type=int, default=0, help="for choosing that share")
    options = parser.parse_args()
    if unknown := set(options.names) - {op.name for op in op_db}:
        parser.error(f"OpInfo has no op called {min(unknown)}")
    warnings.simplefilter("ignore")
    gc.freeze()  # OpInfo's tables are large, and every full collection would walk them.
    rng = random.Random(options.seed)
    counts: Counter[tuple[bool, str]] = Counter()
    for op in op_db:
        if options.names and op.name not in options.names:
            continue
        misses: dict[tuple[str, bool], list[str]] = {}
        for sample in samples(op, getattr(torch, options.dtype), options.gradients, options.most):
            if rng.random() < options.share and (expected := eager(sample)) is not None:
                core = not options.gradients and is_core(sample)
                kind, reason = outcome(sample, expected, options.device)
                counts[core, kind] += 1
                if kind != "agrees":
                    misses.setdefault((kind, core), []).append(f"sample {sample.number}: {reason}")
        for (kind, core), reasons in misses.items():
            where = "core" if core else "other"
            print(f"{kind} {len(reasons)} {where} {op.full_name}, {reasons[0]:.200}", flush=True)
    print(f"\n{'Samples':<12}{'all':>8}", *(f"{kind:>8}" for kind in OUTCOMES), f"{'share':>8}")
    rows = {False: "gradients"} if options.gradients else {True: "core ATen", False: "others"}
    for core, title in rows.items():
        row = [counts[core, kind] for kind in OUTCOMES]
        share = row[0] / max(sum(row), 1)
        print(f"{title:<12}{sum(row):>8}", *(f"{count:>8}" for count in row), f"{share:>8.1%}")
    faults = sum(counts[core, kind] for core in (True, False) for kind in ("crashed", "wrong"))
    sys.exit(bool(faults) or counts[True, "agrees"] < 9 * counts[True, "refused"])


if __name__ == "__main__":
    main()
