"""Runs a probe in a new process, on today's emulator or on the baseline commit's."""

from __future__ import annotations

import compileall
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

BASELINE = "2a73a65"

_ROOT = Path(__file__).resolve().parents[2]
_scratch = tempfile.TemporaryDirectory(prefix="accy-simulators-")


def empty_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@functools.cache
def baseline_tree() -> Path:
    command = ["git", "-C", _ROOT, "archive", BASELINE, "accy", "fakegpu"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        sys.exit(
            f"The baseline is commit {BASELINE}, which git cannot find in {_ROOT}. "
            "Use a full clone; `git fetch --unshallow` completes a shallow one."
        )
    tree = empty_folder()
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    compileall.compile_dir(tree, quiet=1)
    return tree


def measure(
    probe: Callable[..., Any],
    *args: Any,
    tree: Path = _ROOT,
    cache: Path | None = None,
    timeout: float | None = None,
) -> Any:
    """`probe(*args)` with the accy in `tree`. The cache of machine code is empty unless given."""
    result = empty_folder() / "result"
    paths = {"PYTHONPATH": f"{tree}{os.pathsep}{_ROOT}", "ACCY_CACHE_DIR": cache or empty_folder()}
    subprocess.run(
        [sys.executable, "-P", "-m", probe.__module__, result],
        input=pickle.dumps((tree, probe.__name__, args)),
        env={**os.environ, **paths},
        timeout=timeout,
        check=True,
    )
    return pickle.loads(result.read_bytes())
