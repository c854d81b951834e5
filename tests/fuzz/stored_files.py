"""report.json, case.json, a known file or an .npz file's array, through to showing what was read.

The bytes are tried as each of those, since three of the four give up at once.
"""

import functools
import json
import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import reports
from accy import AccyError
from oracle.cli.cases import open_case
from reports.arrays import read_npz
from reports.cases import case_files
from reports.junit import as_junit
from reports.model import Shard
from reports.page import as_page
from reports.stored import as_json
from tests.fuzz.support import fuzz
from tests.reports.samples import flushed, full_report, report

STORED = Path(__file__).parents[1] / "stored" / "v1"
CASES = sorted((STORED / "report" / "cases").iterdir())


def _samples():
    whole = full_report()
    yield as_json(replace(whole, findings=whole.findings[:1], shards=(Shard(1, 2),)))
    record = json.loads((STORED / "report" / "report.json").read_bytes())
    for finding in record["findings"]:
        yield json.dumps({**record, "findings": [finding], "coverage": []}, indent=1).encode()
    for case in CASES:
        yield (case / "case.json").read_bytes()
    yield (STORED / "known.toml").read_bytes()
    with zipfile.ZipFile(CASES[0] / "inputs.npz") as archive:
        yield from map(archive.read, archive.namelist())


SAMPLES = list(_samples())


@functools.cache
def _scratch():
    """A report with every case that the samples name. It is removed when Python exits."""
    scratch = tempfile.TemporaryDirectory()
    reports.write(full_report(), scratch.name)
    shutil.copytree(STORED / "report", scratch.name, dirs_exist_ok=True)
    return scratch


def _as_report(data, folder):
    (folder / "report.json").write_bytes(data)
    return reports.read(folder)


def _as_case(data, folder):
    name = next((case.name for case in CASES if case.name.encode() in data), CASES[0].name)
    case = folder / "loose" / name
    if not case.exists():
        shutil.copytree(folder / "cases" / name, case)
    (case / "case.json").write_bytes(data)
    return report(open_case(case))


def _as_known(data, folder):
    (folder / "known.toml").write_bytes(data)
    return report(flushed(), known=reports.read_known(folder / "known.toml"))


def _as_array(data, folder):
    with zipfile.ZipFile(folder / "inputs.npz", "w") as archive:
        archive.writestr("x.npy", data)
    return report(notes=[str(read_npz(folder / "inputs.npz")["x"].shape)])


def read(data: bytes):
    """How many of the readers took it."""
    folder, taken = Path(_scratch().name), 0
    for reader in (_as_report, _as_case, _as_known, _as_array):
        try:
            loaded = reports.merge([reader(data, folder), report(request={"suites": ["ops"]})])
        except AccyError as error:
            if error.kind != "bad_merge" and str(folder) not in str(error):
                raise AssertionError(f"no file is named in: {error}") from error
            continue
        reports.render(loaded, folder).plain.encode()
        assert all(form(loaded) for form in (as_json, as_junit, as_page))
        assert all(case_files(entry.finding, "case") for entry in loaded.entries)
        taken += 1
    return taken


if __name__ == "__main__":
    fuzz(read, SAMPLES, "reports", "oracle.cli.cases", "oracle.reducer.findings")
