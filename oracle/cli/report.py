"""`accy report`, and the end of every run: its folder, its terminal form and its status."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import reports
from accy.ir import AccyError, require
from oracle.cli.baseline import compare
from oracle.cli.console import show
from oracle.cli.options import Status
from oracle.running.runner import Runner
from reports import Report, files
from reports.checkpoints import supersede
from reports.terminal import as_text


def run(
    folders: Sequence[Path],
    known: Path | None,
    baseline: Path | None,
    jobs: int,
    timeout: float,
    out: Path,
) -> Status:
    """`known` and `baseline`, where given, replace those that the runs were made with."""
    runs: dict[str, Report] = {}
    for position, folder in enumerate(folders):
        runs[str(folder)] = reports.read(folder)
        twins = [other for other in folders[:position] if other.samefile(folder)]
        require(not twins, "bad_merge", f"{folder} is given twice")
    report = reports.merge(runs)
    if known is not None:
        report.known = reports.read_known(known)
    earlier = None if baseline is None else reports.read(baseline)
    with files.reserved(out):
        if earlier is not None:
            supersede(out)
            with Runner.local(jobs, timeout) as runner:
                compare(report, earlier, runner)
        return publish(report, out, verbose=True)


def publish(report: Report, out: Path, *, verbose: bool = False) -> Status:
    try:
        reports.write(report, out)
    except AccyError:
        show(as_text(report, None, verbose=True))
        raise
    show(as_text(report, out, verbose=verbose))
    return Status(report.exit_status)
