"""accy works once it is installed: in a new environment, away from the checkout, with no compiler.

These tests download the dependencies, for the Python that runs them.
"""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.extras

ROOT = Path(__file__).parents[1]
PACKAGES = "accy", "accy_startup", "fakegpu", "oracle", "properties", "reports"


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def files(root):
    paths = (path for name in PACKAGES for path in (root / name).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}


def distribution(source, pattern):
    run(sys.executable, "-m", "build", cwd=source)  # makes the wheel from the sdist
    (path,) = source.glob(f"dist/{pattern}")
    return path


def repository(source):
    git = "git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in "init", "add .", "commit --message=all":
        run(*git, *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    "package",
    [
        pytest.param(lambda s: distribution(s, "*.whl"), id="wheel"),
        pytest.param(lambda s: distribution(s, "*.tar.gz"), id="sdist", marks=pytest.mark.slow),
        pytest.param(repository, id="git", marks=pytest.mark.slow),
    ],
)
def test_the_installed_package_checks_a_program(package, tmp_path):
    source, home, work = (tmp_path / name for name in ("source", "environment", "my work"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*-info"))
    venv.create(home, with_pip=True)
    (home / "bin/git").symlink_to(shutil.which("git"))
    bare = {**os.environ, "PATH": str(home / "bin"), "PYTHONPATH": ""}
    run("pip", "install", "--no-compile", package(source), env=bare)
    shutil.rmtree(source)

    (installed,) = home.glob("lib/*/site-packages")
    assert files(installed) == files(ROOT)
    assert all((installed / name / "py.typed").exists() for name in PACKAGES)

    work.mkdir()
    shutil.copy(ROOT / "examples/mlp.py", work)
    run("accy", "check", "mlp.py", "--cases", "2", cwd=work, env=bare)
    executors = json.loads((work / "accy-report/report.json").read_text())["executors"]
    assert all(executors[name]["passed"] for name in ("interp", "cpu", "emu"))
    assert (work / "accy-report/report.html").exists()

    (work / "model.mlir").write_text("module {}")
    assert "pip install '.[jax]'" in run(
        "accy", "check", "model.mlir", cwd=work, env=bare, status=2
    )
