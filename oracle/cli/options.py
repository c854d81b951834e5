"""The options that commands share, and their exit statuses."""

import os
import re
from enum import IntEnum
from typing import Annotated

import typer
from typer import Option

TIMEOUT = 300
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


class Status(IntEnum):
    OK = 0
    FINDINGS = 1
    BAD_INPUT = 2
    INCOMPLETE = 3
    INTERNAL_ERROR = 4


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
    Option("--target", metavar="NAME", help="sm_75, sm_80, sm_90, avx2, avx512 or neon."),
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
        "--timeout", parser=seconds, metavar="TIME", help="When a case counts as hung. Default: 5m."
    ),
]
