"""`accy report`, and the end of every run: its folder, its terminal form and its status."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import reports
from accy.ir import AccyError, require
from oracle.cli.baseline import compare
from oracle.cli.options import Status, cores
from oracle.cli.screen import show
from oracle.runner import Runner
from reports import Report, files


@dataclass(frozen=True)
class Request:
    """`known` and `baseline`, where given, replace those that the runs were made with."""

    folders: Sequence[Path]
    known: Path | None
    baseline: Path | None
    jobs: int | None
    timeout: float


def run(request: Request, out: Path) -> Status:
    runs: dict[str, Report] = {}
    for position, folder in enumerate(request.folders):
        runs[str(folder)] = reports.read(folder)
        twins = [other for other in request.folders[:position] if other.samefile(folder)]
        require(not twins, "bad_merge", f"{folder} is given twice")
    report = reports.merge(runs)
    if request.known is not None:
        report.known = reports.read_known(request.known)
    if request.baseline is not None:
        baseline = reports.read(request.baseline)
        files.claim(out)
        with Runner.local(request.jobs or cores(), request.timeout) as runner:
            compare(report, baseline, runner)
    return publish(report, out)


def publish(report: Report, out: Path) -> Status:
    try:
        reports.write(report, out)
    except AccyError:
        show(reports.render(report))
        raise
    show(reports.render(report, out))
    return Status(report.exit_status)
