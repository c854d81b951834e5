"""`accy doctor`: each executor runs a small program, or says why it cannot; then the extras."""

from __future__ import annotations

from rich.text import Text

import accy
from accy.host.extras import EXTRAS
from fakegpu.driver.library import compiler
from oracle.cli.console import say, show
from oracle.cli.options import Status
from oracle.executors.registry import DEFAULT_EXECUTORS, Panel, executor_names
from oracle.library import check
from oracle.running.environment import versions
from reports.wording import printable


def run() -> Status:
    program = accy.trace(lambda a, b: accy.sqrt(a * a + b), *[accy.spec(accy.f32, n=37)] * 2)
    working = set()
    say(", ".join(f"{name} {number}" for name, number in versions().items()))
    for name in dict.fromkeys((*DEFAULT_EXECUTORS, *executor_names())):
        panel = Panel.of(name)
        if panel.unavailable:
            _row(name, "absent", "yellow", panel.unavailable[name])
        elif report := check(program, on=panel.executors):
            working.add(name)
            _row(name, "works", "green", panel.executors[0].description)
        else:
            causes = ", ".join(sorted({finding.cause for finding in report.findings}))
            _row(name, "fails", "red", f"{report.summary}: {causes}. Run: accy check --on {name}")
    _extras()
    return Status.OK if working.issuperset(DEFAULT_EXECUTORS) else Status.INCOMPLETE


def _extras() -> None:
    for extra in EXTRAS.values():
        if installed := extra.installed():
            name, number = next(iter(installed.items()))
            _row(f".[{extra.name}]", "found", "green", f"for {extra.purpose}: {name} {number}")
        else:
            _row(f".[{extra.name}]", "absent", "yellow", f"for {extra.purpose}, {extra.advice}")
    if path := compiler():
        _row("C compiler", "found", "green", f"for accy emulate: {path}")
    else:
        advice = "run `apt install gcc` or the like"
        _row("C compiler", "absent", "yellow", f"for accy emulate, {advice}")


def _row(name: str, state: str, style: str, remark: str) -> None:
    show(Text.assemble(f"{printable(name):10} ", (f"{state:8}", style), printable(remark).strip()))
