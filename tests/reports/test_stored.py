import copy
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import accy
from accy import limits
from accy.ptx_kernel import PtxKernel, PtxParam
from reports import read, render, write
from reports.cases import case_files, case_folder
from reports.junit import as_junit
from reports.model import Shard
from reports.page import as_page
from reports.stored import as_json
from tests.reports.samples import flushed, full_report, hostile_report, report

CASE = case_folder(flushed())


@pytest.fixture
def folder(tmp_path):
    write(full_report(), tmp_path / "run")
    return tmp_path / "run"


def edit(file, change):
    record = json.loads(file.read_text())
    change(record)
    file.write_text(json.dumps(record))


@pytest.mark.parametrize("make", [full_report, hostile_report, report])
def test_a_report_is_read_back_whole(tmp_path, make):
    written = replace(make(), shards=(Shard(2, 3),))
    write(written, tmp_path)
    again = read(tmp_path)
    assert as_json(again) == as_json(written)
    for name in vars(written).keys() - {"findings", "earlier"}:
        assert getattr(again, name) == getattr(written, name)
    for (new, *_), (old, *_) in zip(again.entries, written.entries, strict=True):
        for name in ("program", "mismatch", "answers", "code", "reproducer", "executors"):
            assert getattr(new, name) == getattr(old, name)
        assert new.inputs[0].tobytes() == old.inputs[0].tobytes()


def test_text_files_are_read_however_they_were_saved(folder):
    before = read(folder)
    for file in [*folder.rglob("*.json"), *folder.rglob("*.accy")]:
        text = file.read_text().replace("\n ", "\n\t").replace("\n", "  \r\n\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
    after = read(folder)
    assert as_json(after) == as_json(before)
    assert [case_files(each.finding, "") for each in after.entries] == [
        case_files(each.finding, "") for each in before.entries
    ]


def test_cases_whose_names_are_in_another_script_have_tests_of_different_names():
    assert case_files(flushed(), "名前").keys() != case_files(flushed(), "別名").keys()


def test_ptx_text_keeps_the_formats_of_its_inputs(tmp_path):
    formats = accy.bf16, accy.f8e4m3, accy.f8e5m2, accy.i32
    params = tuple(PtxParam(format.name, None) for format in formats)
    kernel = PtxKernel("f", ".entry f() { ret; }", "f", params)
    inputs = tuple(np.ones((2,) * format.is_float, format.dtype) for format in formats)
    settings = {"grid": [1], "block": [1], "shared_bytes": 0, "outputs": [0]}
    write(report(flushed(program=kernel, inputs=inputs, settings=settings)), tmp_path)
    (finding,) = read(tmp_path).findings
    assert finding.program == kernel
    assert [(x.dtype, x.tolist()) for x in finding.inputs] == [
        (x.dtype, x.tolist()) for x in inputs
    ]


@pytest.mark.parametrize("name", ["report.json", f"{CASE}/case.json", f"{CASE}/inputs.npz"])
def test_a_file_that_is_cut_short_is_named(folder, name):
    whole = (folder / name).read_bytes()
    for length in (0, len(whole) // 2, len(whole) - 3):
        (folder / name).write_bytes(whole[:length])
        with pytest.raises(accy.AccyError, match=f"{name}: " + ".*line" * name.endswith("json")):
            read(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(format=2), "its format is 2"),
        (lambda record: record.pop("seed"), "seed must be a whole number"),
        (lambda record: record["executors"]["cpu"].update(passed=9), "not the sums"),
        (lambda record: record.update(shards=[{"number": 4, "of": 3}]), "no shard 4/3"),
        (lambda record: record.update(seed=10**4000), "seed is too large"),
        (lambda record: record.update(request={"a": json.loads("[" * 33 + "]" * 33)}), "too deep"),
        (lambda record: record["findings"][1].update(status="old"), r"findings\[1\].status"),
        (lambda record: record["findings"][0].update(signature="../x"), "may hold only letters"),
        (
            lambda record: record["findings"][0]["mismatch"]["observed"].update(bits="0x10000"),
            r"findings\[0\].mismatch.observed.bits: 0x10000 does not fit in bf16",
        ),
    ],
)
def test_damage_is_placed(folder, change, message):
    edit(folder / "report.json", change)
    with pytest.raises(accy.AccyError, match=f"report.json: .*{message}"):
        read(folder)


@pytest.mark.parametrize("name", ["report.json", f"{CASE}/case.json", f"{CASE}/program.accy"])
def test_a_file_past_the_limit_is_refused_unread(folder, name):
    os.truncate(folder / name, limits.FILE_BYTES + 1)
    with pytest.raises(accy.AccyError, match=f"too many bytes in .*{name}"):
        read(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.pop("files"), "files must be a list"),
        (lambda record: record["settings"].update(ulps={"exp": -1}), "settings.ulps.exp must be 0"),
    ],
)
def test_damage_to_a_case_shows_when_its_report_is_read(folder, change, message):
    edit(folder / CASE / "case.json", change)
    with pytest.raises(accy.AccyError, match=f"case.json: {message}"):
        read(folder)


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, item in items:
        yield *path, key
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


@pytest.mark.parametrize("junk", [None, "", 0, [], {"a": []}], ids=repr)
def test_any_field_that_is_read_without_an_error_can_be_shown(tmp_path, junk):
    whole = full_report()
    write(replace(whole, findings=whole.findings[:1], earlier=[]), tmp_path)
    record, refusals = json.loads((tmp_path / "report.json").read_text()), []
    for *parents, key in places(record):
        damaged = holder = copy.deepcopy(record)
        for parent in parents:
            holder = holder[parent]
        holder[key] = junk
        (tmp_path / "report.json").write_text(json.dumps(damaged))
        try:
            loaded = read(tmp_path)
        except accy.AccyError as error:
            refusals.append(str(error))
        else:
            assert all(form(loaded) for form in (render, as_json, as_junit, as_page))
    assert refusals
    assert all("report.json" in message for message in refusals)


@pytest.mark.parametrize("case", ["../kept", "cases/../../kept", "cases/..", "{}", "cases/link"])
def test_nothing_outside_the_folder_is_read(folder, case):
    kept = shutil.copytree(folder / CASE, folder.parent / "kept")
    (folder / "cases/link").symlink_to(kept)
    edit(
        folder / "report.json", lambda record: record["findings"][0].update(case=case.format(kept))
    )
    with pytest.raises(accy.AccyError, match=r"is not a folder in cases/|is a link"):
        read(folder)


@pytest.mark.parametrize("name", ["cases", CASE, f"{CASE}/reproduce.py", "report.json"])
def test_no_link_is_followed(folder, name):
    (folder / name).symlink_to((folder / name).rename(folder.parent / "outside"))
    with pytest.raises(accy.AccyError, match=f"{name} is a link"):
        read(folder)


def test_a_case_cannot_list_a_file_outside_it_to_have_it_removed(folder):
    (mine := folder / "mine").write_text("mine")
    edit(
        folder / CASE / "case.json",
        lambda record: record["files"].extend(["../../mine", str(mine)]),
    )
    write(report(), folder)
    assert mine.read_text() == "mine"


def test_inputs_of_another_shape_are_refused(folder):
    with (folder / CASE / "inputs.npz").open("wb") as file:
        np.savez(file, other=np.ones(1))
    with pytest.raises(accy.AccyError, match=r"inputs\.npz: it has no array for 'file'"):
        read(folder)
    write(report(flushed(inputs=(np.ones(3, np.float32),))), folder)
    with pytest.raises(accy.AccyError, match=r"inputs\.npz: .* of shape \(3,\), but must be"):
        read(folder)
