"""The arguments of the commands that work on saved cases and reports."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from oracle.cli.options import (
    OUT,
    TIMEOUT,
    BaselineOption,
    JobsOption,
    KnownOption,
    OutOption,
    TargetOption,
    TimeoutOption,
    names,
    seconds,
)

_CaseArgument = Annotated[Path, Argument(metavar="CASE", help="A folder in a report's cases/.")]
_CaseOnOption = Annotated[
    list[str] | None, Option("--on", metavar="NAMES", help="Executors. Default: the case's own.")
]


def replay(
    case: _CaseArgument,
    on: _CaseOnOption = None,
    target: TargetOption = None,
    timeout: TimeoutOption = None,
) -> None:
    """Judge a saved case again."""
    from oracle.cli.replay import Request, replay

    raise typer.Exit(replay(Request(case, names(on), target, timeout or TIMEOUT)))


def reduce(
    case: _CaseArgument,
    on: _CaseOnOption = None,
    target: TargetOption = None,
    timeout: TimeoutOption = None,
    budget: Annotated[
        float | None, Option(parser=seconds, metavar="TIME", help="How long to try. Default: 2m.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for it. Default: CASE-reduced.")
    ] = None,
) -> None:
    """Shrink a saved case while it fails in the same way."""
    from oracle.cli.replay import Request, reduce

    request = Request(case, names(on), target, timeout or TIMEOUT)
    raise typer.Exit(reduce(request, budget or 120, out))


def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR", help="Runs' folders: whole runs, or shards.")
    ],
    known: KnownOption = None,
    baseline: BaselineOption = None,
    timeout: TimeoutOption = None,
    jobs: JobsOption = None,
    out: OutOption = OUT,
) -> None:
    """Merge runs, and compare them with a baseline."""
    from oracle.cli.report import Request, run

    raise typer.Exit(run(Request(folders, known, baseline, jobs, timeout or TIMEOUT), out))


COMMANDS = (replay, reduce, report)
