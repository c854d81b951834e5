"""The arguments of the commands that need a CUDA driver, or stand in for one."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from oracle.cli.options import (
    OUT,
    BaselineOption,
    JobsOption,
    KnownOption,
    Options,
    OutOption,
    RayOption,
    SeedOption,
    ShardOption,
    names,
    seconds,
)

_GpuTargetOption = Annotated[
    str | None, Option("--target", metavar="NAME", help="sm_75, sm_80 or sm_90.")
]


def qualify(
    budget: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="Run for this long. Default: each suite once."),
    ] = None,
    on: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="The GPU, as in cuda:1, and any others. Default: cuda."),
    ] = None,
    suite: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Any of ops,kernels,programs,forms.")
    ] = None,
    answers: Annotated[
        Path | None,
        Option(metavar="FILE.json.xz", help="Save the GPU's answer to each instruction form."),
    ] = None,
    target: _GpuTargetOption = None,
    seed: SeedOption = 0,
    timeout: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="When a case counts as hung. Default: 30s."),
    ] = None,
    jobs: JobsOption = None,
    shard: ShardOption = None,
    ray: RayOption = None,
    known: KnownOption = None,
    baseline: BaselineOption = None,
    out: OutOption = OUT,
) -> None:
    """Run the suites on a GPU, and hold the emulator against it."""
    options = Options(
        names(on), target, seed, jobs, budget, timeout, shard, ray, known, baseline, out
    )
    from oracle.cli.qualify import run

    raise typer.Exit(run(options, names(suite), answers))


def emulate(
    command: Annotated[
        list[str],
        Argument(metavar="SCRIPT", help="A Python file, and then its own arguments."),
    ],
    is_module: Annotated[
        bool, Option("-m", help="SCRIPT is a module, as in: -m oracle check --on cuda")
    ] = False,
    target: _GpuTargetOption = None,
    gpus: Annotated[int, Option(min=0, max=64, metavar="N", help="How many GPUs there are.")] = 1,
    inject: Annotated[
        list[str] | None,
        Option(
            metavar="FAULT[:OPCODE]",
            help="Break kernels that have this instruction: rounding, address or hang.",
        ),
    ] = None,
) -> None:
    """Run an unchanged cuda-python program on the emulator. It needs a C compiler."""
    from oracle.cli.emulate import run

    run(command, is_module, target, gpus, names(inject) or [])


COMMANDS = (qualify, emulate)
# All that follows the script's name is the script's.
SETTINGS: dict[Callable[..., None], dict[str, Any]] = {emulate: {"allow_interspersed_args": False}}
