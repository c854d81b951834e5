"""Runs that are sharded, compared with earlier ones, or cut short."""

import math
import os
import resource
import signal
import sys
from pathlib import Path

import pytest

import reports
from oracle.cli import run as run_work
from oracle.reducer import Budget
from tests.oracle import damaged
from tests.oracle.cli.processes import parent, stall, stalled_worker, start, stored, until

FAULTY = "add.py", "--on", "subtracting", "--cases", 1, "-j", 1
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(autouse=True)
def _plugins(run, tmp_path, monkeypatch):
    damaged.install(tmp_path, monkeypatch)
    monkeypatch.setattr(run_work, "_REDUCTION", Budget(attempts=4, seconds=math.inf))


def test_three_shards_merged_are_the_unsharded_run(run):
    arguments = "check", "add.py", "--suite", "ops", "--cases", 4, "--on", "subtracting", "-j", 1
    assert run(*arguments, "--out", "whole").status == 1
    for number in (1, 2, 3):
        run(*arguments, "--shard", f"{number}/3", "--out", number, inline=True)
        assert 0 < sum(stored(str(number))["executors"]["subtracting"].values()) < 8
    assert run("report", 3, 1, 2, "--out", "merged").status == 1
    assert stored("merged") == stored("whole")


@pytest.mark.parametrize("shard", ["0/3", "4/3", "1/0", "2", "a/b", "-1/3", "1/2/3"])
def test_a_shard_that_does_not_exist_is_bad_usage(run, shard):
    result = run("check", "add.py", f"--shard={shard}")
    assert result.status == 2
    assert f"{shard!r} is not I/N" in result.err


def test_a_finding_is_known_from_a_file_or_a_baseline_and_then_fixed(run):
    (finding,) = run("check", *FAULTY, inline=True).report["findings"]
    Path("known.toml").write_text(f'[[known]]\nsignature = "{finding["signature"]}"\nreason = "r"')
    result = run("check", *FAULTY, "--known", "known.toml", inline=True)
    assert (result.status, result.report["findings"][0]["status"]) == (0, "known")

    points = Path("damaged-1.0.dist-info/entry_points.txt")
    points.write_text("[accy.executors]\nsubtracting = mended:make\n")
    Path("mended.py").write_text("import oracle\nmake = lambda _: oracle.DeviceExecutor('emu')")
    result = run("check", *FAULTY, "--baseline", "accy-report", inline=True)
    assert (result.status, result.report["findings"][0]["status"]) == (0, "fixed")


@pytest.mark.parametrize("option", ["--known", "--baseline"])
def test_a_missing_known_file_or_baseline_is_refused_before_the_run(run, option):
    result = run("check", "add.py", option, "nowhere")
    assert (result.status, result.out) == (2, "")
    assert "nowhere" in result.err
    assert not Path("accy-report").exists()


@on_linux
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (signal.SIGINT, 1),
        pytest.param(signal.SIGTERM, 1, marks=pytest.mark.slow),
        (signal.SIGKILL, -9),
    ],
)
def test_a_run_that_is_ended_leaves_its_findings_and_no_worker(ending, status):
    stall()
    with start("add.py", "stalling.py", *FAULTY[1:], process_group=0) as process:
        worker = stalled_worker(process)
        if ending == signal.SIGKILL:
            # A worker starts its next unit while the last one's checkpoint is being written.
            until(lambda: Path("accy-report/report.json").exists())
        os.killpg(process.pid, ending)
        process.communicate()
    assert process.returncode == status
    until(lambda: parent(worker) is None)
    report = reports.read(Path("accy-report"))
    assert [finding.stage for finding in report.findings] == ["ptx back end"]
    assert report.interrupted


def test_a_worker_that_is_killed_once_is_no_finding():
    stall()
    with start("stalling.py", "--on", "interp", "--cases", 1) as process:
        os.kill(stalled_worker(process), signal.SIGKILL)
        Path("stall").unlink()
        process.communicate()
    assert process.returncode == 0
    assert sum(stored("accy-report")["executors"]["interp"].values()) == 1


def test_a_budget_ends_even_a_worker_that_never_would(run):
    stall()
    result = run("check", "stalling.py", "--on", "interp", "--budget", "2s")
    assert result.status == 3
    assert "units of work before its budget was spent" in result.out


def test_with_no_room_to_write_the_findings_are_shown_and_the_earlier_report_stays(monkeypatch):
    # Python would leave bytecode cut off at the limit, for later tests to load.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    reports.write(reports.Report(seed=5), Path("accy-report"))
    before = {path: path.read_bytes() for path in Path("accy-report").iterdir() if path.is_file()}

    def leave_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    with start(*FAULTY, preexec_fn=leave_no_room) as process:
        out, _ = process.communicate()
    assert process.returncode == 2
    assert "f32 add on subtracting" in out
    assert {path: path.read_bytes() for path in before} == before


@on_linux
def test_a_run_that_is_killed_before_any_finding_leaves_no_earlier_pass(run):
    (finding,) = run("check", *FAULTY, inline=True).report["findings"]
    Path("known.toml").write_text(f'[[known]]\nsignature = "{finding["signature"]}"\nreason = "r"')
    assert run("report", "accy-report", "--known", "known.toml", inline=True).status == 0
    Path("dying.py").write_text("import os\nos.kill(os.getpid(), 9)")
    with start("dying.py") as process:
        assert process.wait() == -9
    assert stored("accy-report")["exit_status"] == 3
    assert "<error" in Path("accy-report/junit.xml").read_text()
    assert stored("accy-report/last-finished")["exit_status"] == 0
    assert list(reports.read("accy-report").outstanding) == [finding["signature"]]
