"""The arguments of `accy show`, `accy sweep` and `accy doctor`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from oracle.cli.options import JobsOption, MathOption, SeedOption, TargetOption, cores


class _Stage(StrEnum):
    GRAPH = "graph"
    PLAN = "plan"
    TILE = "tile"
    KERNEL = "kernel"
    LLVM = "llvm"
    ASM = "asm"
    PTX = "ptx"


def show(
    path: Annotated[
        str, Argument(metavar="PATH", help="A .py, .accy or .mlir file, or FILE::NAME.")
    ],
    stage: Annotated[_Stage, Option(help="What to print.")] = _Stage.GRAPH,
    freedoms: MathOption = None,
    target: TargetOption = None,
) -> None:
    """Print a program or kernel at one stage of compiling."""
    from oracle.cli.screen import write_listing
    from oracle.cli.show import text

    write_listing(text(path, stage, freedoms, target))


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
    target: TargetOption = None,
) -> None:
    """Measure the error of one op over all or many inputs."""
    from oracle.cli.sweep import run

    math, workers = freedoms or "strict", jobs or cores()
    raise typer.Exit(run(op, dtype, on, cases, rounding, math, seed, workers, target=target))


def doctor() -> None:
    """Say which executors work here, and what the others need."""
    from oracle.cli.doctor import run

    raise typer.Exit(run())


COMMANDS = (show, sweep, doctor)
