"""A campaign of generated programs through the three executors: its speed, and what it reached.

python -m benchmarks.judging [BATCHES [SEED]] [-j JOBS] [--out DIR]
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import accy
from accy.ir import OPS, Program, Target, as_freedoms
from oracle.executors.registry import DEFAULT_EXECUTORS, Panel
from oracle.reducer import Budget
from oracle.running.environment import new_report
from oracle.running.runner import Runner
from oracle.running.units import SuiteUnit
from properties.programs import BATCHES, functions
from properties.programs.coverage import SCHEDULES, schedules
from reports import Report, render, write
from reports.checkpoints import Checkpoints
from reports.model import Verdict

_LARGE = 4096
_PROGRESS_SECONDS = 30
_TIMEOUT_SECONDS = 300
_MATH_NAMES = {as_freedoms(name): name for name in ("strict", "fast")}


@dataclass
class _Census:
    """Counts over the programs of a run, none of which is kept."""

    lengths: Counter[int] = field(default_factory=Counter)
    modes: Counter[str] = field(default_factory=Counter)
    large: int = 0
    ops: set[str] = field(default_factory=set)
    schedules: set[str] = field(default_factory=set)

    def add(self, program: Program, targets: Iterable[Target]) -> None:
        ops = list(program.body.walk())
        self.lengths[len(ops)] += 1
        self.modes[_MATH_NAMES.get(program.math, "other freedoms")] += 1
        vars = (var for op in ops for var in (*op.operands, *op.results))
        self.large += any(math.prod(var.shape) > _LARGE for var in vars)
        self.ops.update(op.name for op in ops)
        if not self.schedules >= SCHEDULES:
            self.schedules.update(*(schedules(program, target) for target in targets))

    def __str__(self) -> str:
        median, large = statistics.median(self.lengths.elements()), self.large / self.modes.total()
        graph_ops = {name for name, row in OPS.items() if "graph" in row.dialects}
        lines = (
            f"median {median:g} ops; {large:.1%} have a tensor of over {_LARGE:,} elements",
            ", ".join(f"{count:,} under {name}" for name, count in self.modes.most_common()),
            _reach("ops", self.ops, graph_ops),
            _reach("schedules", self.schedules, set(SCHEDULES)),
        )
        return "\n".join(lines)


def _reach(what: str, reached: set[str], wanted: set[str]) -> str:
    missed = ", ".join(sorted(wanted - reached))
    return f"{len(reached & wanted)} of {len(wanted)} {what}" + (missed and f"; not {missed}")


def _census(seed: int, batches: int) -> _Census:
    census, targets = _Census(), [accy.device(name).target for name in ("cpu", "emu")]
    for batch in range(batches):
        for program in functions(seed, batch):
            census.add(program, targets)
    return census


def _progress(report: Report, batches: int, out: Path) -> Callable[[int], None]:
    checkpoints, start = Checkpoints(out), time.monotonic()
    shown = start

    def update(done: int) -> None:
        nonlocal shown
        checkpoints.save(report)
        if time.monotonic() - shown >= _PROGRESS_SECONDS:
            shown = time.monotonic()
            so_far = f"{len(report.findings)} findings, {len(report.errors)} errors"
            print(f"{shown - start:.0f} s: {done:,} of {batches:,} batches, {so_far}", flush=True)

    return update


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _verdicts(what: str, verdicts: Counter[Verdict]) -> str:
    total, failed = verdicts.total(), verdicts[Verdict.FAILED]
    inconclusive = verdicts[Verdict.INCONCLUSIVE] / max(total, 1)
    counts = f"{failed:,} failed, {verdicts[Verdict.SKIPPED]:,} skipped"
    return f"{total:,} verdicts on {what}: {counts}, {inconclusive:.2%} inconclusive"


def main(batches: int, seed: int, jobs: int, out: Path) -> None:
    report = new_report(Panel.of(DEFAULT_EXECUTORS), seed)
    units = (SuiteUnit("programs", seed, batch) for batch in range(batches))
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["ACCY_CACHE_DIR"] = empty_cache
        start = time.perf_counter()
        with Runner.local(jobs, _TIMEOUT_SECONDS) as runner:
            done = runner.check(units, report, None, _progress(report, batches, out))
        seconds, busy = time.perf_counter() - start, _children_seconds()
        with Runner.local(jobs) as runner:
            runner.reduce(report, None, Budget(), lambda done: None)
    write(report, out)
    if report.findings or report.errors:
        print(render(report, out).plain)
    if not done:
        sys.exit("no batch was finished")
    census = _census(seed, done)
    count = census.modes.total()
    print(f"{count:,} programs in {seconds:.0f} s with {jobs} jobs: {count / seconds:.1f} a second")
    print(f"{busy / count:.3f} CPU seconds a program")
    on_executors: Counter[Verdict] = Counter()
    for (_, _, verdict), cases in report.cases.items():
        on_executors[verdict] += cases
    print(
        _verdicts("executors", on_executors), _verdicts("transforms", report.transforms), sep="\n"
    )
    print(census)
    sys.exit(not report.ok)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("batches", type=int, nargs="?", default=BATCHES, help="of six programs")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count() or 1)
    parser.add_argument("--out", type=Path, default=Path("accy-report"), help="for the findings")
    main(**vars(parser.parse_args()))
