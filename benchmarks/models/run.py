"""Whole models on `cpu`, beside `jax.jit`, eager PyTorch and `torch.compile` with Inductor."""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.models.cases import MODELS, MODES, SIZES, Case, cases
from benchmarks.timing import best_of_few, rounds, table, use_cores

# "backend" is `torch.compile` with accy as its back end.
OURS, PEERS = ("strict", "fast", "backend"), ("JAX", "PyTorch", "torch.compile")

_calls: list[Callable[[], Any]] = []  # in a contender's process, the one that is being timed


def _start(name: str, case: Case) -> dict[str, Any]:
    """In a contender's process: compile, and give the answer of the first call."""
    import accy
    from accy.interop.pytorch.backend import backend
    from benchmarks.models import on_torch

    if name == "JAX":
        from benchmarks.models import on_jax

        call, to_numpy = on_jax.prepare(case), partial(on_jax.in_torch_layout, case)
    elif name in (backends := {"PyTorch": None, "torch.compile": "inductor", "backend": backend}):
        call, to_numpy = on_torch.prepare(case, backends[name]), on_torch.to_numpy
    else:
        program, args = on_torch.program(case)
        call, to_numpy = partial(accy.compile(program, math=name), *args), dict
    _calls[:] = [call]
    return to_numpy(call())


def _time() -> float:
    return best_of_few(_calls[0])


def _forget() -> None:
    _calls.clear()


def _profile(top: int) -> str:
    return _calls[0].func.profile(*_calls[0].args).table(top)


@dataclass(frozen=True)
class Result:
    case: Case
    seconds: Mapping[str, float]

    def ratio(self, name: str) -> float:
        """How many times as fast as the fastest peer."""
        return min(self.seconds[x] for x in PEERS if x in self.seconds) / self.seconds[name]


def _measure(case: Case, processes: Mapping[str, Executor]) -> Result:
    from benchmarks.models.on_torch import checker

    check, setups = checker(case), {}
    for name, process in processes.items():
        start = time.perf_counter()
        check(name, process.submit(_start, name, case).result())
        setups[name] = time.perf_counter() - start
    timers = {x: partial(lambda each: each.submit(_time).result(), processes[x]) for x in processes}
    seconds = rounds(timers)
    times = (f"{x} {1e3 * seconds[x]:.1f} ms (set up in {setups[x]:.0f} s)" for x in seconds)
    print(f"{case}: {', '.join(times)}", file=sys.stderr, flush=True)
    return Result(case, seconds)


def _rows(results: Sequence[Result], rated: Sequence[str]) -> Iterator[list[str]]:
    for result in results:
        times = (f"{1e3 * seconds:.1f}" for seconds in result.seconds.values())
        yield [str(result.case), *times, *(f"{result.ratio(name):.2f}" for name in rated)]


def _summary(results: Sequence[Result], name: str) -> str:
    mean = statistics.geometric_mean(each.ratio(name) for each in results)
    worst = min(results, key=lambda each: each.ratio(name))
    least = f"worst {worst.ratio(name):.2f}×, on {worst.case}"
    return f"{mean:.2f}× the fastest peer by geometric mean; {least}"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--accy", nargs="+", choices=OURS, default=OURS[:1])
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument(
        "--profile", type=int, default=0, metavar="N", help="list the N slowest kernels of strict"
    )
    options = parser.parse_args()
    if options.threads < 1 or options.profile < 0:
        parser.error("--threads and --profile take a positive number")
    if options.profile and "strict" not in options.accy:
        parser.error("--profile needs strict among --accy")
    if not any(cases(options.models, options.modes)):
        parser.error("decoding has no training step")
    return options


def main() -> None:
    options = _options()
    use_cores(options.threads)
    context, results = multiprocessing.get_context("spawn"), {}
    names, rated = [*options.accy, *options.peers], options.accy if options.peers else ()
    with ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for size in options.sizes:
            results[size] = []
            for case in cases(options.models, options.modes, [size]):
                results[size].append(_measure(case, processes))
                if options.profile:
                    print(processes["strict"].submit(_profile, options.profile).result(), "\n")
                for process in processes.values():
                    process.submit(_forget).result()
            table(["ms", *processes, *(f"× {name}" for name in rated)], _rows(results[size], rated))
    for name in rated:
        for size, each in results.items():
            print(f"{name}, at {size} sizes: {_summary(each, name)}")
