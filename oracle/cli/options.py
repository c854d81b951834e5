"""The options that commands share, and their exit statuses."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

TIMEOUT = 300
OUT = Path("accy-report")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


class Status(IntEnum):
    OK = 0
    FINDINGS = 1
    BAD_INPUT = 2
    INCOMPLETE = 3
    INTERNAL_ERROR = 4


class Shard(tuple[int, int]):
    """I and N of "I/N". Typer would take a plain tuple for two arguments."""


@dataclass(frozen=True)
class Options:
    """How to run, whatever the work is. The budget counts from the making of this."""

    on: Sequence[str] | None = None
    target: str | None = None
    seed: int = 0
    jobs: int | None = None
    budget: float | None = None
    timeout: float | None = None
    shard: Shard | None = None
    ray: str | None = None
    known: Path | None = None
    baseline: Path | None = None
    out: Path = OUT
    started: float = field(default_factory=time.monotonic)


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


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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
    list[str] | None, Option("--suite", metavar="NAMES", help="Any of ops,kernels,programs.")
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
    Option("--target", metavar="NAME", help="sm_75, sm_80, sm_90, avx2, avx512, avx512bf16, neon."),
]
SeedOption = Annotated[
    int, Option("--seed", min=0, metavar="N", help="Fixes all generated values.")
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
        help="When a case counts as hung. Default: 5m, or less under a short budget.",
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
    Option("--baseline", metavar="DIR", help="An earlier report, to tell new, known and fixed."),
]
OutOption = Annotated[Path, Option("--out", metavar="DIR", help="Where the report goes.")]
