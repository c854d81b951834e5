"""The commands' names, arguments and help."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from oracle.cli.options import JobsOption, MathOption, SeedOption, TargetOption, cores, seconds

app = typer.Typer(
    help="Does this program compute the right numbers, and if not, where does it go wrong?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Stage(StrEnum):
    GRAPH = "graph"
    PLAN = "plan"
    KERNEL = "kernel"
    LLVM = "llvm"
    ASM = "asm"
    PTX = "ptx"


@app.command()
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
    timeout: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="When a case counts as hung. Default: 5m."),
    ] = None,
    jobs: JobsOption = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where the report goes.")] = Path(
        "accy-report"
    ),
) -> None:
    """Judge programs and launches, or with no path the suites."""
    from oracle.cli.check import Request, run
    from oracle.runner import Limits

    request = Request(paths or [], _names(suite), inputs, freedoms, seed, cases)
    limits = Limits(jobs or cores(), budget or math.inf, timeout or 300)
    raise typer.Exit(run(request, _names(on), target, limits, out))


@app.command()
def show(
    path: Annotated[str, Argument(metavar="PATH", help="A .py or .accy file, or FILE::NAME.")],
    stage: Annotated[Stage, Option(help="What to print.")] = Stage.GRAPH,
    freedoms: MathOption = None,
    target: TargetOption = None,
) -> None:
    """Print a program or kernel at one stage of compiling."""
    from oracle.cli.show import text

    print(text(path, stage, freedoms, target).rstrip("\n"))


@app.command()
def sweep(
    op: Annotated[str, Argument(metavar="OP", help="A scalar op, such as exp.")],
    dtype: Annotated[str, Option(metavar="FORMAT", help="Its operands' format.")] = "f32",
    on: Annotated[str, Option(metavar="NAME", help="The device.")] = "cpu",
    cases: Annotated[
        int | None,
        Option(
            "--cases",
            "--samples",
            min=1,
            metavar="N",
            help="Inputs to try. Default: all, up to 2^32 of them, and else a million.",
        ),
    ] = None,
    rounding: Annotated[str, Option(metavar="MODE", help="The rounding mode.")] = "nearest_even",
    freedoms: MathOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
) -> None:
    """Measure the error of one op over all or many inputs."""
    from oracle.cli.sweep import run

    raise typer.Exit(
        run(op, dtype, on, cases, rounding, freedoms or "strict", seed, jobs or cores())
    )


@app.command()
def doctor() -> None:
    """Say which executors work here, and what to install for the others."""
    from oracle.cli.doctor import run

    raise typer.Exit(run())


def _names(values: list[str] | None) -> list[str] | None:
    """The names in an option that may be repeated, and may list several."""
    if values is None:
        return None
    names = (name.strip() for value in values for name in value.split(","))
    return list(dict.fromkeys(filter(None, names)))
