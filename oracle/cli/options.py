"""The options that commands share, and their exit statuses."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

TIMEOUT = 300
OUT = Path("accy-report")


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
    """The options of any run. The budget is counted from `started`."""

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


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
