import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from oracle import sources, units
from oracle.cli import main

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


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the `accy` command, as if afresh, in an empty folder but for add.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("add.py").write_text(ADD)

    def run(*arguments):
        sources.definitions.cache_clear()
        units.function_of.cache_clear()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Result(ended.value.code, *capsys.readouterr())

    return run
