"""The error of one scalar op on a device, over all of its inputs or many edge cases."""

from __future__ import annotations

import functools
import itertools
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

import accy
from accy import kernel as k
from accy.host.float_mode import in_default_mode
from accy.ir import (
    APPROX_BOUNDS,
    SCALAR_OPS,
    AccyError,
    Array,
    CpuTarget,
    Format,
    FormatLike,
    Freedoms,
    Math,
    Program,
    Rounding,
    as_format,
    as_freedoms,
    f32,
    require,
)
from accy.tracing.value import V, apply
from oracle.truth import evaluate, judge, true_value, ulp_error
from properties import values
from reports.evidence import Element

__all__ = ["Sample", "Sweep", "sweep"]

_DEFAULT_SAMPLES = 10**6
_MOST_BITS = 32
# A step is one launch and one report of progress. A block is judged at once, inside the cache.
_STEP = 1 << 18
_BLOCK = 1 << 14
_GROUP = 256
_PERIODIC = ("sin", "cos", "tan")


@dataclass(frozen=True)
class Sample:
    """`ulps` is from an elementary function's true result, or from what the contract allows."""

    operands: tuple[np.generic, ...]
    observed: np.generic
    ulps: float

    def __str__(self) -> str:
        operands = ", ".join(map(_shown, self.operands))
        # Rounded down, so that a faithful result never reads as 1.
        ulps = np.floor(self.ulps * 10_000) / 10_000
        return f"{ulps:.4f} ULP at {operands}, which gives {_shown(self.observed)}"


