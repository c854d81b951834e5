import contextlib
import errno
import itertools
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accy
from reports import read, render, write
from reports.cases import case_folder
from reports.checkpoints import Checkpoints
from reports.files import reserved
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


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "name",
    [
        "report.json",
        "report.html",
        "junit.xml",
        "cases",
        f"cases/{flushed().signature}",
        f"cases/{flushed().signature}/program.accy",
    ],
)
def test_someone_elses_file_is_refused_and_kept(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"format": 1}')
    before = contents(tmp_path)
    with pytest.raises(accy.AccyError, match=f"{name} is not accy's"):
        write(report(flushed()), tmp_path)
    assert contents(tmp_path) == before


def test_a_script_that_a_user_put_in_a_case_is_neither_replaced_nor_removed(tmp_path):
    write(report(flushed()), tmp_path)
    mine = tmp_path / "cases" / flushed().signature / "reproduce.py"
    mine.write_text("mine")
    with pytest.raises(accy.AccyError, match="not accy's"):
        write(report(flushed(reproducer="print(1)")), tmp_path)
    write(report(), tmp_path)
    assert mine.read_text() == "mine"


def test_a_case_that_is_linked_from_elsewhere_is_left_alone(tmp_path):
    write(report(flushed()), tmp_path / "kept")
    write(report(), tmp_path / "out")
    (tmp_path / "out/cases").mkdir()
    (tmp_path / "out" / case_folder(flushed())).symlink_to(
        tmp_path / "kept" / case_folder(flushed())
    )
    before = contents(tmp_path / "kept")
    write(report(), tmp_path / "out")
    assert contents(tmp_path / "kept") == before


SMALL = accy.trace(lambda x: -x, accy.spec(accy.f16, n=1))
FIRST = report(flushed(), flushed(site="first"), seed=1)
SECOND = report(
    flushed(program=SMALL, inputs=(np.ones(1, np.float16),)), flushed(site="second"), seed=2
)


def failing_call(monkeypatch, owner, name, number, fail):
    """Make the call of that number fail. Give the list of calls."""
    calls, original = [], getattr(owner, name)

    def method(*arguments, **options):
        calls.append(arguments)
        return (fail if len(calls) == number else original)(*arguments, **options)

    monkeypatch.setattr(owner, name, method)
    return calls


@pytest.mark.parametrize("name", ["write_bytes", "mkdir"])
def test_a_disk_that_fills_at_any_moment_leaves_the_earlier_report(tmp_path, monkeypatch, name):
    def fill_the_disk(path, *_, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(FIRST, tmp_path)
    before, refusals = contents(tmp_path), 0
    for number in itertools.count(1):
        with monkeypatch.context() as patch:
            calls = failing_call(patch, Path, name, number, fill_the_disk)
            with contextlib.suppress(accy.AccyError):
                write(replace(SECOND, interrupted=True), tmp_path)
        if len(calls) < number:
            break
        assert contents(tmp_path) == before
        refusals += 1
    assert refusals > 10
    assert read(tmp_path).seed == 2


def cases_of(report):
    return {each.signature: (each.program, each.inputs[0].tobytes()) for each in report.findings}


def test_a_kill_at_any_moment_leaves_one_whole_report(tmp_path, monkeypatch):
    def die(*arguments):
        raise SystemExit

    seeds = []
    for number in itertools.count(1):
        folder = tmp_path / str(number)
        write(FIRST, folder)
        with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
            failing_call(patch, Path, "replace", number, die)
            write(SECOND, folder)
            break
        left = read(folder)
        seeds.append(left.seed)
        assert cases_of(left) == cases_of({1: FIRST, 2: SECOND}[left.seed])
        write(SECOND, folder)
        assert cases_of(read(folder)) == cases_of(SECOND)
        assert {file.parent.name for file in folder.glob("cases/*/*")} == set(cases_of(SECOND))
    assert set(seeds) == {1, 2}


def test_a_checkpoint_has_each_finding_at_once_and_says_that_it_is_unfinished(tmp_path):
    Checkpoints(tmp_path).save(report(flushed()))
    saved = read(tmp_path)
    assert [each.signature for each in saved.findings] == [flushed().signature]
    assert saved.summary == "1 finding; incomplete: the run was cut short"


def test_a_finished_report_is_kept_until_another_finishes(tmp_path):
    write(FIRST, tmp_path)
    before = contents(tmp_path)
    Checkpoints(tmp_path).save(report(seed=2))
    assert contents(tmp_path) == before
    for _ in range(2):
        Checkpoints(tmp_path).save(SECOND)
        assert cases_of(read(tmp_path)) == cases_of(SECOND)
        for path, data in before.items():
            kept = tmp_path / "last-finished" / path.relative_to(tmp_path)
            assert data is False or kept.read_bytes() == data
    write(SECOND, tmp_path)
    assert not (tmp_path / "last-finished").exists()


def test_a_checkpoint_that_cannot_be_written_does_not_end_the_run(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    (tmp_path / "cases").write_text("mine")
    checkpoints.save(FIRST)
    assert not (tmp_path / "report.json").exists()


def test_findings_are_saved_even_if_there_is_no_room_for_their_page(tmp_path, monkeypatch):
    def write_bytes(path, data, original=Path.write_bytes):
        if b"<html" in data:
            raise OSError(errno.ENOSPC, "No space left on device")
        original(path, data)

    Checkpoints(tmp_path).save(FIRST)
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(accy.AccyError, match="No space left"):
        write(SECOND, tmp_path)
    assert cases_of(read(tmp_path)) == cases_of(SECOND)
    assert not (tmp_path / "report.html").exists()


def test_a_later_run_mends_accys_own_damaged_files(tmp_path):
    write(FIRST, tmp_path)
    for file in tmp_path.rglob("*.*"):
        file.write_bytes(file.read_bytes()[:200])
    write(SECOND, tmp_path)
    assert cases_of(read(tmp_path)) == cases_of(SECOND)


@pytest.mark.parametrize("name", ["program.accy", "inputs.npz", "case.json", "test_*.py"])
def test_a_case_that_a_user_edited_is_kept_whole_where_it_is(tmp_path, name):
    write(FIRST, tmp_path)
    case = tmp_path / case_folder(flushed())
    (file,) = case.glob(name)
    file.write_bytes(file.read_bytes() + b"\n")
    edited = contents(case)
    for later in (replace(SECOND, interrupted=True), SECOND, FIRST):
        write(later, tmp_path)
        assert contents(case) == edited
        assert cases_of(read(tmp_path)) == cases_of(later)
        assert f"{case.name}.rerun-1" in render(later, tmp_path).plain
    write(report(), tmp_path)
    assert contents(case) == edited
    assert list(tmp_path.rglob("case.json")) == [case / "case.json"]


def test_a_case_with_no_checksums_may_have_been_edited_and_is_kept(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/v1/report", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path / "cases")
    write(report(), tmp_path)
    assert contents(tmp_path / "cases") == before


def test_a_folder_that_one_run_has_reserved_is_refused_to_another(tmp_path):
    refusals = []

    def second_run():
        try:
            write(SECOND, tmp_path)
        except accy.AccyError as error:
            refusals.append(str(error))

    with reserved(tmp_path):
        write(FIRST, tmp_path)
        (thread := threading.Thread(target=second_run)).start()
        thread.join()
    assert ["another run is writing" in each for each in refusals] == [True]
    assert cases_of(read(tmp_path)) == cases_of(FIRST)
    second_run()
    assert cases_of(read(tmp_path)) == cases_of(SECOND)
