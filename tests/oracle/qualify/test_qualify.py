"""`accy qualify`, with no GPU and under the stand-in driver."""

import json
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from fakegpu.driver.machine import INJECTIONS
from oracle.cli import main, qualify
from oracle.cli.lifetime import Lifetime, lifetime
from oracle.cli.options import Options
from oracle.executors.device import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.qualify.answers import Answers
from oracle.qualify.forms import all_forms
from oracle.qualify.smoke_tests import SmokeTest, reach
from oracle.qualify.tolerance import is_decidable
from reports import Report
from reports.model import Verdict
from tests.fakegpu.driver.support import needs_stand_in, on_stand_in

pytestmark = needs_stand_in

# The command itself, but with only these forms.
FEW_FORMS = """
import sys
from oracle.cli import main
from oracle.qualify import comparison

if __name__ == "__main__":
    opcodes = "add.s32", "popc.b64", "sub.s32", "sqrt.rm.f64", "sqrt.rp.f32", "sqrt.rm.f32"
    forms = {opcode: comparison.all_forms()[opcode] for opcode in opcodes}
    comparison.all_forms = lambda: forms
    main(sys.argv[1:])
"""
FAULTS = tuple(INJECTIONS.items())


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_with_no_gpu_it_exits_3_and_says_why(tmp_path):
    done = on_stand_in("-m", "oracle", "qualify", "--out", tmp_path, gpus=0)
    assert (done.returncode, "cuda is not available" in done.stdout) == (3, True)
    assert report_in(tmp_path)["executors"]["cuda"]["passed"] == 0


def test_the_stand_in_does_not_replace_a_real_gpus_answers(tmp_path):
    sample = Answers.read(Path(__file__).parents[2] / "stored/v1/emulated-answers.json.xz")
    replace(sample, is_real_gpu=True).save(file := tmp_path / "a.json.xz")
    done = on_stand_in("-m", "oracle", "qualify", "--answers", file, "--out", tmp_path)
    assert (done.returncode, Answers.read(file).is_real_gpu) == (2, True)


@pytest.mark.extras
def test_it_reports_each_injected_fault_and_finishes_the_rest(tmp_path):
    (script := tmp_path / "few.py").write_text(FEW_FORMS)
    options = "--suite", "forms", "-j", 1, "--timeout", "15s", "--out", tmp_path / "out"
    options += "--answers", tmp_path / "a.json.xz"
    done = on_stand_in(script, "qualify", *options, injected=FAULTS)
    assert done.returncode == 1, done.stdout + done.stderr
    report = report_in(tmp_path / "out")
    found = {each["what"]: each["kind"] for each in report["findings"]}
    assert found == {
        "popc.b64": "out_of_bounds",
        "sqrt.rm.f64": "hang",
        "sqrt.rp.f32": "wrong_value",
    }
    assert report["executors"]["cuda"] == {
        "passed": 3,
        "failed": 3,
        "inconclusive": 0,
        "skipped": 0,
    }
    assert {"commit", "gpus", "versions"} <= set(report["environment"])
    assert "no real GPU was used" in done.stdout
    assert "no real GPU was used" in (tmp_path / "out" / "report.html").read_text()
    (case,) = (each["case"] for each in report["findings"] if each["kind"] == "wrong_value")
    replayed = on_stand_in("-m", "oracle", "replay", tmp_path / "out" / case, injected=FAULTS)
    assert replayed.returncode == 1
    answers = Answers.read(tmp_path / "a.json.xz")
    assert (answers.is_real_gpu, answers.disagreements()) == (False, ["sqrt.rp.f32"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--on", "emu"], "must name a GPU"),
        (["--suite", "opps"], "ops, kernels, programs, thresholds, chains, forms"),
        (["--answers", __file__], "test_qualify.py"),
        (["--answers", f"{__file__}/a.json.xz"], "cannot write in"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(tmp_path, capsys, arguments, words):
    with pytest.raises(SystemExit) as ended:
        main(["qualify", "--out", str(tmp_path), *arguments])
    assert (ended.value.code, words in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize(
    ("argv", "waiting", "spent", "budget"),
    [
        (["accy", "qualify"], 0, 4, 472),
        (["accy", "qualify"], 12, 16, 448),
        (["accy", "qualify"], 196, 200, 240),
        (["pytest"], 0, 0, 472),
    ],
)
def test_the_budget_covers_starting_up_and_a_busy_machines_end(
    monkeypatch, argv, waiting, spent, budget
):
    monkeypatch.setattr("sys.argv", argv)
    monkeypatch.setattr(qualify, "lifetime", lambda: Lifetime(4, waiting))
    monkeypatch.setattr(time, "monotonic", lambda: 1000)
    options = qualify._on_time(Options(budget=480, started=1000))
    assert (options.started, options.budget) == (1000 - spent, budget)


def test_a_lifetime_has_the_work_done_so_far():
    worked = time.thread_time()
    assert lifetime().seconds >= worked / 2 > 0


@pytest.mark.parametrize(
    ("forms", "status"),
    [([Verdict.SKIPPED], 3), ([Verdict.SKIPPED, Verdict.PASSED], 0), ([], 3)],
    ids=["all skipped", "some skipped", "not reached"],
)
def test_one_parts_passes_do_not_excuse_skipping_all_of_another(forms, status):
    report = Report(executor_names=("cuda",))
    report.cases["kernels", "cuda", Verdict.PASSED] += 1
    report.cases.update(("instruction forms", "cuda", verdict) for verdict in forms)
    work = qualify._work(Options(), ["kernels", "forms"], ["cuda"], None)
    report.named_groups = work.groups
    work.amend(report)
    assert report.exit_status == status


def test_a_tour_reaches_every_kernel_construct_and_the_report_names_any_that_it_has_not(capsys):
    gpu = DeviceExecutor("emu", name="cuda")
    panel, report = Panel((gpu,), {}), Report(executor_names=("cuda",))
    first, *rest = SmokeTest("kernels", 0).trials()
    report.add(first(panel, lambda executor, phase: nullcontext()))
    assert "a kernel can print" in capsys.readouterr().out
    (row,) = reach(report, ["kernels"], "cuda").values()
    assert ("not reached" in row, "barrier" in row, "estimate" in row) == (True, True, False)
    for probe in rest:
        report.add(probe(panel, lambda executor, phase: nullcontext()))
    assert not report.findings
    assert "not reached" not in reach(report, ["kernels"], "cuda")["kernel constructs"]


@pytest.mark.slow
def test_a_whole_run_reaches_everything_and_finds_each_fault_in_the_suites_too(tmp_path):
    done = on_stand_in("-m", "oracle", "qualify", "--out", tmp_path, injected=FAULTS)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "not reached" not in done.stdout
    assert "the run finished" not in done.stdout  # which is said of one that is cut short
    found = [(each["stage"], each["kind"]) for each in report_in(tmp_path)["findings"]]
    stages = "emulator against GPU", "ptx back end"
    assert sorted(found) == list(product(stages, ["hang", "out_of_bounds", "wrong_value"]))
    decidable = sum(map(is_decidable, all_forms().values()))
    assert f"the emulator agrees on {decidable - len(FAULTS):,}" in done.stdout
