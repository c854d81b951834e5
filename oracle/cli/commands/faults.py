"""The arguments of `accy faults`."""

from typing import Annotated

import typer
from typer import Argument, Option

from oracle.cli.options import JobsOption, SeedOption, cores, names, seconds


def faults(
    patterns: Annotated[
        list[str] | None, Argument(metavar="NAME", help="Faults, stages or patterns. Default: all.")
    ] = None,
    describe: Annotated[bool, Option("--list", help="Only list them.")] = False,
    seed: SeedOption = 0,
    budget: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="How long to hunt each. Default: 3m."),
    ] = None,
    jobs: JobsOption = None,
) -> None:
    """Plant each known fault, and say whether the suites catch it."""
    from oracle.cli import faults

    chosen = faults.choose(names(patterns or None))
    if describe:
        raise typer.Exit(faults.describe(chosen))
    raise typer.Exit(faults.run(chosen, seed, budget or 180, jobs or cores()))


COMMANDS = (faults,)
