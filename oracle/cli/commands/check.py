"""The arguments of `accy check`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from oracle.cli.options import (
    TIMEOUT,
    JobsOption,
    MathOption,
    SeedOption,
    TargetOption,
    TimeoutOption,
    cores,
    names,
    seconds,
)


def check(
    paths: Annotated[
        list[str] | None,
        Argument(metavar="PATH", help=".py files, FILE::NAME, .accy files and folders."),
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Your own inputs, by parameter name.")
    ] = None,
    on: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Executors. Default: interp,cpu,emu, and cuda on a GPU."),
    ] = None,
    suite: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Any of ops,kernels,programs.")
    ] = None,
    freedoms: MathOption = None,
    target: TargetOption = None,
    seed: SeedOption = 0,
    cases: Annotated[
        int | None, Option(min=1, metavar="N", help="Cases for each suite or program.")
    ] = None,
    budget: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="Run the suites for this long, as in 10m."),
    ] = None,
    timeout: TimeoutOption = None,
    jobs: JobsOption = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where the report goes.")] = Path(
        "accy-report"
    ),
) -> None:
    """Judge programs and launches, or with no path the suites."""
    from oracle.cli.check import Request, run
    from oracle.runner import Limits

    request = Request(paths or [], names(suite), inputs, freedoms, seed, cases)
    limits = Limits(jobs or cores(), budget or math.inf, timeout or TIMEOUT)
    raise typer.Exit(run(request, names(on), target, limits, out))


COMMANDS = (check,)
