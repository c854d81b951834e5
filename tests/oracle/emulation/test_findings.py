"""What `accy emulate` makes of a program's launches, on cuda-python."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.fakegpu.driver.support import needs_stand_in
from tests.oracle.emulation.support import PROGRAMS, accy, assert_replays, emulate

pytestmark = needs_stand_in
KERNELS = PROGRAMS / "kernels.py"


def test_a_right_program_passes_and_says_that_no_gpu_ran(tmp_path):
    done, report = emulate(tmp_path, "--target", "sm_80", KERNELS, "right", "right")
    assert (done.returncode, done.stdout) == (0, "right CUDA_SUCCESS\n" * 2)
    assert "PASS  no findings (2 launches ran on an emulated sm_80)" in done.stderr
    assert any("no real GPU" in note for note in report.notes)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    return folder, *emulate(folder, KERNELS, "racy", "child:racy", "child:unwritten", "overrun")


def test_faults_of_every_process_are_reported_once_though_the_program_exits_with_0(faulty):
    _, done, report = faulty
    assert done.returncode == 1
    found = {each.kind: each.occurrences for each in report.findings}
    assert found == {"race": 2, "uninitialized": 1, "out_of_bounds": 1}
    assert done.stdout.split()[1::2] == ["CUDA_SUCCESS"] * 3 + ["CUDA_ERROR_ILLEGAL_ADDRESS"]
    assert all(re.search(r"out\[\d+\]", each.detail) for each in report.findings)


def test_each_case_replays(faulty):
    folder, _, report = faulty
    assert_replays(folder, report)


def test_a_damaged_snapshot_is_refused(tmp_path):
    _, report = emulate(tmp_path, KERNELS, "racy")
    case = tmp_path / "accy-report" / report.case_folder(report.findings[0])
    memory = dict(report.findings[0].memory)
    np.savez(case / "memory.npz", **memory | {"pages": memory["pages"] + 7})
    done = accy(tmp_path, "replay", case)
    assert (done.returncode, "outside its allocation" in done.stderr) == (2, True)


@pytest.mark.extras
def test_under_pytest_the_launching_test_fails_unless_its_fault_is_known(faulty, tmp_path):
    (race,) = (each for each in faulty[2].findings if each.kind == "race")
    (tmp_path / "known.toml").write_text(f'[[known]]\nsignature="{race.signature}"\nreason="seen"')
    (tmp_path / "test_kernels.py").write_text(KERNELS.read_text())

    done, report = emulate(tmp_path, "-m", "pytest", "-n", "2")
    failed = set(re.findall(r"FAILED \S+::(\w+)", done.stdout))
    assert (done.returncode, failed) == (1, {"test_racy", "test_racy_again", "test_in_a_child"})
    assert all("test_kernels.py::test_" in each.origin for each in report.findings)

    done, _ = emulate(tmp_path, "--known", "known.toml", "-m", "pytest", "-Werror", "-k", "racy")
    assert (done.returncode, "2 passed" in done.stdout) == (0, True)


def test_plain_pytest_runs_a_reports_cases_only_if_they_are_named(faulty):
    folder = faulty[0]
    (folder / "mine" / "cases").mkdir(parents=True)
    (folder / "mine" / "report.json").write_text("{}")
    (folder / "mine" / "cases" / "test_mine.py").write_text("def test_mine(): pass")
    for named, count in ([], 1), (["accy-report"], 3), (["accy-report/cases"], 3):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *named]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.stdout.count("::test_") == count, done.stdout


@pytest.mark.parametrize(
    "line",
    [
        pytest.param('env -i LD_LIBRARY_PATH="$LD_LIBRARY_PATH" "$@" racy', id="few variables"),
        pytest.param('"$@" racy &', id="in the background"),
    ],
)
def test_a_childs_fault_is_not_lost(tmp_path, line):
    (tmp_path / "run").write_text(f"#!/bin/sh\n{line}\n")
    (tmp_path / "run").chmod(0o755)
    done, report = emulate(tmp_path, "run", sys.executable, KERNELS)
    assert (done.returncode, [each.kind for each in report.findings]) == (1, ["race"])


@pytest.mark.extras
def test_a_process_that_outlives_the_program_is_no_pass(tmp_path):
    (tmp_path / "run").write_text('#!/bin/sh\n"$@" right\nsleep 99 >&- 2>&- &\necho $! >pid')
    (tmp_path / "run").chmod(0o755)
    done, report = emulate(tmp_path, "run", sys.executable, KERNELS)
    os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert (done.returncode, [*report.unjudged]) == (3, [f"process {pid} (sleep)"])


def test_a_run_with_no_launch_is_no_pass(tmp_path):
    done, report = emulate(tmp_path, KERNELS)
    assert (done.returncode, "launched no kernel" in report.summary) == (3, True)


def test_a_killed_program_keeps_its_status_and_its_findings(tmp_path):
    done, report = emulate(tmp_path, KERNELS, "right", "kill:9")
    assert (done.returncode, report.ok) == (137, False)
    done, report = emulate(tmp_path, KERNELS, "racy", "kill:9")
    assert (done.returncode, len(report.findings)) == (1, 1)


def test_a_signal_reaches_the_program_and_the_report_is_still_written(tmp_path):
    (tmp_path / "waits.py").write_text("print(flush=True); input()")
    command = [sys.executable, "-m", "oracle", "emulate", "--out", "elsewhere", "waits.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert (tmp_path / "elsewhere" / "report.json").exists()


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("NAME = 'mine'")
    (tmp_path / "shows.py").write_text("import sitecustomize; print(sitecustomize.NAME)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert emulate(tmp_path, "shows.py")[0].stdout == "mine\n"


HUGE = """
import resource
import numpy as np
from cuda.bindings import driver

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
size, last = 70 << 30, np.ones(2, np.uint8)
start = int(driver.cuMemAlloc(size)[1])
driver.cuMemsetD8(start + size - 2, 5, 2)
driver.cuMemsetD8(start, 0, size)
driver.cuMemsetD8(start + size - 1, 7, 1)
driver.cuMemcpyDtoH(last, start + size - 2, 2)
print(last, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20)
"""


def test_a_buffer_larger_than_memory_can_be_cleared_and_used(tmp_path):
    (tmp_path / "huge.py").write_text(HUGE)
    assert emulate(tmp_path, "huge.py")[0].stdout == "[0 7] True\n"
