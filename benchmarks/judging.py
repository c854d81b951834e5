"""Generated programs a second through the three executors, and what such a run reaches.

python -m benchmarks.judging [BATCHES [SEED]]
"""

import math
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence

import accy
from accy.ir import OPS, Program
from oracle import runner
from oracle.environment import new_report
from oracle.executors import DEFAULT_EXECUTORS, Panel
from oracle.units import SuiteUnit
from properties import SUITES
from properties.programs.reach import SCHEDULES, schedules
from reports import Report
from reports.model import Verdict

_LARGE = 4096


def _run(batches: range, seed: int, jobs: int) -> tuple[Report, float]:
    report = new_report(Panel.of(DEFAULT_EXECUTORS), seed)
    units = [SuiteUnit("programs", seed, batch) for batch in batches]
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["ACCY_CACHE_DIR"] = empty_cache
        start = time.perf_counter()
        runner.run(units, report, None, runner.Limits(jobs), lambda done: None)
        return report, time.perf_counter() - start


def _is_large(program: Program) -> bool:
    vars = (var for op in program.body.walk() for var in (*op.operands, *op.results))
    return any(math.prod(var.shape) > _LARGE for var in vars)


def _reach(what: str, reached: set[str], wanted: set[str]) -> str:
    missed = ", ".join(sorted(wanted - reached))
    return f"{len(reached & wanted)} of {len(wanted)} {what}" + (missed and f"; not {missed}")


def _describe(programs: Sequence[Program]) -> None:
    ops = [[op.name for op in program.body.walk()] for program in programs]
    large = statistics.mean(map(_is_large, programs))
    print(f"median {statistics.median(map(len, ops)):g} ops; {large:.1%} over {_LARGE:,} elements")
    graph_ops = {name for name, row in OPS.items() if "graph" in row.dialects}
    print(_reach("ops", {name for names in ops for name in names}, graph_ops))
    targets = [accy.device(name).target for name in ("cpu", "emu")]
    reached: set[str] = set()
    for program in programs:
        if not reached >= SCHEDULES:
            reached.update(*(schedules(program, target) for target in targets))
    print(_reach("schedules", reached, set(SCHEDULES)))


def _tally(report: Report) -> None:
    groups: dict[str, Counter[Verdict]] = {}
    for (group, _, verdict), count in report.cases.items():
        groups.setdefault(group, Counter())[verdict] += count
    for group, verdicts in groups.items():
        total, failed = verdicts.total(), verdicts[Verdict.FAILED]
        inconclusive = verdicts[Verdict.INCONCLUSIVE] / total
        print(f"{group}: {total:,} verdicts, {failed:,} failed, {inconclusive:.1%} inconclusive")


def main(batches: int = SUITES["programs"].batches, seed: int = 0) -> None:
    jobs = os.cpu_count() or 1
    report, seconds = _run(range(batches), seed, jobs)
    cases = (case for batch in range(batches) for case in SUITES["programs"].cases(seed, batch))
    programs = [case.function for case in cases if isinstance(case.function, Program)]
    rate = len(programs) / seconds
    print(f"{len(programs):,} programs in {seconds:.0f} s on {jobs} cores: {rate:.1f} a second")
    _tally(report)
    _describe(programs)
    if report.findings or report.errors:
        sys.exit(str(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
