"""Unchanged Triton and PyTorch programs under `accy emulate`."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.fakegpu.driver.support import needs_stand_in
from tests.oracle.emulation.support import PROGRAMS, assert_replays, emulate

_IS_INSTALLED = all(map(importlib.util.find_spec, ("torch", "triton")))
pytestmark = [
    pytest.mark.extras,
    needs_stand_in,
    pytest.mark.skipif(not _IS_INSTALLED, reason="needs PyTorch and Triton"),
]
HUGE = PROGRAMS / "huge_triton.py"


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_right_test_suite_passes_in_two_workers(tmp_path, target):
    (tmp_path / "test_right.py").write_text((PROGRAMS / "right_triton.py").read_text())
    done, report = emulate(tmp_path, "--target", target, "-m", "pytest", "-n", "2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 40
    assert (
        report.groups["kernel accumulate"]["emu"].passed == 3
    )  # both configurations, and the call


def test_each_fault_is_reported_once_at_its_line_and_replays(tmp_path):
    program = PROGRAMS / "faulty_triton.py"
    done, report = emulate(tmp_path, program)
    assert (done.returncode, done.stdout) == (1, "the end\n")
    found = {each.kind: each for each in report.findings}
    assert [found[kind].occurrences for kind in sorted(found)] == [2, 2, 1]
    assert len(report.findings) == 3
    for number, line in enumerate(program.read_text().splitlines(), 1):
        if kind := line.partition("  # ")[2]:
            assert f"faulty_triton.py:{number}" in found[kind].detail
    assert re.search(
        r"reads x\[\d+\].* 128 elements.* 128 more before", found["out_of_bounds"].detail
    )
    assert "comes from out[1]," in found["uninitialized"].detail
    assert_replays(tmp_path, report)


def test_a_sample_of_a_huge_launch_finds_an_offset_that_wraps(tmp_path):
    done, report = emulate(tmp_path, "--sample-blocks", "8", HUGE, "narrow")
    assert (done.returncode, [each.kind for each in report.findings]) == (1, ["out_of_bounds"])
    assert "writes cache[-" in report.findings[0].detail
    assert_replays(tmp_path, report)

    done, _ = emulate(tmp_path, "--sample-blocks", "8", HUGE, "wide")
    assert done.returncode == 0, done.stderr
    assert "8 of 67,108,864 blocks ran" in done.stderr
    assert "with blocks sampled" in done.stderr.splitlines()[-1]


def test_a_kernel_that_cannot_run_is_no_pass(tmp_path):
    done, report = emulate(tmp_path, HUGE, "wide")
    assert (done.returncode, "--sample-blocks" in report.summary) == (3, True)


def test_nothing_is_patched_outside_accy_emulate():
    code = "import fakegpu, oracle, torch; print(torch._C._len_torch_function_stack())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"
