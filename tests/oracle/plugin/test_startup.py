"""Installing accy changes nothing in other projects, and a hidden package is a one-line error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from reports.files import reserved

ROOT = Path(__file__).parents[3]
MARKED = "import pytest\n@pytest.mark.cuda\ndef test_it(): assert False\n"
DECLARED = "[pytest]\nmarkers = cuda: our own\n"
JUDGING = """
import accy, oracle
def test_it():
    assert not oracle.check(accy.trace(lambda x: -x, accy.spec("i8")), inputs=[1]).findings
"""


@pytest.fixture
def python(tmp_path):
    def python(files, *arguments):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return python


def test_a_project_with_its_own_packages_and_marker_is_left_alone(python):
    own = {f"{name}/__init__.py": "OWN = True" for name in ("oracle", "properties", "reports")}
    source = f"""import oracle, sys
{MARKED}
def test_nothing_of_ours(pytestconfig):
    assert oracle.OWN and pytestconfig.pluginmanager.has_plugin("accy")
    assert not {{"numpy", "accy"}} & sys.modules.keys()
    assert not any(line.startswith("cuda") for line in pytestconfig.getini("markers"))
"""
    result = python({**own, "test_it.py": source}, "-m", "pytest")
    assert "1 failed, 1 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("files", "outcome"),
    [
        ({"pytest.ini": DECLARED, "test_it.py": MARKED}, "1 failed"),
        ({"pytest.ini": DECLARED, "test_it.py": f"import accy\n{MARKED}"}, "1 failed"),
        ({"test_it.py": f"import accy\n{MARKED}"}, "1 skipped"),
        ({"conftest.py": "import oracle", "test_it.py": MARKED}, "1 skipped"),
    ],
    ids=["their own", "their own beside accy", "ours", "ours by conftest"],
)
def test_the_cuda_marker_is_ours_only_where_accy_is_used(python, files, outcome):
    assert outcome in python(files, "-m", "pytest", "--strict-markers").stdout


def test_a_gpu_that_was_asked_for_is_not_skipped(python):
    source = f"{MARKED}def test_device(accy_device): pass"
    result = python({"test_it.py": source}, "-m", "pytest", "--accy-on=cuda")
    assert (result.returncode, "1 failed, 1 error" in result.stdout) == (1, True)


def test_passing_tests_do_not_excuse_a_named_executor_that_did_not_run(python):
    result = python({"test_it.py": JUDGING}, "-m", "pytest", "--accy-on=interp,cuda")
    assert "1 passed" in result.stdout
    assert (result.returncode, "incomplete: cuda did not run" in result.stdout) == (1, True)


def test_a_test_run_takes_another_folder_while_its_own_is_in_use(python, tmp_path):
    with reserved(tmp_path / "accy-report"):
        result = python({"test_it.py": JUDGING}, "-m", "pytest", "--accy-on=interp")
    assert result.returncode == 0
    assert [each.parent.name for each in tmp_path.glob("*/report.json")] == ["accy-report-2"]


COMMAND = "-c", "from accy_startup.command import main; main()"


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("oracle/__init__.py", COMMAND),
        ("reports.py", ("-m", "oracle")),
        ("properties/__init__.py", ("-m", "oracle")),
    ],
)
def test_the_command_says_in_a_line_which_module_hides_ours(python, file, command):
    result = python({file: "1 / 0"}, *command, "check")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "hides accy's package" in line) == (2, True)


def test_the_library_says_so_too(python):
    result = python({"reports.py": ""}, "-c", "import oracle; oracle.check")
    assert "reports.py' hides accy's package 'reports'" in result.stderr.splitlines()[-1]
