import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import accy
from reports import write
from tests.reports.samples import NARROWING, flushed, report


def stored(folder):
    return json.loads((folder / "report.json").read_text())


def test_report_json_has_the_public_fields(tmp_path):
    write(report(flushed(), seed=5), tmp_path)
    data = stored(tmp_path)
    assert (data["format"], data["seed"]) == (1, 5)
    assert {"environment", "coverage"} <= data.keys()
    assert data["executors"]["cpu"] == {"passed": 2, "failed": 0, "inconclusive": 0, "skipped": 0}
    (finding,) = data["findings"]
    assert {"signature", "kind", "executor", "stage", "cause"} <= finding.keys()
    assert (finding["status"], finding["case"]) == ("new", f"cases/{finding['signature']}")
    assert finding["mismatch"]["expected"][0]["bits"] == "0x0008"


def test_a_case_holds_its_program_and_inputs(tmp_path):
    write(report(flushed()), tmp_path)
    case = tmp_path / stored(tmp_path)["findings"][0]["case"]
    assert accy.load(case / "program.accy") == NARROWING
    with np.load(case / "inputs.npz") as inputs:
        assert inputs["file"].tobytes() == flushed().inputs[0].tobytes()


def test_a_second_run_replaces_only_what_accy_wrote(tmp_path):
    fixed, annotated = flushed(), flushed(site="another")
    write(report(fixed, annotated), tmp_path)
    cases = tmp_path / "cases"
    shutil.copytree(cases / fixed.signature, cases / "my-copy")
    mine = [tmp_path / "notes.txt", cases / annotated.signature / "notes.txt"]
    for file in mine:
        file.write_text("mine")
    write(report(), tmp_path)
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    reported = [tmp_path / name for name in ("report.json", "report.html", "junit.xml")]
    assert left == {*mine, *(cases / "my-copy").iterdir(), *reported}
    assert len(left) == 9
    assert stored(tmp_path)["findings"] == []


@pytest.mark.parametrize("contents", ['{"format": 1}', "[]", "not json"])
def test_someone_elses_report_is_refused_and_kept(tmp_path, contents):
    (tmp_path / "report.json").write_text(contents)
    with pytest.raises(accy.AccyError, match="not accy's"):
        write(report(), tmp_path)
    assert (tmp_path / "report.json").read_text() == contents


def test_a_write_that_is_cut_short_leaves_the_earlier_report(tmp_path, monkeypatch):
    write(report(flushed(), seed=1), tmp_path)
    before = sorted(tmp_path.rglob("*"))

    def fill_the_disk(path, contents):
        path.write_text("{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(accy.AccyError, match="No space left"):
        write(report(seed=2), tmp_path)
    assert stored(tmp_path)["seed"] == 1
    assert sorted(tmp_path.rglob("*")) == before
