"""The pytest plugin, in test runs of their own."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import reports
from oracle.plugin.batches import units
from properties import SUITES
from reports.model import Verdict
from tests.oracle import damaged
from tests.reports.samples import flushed

ROOT = Path(__file__).parents[3]
OPTIONS = "--accy-on=interp, emu", "--accy-seed=7", "--accy-profile=nightly"
JUDGING = """
import numpy as np, pytest
import accy, oracle

spec = accy.spec(accy.f32, n=5)
add, times = accy.trace(lambda a, b: a + b, spec, spec), accy.trace(lambda a, b: a * b, spec, spec)
x = np.arange(3, 8, dtype=np.float32)

def test_device(accy_device, accy_seed, accy_profile):
    assert (accy_seed, accy_profile) == (7, "nightly")
    assert oracle.check(add, on=accy_device, inputs=(x, x))

def test_defaults():
    report = oracle.check(add, inputs=(x, x))
    assert (report.seed, report.executor_names) == (7, ("interp", "emu"))

def test_wrong():
    oracle.assert_conforms(x + x + 1, add, x, x)

def test_planted():
    with pytest.raises(AssertionError):
        oracle.assert_conforms(x * x + 1, times, x, x)
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments):
        (tmp_path / "test_it.py").write_text(source)
        return subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "--assert=plain",
                "--strict-markers",
                "-rs",
                *arguments,
            ],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )

    return run


def test_an_unrelated_run_imports_nothing_heavy_and_writes_nothing(run, tmp_path):
    source = """
import sys
def test_it(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("accy")
    assert not {"numpy", "accy", "reports", "properties", "rich", "typer"} & sys.modules.keys()
"""
    result = run(source)
    assert result.returncode == 0, result.stdout
    assert "accy:" not in result.stdout
    assert not (tmp_path / "accy-report").exists()


@pytest.fixture
def negating(tmp_path, monkeypatch):
    """Runs, in this process, a test that claims a result for the negation of 1."""
    monkeypatch.chdir(tmp_path)

    def negating(*options, fixture="", result=-1, folder="."):
        test = Path(folder, "test_negating.py")
        test.write_text(
            f"import accy, oracle\ndef test_it({fixture}):\n"
            f"    oracle.assert_conforms({result}, accy.trace(lambda x: -x, accy.spec('i8')), 1)"
        )
        status = pytest.main([str(test), "--import-mode=importlib", "--assert=plain", *options])
        for name in [name for name in sys.modules if name.endswith(test.stem)]:
            del sys.modules[name]
        return status

    return negating


@pytest.mark.parametrize(
    ("options", "fixture", "is_saved"),
    [([], "", False), (["--accy-seed=0"], "", True), ([], "accy_seed", True)],
)
def test_a_passing_call_leaves_a_folder_only_if_asked(negating, capsys, options, fixture, is_saved):
    assert negating(*options, fixture=fixture) == 0
    assert "accy: no findings" in capsys.readouterr().out
    assert Path("accy-report").exists() == is_saved


def test_a_passing_call_replaces_a_report_of_pytests_but_not_one_of_a_command(negating):
    assert (negating(result=1), len(reports.read("accy-report").findings)) == (1, 1)
    assert (negating(), len(reports.read("accy-report").findings)) == (0, 0)
    reports.write(reports.Report(seed=5), "accy-report")
    assert (negating(), reports.read("accy-report").seed) == (0, 5)


def test_the_test_of_a_saved_case_leaves_its_report_alone(negating):
    reports.write(reports.Report(seed=5, findings=[flushed()]), "accy-report")
    (case,) = Path("accy-report/cases").iterdir()
    assert negating(result=1, folder=case) == 1
    assert reports.read("accy-report").seed == 5


def test_workers_give_one_report(run, tmp_path):
    result = run(JUDGING, *OPTIONS, "-n", "2")
    assert "1 failed, 4 passed" in result.stdout
    assert "accy: 1 new finding, 1 known" in result.stdout
    report = json.loads((tmp_path / "accy-report/report.json").read_text())
    assert report["seed"] == 7
    counts = {name: (row["passed"], row["failed"]) for name, row in report["executors"].items()}
    assert counts == {"interp": (2, 0), "emu": (2, 0), "subject": (0, 2)}
    origins = {each["status"]: each["origin"].split(": ")[0] for each in report["findings"]}
    assert origins == {"new": "test_it.py::test_wrong", "known": "test_it.py::test_planted"}


@pytest.mark.slow
def test_workers_give_the_report_that_a_single_process_gives(run, tmp_path):
    run(JUDGING, *OPTIONS, "--accy-out=shared", "-n", "2")
    run(JUDGING, *OPTIONS, "--accy-out=alone")
    shared, alone = ((tmp_path / name / "report.json").read_text() for name in ("shared", "alone"))
    assert shared == alone


def test_what_needs_a_gpu_is_skipped_with_the_reason(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    source = """
import pytest
@pytest.mark.cuda
def test_marked(): assert False
def test_device(accy_device): assert accy_device.name in ("interp", "cpu", "emu")
@pytest.mark.parametrize("accy_device", ["emu"], indirect=True)
def test_chosen(accy_device): assert accy_device.name == "emu"
"""
    result = run(source)
    assert "4 passed, 2 skipped" in result.stdout
    assert "cuda is not available: " in result.stdout


@pytest.mark.slow
def test_a_failed_batch_is_reported_even_if_the_run_is_then_killed(run, tmp_path, monkeypatch):
    damaged.install(tmp_path, monkeypatch)
    source = """
import os, pytest
from oracle.running.units import FileUnit
from oracle.discovery.sources import Source
from pathlib import Path
import accy
add = accy.trace(lambda a, b: a + b, *[accy.spec(accy.f32, n=5)] * 2)
unit = FileUnit(Source(Path("test_it.py"), "add"), "random")
@pytest.mark.parametrize("accy_batch", [unit], indirect=True)
def test_batch(accy_batch): assert accy_batch.check()
def test_killed(): os.kill(os.getpid(), 9)
"""
    assert run(source, "--accy-on=subtracting").returncode == -9
    report = reports.read(tmp_path / "accy-report")
    assert [finding.stage for finding in report.new_findings] == ["ptx back end"]
    assert report.interrupted


def test_a_run_that_is_killed_leaves_no_earlier_pass(run, tmp_path):
    passed = Counter({("p", "emu", Verdict.PASSED): 1})
    reports.write(reports.Report(executor_names=("emu",), cases=passed), tmp_path / "o")
    assert reports.read(tmp_path / "o").exit_status == 0
    assert run("import os\ndef test_it(): os.kill(os.getpid(), 9)", "--accy-out=o").returncode == -9
    assert reports.read(tmp_path / "o").exit_status == 3


def test_the_nightly_profile_has_every_batch_and_the_quick_one_every_cell():
    nightly, quick = units("nightly", 4), units("quick", 4)
    assert len(set(nightly)) == sum(suite.batches for suite in SUITES.values())
    assert {unit for unit in nightly if unit.suite == "ops"} < set(quick) < set(nightly)
    assert {(unit.suite, unit.seed) for unit in quick} == {(name, 4) for name in SUITES}


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--accy-on=gpu", "'gpu' is not one of"),
        ("--accy-on=,", "name an executor"),
        ("--accy-seed=-1", "not a whole number"),
    ],
)
def test_a_bad_option_is_bad_usage(tmp_path, capsys, option, words):
    assert pytest.main([str(tmp_path), option]) == pytest.ExitCode.USAGE_ERROR
    assert words in capsys.readouterr().err
