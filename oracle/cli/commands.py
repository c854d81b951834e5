"""The commands' names, arguments and help. Each does its work in a module of its own."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer import Argument, Option

from oracle.cli.options import OUT, TIMEOUT, Options, Shard, Status, cores

if TYPE_CHECKING:
    from accy.ir import Rounding

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}

app = typer.Typer(
    help="Does this program compute the right numbers, and if not, where does it go wrong?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Stage(StrEnum):
    GRAPH = "graph"
    PLAN = "plan"
    TILE = "tile"
    KERNEL = "kernel"
    LLVM = "llvm"
    ASM = "asm"
    PTX = "ptx"


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise typer.BadParameter(f"{text!r} is not I/N with I from 1 to N, such as 2/8")
    return Shard(map(int, match.groups()))


def seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?([smh]?)", text.strip().lower())
    if match is None or not float(match[1]):
        raise typer.BadParameter(f"{text!r} is not a length of time, such as 90s, 10m or 2h")
    return float(match[1]) * _SECONDS[match[2]]


def names(values: list[str] | None) -> list[str] | None:
    """The names in an option that may be repeated, and may list several."""
    if values is None:
        return None
    names = (name.strip() for value in values for name in value.split(","))
    return list(dict.fromkeys(filter(None, names)))


OnOption = Annotated[
    list[str] | None,
    Option("--on", metavar="NAMES", help="Executors. Default: interp,cpu,emu, and cuda on a GPU."),
]
SuiteOption = Annotated[
    list[str] | None,
    Option("--suite", metavar="NAMES", help="Any of ops,kernels,programs,thresholds,chains."),
]
MathOption = Annotated[
    str | None,
    Option(
        "--math",
        metavar="FREEDOMS",
        help="strict, fast, or freedoms such as contract,approx. Default: the program's own.",
    ),
]
TargetOption = Annotated[
    str | None,
    Option(
        "--target",
        metavar="NAME",
        help="sm_75, sm_80, sm_90, sm_90a, avx2, avx512, avx512bf16, neon.",
    ),
]
SeedOption = Annotated[
    int, Option("--seed", min=0, metavar="N", help="The seed for all generated values.")
]
JobsOption = Annotated[
    int | None,
    Option(
        "-j", "--jobs", min=1, metavar="N", help="Worker processes. Default: one for each core."
    ),
]
TimeoutOption = Annotated[
    float | None,
    Option(
        "--timeout",
        parser=seconds,
        metavar="TIME",
        help="Time limit for a case. Default: 5m, or less under a short budget.",
    ),
]
CasesOption = Annotated[
    int | None, Option("--cases", min=1, metavar="N", help="Cases for each suite or program.")
]
BudgetOption = Annotated[
    float | None,
    Option("--budget", parser=seconds, metavar="TIME", help="Run for this long, as in 10m."),
]
ShardOption = Annotated[
    Shard | None,
    Option("--shard", parser=_shard, metavar="I/N", help="Run part I of N, counting from 1."),
]
RayOption = Annotated[
    str | None,
    Option("--ray", metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT, or auto."),
]
KnownOption = Annotated[
    Path | None,
    Option("--known", metavar="FILE.toml", help="Accepted findings, which do not fail the run."),
]
BaselineOption = Annotated[
    Path | None,
    Option("--baseline", metavar="DIR", help="An earlier report to compare findings with."),
]
OutOption = Annotated[Path, Option("--out", metavar="DIR", help="Where the report goes.")]
CaseArgument = Annotated[Path, Argument(metavar="CASE", help="A folder in a report's cases/.")]
CaseOnOption = Annotated[
    list[str] | None, Option("--on", metavar="NAMES", help="Executors. Default: the case's own.")
]
GpuTargetOption = Annotated[
    str | None, Option("--target", metavar="NAME", help="sm_75, sm_80 or sm_90.")
]


@app.command()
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
    standard: Annotated[
        str,
        Option(
            metavar="NAME",
            help="default, or accuracy: as close to the true value as a sound implementation.",
        ),
    ] = "default",
    allow: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="What results may show, such as tf32 or bf16_accumulator."),
    ] = None,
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
    """Check your programs and kernel launches. With no PATH, run the generated suites."""
    options = Options(
        names(on), target, seed, jobs, budget, timeout, shard, ray, known, baseline, out
    )
    from oracle.cli.check import Request, run

    request = Request(
        paths or [], names(suite), inputs, freedoms, cases, standard, names(allow) or ()
    )
    raise typer.Exit(run(request, options))


@app.command()
def replay(
    case: CaseArgument,
    on: CaseOnOption = None,
    target: TargetOption = None,
    timeout: TimeoutOption = None,
) -> None:
    """Run a saved case again, to see whether it still fails."""
    from oracle.cli.replay import Request, replay

    raise typer.Exit(replay(Request(case, names(on), target, timeout or TIMEOUT)))


@app.command()
def reduce(
    case: CaseArgument,
    on: CaseOnOption = None,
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


@app.command()
def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR", help="Report folders of whole runs or of shards.")
    ],
    known: KnownOption = None,
    baseline: BaselineOption = None,
    timeout: TimeoutOption = None,
    jobs: JobsOption = None,
    out: OutOption = OUT,
) -> None:
    """Merge runs, and compare them with a baseline."""
    from oracle.cli.report import run

    raise typer.Exit(run(folders, known, baseline, jobs or cores(), timeout or TIMEOUT, out))


@app.command()
def show(
    path: Annotated[
        str, Argument(metavar="PATH", help="A .py, .accy or .mlir file, or FILE::NAME.")
    ],
    stage: Annotated[_Stage, Option(help="What to print.")] = _Stage.GRAPH,
    freedoms: MathOption = None,
    target: TargetOption = None,
) -> None:
    """Print a program or kernel at one stage of compiling."""
    from oracle.cli.console import write_listing
    from oracle.cli.show import text

    write_listing(text(path, stage, freedoms, target))


@app.command()
def profile(
    path: Annotated[
        str, Argument(metavar="PATH", help="A .py, .accy or .mlir file, or FILE::NAME.")
    ],
    on: Annotated[str, Option(metavar="NAME", help="The device.")] = "cpu",
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Your own inputs, by parameter name.")
    ] = None,
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="List only the N slowest kernels.")
    ] = None,
    freedoms: MathOption = None,
    target: TargetOption = None,
) -> None:
    """Time each kernel of a program."""
    from oracle.cli.console import write_listing
    from oracle.cli.profile import tables

    for table in tables(path, on, freedoms, target, inputs, top):
        write_listing(table)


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
            help="Inputs to try. Default: all if there are at most 2^32, else a million.",
        ),
    ] = None,
    rounding: Annotated[str, Option(metavar="MODE", help="The rounding mode.")] = "nearest_even",
    freedoms: MathOption = None,
    seed: SeedOption = 0,
    jobs: JobsOption = None,
    target: TargetOption = None,
) -> None:
    """Measure the error of one op over all or many inputs."""
    from accy.runtime.devices import device_names
    from oracle.cli import console
    from oracle.executors.registry import require_known
    from oracle.sweep import sweep

    require_known(on, device_names())
    with console.progress_bar("sweeping") as update:
        result = sweep(
            op,
            dtype,
            device=on,
            target=target,
            samples=cases,
            rounding=cast("Rounding", rounding),
            math=freedoms or "strict",
            seed=seed,
            processes=jobs or cores(),
            progress=update,
        )
    console.write(f"{result}\n", sys.stdout)
    raise typer.Exit(Status.OK if result.ok else Status.FINDINGS)


@app.command()
def doctor() -> None:
    """List the executors that work on this machine, and what the others need."""
    from oracle.cli.doctor import run

    raise typer.Exit(run())


@app.command()
def faults(
    patterns: Annotated[
        list[str] | None, Argument(metavar="NAME", help="Faults, stages or patterns. Default: all.")
    ] = None,
    describe: Annotated[bool, Option("--list", help="List the faults, and run nothing.")] = False,
    seed: SeedOption = 0,
    budget: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="Time limit for each fault. Default: 3m."),
    ] = None,
    jobs: JobsOption = None,
    mutants: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="Try N random mutants of the passes and schedules instead."
        ),
    ] = None,
) -> None:
    """Plant each known fault, and say whether the suites catch it."""
    from accy.ir import require
    from oracle.cli import faults

    if mutants:
        require(not (patterns or describe), "bad_usage", "--mutants takes no NAME and no --list")
        raise typer.Exit(faults.run_sample(mutants, seed, budget or 180, jobs or cores()))
    chosen = faults.choose(names(patterns or None))
    if describe:
        raise typer.Exit(faults.describe(chosen))
    raise typer.Exit(faults.run(chosen, seed, budget or 180, jobs or cores()))


@app.command()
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
        list[str] | None,
        Option(metavar="NAMES", help="Any of ops,kernels,programs,thresholds,chains,forms."),
    ] = None,
    answers: Annotated[
        Path | None,
        Option(metavar="FILE.json.xz", help="Save the GPU's answer to each instruction form."),
    ] = None,
    target: GpuTargetOption = None,
    seed: SeedOption = 0,
    timeout: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="Time limit for a case. Default: 30s."),
    ] = None,
    jobs: JobsOption = None,
    shard: ShardOption = None,
    ray: RayOption = None,
    known: KnownOption = None,
    baseline: BaselineOption = None,
    out: OutOption = OUT,
) -> None:
    """Run the suites on a GPU, and compare the emulator with that GPU."""
    options = Options(
        names(on), target, seed, jobs, budget, timeout, shard, ray, known, baseline, out
    )
    from oracle.cli.qualify import run

    raise typer.Exit(run(options, names(suite), answers))


# All that follows the script's name is the script's.
@app.command(context_settings={"allow_interspersed_args": False})
def emulate(
    command: Annotated[
        list[str],
        Argument(metavar="SCRIPT", help="A Python file, and then its own arguments."),
    ],
    is_module: Annotated[
        bool, Option("-m", help="SCRIPT is a module, as in: -m pytest tests/")
    ] = False,
    target: GpuTargetOption = None,
    gpus: Annotated[int, Option(min=0, max=64, metavar="N", help="How many GPUs there are.")] = 1,
    inject: Annotated[
        list[str] | None,
        Option(
            metavar="FAULT[:OPCODE]",
            help="Break kernels that have this instruction: rounding, address or hang.",
        ),
    ] = None,
    sample_blocks: Annotated[
        int | None,
        Option(
            min=2,
            max=2**20,
            metavar="N",
            help="Run only N blocks of a larger launch: the first, the last and a sample.",
        ),
    ] = None,
    known: KnownOption = None,
    out: OutOption = OUT,
) -> None:
    """Run an unchanged GPU program or test suite on the emulator. It needs a C compiler."""
    from oracle.cli.emulate import Request, run

    faults = names(inject) or []
    raise typer.Exit(
        run(Request(command, is_module, target, gpus, faults, sample_blocks, known, out))
    )
