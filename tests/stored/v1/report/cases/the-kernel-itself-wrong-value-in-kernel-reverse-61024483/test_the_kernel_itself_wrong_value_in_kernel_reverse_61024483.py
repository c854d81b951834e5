"""Fails until the fault that this folder's case shows is fixed.

Written by accy. A later run replaces it, so copy the folder to keep it as a regression test.
"""

import subprocess
import sys
from pathlib import Path

import pytest

CASE = Path(__file__).resolve().parent


def test_the_fault_is_fixed():
    # In another process, since the fault may be a crash. A case that cannot run here fails too.
    command = [sys.executable, "-m", "oracle", "replay", str(CASE)]
    replay = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if replay.returncode:
        pytest.fail(replay.stdout + replay.stderr, pytrace=False)
