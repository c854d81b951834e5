"""Saving a run while it goes on, as often as that is cheap."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from accy.ir import AccyError
from reports import records
from reports.files import claim, reserved, write
from reports.report import Report
from reports.stored import REPORT, read

_CHECKPOINT_SECONDS = 10
_QUICK_SECONDS = 0.5


def supersede(folder: Path) -> None:
    """Mark an earlier run's pass as unfinished, or a run that dies early would seem to have passed.

    Its findings stay, since it may be this run's baseline.
    """
    if not (folder / REPORT).exists():
        return
    # Whatever is wrong with the folder, the run's own writes will say so.
    with suppress(AccyError), reserved(folder):
        if records.read_file(folder / REPORT).get("exit_status") == 0:
            earlier = Report()
            with suppress(AccyError):
                earlier = read(folder)
            note = "these are the results of an earlier run; a later one began and did not finish"
            write(replace(earlier, interrupted=True, notes=[*earlier.notes, note]), folder)


class Checkpoints:
    """Keeps what a run has found so far in its folder, in case it is killed."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        claim(self.folder)
        self._has_earlier = (self.folder / REPORT).exists()
        self._signatures: set[str] = set()
        self._ended, self._cost = time.monotonic(), 0.0

    def save(self, report: Report) -> None:
        """Write it if it has a further finding, or if it is time. Call it as often as you like."""
        signatures = {finding.signature for finding in report.findings}
        if self._has_earlier and not signatures:
            return
        started = time.monotonic()
        if signatures != self._signatures:
            pause = 0 if self._cost < _QUICK_SECONDS else 2 * self._cost
        else:
            pause = max(_CHECKPOINT_SECONDS, 50 * self._cost)
        if started - self._ended >= pause:
            # The disk may have room again later, and the last write says so if it has not.
            with suppress(AccyError):
                write(replace(report, interrupted=True, is_sample=True), self.folder)
            self._signatures, self._ended = signatures, time.monotonic()
            self._cost = self._ended - started
