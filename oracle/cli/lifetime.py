"""How long this process has been at work, and how much of that it spent waiting for a core."""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple

_STATISTICS = Path("/proc/self/schedstat")


class Lifetime(NamedTuple):
    """In seconds. Both go on through an `exec`, such as that of `accy emulate`.

    A process's age would also count the sleep of a shell that became its last command.
    """

    running: float
    waiting: float

    @property
    def seconds(self) -> float:
        return self.running + self.waiting

    @property
    def slowdown(self) -> float:
        """How many times longer work takes than on an idle machine."""
        return self.seconds / self.running if self.running else 1


def lifetime() -> Lifetime:
    try:
        running, waiting, _ = map(int, _STATISTICS.read_text(encoding="ascii").split())
    except OSError:  # only Linux tells
        return Lifetime(time.thread_time(), 0)
    return Lifetime(running / 1e9, waiting / 1e9)