@dataclass(frozen=True)
class Sweep:
    op: str
    format: Format
    count: int
    is_exhaustive: bool
    failures: int
    worst: Sample
    first_failure: Sample | None
    cpu_seconds: float

    @property
    def ok(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        inputs = f"all {self.count:,} inputs" if self.is_exhaustive else f"{self.count:,} samples"
        rate = self.count / max(self.cpu_seconds, 1e-9) / 1e6
        lines = [
            f"{'PASS' if self.ok else 'FAIL'}  {self.op} {self.format}: "
            f"{self.failures:,} failures in {inputs} ({rate:.1f} million a CPU-second)",
            f"      worst  {self.worst}",
            *([f"      first  {self.first_failure}"] if self.first_failure else []),
        ]
        return "\n".join(lines)


@in_default_mode
def sweep(
    op: str,
    format: FormatLike,
    *,
    device: str = "cpu",
    target: str | None = None,
    samples: int | None = None,
    rounding: Rounding = "nearest_even",
    math: Math = "strict",
    seed: int = 0,
    processes: int = 1,
    progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """Run `op` on the device of that name and target, and judge every result.

    Without `samples`, that is every input if the operands have 32 bits or fewer between them,
    and a million samples if not. `progress` gets the number judged so far, and the total.
    """
    known = [name for name, row in SCALAR_OPS.items() if not row.kernel_only]
    op = op.removesuffix("_")  # accy.and_ and its kin
    require(op in known, "unknown_op", f"{op!r} is not an op. Use one of: {' '.join(known)}.")
    for name, number in ("samples", samples), ("processes", processes):
        require(number is None or number > 0, "bad_number", f"{name} is {number}, not 1 or more")
    require(seed >= 0, "bad_number", f"the seed is {seed}; it cannot be negative")
    format = as_format(format)
    bits = format.bits * SCALAR_OPS[op].arity
    is_exhaustive = samples is None and bits <= _MOST_BITS
    total = 1 << bits if is_exhaustive else samples or _DEFAULT_SAMPLES
    job = _Job(op, format, rounding, as_freedoms(math), device, total, is_exhaustive, seed, target)
    try:
        job.program(1)
    except AccyError as error:  # a format or a rounding mode that the op does not take
        raise AccyError(error.kind, error.message.partition(" Convert ")[0]) from None
    accy.device(device, target=target)  # so that a wrong pair is refused here, and not in a worker
    for so_far in _accumulated(job, processes):
        if progress:
            progress(so_far.count, total)
    return so_far


def troublesome(op: str, format: Format, rng: Generator, count: int) -> list[Array]:
    """Edge-case operands: general ones, and some that are specific to `op`."""
    row = SCALAR_OPS[op]
    recipes = values.mixed, values.wide, values.full_precision
    share = count // len(recipes) + 1
    groups = [[recipe(rng, format, share) for _ in range(row.arity)] for recipe in recipes]
    if row.elementary:
        with np.errstate(all="ignore"):
            groups.append([values.cast(format, x) for x in _aimed(op, format, rng, share)])
    chosen = rng.permutation(share * len(groups))[:count]
    return [np.concatenate(column)[chosen] for column in zip(*groups, strict=True)]


def _aimed(op: str, format: Format, rng: Generator, count: int) -> list[Array]:
    """Operands at which an elementary function cancels, or amplifies its rounding errors."""
    signs = rng.choice([-1, 1], count)
    near_one = 1 + signs * np.exp2(rng.uniform(-format.fraction_bits, 0, count))
    exponents = rng.uniform(format.min_exponent - format.fraction_bits - 2, format.bias + 2, count)
    if op in _PERIODIC:
        return [signs * np.rint(np.exp2(rng.uniform(0, format.fraction_bits, count))) * np.pi / 2]
    if op in ("exp", "exp2", "expm1"):
        return [exponents * (1 if op == "exp2" else math.log(2))]
    if op == "atan2":
        return [np.exp2(exponents) * rng.uniform(-2, 2, count) for _ in range(2)]
    if op == "pow":
        bases = np.where(rng.random(count) < 0.7, near_one, rng.uniform(0, 4, count))
        degrees = exponents / np.log2(values.cast(format, bases).astype(float))
        return [bases * signs, np.where(signs < 0, np.rint(degrees), degrees)]
    return [near_one * rng.choice([-1, 1], count)]


@dataclass(frozen=True)
class _Job:
    op: str
    format: Format
    rounding: Rounding
    math: Freedoms
    device: str
    total: int
    is_exhaustive: bool
    seed: int
    target: str | None = None

    @property
    def arity(self) -> int:
        return SCALAR_OPS[self.op].arity

    @property
    def is_faithful(self) -> bool:
        """Whether the op is an elementary function that no freedom relaxes."""
        is_rough = "approx" in self.math and self.op in APPROX_BOUNDS
        is_relaxed = "flush" in self.math or (is_rough and self.format is f32)
        return SCALAR_OPS[self.op].elementary and not is_relaxed

    def applied(self, *operands: V) -> V:
        options = {} if self.rounding == "nearest_even" else {"rounding": self.rounding}
        return apply(self.op, *operands, **options)

    def program(self, count: int) -> Program:
        builder = accy.Builder(self.op)
        inputs = [builder.input(self.format, (count,)) for _ in range(self.arity)]
        return builder.finish(self.applied(*inputs), math=self.math)

    def operands(self, start: int) -> list[Array]:
        count, format = min(_STEP, self.total - start), self.format
        if not self.is_exhaustive:
            return troublesome(self.op, format, np.random.default_rng([self.seed, start]), count)
        serials = np.arange(start, start + count, dtype=np.uint32)
        if format.bits == _MOST_BITS:
            return [serials.view(format.dtype)]
        return [values.from_bits(format, serials >> format.bits * n) for n in range(self.arity)]


def _accumulated(job: _Job, processes: int) -> Iterator[Sweep]:
    """The result so far, after each step."""
    starts, step = range(0, job.total, _STEP), functools.partial(_step, job)
    if processes == 1:
        yield from itertools.accumulate(map(step, starts), _merged)
        return
    # A forked worker could not use CUDA, and might inherit a lock that the progress bar holds.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        yield from itertools.accumulate(pool.map(step, starts), _merged)
    finally:
        pool.shutdown(cancel_futures=True)


def _merged(first: Sweep, second: Sweep) -> Sweep:
    return replace(
        first,
        count=first.count + second.count,
        failures=first.failures + second.failures,
        worst=max(first.worst, second.worst, key=lambda sample: sample.ulps),
        first_failure=first.first_failure or second.first_failure,
        cpu_seconds=first.cpu_seconds + second.cpu_seconds,
    )


@functools.lru_cache(maxsize=1)
def _runner(job: _Job) -> Callable[[list[Array]], Array]:
    """Runs the op in vectors on a CPU and in threads on a GPU, as generated kernels do."""
    device, result = accy.device(job.device, target=job.target), job.program(1).outputs[0].format
    is_cpu = isinstance(device.target, CpuTarget)
    lanes = device.target.vector_bytes // 4 if isinstance(device.target, CpuTarget) else None

    @k.define(k.buffer(result), *[k.buffer(job.format)] * job.arity, math=job.math)
    def swept(out: k.Buffer, *inputs: k.Buffer) -> None:
        first = k.block_id() * _GROUP
        with k.loop(first + k.thread_id(), first + _GROUP, lanes or _GROUP) as at:
            out.store(at, job.applied(*(x.load(at, lanes=lanes) for x in inputs)))

    module, size = device.load(swept), -(-min(job.total, _STEP) // _GROUP) * _GROUP
    out, *inputs = (device.alloc(format, size) for format in (result, *[job.format] * job.arity))

    def run(operands: list[Array]) -> Array:
        for buffer, x in zip(inputs, operands, strict=True):
            device.upload(buffer, x if x.size == size else np.resize(x, size))
        device.launch(
            module, grid=size // _GROUP, block=1 if is_cpu else _GROUP, args=[out, *inputs]
        )
        return device.download(out)[: operands[0].size]

    return run


def _step(job: _Job, start: int) -> Sweep:
    began = time.process_time()
    operands = job.operands(start)
    observed = _runner(job)(operands)
    blocks = [slice(at, at + _BLOCK) for at in range(0, observed.size, _BLOCK)]
    parts = (_judged(job, [x[block] for x in operands], observed[block]) for block in blocks)
    return replace(functools.reduce(_merged, parts), cpu_seconds=time.process_time() - began)


def _judged(job: _Job, operands: list[Array], observed: Array) -> Sweep:
    count = observed.size
    if _is_plateau(job, observed):
        ends = _judged_each(job, [x[:: count - 1] for x in operands], observed[:: count - 1])
        if ends.ok:
            return replace(ends, count=count)
    return _judged_each(job, operands, observed)


def _is_plateau(job: _Job, observed: Array) -> bool:
    """Whether a function that is monotonic over a block gives one value, as on most f32 inputs.

    If that value is right at both ends, it is right between them, and no further off.
    """
    is_run = job.is_exhaustive and job.format is f32  # of neighbours, inside one binade
    if not (is_run and job.is_faithful) or job.op in _PERIODIC:
        return False
    bits = observed.view(np.uint32)
    return bool((bits[0] == bits[-1] and (bits == bits[0]).all()) or np.isnan(observed).all())


def _judged_each(job: _Job, operands: list[Array], observed: Array) -> Sweep:
    if job.is_faithful:
        ulps = ulp_error(observed, true_value(job.op, *operands))
        failed = ulps >= 1
    else:
        judgement = judge(evaluate(job.program(observed.size), operands)[0], observed)
        ulps, failed = judgement.distance, judgement.failed
        if SCALAR_OPS[job.op].elementary:
            ulps = ulp_error(observed, true_value(job.op, *operands))

    def sample(at: np.intp) -> Sample:
        return Sample(tuple(x[at] for x in operands), observed[at], float(ulps[at]))

    failures = int(np.count_nonzero(failed))
    worst, first = sample(ulps.argmax()), sample(failed.argmax()) if failures else None
    return Sweep(job.op, job.format, observed.size, job.is_exhaustive, failures, worst, first, 0)


def _shown(value: np.generic) -> str:
    return Element.at(np.asarray(value), ()).value
