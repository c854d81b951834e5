import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accy
import oracle
import reports
from accy import kernel as k
from reports.model import Shard
from tests.reports.samples import flushed, mixed_report, report

SPEC = accy.spec(accy.f32, n=8)


@k.define(k.buffer(accy.f32), k.buffer(accy.f32))
def overrun(out, x):
    i = k.thread_id("x")
    out[i + 1] = x[i]


@pytest.fixture(scope="module")
def unfixed():
    launch = oracle.Launch(overrun, grid=1, block=8, args=[SPEC, SPEC])
    (finding,) = oracle.check(launch, on="interp").findings
    return finding


def statuses(result):
    return {each["signature"]: each["status"] for each in result.report["findings"]}


def test_every_reason_for_an_inconclusive_case_is_listed(run):
    reports.write(mixed_report(), "night")
    lines = run("report", "night").out.splitlines()
    assert [line for line in lines if "too " in line] == [
        "1 on cpu inconclusive: too deep",
        "4 on cpu inconclusive: too wide",
        "2 on interp inconclusive: too wide",
        "1 on subject inconclusive: too odd",
    ]


def test_shards_are_merged_and_a_missing_or_doubled_one_is_told(run):
    for number in (1, 2):
        reports.write(report(shards=(Shard(number, 2),)), f"s{number}")
    whole = run("report", "s2", "s1")
    assert (whole.status, whole.report["executors"]["cpu"]["passed"]) == (0, 4)
    short = run("report", "s1")
    assert (short.status, "shard 2/2 is missing" in short.out) == (3, True)
    doubled = run("report", "s1", "s2", "./s2/../s1")
    assert (doubled.status, "given twice" in doubled.err) == (2, True)


def test_a_closed_pipe_or_a_full_log_does_not_change_the_exit_status(run, monkeypatch):
    reports.write(report(), "passed")
    reading, writing = os.pipe()
    os.close(reading)
    for target in (writing, *["/dev/full"] * os.path.exists("/dev/full")):
        with open(target, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            assert run("report", "passed").status == 0


def test_what_the_terminal_cannot_encode_is_spelled_out(run, monkeypatch):
    reports.write(report(notes=["café"]), "passed")
    with open("log", "w", encoding="ascii") as log, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", log)
        assert run("report", "passed").status == 0
    assert "note: caf\\xe9" in Path("log").read_text()


def test_a_known_file_accepts_a_finding_until_another_file_replaces_it(run):
    reports.write(report(flushed()), "accy-report")
    entry = f'[[known]]\nsignature = "{flushed().signature}"\nreason = "the vendor knows"'
    Path("known.toml").write_text(entry)
    for options in (["--known", "known.toml"], []):
        result = run("report", "accy-report", *options)
        assert (result.status, "the vendor knows" in result.out) == (0, True)
    Path("known.toml").write_text(entry.replace("cpu-back-end", "misspelt"))
    result = run("report", "accy-report", "--known", "known.toml")
    assert (result.status, "also lists misspelt" in result.out) == (1, True)


def test_a_finding_of_the_baseline_is_fixed_only_if_its_case_passes(run, unfixed):
    again, fresh = flushed(site="again"), flushed(site="fresh")
    mended, elsewhere = flushed(executor="interp"), flushed(site="gpu", executor="cuda")
    reports.write(report(again, mended, elsewhere, unfixed), "monday")
    reports.write(report(again, fresh), "tuesday")
    result = run("report", "tuesday", "--baseline", "monday", inline=True)
    assert result.status == 1
    assert statuses(result) == {
        fresh.signature: "new",
        again.signature: "known",
        unfixed.signature: "known",
        mended.signature: "fixed",
        elsewhere.signature: "not_rerun",
    }
    reports.write(report(again, fresh, mended, elsewhere, unfixed), "wednesday")
    later = statuses(run("report", "wednesday", "--baseline", "accy-report", inline=True))
    relapses = {name for name, status in later.items() if status != "known"}
    assert relapses == {mended.signature, unfixed.signature}


@pytest.mark.parametrize("arguments", [["nowhere"], ["cut"], ["whole", "--baseline", "cut"]])
def test_a_report_that_cannot_be_read_is_bad_input(run, arguments):
    for folder in ("whole", "cut"):
        reports.write(report(), folder)
    Path("cut/report.json").write_text(Path("whole/report.json").read_text()[:200])
    result = run("report", *arguments)
    assert (result.status, arguments[-1] in result.err) == (2, True)
    assert not Path("accy-report").exists()


@pytest.mark.extras
def test_a_cases_test_fails_until_its_fault_is_fixed(run, unfixed):
    """One of each: a fault that is still there, one that is gone, and a subject's."""
    double = accy.trace(lambda x: x + x, SPEC)
    given = [np.ones(8, np.float32)]
    (squared,) = oracle.check(double, subject=lambda x: x * x, inputs=given).findings
    text = '"""\nraise SystemExit'
    mended = replace(flushed(executor="interp"), what=text, origin=text)
    reports.write(report(unfixed, mended, squared), "moved to 'another' machine")
    Path("conftest.py").write_text(
        "import pytest\n@pytest.fixture\ndef subject():\n    return lambda x: 2 * x\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "--assert=plain", "-p", "no:cacheprovider"]
    tested = subprocess.run(command, capture_output=True, text=True)
    assert "1 failed, 2 passed" in tested.stdout
    assert "access out of bounds" in tested.stdout
