"""The arguments of `accy check`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from oracle.cli.options import (
    OUT,
    BaselineOption,
    BudgetOption,
    CasesOption,
    JobsOption,
    KnownOption,
    MathOption,
    OnOption,
    Options,
    OutOption,
    RayOption,
    SeedOption,
    ShardOption,
    SuiteOption,
    TargetOption,
    TimeoutOption,
    names,
)


def check(
    paths: Annotated[
        list[str] | None,
        Argument(metavar="PATH", help=".py files, FILE::NAME, .accy and .mlir files, and folders."),
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Your own inputs, by parameter name.")
    ] = None,
    on: OnOption = None,
    suite: SuiteOption = None,
    freedoms: MathOption = None,
    target: TargetOption = None,
    seed: SeedOption = 0,
    cases: CasesOption = None,
    budget: BudgetOption = None,
    timeout: TimeoutOption = None,
    jobs: JobsOption = None,
    shard: ShardOption = None,
    ray: RayOption = None,
    known: KnownOption = None,
    baseline: BaselineOption = None,
    out: OutOption = OUT,
) -> None:
    """Judge programs and launches, or with no path the suites."""
    options = Options(
        names(on), target, seed, jobs, budget, timeout, shard, ray, known, baseline, out
    )
    from oracle.cli.check import Request, run

    raise typer.Exit(run(Request(paths or [], names(suite), inputs, freedoms, cases), options))


COMMANDS = (check,)
