import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from oracle.cli import main
from oracle.discovery import sources
from oracle.running import pool, units, worker

ADD = """
import accy
add = accy.trace(lambda a, b: a + b, *[accy.spec(accy.f32, n=101)] * 2)
"""


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [" ".join(line.split()) for line in self.out.splitlines()]

    @property
    def report(self):
        return json.loads(Path("accy-report/report.json").read_text())


class InlinePool:
    """It does a worker's jobs in this process, which saves the second that starting one takes."""

    def __init__(self, size):
        self.size, self._events = size, []
        worker._panel.cache_clear()

    def submit(self, job):
        sent = []
        sent.append(pool._perform(_piped(job), SimpleNamespace(send=sent.append)))
        self._events += [(job, _piped(value)) for kind, value in sent if kind != "step"]

    def events(self, seconds):
        events, self._events = self._events, []
        return events

    def cancel(self):
        self._events = []


def _piped(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the `accy` command, as if afresh, in an empty folder but for add.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("add.py").write_text(ADD)

    def run(*arguments, inline=False):
        for module in ("oracle.running.runner", "oracle.cli.run"):
            monkeypatch.setattr(f"{module}.LocalPool", InlinePool if inline else pool.LocalPool)
        sources.contents.cache_clear()
        units.function_of.cache_clear()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Result(ended.value.code, *capsys.readouterr())

    return run
