"""`accy qualify`: all that there is to check on a GPU, most valuable first."""

from __future__ import annotations

import functools
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import accy
from accy.ir import as_target, require
from accy.runtime.cuda import CudaDevice
from oracle.cli.conduct import Work, conduct
from oracle.cli.options import Options, Status
from oracle.environment import versions
from oracle.executors import Panel
from oracle.qualify import comparison, tours
from oracle.qualify.answers import Answers
from oracle.qualify.cubins import CubinsUnit
from oracle.qualify.forms import all_forms, left_to_suites
from oracle.units import Unit, share, suite_units
from oracle.worker import is_gpu
from properties import SUITES
from reports import Report
from reports.model import Cell, Tally

# In seconds. A case takes a GPU far less, and each hang costs this much of the budget.
_TIMEOUT = 30
# The most seconds of a budget that are kept for saving answers, and for a busy machine's exit.
_RESERVE = 20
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
    target = None if options.target is None else as_target(options.target)
    if options.ray is None and not Panel.of(gpus, target).executors:
        return conduct(Work([]), options)  # which reports why there is none
    if options.budget:
        options = replace(options, budget=options.budget - min(options.budget / 20, _RESERVE))
    if answers is None:
        return conduct(_work(options, parts, gpus, None), options)
    with tempfile.TemporaryDirectory(prefix="accy-") as folder:
        status = conduct(_work(options, parts, gpus, Path(folder)), options)
        forms = comparison.saved_answers(Path(folder), options.seed)
    if forms:
        device = accy.device(gpus[0], target=options.target)
        assert isinstance(device, CudaDevice)
        origin = {**device.gpu.facts(), **versions(), "commit": _commit()}
        Answers(origin, device.gpu.is_real, device.target.name, forms).save(answers)
        print(f"{answers} has {len(forms):,} answers from {device.gpu}")
    return status


def _require_room(answers: Path) -> None:
    """Refuse before the run, and never write over a file of another kind."""
    require(os.access(answers.parent, os.W_OK), "bad_file", f"cannot write in {answers.parent}")
    if answers.exists():
        Answers.read(answers)


def _work(options: Options, parts: Sequence[str], gpus: list[str], answers: Path | None) -> Work:
    seed, shard, is_timed = options.seed, options.shard, options.budget is not None
    suites = [name for name in SUITES if name in parts]
    first: list[Unit] = [*tours.tours(suites, seed), *[CubinsUnit(seed)] * ("kernels" in suites)]
    forms = comparison.form_units(seed, answers) if _FORMS in parts else []
    batches = suite_units(suites, seed=seed, endless=is_timed, shard=shard)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(share(forms, shard), batches))
    units: Iterable[Unit] = itertools.chain(share(first, shard), filter(None, in_turn))

    def amend(report: Report) -> None:
        report.environment = {**report.environment, "commit": _commit()}
        for gpu in (gpu for gpu in gpus if gpu not in report.unavailable):
            tally = report.executors[gpu]
            if not tally.passed + tally.failed:
                report.unavailable[gpu] = "no case was conclusive on it"
            if shard is None:  # a shard's own count would mislead once it is merged
                rows = tours.reach(report, suites, gpu)
                rows |= _forms_reached(report, gpu) if _FORMS in parts else {}
                report.tables[f"Reached on {gpu}"] = rows

    return Work(
        units if is_timed else list(units),
        required=frozenset(Cell(*cell) for name in suites for cell in SUITES[name].cells)
        | tours.required(suites),
        is_sample=is_timed,
        amend=amend,
        request={"command": "qualify", "suites": sorted(parts), "timed": is_timed},
    )


def _forms_reached(report: Report, gpu: str) -> dict[str, str]:
    tally = report.groups.get(comparison.GROUP, {}).get(gpu, Tally())
    return {
        comparison.GROUP: f"{tally.passed + tally.failed:,} of {len(all_forms()):,}, "
        f"and the emulator agrees on {tally.passed:,}",
        "instructions left to the suites": ", ".join(left_to_suites()),
    }


@functools.cache
def _commit() -> str:
    """Of the checkout that accy runs from."""
    root = Path(accy.__file__).parents[1]
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output([*command, "--exclude=*"], text=True).strip()
    return "unknown: accy is not running from a git checkout"
