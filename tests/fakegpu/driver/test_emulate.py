"""`accy emulate`, and the tests that run under it."""

import os
import re
from pathlib import Path

import pytest

from fakegpu.driver.machine import MACHINE_FILE, Machine
from oracle.cli import emulate, main
from tests.fakegpu.driver.support import needs_stand_in, on_stand_in, python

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
    done = on_stand_in("-m", "pytest", *chosen, *inside, *shared)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 130


def test_an_unchanged_program_compiles_cuda_c_and_runs_it():
    pytest.importorskip("nvidia.cu13")
    done = on_stand_in(Path(__file__).with_name("saxpy.py"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "1000 elements are right\n", "")


def test_the_script_has_its_own_arguments_input_children_and_status(tmp_path):
    (script := tmp_path / "a script.py").write_text(CHILDREN)
    command = "-m", "oracle", "emulate", "--target", "sm_75", "--gpus", "2"
    done = python(
        *command, "--out", tmp_path / "out", script, "--help", "-m", "--", "a b", input="hello\n"
    )
    assert (done.returncode, done.stdout) == (7, "(2, 7, 5) ['--help', '-m', '--', 'a b'] hello\n")


@pytest.fixture
def refusal(monkeypatch, capsys):
    """The status and the words of an `accy emulate` that must end before it starts its script."""
    monkeypatch.setattr(emulate, "run_to_end", lambda *_: pytest.fail("the script was started"))
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("accy was started"))

    def refusal(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["emulate", *arguments])
        return ended.value.code, capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py: no such file"),
        (["qualify"], "-m pytest"),
        (["--out", "elsewhere", "-m", "oracle", "qualify"], "its own report"),
        (["--target", "avx2", __file__], "not a GPU"),
        (["--inject", "fire", __file__], "rounding, address, hang"),
        (["--inject", "rounding:popc.b32", __file__], "no rounding mode"),
    ],
)
def test_bad_usage_is_named(refusal, arguments, words):
    status, said = refusal(*arguments)
    assert (status, words in said) == (2, True)


def test_with_no_c_compiler_it_says_so(refusal, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("ACCY_CACHE_DIR", str(tmp_path))
    status, said = refusal(__file__)
    assert (status, "apt install gcc" in said) == (3, True)


def test_injected_faults_reach_the_machine_that_the_script_finds(monkeypatch, tmp_path):
    found = []
    monkeypatch.setattr(emulate, "run_to_end", lambda _, variables: found.append(variables) or 0)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["emulate", "--inject", "hang,rounding:div.rn.f32", __file__])
    folder = found[0]["LD_LIBRARY_PATH"].split(os.pathsep)[0]
    machine = Machine.read(Path(folder, MACHINE_FILE).read_text())
    assert machine.injected == (("hang", "sqrt.rm.f64"), ("rounding", "div.rn.f32"))
