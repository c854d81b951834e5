"""`accy qualify`: every check that needs a GPU, with the most valuable ones first."""

from __future__ import annotations

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import accy
from accy.ir import AccyError, Target, as_target, require
from accy.runtime.cuda import CudaDevice
from accy.runtime.driver import Gpu
from oracle.cli.console import say
from oracle.cli.lifetime import lifetime
from oracle.cli.options import Options, Status, cores
from oracle.cli.run import Work, run_work
from oracle.executors.registry import Panel
from oracle.qualify import comparison, smoke_tests
from oracle.qualify.answers import Answers
from oracle.qualify.cubins import CubinsUnit
from oracle.qualify.forms import all_forms, left_to_suites
from oracle.running.environment import versions
from oracle.running.units import Unit, required_cells, share, suite_units
from oracle.running.worker import is_gpu
from properties import SUITES
from reports import Report
from reports.checkpoints import supersede
from reports.model import Tally

# In seconds. A case takes a GPU far less, and each hang costs this much of the budget.
_TIMEOUT = 30
# Ending the workers, saving answers and exiting get a share of the budget, within these seconds.
_ENDING_SHARE, _LEAST_ENDING, _MOST_ENDING = 1 / 60, 1, 10
# Each worker has a context of its own on the GPU, and its cases' buffers.
_BYTES_PER_WORKER = 1 << 30
_FORMS = "forms"


def run(options: Options, parts: Sequence[str] | None, answers: Path | None) -> Status:
    known = (*SUITES, _FORMS)
    parts = known if parts is None else parts
    is_known = parts and set(parts) <= set(known)
    require(is_known, "no_suite", f"--suite takes any of: {', '.join(known)}")
    options = replace(options, on=options.on or ["cuda"], timeout=options.timeout or _TIMEOUT)
    gpus = list(filter(is_gpu, options.on or ()))
    require(gpus, "bad_usage", "--on must name a GPU, as cuda or cuda:1. Or use accy check.")
    if answers is not None:
        is_possible = _FORMS in parts and options.ray is None
        require(is_possible, "bad_usage", f"--answers needs the suite {_FORMS}, and no --ray")
        _require_room(answers)
    options = _on_time(options)
    supersede(options.out)
    if options.ray is not None:
        return run_work(_work(options, parts, gpus, None), options)
    first = _first_gpu(gpus, None if options.target is None else as_target(options.target))
    if first is None:
        return run_work(Work([], request={"command": "qualify"}), options)  # which says why not
    gpu, target = first
    most_jobs = max(1, min(cores(), gpu.memory // _BYTES_PER_WORKER))
    options = replace(options, jobs=options.jobs or most_jobs)
    if answers is None:
        return run_work(_work(options, parts, gpus, None), options)
    if not gpu.is_real and answers.exists() and Answers.read(answers).is_real_gpu:
        raise AccyError("bad_file", f"{answers} has a real GPU's answers. Choose another file.")
    with tempfile.TemporaryDirectory(prefix="accy-") as folder:
        status = run_work(_work(options, parts, gpus, Path(folder)), options)
        forms = comparison.saved_answers(Path(folder), options.seed)
    if forms:
        origin = {**gpu.facts(), **versions(), "commit": _commit()}
        Answers(origin, gpu.is_real, target.name, forms).save(answers)
        say(f"{answers} has {len(forms):,} answers from {gpu}")
    else:
        say(f"{answers} was not written: the run ended before the GPU answered any form")
    return status


def _on_time(options: Options) -> Options:
    """Make the budget cover the whole process, from Python's start to its exit."""
    if options.budget is None:
        return options
    life, started = lifetime(), options.started
    if sys.argv[1:2] == ["qualify"]:  # or else the process is a caller's, and may be old
        started = min(started, time.monotonic() - life.seconds)
    when_idle = min(max(_ENDING_SHARE * options.budget, _LEAST_ENDING), _MOST_ENDING)
    ending = min(when_idle * life.slowdown, options.budget / 2)
    return replace(options, started=started, budget=options.budget - ending)


def _first_gpu(names: Sequence[str], target: Target | None) -> tuple[Gpu, Target] | None:
    """Describe the first GPU, but keep no context: in exclusive mode a worker needs it."""
    for executor in comparison.gpus(Panel.of(names, target)):
        assert isinstance(executor.device, CudaDevice)
        return executor.device.gpu, executor.device.target
    return None


def _require_room(answers: Path) -> None:
    """Check before the run that `answers` is writable, and is not some other kind of file."""
    is_writable = os.path.isdir(answers.parent) and os.access(answers.parent, os.W_OK)
    require(is_writable, "bad_file", f"cannot write in {answers.parent}")
    if os.path.exists(answers):
        Answers.read(answers)


def _work(options: Options, parts: Sequence[str], gpus: list[str], answers: Path | None) -> Work:
    seed, shard, is_timed = options.seed, options.shard, options.budget is not None
    suites = [name for name in SUITES if name in parts]
    first: list[Unit] = list(smoke_tests.smoke_test_units(suites, seed))
    if "kernels" in suites:
        first.append(CubinsUnit(seed))
    forms = comparison.form_units(seed, answers) if _FORMS in parts else []
    batches = suite_units(suites, seed=seed, endless=is_timed, shard=shard)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(share(forms, shard), batches))
    units: Iterable[Unit] = itertools.chain(share(first, shard), filter(None, in_turn))

    def amend(report: Report) -> None:
        report.environment = {**report.environment, "commit": _commit()}
        for gpu in (gpu for gpu in gpus if gpu not in report.unavailable):
            if gap := _gap(report, suites, gpu):
                report.unavailable[gpu] = gap
            if shard is None:  # a shard's own count would mislead once it is merged
                rows = smoke_tests.reach(report, suites, gpu)
                rows |= _forms_reached(report, gpu) if _FORMS in parts else {}
                report.tables[f"Reached on {gpu}"] = rows

    return Work(
        units if is_timed else list(units),
        required=required_cells(suites) | smoke_tests.required(suites),
        is_sample=is_timed,
        amend=amend,
        request={"command": "qualify", "suites": sorted(parts), "timed": is_timed},
        groups=frozenset(comparison.GROUP if part == _FORMS else part for part in parts),
        is_endless=is_timed,
    )


def _gap(report: Report, suites: Sequence[str], gpu: str) -> str | None:
    """Why `gpu` was not tested enough, if so. Passes in one suite do not excuse a skipped one."""
    if not report.executors[gpu].passed + report.executors[gpu].failed:
        return "no case was conclusive on it"
    for group in (*suites, comparison.GROUP):
        tally = _tally(report, group, gpu)
        if tally.skipped and tally.skipped == sum(tally):
            return f"it skipped every case of {group}"
    return None


def _tally(report: Report, group: str, gpu: str) -> Tally:
    return report.groups.get(group, {}).get(gpu, Tally())


def _forms_reached(report: Report, gpu: str) -> dict[str, str]:
    tally = _tally(report, comparison.GROUP, gpu)
    return {
        comparison.GROUP: f"{tally.passed + tally.failed:,} of {len(all_forms()):,}, "
        f"and the emulator agrees on {tally.passed:,}",
        "instructions left to the suites": ", ".join(left_to_suites()),
    }


@functools.cache
def _commit() -> str:
    """The commit of the checkout that accy runs from."""
    root = Path(accy.__file__).parents[1]
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output([*command, "--exclude=*"], text=True).strip()
    return "unknown: accy is not running from a git checkout"
