"""The generated suites, as a test for each batch."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from accy_startup.listener import listener
from oracle.cli.options import TIMEOUT
from oracle.executors.registry import Panel
from oracle.reducer.findings import QUICK_BUDGET
from oracle.running.environment import new_report
from oracle.running.pool import Pool
from oracle.running.runner import Runner
from oracle.running.units import SuiteUnit
from properties import SUITES
from reports import Report

# A suite with a coverage matrix always runs whole.
_QUICK_BATCHES = 3

_panel = functools.cache(Panel.of)


def units(profile: str, seed: int) -> list[SuiteUnit]:
    return [
        SuiteUnit(name, seed, batch)
        for name, suite in SUITES.items()
        for batch in range(suite.batches)
        if profile == "nightly" or suite.cells or batch < _QUICK_BATCHES
    ]


@dataclass(frozen=True)
class Batch:
    unit: SuiteUnit
    pool: Pool

    def check(self) -> Report:
        """Judge it in a worker process, so that a crash or a hang is a finding like any other."""
        caller, runner = listener(), Runner(self.pool, TIMEOUT)
        report = new_report(_panel(caller.on), self.unit.seed)
        try:
            runner.check([self.unit], report, None, lambda done: None)
            runner.reduce(report, None, QUICK_BUDGET, lambda done: None)
        except BaseException:  # or the next test would get what is left of this one's results
            self.pool.cancel()
            raise
        caller.heard.append(report)
        return report
