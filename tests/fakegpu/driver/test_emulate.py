"""`accy emulate`, and the tests that run under it."""

import os
import re
from pathlib import Path

import pytest

from tests.fakegpu.driver.support import emulate, needs_stand_in

pytestmark = needs_stand_in

CHILDREN = """
import multiprocessing, sys
from cuda.bindings import driver

def capability():
    driver.cuInit(0)
    return driver.cuDeviceGetCount()[1], *driver.cuDeviceComputeCapability(0)[1:]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(capability), sys.argv[1:], input())
    sys.exit(7)
"""


def test_the_stand_ins_rules_and_the_cuda_device_hold_through_the_real_bindings():
    inside = [
        str(x) for x in Path(__file__).with_name("inside").glob("*.py") if x.stem != "conftest"
    ]
    shared = [f"tests/accy/runtime/{name}.py" for name in ("test_devices", "test_device_model")]
    chosen = ["-k", "inside or cuda", "-p", "no:cacheprovider", "-q"]
    done = emulate("-m", "pytest", *chosen, *inside, *shared)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 130


def test_an_unchanged_program_compiles_cuda_c_and_runs_it():
    pytest.importorskip("nvidia.cu13")
    done = emulate(Path(__file__).with_name("saxpy.py"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "1000 elements are right\n", "")


def test_the_script_has_its_own_arguments_input_children_and_status(tmp_path):
    (script := tmp_path / "a script.py").write_text(CHILDREN)
    options = "--target", "sm_75", "--gpus", "2"
    done = emulate(*options, script, "--help", "-m", "--", "a b", input="hello\n")
    assert (done.returncode, done.stdout) == (7, "(2, 7, 5) ['--help', '-m', '--', 'a b'] hello\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py: no such file"),
        (["--target", "avx2", __file__], "not a GPU"),
        (["--inject", "fire", __file__], "rounding, address, hang"),
        (["--inject", "rounding:popc.b32", __file__], "no rounding mode"),
    ],
)
def test_bad_usage_is_named(arguments, words):
    done = emulate(*arguments)
    assert (done.returncode, words in done.stderr) == (2, True)


def test_with_no_c_compiler_it_says_so(tmp_path):
    done = emulate(__file__, env={**os.environ, "PATH": "", "ACCY_CACHE_DIR": str(tmp_path)})
    assert (done.returncode, "needs a C compiler" in done.stderr) == (3, True)
