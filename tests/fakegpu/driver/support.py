import subprocess
import sys
from pathlib import Path

import pytest

from fakegpu.driver.library import compiler

ROOT = Path(__file__).parents[3]

needs_stand_in = pytest.mark.skipif(
    sys.platform != "linux" or not compiler(), reason="the stand-in needs Linux and a C compiler"
)


def emulate(*arguments, **options):
    """A process has one driver, so the stand-in is only ever loaded in a child."""
    command = [sys.executable, "-m", "oracle", "emulate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
